"""The connection to a synced environment: the sync, and the start and end of each command."""

import math
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from shlex import join, quote
from typing import NamedTuple, TypeVar

from spwn_env import scripts
from spwn_env.errors import FAILURES, SpwnEnvError, Unreachable
from spwn_env.features import secrets
from spwn_env.features.agents.synced import AgentSync
from spwn_env.model import copies
from spwn_env.providers.base import Provider
from spwn_env.transports.shell import Shell
from spwn_env.util import files
from spwn_env.workspaces.base import Gone, Synced, out_of_step
from spwn_env.workspaces.git.history import History, Inside
from spwn_env.workspaces.sync.engine import Sync
from spwn_env.workspaces.sync.peer import Peer

T = TypeVar("T")
# How long commands run on with no word from the host: a night, with the laptop shut.
PATIENCE_MINUTES = 16 * 60
_SCAN_SECONDS = 15
_SHORT_BYTES = 4096  # sh reads a script a byte at a time


class FilesLeftBehind(Exception):
    """A command's sync failed before the session's files had reached the host."""


def compression(provider: Provider) -> int:
    """Choose zlib's level: compressing takes far longer than sending, but for over a network."""
    return 0 if provider.machine.is_local else 1


class _Open(NamedTuple):
    shell: Shell
    files: Sync
    agent_files: AgentSync


class Connection:
    """Threads may share one. It connects when first used, and again when the link has died.

    Its methods raise Unreachable, or Gone when the environment needs repair.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        inspects: bool = False,
        shell: Shell | None = None,
        started: Peer | None = None,
    ) -> None:
        """`inspects`: the caller does not know that the environment is running. `shell` saves
        the first login, and stays the caller's to close. `started` is for the first `Sync`."""
        self._provider, self._session, self._inspects = provider, provider.session, inspects
        self._turn = threading.RLock()
        self._open: _Open | None = None
        self._lent, self._started, self._closing = shell, started, ExitStack()
        self._failure: tuple[float, Exception] | None = None
        self._began = {True: 0.0, False: 0.0}  # the last sync's start, by `only_for_news`
        self._has_files = False  # whether the last sync, even if it failed, brought the files home
        self._scanned = -math.inf
        self.connections = 0
        self.spare_link: socket.socket | None = None  # from `Shell.hand_over`

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def sync(
        self, *, only_for_news: bool = False, for_command: bool = False, may_scan: bool = True
    ) -> Synced:
        """Sync files, then transcripts. Threads that ask at the same time share one sync.

        With `for_command` a failure becomes a notice, and FilesLeftBehind if no files arrived.
        No watcher sees a write through a new hard link. So unless a command waits, the first sync
        scans all files, and later ones do at intervals.
        """
        asked = time.monotonic()
        with self._turn:
            if self._began[only_for_news] > asked:
                return Synced()
            began, self._has_files = time.monotonic(), False
            scan = may_scan and not for_command and began > self._scanned + _SCAN_SECONDS
            self._scanned = began if scan or for_command else self._scanned
            action = partial(self._sync, only_for_news=only_for_news, scan=scan)
            try:
                synced = self._use(action, asked)
            except FAILURES as error:
                if isinstance(error, Unreachable) or not for_command:
                    raise
                self._session.post_notice(out_of_step(error))
                if not self._has_files:
                    raise FilesLeftBehind from error
                return Synced()
            self._began |= {True: began, only_for_news: began}
            return synced

    def reload(self) -> None:
        """Read `copy` again."""
        if link := self._open:
            link.files.extra = copies.synced(self._session.repo, self._session.spec.copy)

    def run(self, script: str) -> bytes:
        return self._use(lambda link: link.shell.run(script))

    def forget_lost_files(self) -> None:
        with files.locked(self._session.connection_lock):
            self._use(lambda link: link.agent_files.forget_lost())

    def stage(self, token: str, cwd: str, size: str, command: Sequence[str]) -> None:
        """Leave a command for enter.sh."""
        session = self._session

        def send(link: _Open) -> None:
            with files.locked(session.connection_lock):
                link.agent_files.send_for(command)
            folder = session.paths.path_of(
                cwd, session.repo.worktree, session.spec.workspace_folder
            )
            values = {secrets.VARIABLE: scripts.exports(secrets.resolve(session))}
            script = scripts.assignments(**values) + join(
                ["set", "--", token, folder, size, *command]
            )
            content = script.encode(errors="surrogateescape")
            stage = join(["stage", token, str(len(content))])
            # On a shared machine `ps` would show secrets, if its sh has no `printf` of its own.
            if len(content) < _SHORT_BYTES and self._provider.machine.is_local:
                escaped = re.sub(rb"[^ -~]|[%'\\]", lambda byte: b"\\%03o" % ord(byte[0]), content)
                link.shell.run(f"{stage} '{escaped.decode()}'")
            else:
                link.shell.run(stage, content)

        self._use(send)

    def finish(self, token: str) -> str:
        """Return the command's exit code, "unstarted" or "lost". One that still runs is ended."""
        return self.run(join(["finish", token])).decode(errors="replace").strip()

    def forget(self, token: str) -> None:
        with self._turn, suppress(Unreachable):
            if self._open:
                self._open.shell.start(join(["forget", token]))

    def retire(self, *, forget_the_past: bool) -> None:
        """End the session's processes and bring its work home. No sync follows but a last one; and
        with no past, that one deletes nothing here, however much a killed `down` has removed."""
        session, paths, reap = self._session, self._session.paths, scripts.source("inside/reap.sh")
        try:
            link, work = self._connect(), quote(paths.work)
        except Unreachable:  # at limits.pids, nothing starts there
            self._provider.transport.run_beside(reap, session.token_prefix)
            link, work = self._connect(), quote(paths.work)
        link.shell.run(join(["sh", "-c", reap, "sh", session.token_prefix]) + " || :")
        if link.shell.run(f"[ ! -d {work} ] || ls -A {work} | head -n 1"):
            link.files.history.save_other_worktrees()
            self._sync(link, only_for_news=True, scan=True, last=True)
            if unread := link.files.unreadable():
                raise SpwnEnvError(f"{unread[0]} cannot be read there.", "Change its mode.")
        doomed = ["store/identity"] * forget_the_past + ["scripts", "run"]
        with files.locked(session.connection_lock):
            link.shell.run(join(["rm", "-rf", *(f"{paths.root}/{name}" for name in doomed)]))

    def _sync(self, link: _Open, *, only_for_news: bool, scan: bool, last: bool = False) -> Synced:
        with files.locked(self._session.connection_lock):
            started = time.monotonic()
            beat, listing = link.shell.start("beat"), link.agent_files.start_listing()
            if not beat.wait() and not last:
                raise Gone
            round_trip = time.monotonic() - started
            captured = link.agent_files.capture(listing)
            try:
                changed = link.files.run(send=not last, only_for_news=only_for_news, scan=scan)
            except SpwnEnvError:
                self._has_files = link.files.has_files
                if self._has_files:  # or spwn would never learn that the turn has ended
                    link.agent_files.publish(captured)
                raise
            self._has_files = True
            link.agent_files.publish(captured)
            if not last:
                link.agent_files.send_logins()
        return Synced(changed or bool(captured), 2 * round_trip)

    def _use(self, action: Callable[[_Open], T], asked: float | None = None) -> T:
        asked = asked or time.monotonic()
        with self._turn:
            if not self._session.record_path.exists():
                raise Gone
            if self._failure and self._failure[0] > asked:
                raise self._failure[1]  # those who queued behind a time-out need not repeat it
            try:
                if self._open:
                    try:
                        return action(self._open)
                    except Unreachable:
                        self._close()
                return action(self._connect())
            except Unreachable as error:
                self._failure = time.monotonic(), error
                raise

    def _connect(self) -> _Open:
        provider, session, paths = self._provider, self._session, self._session.state.sync.paths
        if paths is None or (self._inspects and provider.inspect().status != "running"):
            raise Gone
        if self._inspects:
            secrets.share(provider)
        shell = self._lent or self._closing.enter_context(self._new_shell())
        self._lent = None
        values = {"root": paths.root, "prefix": session.token_prefix}
        values["watchdog"] = scripts.source("inside/watchdog.sh")
        defined = scripts.assignments(**values, patience=str(PATIENCE_MINUTES))
        shell.define(defined + scripts.source("inside/panes.sh"))
        sync = Sync(
            session.repo,
            Peer(shell, f"{paths.root}/store", paths.work, compression(provider)),
            History.of(session, Inside(shell, paths.work, f"{paths.root}/store")),
            folder=session.sync_dir,
            kept=session.kept_dir,
            extra=copies.synced(session.repo, session.spec.copy),
            report=session.post_notice,
            started=self._started,
        )
        self._started = None
        self._closing.callback(sync.close)
        self._open = _Open(shell, sync, AgentSync(session, paths, shell))
        self.connections += 1
        return self._open

    def _new_shell(self) -> Shell:
        link, self.spare_link = self.spare_link, None
        with suppress(Unreachable):  # the environment has been restarted since
            if link:
                return Shell(self._provider.transport, link=link)
        return Shell(self._provider.transport)

    def _close(self) -> None:
        self._open = None
        self._closing.close()
