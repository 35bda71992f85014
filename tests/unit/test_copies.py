"""`copy` and .worktreeinclude: which of the main checkout's ignored files a session gets."""

import tomllib

import pytest

from spwn_env.model import copies
from spwn_env.model.repo import find_repo
from tests.support.pair import contents, git
from tests.support.user import write
from tests.unit.test_sync import make_pair  # noqa: F401

pytestmark = pytest.mark.integration

TRACKED = {".gitignore": ".env*\n*.key\nnode_modules/\ndata/\n", "config/app": ""}
IGNORED = [".env", "api/.env", "config/a.key", "config/b.key", "data/x/1", "node_modules/p/.env"]


@pytest.fixture
def pair(make_pair):  # noqa: F811
    pair = make_pair(TRACKED)
    write(pair.main, dict.fromkeys([*IGNORED, "untracked"], "main's"))
    return pair


def copied(pair, entries=()):
    copies.copy_from_main(find_repo(pair.host), entries)
    pair.extra = copies.synced(find_repo(pair.host), entries)
    return pair.in_step().keys() - {*TRACKED, ".worktreeinclude"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# secrets\n.env\nuntracked\n", {".env", "api/.env"}),
        ("\ufeff/.env\r\ndata/\r\n", {".env", "data/x/1"}),
        ("**/*.key\n!b.key\n", {"config/a.key"}),
        ("node_modules/p/.env\n../main/.env\n", {"node_modules/p/.env"}),
    ],
)
def test_worktreeinclude_is_read_as_gitignore(pair, text, expected):
    write(pair.main, {".worktreeinclude": text})
    assert copied(pair) == expected
    assert git(pair.host, "status", "-s") == ""


def test_only_the_main_checkouts_worktreeinclude_counts_and_no_link_is_followed(pair):
    write(pair.root, {"main/.worktreeinclude": "/.env.*\n", "host/.worktreeinclude": "*\n"})
    (pair.main / ".env.link").symlink_to(pair.root / "home/.gitconfig")
    assert copied(pair) == set()
    write(pair.remote, {".env.test": "made inside"})
    pair.sync()
    assert ".env.test" in contents(pair.host)


def test_a_folder_that_the_worktree_has_gets_the_files_that_it_lacks(pair):
    write(pair.host, {"config/a.key": "own"})
    assert copied(pair, ["config"]) == {"config/a.key", "config/b.key"}
    assert (pair.host / "config/a.key").read_text() == "own"


def test_what_is_left_out_is_named_briefly_with_a_line_that_brings_it(pair, capsys):
    repo = find_repo(pair.host)
    copies.name_left_out(repo, ["config"])
    said = capsys.readouterr().err
    assert ".env, api/.env, data/, node_modules/\n" in said
    entries = tomllib.loads(said[said.index("copy = ") :])["copy"]
    assert copied(pair, entries) == set(IGNORED) - {"node_modules/p/.env"}

    write(pair.main, {f"{number}.key": "" for number in range(1000)})
    copies.name_left_out(repo, entries)
    said = capsys.readouterr().err
    assert "and 996 more" in said and len(said) < 300
    copies.name_left_out(repo, [*entries, "*.key", "node_modules"])
    assert capsys.readouterr().err == ""
