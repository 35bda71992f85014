"""Follows a session's open panes, and tells the sync loop when their commands start and end."""

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

# Loaded now, as is _REAP: a pane's command must be ended even once spwn-env has been removed.
from tenacity import (
    RetryError,
    Retrying,
    retry_if_exception_type,
    retry_if_result,
    stop_after_delay,
    wait_exponential,
    wait_fixed,
)

from spwn_env import scripts
from spwn_env.config import secret_store
from spwn_env.errors import FAILURES, Unreachable, explain
from spwn_env.features import secrets
from spwn_env.providers.base import Provider
from spwn_env.supervisor import Task
from spwn_env.supervisor.sync_loop import SyncLoop
from spwn_env.util import files, output
from spwn_env.workspaces.base import Gone
from spwn_env.workspaces.sync.connection import Connection, FilesLeftBehind

LINK_LOST = 255  # as ssh has it; 125 would say that the command did not run
_TICK_SECONDS = 2
_STOP_SECONDS = 3
_REAP = scripts.source("inside/reap.sh")


class DirectPanes(Task):
    """Sends ticks to each pane that has outlasted a short command; see scripts/host/direct.sh.

    The pane's watchdog reads them from a pipe, so either learns of the other's end. They also
    spare it a `sleep` process for each of its rounds.
    """

    def __init__(self, provider: Provider, loop: SyncLoop) -> None:
        self._mounting, self._folder = provider.mounting, provider.session.panes_dir
        self._loop = loop
        self._pipes: dict[str, int] = {}

    def pane_opened(self, token: str) -> None:
        with suppress(OSError):  # it has ended, or has not run for long yet
            if token not in self._pipes:
                pipe = os.open(self._folder / f"{token}.ticks", os.O_WRONLY | os.O_NONBLOCK)
                self._loop.command_started(token)
                self._pipes[token] = pipe

    def is_needed(self) -> bool:
        return bool(self._pipes)

    def run(self) -> NoReturn:
        while True:
            for token, pipe in list(self._pipes.items()):
                try:
                    os.write(pipe, b"\n")
                except BlockingIOError:
                    pass
                except OSError:
                    (self._folder / f"{token}.ticks").unlink(missing_ok=True)
                    self._loop.command_ended(token)
                    os.close(self._pipes.pop(token))
            self._exit_if_frozen()
            time.sleep(_TICK_SECONDS)

    def _exit_if_frozen(self) -> None:
        """End a sync into a paused container, since the next command needs the sync's lock."""
        with suppress(*FAILURES):
            is_slow = self._loop.syncing_since < time.monotonic() - _TICK_SECONDS
            if is_slow and self._mounting and not self._mounting.is_running():
                os.killpg(0, signal.SIGTERM)


class Pane:
    """The supervisor's end of one launcher's two pipes; see scripts/host/supervised.sh."""

    def __init__(self, pipe: Path) -> None:
        self.token = pipe.name
        self.why = pipe.with_name(f"{pipe.name}.why")  # see Session.tell_panes
        self._pipe, self._reply_pipe = pipe, pipe.with_name(f"{pipe.name}.replies")
        self._requests = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self._replies: int | None = None
        self._unread = b""

    def greet(self) -> None:
        with suppress(OSError):  # it is not listening
            if self._replies is None:
                self._replies = os.open(self._reply_pipe, os.O_WRONLY | os.O_NONBLOCK)
            self.send("hello")

    def receive(self) -> list[str] | None:
        """Return the next request, or None once the launcher has ended."""
        while True:
            count, *words = self._unread.split(b"\0")
            if words and not count.isdigit():
                self._unread = b""  # the last supervisor read the start of it
            elif words and len(words) > int(count):
                self._unread = b"\0".join(words[int(count) :])
                return [os.fsdecode(word) for word in words[: int(count)]]
            try:
                chunk = os.read(self._requests, 1 << 20)
            except BlockingIOError:
                # On macOS, `select` may not wake for the end of a named pipe.
                select.select([self._requests], [], [], 1 if sys.platform == "darwin" else None)
                continue
            if not chunk:
                return None
            self._unread += chunk

    def send(self, line: str) -> None:
        if self._replies is not None:
            with suppress(OSError):
                os.write(self._replies, f"{line}\n".encode())

    def say(self, message: str) -> None:
        for line in output.harmless(f"spwn-env: {message}").split("\n"):
            self.send(f"say {line}")

    def close(self) -> None:
        self._reply_pipe.unlink(missing_ok=True)
        self._pipe.unlink(missing_ok=True)
        os.close(self._requests)
        replies, self._replies = self._replies, None
        if replies is not None:
            os.close(replies)


class SupervisedPanes(Task):
    """Syncs before and after each command, and ends a command whose pane has died.

    The supervisor holds the connection, so that a command pays for no start of Python and no login.
    """

    def __init__(self, provider: Provider, loop: SyncLoop, connection: Connection) -> None:
        self._provider, self._session = provider, provider.session
        self._loop, self._connection = loop, connection
        self._panes: dict[str, Pane] = {}
        # Without /dev/shm, the hook's secrets live on only in our environment.
        self._holds_secrets = bool(secrets.resolve(self._session)) and not secret_store.has_store()

    def reload(self) -> None:
        self._connection.reload()

    def is_needed(self) -> bool:
        return self._holds_secrets or bool(self._panes)

    def pane_opened(self, token: str) -> None:
        with suppress(FileNotFoundError):
            known = self._panes.get(token)
            pane = self._panes[token] = known or Pane(self._session.panes_dir / token)
            pane.greet()
            if not known:
                threading.Thread(target=self._follow, args=[pane]).start()

    def _follow(self, pane: Pane) -> None:
        has_ended = False
        self._loop.command_started(pane.token)  # it may have, under the last supervisor
        try:
            while request := pane.receive():
                self._loop.command_ended(pane.token)
                if request[0] == "enter":
                    verdict = self._enter(pane, *request[2:])
                    self._loop.command_started(pane.token, terminal=request[1])
                else:
                    verdict, has_ended = self._leave(pane)
                for notice in self._session.take_notices():
                    pane.say(f"warning: {notice}")
                pane.send(verdict)
            if not has_ended:
                self._end_command_of(pane)
            self._connection.forget(pane.token)
        finally:
            self._loop.command_ended(pane.token)
            del self._panes[pane.token]
            pane.close()

    def _enter(self, pane: Pane, cwd: str, size: str, *command: str) -> str:
        provider = self._provider
        if not command:  # an earlier launcher under bash 3.2; a revival writes a new one
            pane.say("This session's launcher lost the command. Run it again.")
            return "revive"
        try:
            is_cheap = provider.storage and provider.storage.inspects_quickly
            if is_cheap and provider.inspect().status != "running":
                raise Gone
            self._sync_before_command()
            self._connection.stage(pane.token, cwd, size, command)
        except Gone:
            return "revive"
        except FAILURES as error:
            pane.say(str(explain(error)))
            return "refuse"
        return "go"

    def _sync_before_command(self) -> None:
        """Sync. The command may repair a failure, so it still runs unless our disk is full."""
        try:
            self._connection.sync(for_command=True)
        except FilesLeftBehind:
            probe = self._session.folder / ".room"
            files.write_atomically(probe, "\n")
            probe.unlink(missing_ok=True)

    def _leave(self, pane: Pane) -> tuple[str, bool]:
        """Return the launcher's verdict, and whether the command is known to have ended."""
        outcome, has_files = None, False
        why_ended = cache(self._why_ended)
        try:
            outcome = self._connection.finish(pane.token)
            if outcome == "unstarted":
                return "revive", True
            self._connection.sync(only_for_news=True, for_command=True)
            has_files = True
        except Gone:
            outcome = outcome or "lost"
        except FilesLeftBehind:
            pass  # a notice says why
        except FAILURES as error:
            if not (outcome is None and (pane.why.exists() or why_ended())):
                pane.say(f"{explain(error).cause}\nIts work stays there until the next sync.")
        if outcome == "0" and not has_files:
            pane.say("The command succeeded, but its files have not reached this machine.")
            return f"exit {LINK_LOST}", True
        if outcome and outcome.isdigit():
            return f"exit {outcome}", True
        if not pane.why.exists():
            link = f"The link to {self._provider.transport.name} ended before the command did."
            pane.say(why_ended() or link)
        return f"exit {LINK_LOST}", outcome is not None

    def _why_ended(self) -> str:
        """Say what became of the environment, if it is known not to run."""
        # An engine calls a container running for a moment after its processes have ended.
        retrying = Retrying(
            retry=retry_if_result(lambda seen: seen.status == "running"),
            wait=wait_fixed(0.1),
            stop=stop_after_delay(_STOP_SECONDS),
        )
        with suppress(RetryError, *FAILURES):
            seen = retrying(self._provider.inspect)
            if seen.status in ("stopped", "missing"):
                return (
                    f"The command was cut off: its environment {seen.why or 'was stopped'}.\n"
                    "It was not run again. Reopen this pane to go on."
                )
        return ""

    def _end_command_of(self, pane: Pane) -> None:
        """End a dead pane's command. If the link stays down, watchdog.sh does it inside."""
        retrying = Retrying(
            retry=retry_if_exception_type(Unreachable),
            wait=wait_exponential(0.5, max=60),
            stop=stop_after_delay(24 * 3600),
            reraise=True,
        )
        with suppress(Gone, FilesLeftBehind, *FAILURES):
            retrying(self._finish, pane.token)
            self._connection.sync(only_for_news=True, for_command=True)

    def _finish(self, token: str) -> None:
        try:
            self._connection.finish(token)
        except FAILURES:
            with suppress(*FAILURES):  # at limits.pids, nothing starts in the container itself
                self._provider.transport.run_beside(_REAP, token)
            self._connection.finish(token)
