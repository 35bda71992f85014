"""The panes of a bound session that have outlasted a short command; see scripts/host/lasting.sh."""

import os
import threading
import time
from contextlib import suppress
from typing import NoReturn

from spwn_env.entry.supervisor.duty import Duty
from spwn_env.model.session import Session

_TICK_SECONDS = 2


class LastingPanes(Duty):
    """Each pane's watchdog reads a pipe of ours, so either learns of the other's end. Our ticks
    also spare it a `sleep` process for each of its rounds."""

    def __init__(self, session: Session) -> None:
        self._folder = session.panes_dir
        self._pipes: dict[str, int] = {}
        self._has_come = threading.Event()

    def attend(self, token: str) -> None:
        with suppress(OSError):  # it has ended, or has not lasted yet
            if token not in self._pipes:
                flags = os.O_WRONLY | os.O_NONBLOCK
                self._pipes[token] = os.open(self._folder / f"{token}.ticks", flags)
                self._has_come.set()

    def is_needed(self) -> bool:
        return bool(self._pipes)

    def run(self) -> NoReturn:
        while True:
            if not self._pipes:
                self._has_come.wait()
                self._has_come.clear()
            for token, pipe in list(self._pipes.items()):
                try:
                    os.write(pipe, b"\n")
                except BlockingIOError:
                    pass
                except OSError:
                    (self._folder / f"{token}.ticks").unlink(missing_ok=True)
                    os.close(self._pipes.pop(token))
            time.sleep(_TICK_SECONDS)
