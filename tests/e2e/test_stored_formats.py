"""What a release stored must work in every later one. Never change a file of tests/stored/.

Each is a real session's files, with this machine's paths replaced by @NAMES@.
"""

import json
import os
import shlex
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from spwn_env import files, state
from tests.support import lab
from tests.support.spwn import Session

STORED = sorted(Path(__file__).parents[1].glob("stored/*.toml"))
ID = "stored-session"


@pytest.fixture(params=STORED, ids=lambda path: path.stem)
def session(request, user, spwn, image):
    """A session that an earlier release left, whose installation and container are gone."""
    repo = user.repo(hooks=False)
    session = Session(spwn, repo, ID)
    session.worktree = user.root / "worktree"
    user.git(repo, "worktree", "add", "--quiet", "-b", session.branch, session.worktree)
    names = {
        "ROOT": user.root,
        "PATH": user.env["PATH"],
        "ENDPOINT": lab.endpoint(),
        "DOCKER": user.which("docker"),
        "IMAGE": image,
        "NAME": state.Session(user.state / "sessions" / ID).name,
        "REPO_KEY": files.digest(str(repo / ".git")),
        "UID": os.getuid(),
        "CACHE": user.cache.parent,
    }
    text = request.param.read_text()
    if sys.platform != "linux" and "setsid" in text:
        pytest.skip("these were stored on Linux")
    for name, value in names.items():
        text = text.replace(f"@{name}@", str(value))
    stored = tomllib.loads(text)
    for name, content in stored["files"].items():
        path = user.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(exist_ok=True) if name.endswith("/") else path.write_text(content)
        path.chmod(0o700)
    session.values = stored["values"]
    return session


def test_the_record_opens_whole(session):
    stored = state.Session(Path(shlex.split(session.values["exec"])[0]).parent)
    assert stored.load()

    def holds(new, old):
        if isinstance(old, dict):
            return all(key in new and holds(new[key], value) for key, value in old.items())
        return new == old

    reopened = json.loads(msgspec.json.encode(stored.record))
    assert holds(reopened, json.loads(stored.record_path.read_text()))


def test_the_prefix_the_approval_and_the_hooks_still_work(user, session):
    assert session.sh('echo "$GREETING"; pwd') == f"hello\n{session.worktree}"
    assert [entry["status"] for entry in user.spwn_env("ls", "--json").json()] == ["running"]
    prefix = session.values["exec"]
    assert "config changed" not in session.fire("session-created").check().output
    assert session.values["exec"] == prefix
    session.delete()
    assert user.leftovers() == []
