"""Keeps the session and the host in step while a command runs, whatever the workspace."""

import fcntl
import math
import os
import select
import time
from contextlib import suppress
from typing import NoReturn

from spwn_env.errors import FAILURES, Unreachable
from spwn_env.model.session import Session
from spwn_env.supervisor import Task
from spwn_env.supervisor.watchers import HostWatcher, InsideWatcher, has_spare_instances
from spwn_env.workspaces.base import Gone, Synced, Workspace, out_of_step

_SHORT_COMMAND_SECONDS = 0.3  # one that ends sooner is synced at its start and its end alone
_LISTING_SECONDS = 2  # until then the host is polled, as listing its folders takes long
_UNUSED_SECONDS = 600  # after which the host's watch.pl gives its share of inotify back
_SOONEST = 0.2  # seconds between looks
_ACTIVE_SECONDS = 20
# The shares of a core that looks may take.
_WHILE_ACTIVE, _WHILE_IDLE = 0.2, 0.012
# Seconds between looks for what a watcher misses, such as another machine's writes over NFS.
_WATCHED_AND_ACTIVE, _WATCHED_AND_IDLE = 15.0, 600.0
_SHARE_OF_A_CORE = 0.1  # for all sessions together, to follow the refs that they share
_LONGEST_QUEUE = 600  # seconds; a longer one means that the clock was set back


class SyncLoop(Task):
    """Calls `Workspace.sync` when something in `Workspace.watched` changes, and at intervals."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._session = workspace, workspace.session
        self._commands: dict[str, tuple[float, str]] = {}  # by token: its start and its terminal
        # The host's files change seldom, and every command starts with a look at them.
        self._inside, self._host = Schedule(), Schedule(laziness=4)
        self._pace = Pace(self._session)
        self._host_watcher: HostWatcher | None = None
        self._inside_watcher: InsideWatcher | None = None
        self._outside_watcher: InsideWatcher | None = None
        self._first_token = ""
        self._connections = 0  # as the workspace counted them when `_inside_watcher` started
        self._heard: list[str] = []  # kinds of change, from the host watcher's thread
        self._alarm, self._ring = os.pipe()
        os.set_blocking(self._ring, False)
        self._complaint, self._retry_seconds, self._retry_at = "", 0.1, math.inf
        self.syncing_since = math.inf

    def command_started(self, token: str, terminal: str = "") -> None:
        self._commands[token] = time.monotonic(), terminal
        self._first_token = self._first_token or token
        self._note_activity()
        self._hear(set())

    def command_ended(self, token: str) -> None:
        self._commands.pop(token, None)

    def reload(self) -> None:
        self._hear({"config"})

    def run(self) -> NoReturn:
        failures = 0
        while True:
            first = min((began for began, _ in list(self._commands.values())), default=math.inf)
            age = time.monotonic() - first
            try:
                if age >= _SHORT_COMMAND_SECONDS:
                    self._step(age)
                    failures = 0
                    continue
                self._stop_host_watcher()
                if self._commands.keys() - {self._first_token}:  # the first is part of the start
                    self._keep_watchers()
                self._wait(min(60, first + _SHORT_COMMAND_SECONDS - time.monotonic()))
            except (Gone, *FAILURES):  # the pane itself reports a lost environment
                failures += 1
                self._stop_watching()
                self._wait(min(15, failures))

    def _step(self, age: float) -> None:
        if self._is_anyone_typing():
            self._note_activity()
        if self._due() <= time.monotonic():
            self._sync_what_is_due()
        self._watch(age)
        # Where we poll, a key that is typed has to be noticed.
        longest = 5 if self._inside.is_watched and self._host.is_watched else 1
        self._wait(min(longest, self._due() - time.monotonic()))

    def _due(self) -> float:
        return min(self._inside.due(), self._host.due(), self._pace.due, self._retry_at)

    def _sync_what_is_due(self) -> None:
        began = time.monotonic()
        with_host = min(self._host.due(), self._pace.due, self._retry_at) <= began
        is_for_files = min(self._inside.due(), self._host.due()) <= began
        synced = self._sync(with_host)
        seconds = time.monotonic() - began
        if synced and synced.changed and is_for_files:  # a sibling's commit is no sign of work here
            self._note_activity()
        cost = seconds - synced.latency if synced and not synced.changed else None
        self._inside.looked(cost)
        if with_host:
            self._host.looked(cost)
            self._pace.done(seconds)

    def _sync(self, with_host: bool) -> Synced | None:
        """Sync once. A failure is tried again later, and becomes a notice if it is a new one."""
        self._retry_at = math.inf
        # The last pane has synced for itself, and a pause during an exec can wedge Docker.
        if not self._session.open_panes():
            return None
        self.syncing_since = time.monotonic()
        try:
            synced = self._workspace.sync("both" if with_host else "session")
        except Unreachable:
            raise
        except FAILURES as error:
            if (complaint := out_of_step(error)) != self._complaint:
                self._session.post_notice(complaint)
            self._complaint, self._retry_seconds = complaint, min(60, self._retry_seconds * 2)
            self._retry_at = time.monotonic() + self._retry_seconds
            return None
        finally:
            self.syncing_since = math.inf
        self._complaint, self._retry_seconds = "", 0.1
        return synced

    def _watch(self, age: float) -> None:
        self._keep_watchers()
        inside = self._inside_watcher
        if not self._host_watcher and (age > _LISTING_SECONDS or not inside):
            watched = self._workspace.watched()
            paths = {"urgent": watched.urgent, "shared": watched.shared}
            self._host_watcher = HostWatcher(
                paths, self._hear, watched.folders, host_alone=bool(inside)
            )
        self._host.is_watched = bool(self._host_watcher and self._host_watcher.works)
        if inside and not self._inside.has_changed:
            inside.arm()
        self._inside.is_watched = inside.is_armed if inside else self._host.is_watched

    def _keep_watchers(self) -> None:
        """Run watch.pl at both ends. They outlast a command, to spare the next one its scans."""
        if not (workspace := self._workspace).connections:
            return
        inside, outside = self._inside_watcher, self._outside_watcher
        is_outdated = self._connections != workspace.connections
        if not inside or is_outdated or inside.is_worth_replacing():
            if inside:
                inside.stop()  # it may hang on the old connection for minutes
            self._connections = workspace.connections
            command = workspace.watched().inside
            self._inside_watcher = InsideWatcher(workspace.provider.transport, command)
        is_unused = time.monotonic() > self._host.last_active + _UNUSED_SECONDS
        if is_unused or not has_spare_instances(len(os.listdir(self._session.folder.parent))):
            if outside:
                outside.stop()
        elif not outside or outside.is_worth_replacing():
            self._outside_watcher = InsideWatcher.on_host(workspace.watched().outside)

    def _stop_host_watcher(self) -> None:
        if self._host_watcher:
            self._host_watcher.stop()
        self._host_watcher, self._host.is_watched = None, False

    def _stop_watching(self) -> None:
        self._stop_host_watcher()
        if self._inside_watcher:
            self._inside_watcher.stop()
        self._inside_watcher, self._inside.is_watched = None, False

    def _wait(self, seconds: float) -> None:
        if watcher := self._inside_watcher:
            self._inside.has_changed |= watcher.wait(max(0, seconds), self._alarm)
            self._inside.is_watched = watcher.is_armed
        if select.select([self._alarm], [], [], 0 if watcher else max(0, seconds))[0]:
            os.read(self._alarm, 4096)
        while self._heard:
            if (kind := self._heard.pop()) == "shared":
                self._pace.ask()
            else:
                self._host.has_changed = True
            if kind == "config":  # `copy` may name other files to watch
                self._stop_host_watcher()

    def _hear(self, kinds: set[str]) -> None:
        self._heard.extend(kinds)
        with suppress(BlockingIOError):
            os.write(self._ring, b".")

    def _is_anyone_typing(self) -> bool:
        for _, terminal in list(self._commands.values()):
            with suppress(OSError):
                if time.time() - os.stat(terminal).st_atime < 10:
                    return True
        return False

    def _note_activity(self) -> None:
        """Look more often for a while: after an edit, a key or a command, more is likely."""
        self._inside.last_active = self._host.last_active = time.monotonic()


class Schedule:
    """Says when to look at one end for changes: when a watcher saw one, or else at intervals."""

    def __init__(self, laziness: float = 1) -> None:
        """With no watcher, poll `laziness` times less often."""
        self._laziness = laziness
        self.is_watched = self.has_changed = False
        self._looked = self.last_active = time.monotonic()
        self._cost = 0.02  # seconds, of a look that finds nothing

    def looked(self, cost: float | None) -> None:
        self._looked, self.has_changed = time.monotonic(), False
        if cost is not None:  # a busy machine makes a look slower, never quicker, than it costs
            self._cost = max(0.002, min(cost, self._cost * 1.5))

    def due(self) -> float:
        quickly = max(_SOONEST, self._cost / _WHILE_ACTIVE)
        if self.has_changed:
            return self._looked + quickly
        is_active = time.monotonic() - self.last_active < _ACTIVE_SECONDS
        if self.is_watched:
            pause = _WATCHED_AND_ACTIVE if is_active else _WATCHED_AND_IDLE
            return self._looked + max(quickly, pause)
        pause = quickly if is_active else max(0.8, self._cost / _WHILE_IDLE)
        return self._looked + min(60, pause * self._laziness)


class Pace:
    """Limits the work that can wait, across all of a user's sessions.

    Each session's commit changes refs that all its siblings see. So they take turns at catching
    up, and a file holds the time of the next free turn. Nobody waits for a session that hangs.
    """

    def __init__(self, session: Session) -> None:
        self._path = session.folder.parent.parent / "next-turn"
        self._cost = 0.05  # seconds, of our last turn
        self.due = math.inf  # of our next turn, by `time.monotonic`

    def ask(self) -> None:
        """Book a turn, unless we have one."""
        if self.due < math.inf:
            return
        wait = length = self._cost / _SHARE_OF_A_CORE
        flags = os.O_RDWR | os.O_CREAT
        with suppress(OSError), open(os.open(self._path, flags, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            now = time.time()
            wait = int.from_bytes(file.read(8)) / 1000 - now
            wait = wait if 0 < wait < _LONGEST_QUEUE else 0
            os.pwrite(file.fileno(), int((now + wait + length) * 1000).to_bytes(8), 0)
        self.due = time.monotonic() + wait

    def done(self, seconds: float) -> None:
        """Give up our turn, and note its cost. A slow link makes it long, but not costly."""
        self.due, self._cost = math.inf, max(0.002, min(seconds, self._cost * 2, 0.5))
