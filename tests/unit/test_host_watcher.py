"""The supervisor's watch on the host's files, and the limit on what follows from it."""

import os
import queue
import shutil
import subprocess
import sys
import time

import pytest

from spwn_env.model.session import Session
from spwn_env.supervisor import watchers
from spwn_env.supervisor.sync_loop import Pace
from spwn_env.supervisor.watchers import HostWatcher
from spwn_env.util.git import Git, GitFailed
from spwn_env.workspaces.sync.scope import synced_folders
from tests.support.lab import eventually
from tests.support.user import write

pytestmark = pytest.mark.integration


@pytest.fixture
def work(tmp_path):
    folder = tmp_path.resolve() / "work"
    names = ["src/a", "node_modules/x/y", "logs/a.log", "build/kept/a", "nested/.git", "nested/x/a"]
    write(folder, {".gitignore": "node_modules\nbuild/\n*.log\n", **dict.fromkeys(names, "")})
    (folder / "link").symlink_to(tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    subprocess.run(["git", "add", "-f", "build/kept/a"], cwd=folder, check=True)
    return folder


def test_only_folders_that_may_be_synced_take_a_watch(work):
    found = {os.path.relpath(path, work) for path in synced_folders(work / ".git", str(work))}
    assert found == {".", "src", "logs", "build", "build/kept"}


def test_git_says_what_is_ignored_past_a_path_that_it_refuses_or_else_fails(work):
    git = Git.of_store(work / ".git", str(work))
    assert git.ignored(["link/b.log", "../b.log", "src/a", "logs/a.log"]) == ["logs/a.log"]
    assert git.ignored(["src/a"]) == []
    (work / ".git/config").write_text("[damaged")
    with pytest.raises(GitFailed, match="check-ignore"):
        git.ignored(["logs/a.log"])


@pytest.mark.parametrize("as_on_macos", [False, True])
def test_changes_are_heard_by_kind_in_new_and_replaced_folders(work, monkeypatch, as_on_macos):
    if as_on_macos:
        monkeypatch.setattr(watchers, "_WATCHES_TREES", True)
        (work / "link").unlink()  # FSEvents follows no link, but a tree watched by inotify does
    heard = queue.Queue()
    watcher = HostWatcher(
        {"own": [work / ".git/MERGE_HEAD"], "shared": [work / ".git/refs"]},
        heard.put,
        lambda: synced_folders(work / ".git", str(work)),
    )

    def kinds(name, patience=10):
        with pytest.raises(queue.Empty):
            while heard.get(timeout=0.4):
                pass
        write(work, {name: "new"})
        return heard.get(timeout=patience)

    assert heard.get(timeout=10) == {"own", "shared"}  # whatever happened before it began
    assert kinds(".git/MERGE_HEAD") == {"own"}
    assert kinds(".git/refs/heads/topic") == {"shared"}
    assert kinds("new/deep/a") and kinds("new/deep/b") == {"own"}
    shutil.rmtree(work / "src")
    (work / "src").mkdir()
    assert kinds("src/b") == {"own"}
    with pytest.raises(queue.Empty):
        kinds("node_modules/x/z", patience=0.4)
    watcher.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is inotify's")
def test_a_worktree_that_needs_too_many_watches_is_left_to_polling(work, monkeypatch):
    monkeypatch.setattr(watchers, "_most_folders", lambda: 3)
    watcher = HostWatcher({"own": [work]}, print)
    eventually(lambda: not watcher.works)


def test_sessions_take_turns_and_each_books_one(tmp_path):
    paces = [Pace(Session(tmp_path / "sessions" / str(n))) for n in range(50)]
    started = time.monotonic()
    for pace in paces * 2:
        pace.ask()
    assert paces[0].due <= time.monotonic()
    assert [pace.due for pace in paces] == sorted(pace.due for pace in paces)
    assert started + 24 < paces[-1].due < time.monotonic() + 26
