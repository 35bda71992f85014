"""What a release stored must work in every later one. Never change a file of tests/stored/.

Each is a real session's files, with this machine's paths replaced by @NAMES@. Those of other/ are
the formats that belong to no session.
"""

import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from spwn_env.integrations.routes import Route
from spwn_env.model.session import Session as Stored
from spwn_env.providers.docker.snapshots import Snapshot
from spwn_env.util import files
from spwn_env.workspaces.sync import sync_state
from tests.support import cluster, lab, sshd
from tests.support.agent_hosts import WHERE, claude, session_in
from tests.support.spwn import Session
from tests.support.user import write

STORED = sorted(Path(__file__).parents[1].glob("stored/*.toml"))
OTHERS = sorted(Path(__file__).parents[1].glob("stored/other/*.toml"))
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
        "NAME": Stored(user.state / "sessions" / ID).name,
        "REPO_KEY": files.digest(str(repo / ".git")),
        "UID": os.getuid(),
        "CACHE": user.cache.parent,
    }
    text = request.param.read_text()
    if "devbox" in text:
        sshd.servers(request).settings(user)
    if "@NAMESPACE@" in text:
        namespace = cluster.Namespace(user, agent=False)
        names |= {"NAMESPACE": namespace.name, "IMAGE": cluster.IMAGE}
        names["SERVER"] = re.search(r"https://[\d.:]+", namespace.kubeconfig.read_text())[0]
        names["KUBECTL"] = user.which("kubectl")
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


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


def opened_whole(opened, path):
    return holds(json.loads(msgspec.json.encode(opened)), json.loads(path.read_text()))


def test_the_record_opens_whole(session):
    stored = Stored(Path(shlex.split(session.values["exec"])[0]).parent)
    assert stored.load()
    assert opened_whole(stored.record, stored.record_path)
    if stored.state.paths:
        path = stored.folder / "sync/ledger.json"
        assert opened_whole(sync_state.load(path), path)


def test_the_prefix_the_approval_and_the_hooks_still_work(user, session):
    assert session.sh('echo "$GREETING" >made; cat README.md') == "A scratch project."
    assert (session.worktree / "made").read_text() == "hello\n"
    if "devbox" not in (session.worktree / ".spwn/env.toml").read_text():  # SSH has its own path
        assert session.sh("pwd") == str(session.worktree)
    assert [entry["status"] for entry in user.spwn_env("ls", "--json").json()] == ["running"]
    prefix = session.values["exec"]
    assert "config changed" not in session.fire("session-created").check().output
    assert session.values["exec"] == prefix
    session.delete()
    assert user.leftovers() == []


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
def test_a_route_and_a_snapshot_open_whole(tmp_path, path):
    stored = tomllib.loads(path.read_text())
    write(tmp_path, {"route.json": stored["route"], "about.json": stored["snapshot"]})
    assert opened_whole(Route(tmp_path).read(), tmp_path / "route.json")
    assert opened_whole(Snapshot(tmp_path).about, tmp_path / "about.json")


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
def test_claudes_installed_hooks_still_work_and_can_be_removed(user, model_api, image, path):
    stored = tomllib.loads(path.read_text())
    repo = user.repo({"image": image}, {".claude/settings.json": stored["settings"]}, hooks=False)
    settings = repo / ".claude/settings.json"
    write(user.state / "settings", {files.digest(str(settings)): stored["settings_note"]})
    assert session_in(claude(user, model_api, repo, WHERE).results[0])
    user.spwn_env("init", "--host", "claude", "--remove", cwd=repo)
    assert settings.read_text() == stored["settings_before"]
