"""The supervisor's link, shared by its threads, and made again when it has died."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from spwn_env.errors import FAILURES, Unreachable, explain
from spwn_env.providers.synced import SyncedProvider
from spwn_env.transports.shell import Shell
from spwn_env.workspaces.sync import notices
from spwn_env.workspaces.sync.connection import Gone, Link

T = TypeVar("T")


class FilesLeftBehind(Exception):
    """A command's sync failed before the session's files had reached the host."""


class Line:
    def __init__(self, provider: SyncedProvider) -> None:
        self._provider, self._session = provider, provider.session
        self._turn = threading.RLock()
        self._link: Link | None = None
        self._failure: tuple[float, Exception] | None = None
        self._complaint = ""
        self._began = {True: 0.0, False: 0.0}  # the last sync's start, by `only_for_news`
        self.connections = 0
        self.last_cost: float | None = None  # of the last sync if it found nothing, less the wire

    def use(self, action: Callable[[Link], T], asked: float | None = None) -> T:
        """Raises Unreachable, or Gone when the environment needs repair."""
        asked = asked or time.monotonic()
        with self._turn:
            if not self._session.record_path.exists():
                raise Gone
            if self._failure and self._failure[0] > asked:
                raise self._failure[1]  # those who queued behind a time-out need not repeat it
            try:
                if self._link:
                    try:
                        return action(self._link)
                    except Unreachable:
                        self._link.close()
                        self._link = None
                if self._provider.inspect_machine().status != "running":
                    raise Gone
                self._link = Link(self._session, Shell(self._provider.transport))
                self.connections += 1
                self._provider.share_values(self._link.shell)  # a reboot here forgets them
                return action(self._link)
            except Unreachable as error:
                self._failure = time.monotonic(), error
                raise

    def if_connected(self, action: Callable[[Link], object]) -> None:
        with self._turn, suppress(Unreachable):
            if self._link:
                action(self._link)

    def sync(self, *, only_for_news: bool = False, for_command: bool = False) -> bool:
        """Returns whether anything had changed. Callers that come together share one sync.

        A failure becomes a notice. Only `for_command` can it also raise FilesLeftBehind.
        """
        asked = time.monotonic()
        with self._turn:
            if self._began[only_for_news] > asked:
                return False
            began, self.last_cost = time.monotonic(), None
            try:
                changed = self.use(lambda link: link.sync(only_for_news=only_for_news), asked)
            except Unreachable:
                raise
            except FAILURES as error:
                # Commands still run: repair this may take a shell there.
                complaint = f"The files are out of step. {explain(error)}"
                if for_command or complaint != self._complaint:
                    notices.post(self._session, complaint)
                self._complaint = complaint
                if for_command and not (self._link and self._link.has_files):
                    raise FilesLeftBehind from error
                return False
            self._complaint = ""
            self._began |= {True: began, only_for_news: began}
            if self._link and not changed:
                self.last_cost = time.monotonic() - began - 2 * self._link.round_trip
            return changed
