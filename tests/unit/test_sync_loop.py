"""When the supervisor calls a workspace's sync, and what it makes of a failure."""

import queue
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.supervisor import sync_loop, watchers
from spwn_env.supervisor.sync_loop import SyncLoop
from spwn_env.workspaces.base import Synced, Watched


@pytest.fixture
def running(tmp_path, monkeypatch):
    """A loop with one command, over a workspace that raises each of `failures` and then works."""
    session = Session(tmp_path / "sessions/one")
    session.folder.mkdir(parents=True)
    monkeypatch.setattr(Session, "open_panes", lambda _: 1)
    run = SimpleNamespace(session=session, file=tmp_path / "file", synced=queue.Queue())
    run.file.write_text("old")
    run.failures = []

    def sync(changed):
        if run.failures:
            raise run.failures.pop()
        if changed == "both":
            run.synced.put(run.file.read_text())
        return Synced()

    workspace = SimpleNamespace(session=session, sync=sync, watched=lambda: Watched([run.file], []))
    workspace.connections = 0
    loop = SyncLoop(workspace)
    threading.Thread(target=loop.run, daemon=True).start()
    run.start = lambda: loop.command_started("token")
    yield run
    loop.command_ended("token")


def test_a_change_on_the_host_is_synced_only_while_a_command_runs(running):
    with pytest.raises(queue.Empty):
        running.synced.get(timeout=0.5)
    running.start()
    assert running.synced.get(timeout=30) == "old"
    running.file.write_text("new")
    assert "new" in iter(lambda: running.synced.get(timeout=30), None)


def test_a_failure_is_tried_again_and_told_once(running):
    running.failures += [SpwnEnvError("It is locked.", "Unlock it.")] * 3
    running.start()
    assert running.synced.get(timeout=30) == "old"
    assert running.session.log.read_text().count("It is locked.") == 1
    assert "out of step. It is locked." in running.session.take_notices()[0]


def test_the_hosts_second_watcher_ends_when_sessions_become_many(tmp_path, monkeypatch):
    monkeypatch.setattr(watchers, "_inotify_limit", {"instances": 128}.get)
    monkeypatch.setattr(sync_loop, "InsideWatcher", started := mock.Mock())
    session = Session(tmp_path / "0")
    loop = SyncLoop(mock.Mock(session=session, connections=1))
    outside = started.on_host.return_value
    outside.is_worth_replacing.return_value = False
    for count in range(1, 51):
        (tmp_path / str(count)).mkdir()
        loop._keep_watchers()
        assert (started.on_host.call_count, outside.stop.called) == (1, count > 32)
