"""The ignored files of a copy that is about to be replaced."""

import tarfile
from types import SimpleNamespace

import pytest

from spwn_env.model.record import Paths
from spwn_env.model.spec import Spec
from spwn_env.transports import LocalTransport
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.workspaces.sync.workspace import SyncWorkspace
from tests.support.user import write


def pack(checkout):
    session = SimpleNamespace(paths=Paths(str(checkout.home), str(checkout.worktree), ""))
    provider = SimpleNamespace(session=session, spec=Spec(), shell=lambda: Shell(LocalTransport()))
    SyncWorkspace(provider).pack_ignored_files()
    return checkout.home / "ignored-files.tar"


def test_the_archive_has_what_the_repo_or_the_user_ignores(checkout):
    rules = checkout.home / "scripts/gitignore"
    write(rules.parent, {"gitconfig": f"[core]\nexcludesfile = {rules}", "gitignore": "-notes"})
    checkout.write({".gitignore": "*.local", "a b.local": "key", "-notes": "", "kept": ""})
    with tarfile.open(pack(checkout)) as archive:
        assert sorted(archive.getnames()) == ["./-notes", "./a b.local"]


def test_no_ignored_files_make_no_archive(checkout):
    assert not pack(checkout).exists()


def test_a_failed_listing_is_not_taken_for_an_empty_one(checkout):
    checkout.write({".gitignore": "*.local", "a.local": "key", ".git": "damaged"})
    with pytest.raises(ScriptFailed):
        pack(checkout)
