"""One limit, for all of a user's sessions, on work that can wait.

Each session's commit changes refs that all its siblings see. So they take turns at catching up,
and a file holds the time of the next free turn. Nobody waits for a session that hangs.
"""

import fcntl
import math
import os
import time
from contextlib import suppress

from spwn_env.model.session import Session

_SHARE_OF_A_CORE = 0.1
_LONGEST_QUEUE = 600  # seconds; a longer one means that the clock was set back


class Pace:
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
        """The work is done, in our turn or sooner. A slow link makes it long, but not costly."""
        self.due, self._cost = math.inf, max(0.002, min(seconds, self._cost * 2, 0.5))
