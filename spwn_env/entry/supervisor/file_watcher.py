"""When to look at one end for changes: when inotify says so, or else at intervals."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from spwn_env.transports import Transport

_SOONEST = 0.2  # seconds between looks
_ACTIVE_SECONDS = 20
# The shares of a core that looks may take.
_WHILE_ACTIVE, _WHILE_IDLE, _WHILE_WATCHED = 0.2, 0.012, 0.002


class FileWatcher:
    def __init__(self, laziness: float = 1) -> None:
        """With no watcher, it polls `laziness` times less often."""
        self._laziness = laziness
        self._watcher: subprocess.Popen[bytes] | None = None
        self._armed = self._rang = False
        self._looked = self._stirred = time.monotonic()
        self._cost = 0.02  # seconds, of a look that finds nothing

    def watch(self, transport: Transport, script: str, folders: Sequence[str]) -> None:
        """Start watch.pl, which that end has at `script`, unless that has been tried."""
        if self._watcher is None:
            self._watcher = subprocess.Popen(
                transport.argv(["perl", script, *folders]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=transport.environment(),
                bufsize=0,
            )
        if self._watcher.stdin and not (self._armed or self._rang):
            with suppress(OSError, ValueError):
                self._armed = bool(self._watcher.stdin.write(b"\n"))

    def stop(self) -> None:
        watcher, self._watcher, self._armed = self._watcher, None, False
        if watcher:
            with watcher:
                watcher.kill()

    @property
    def is_armed(self) -> bool:
        return self._armed

    def fileno(self) -> int:
        assert self._watcher and self._watcher.stdout
        return self._watcher.stdout.fileno()

    def hear(self) -> None:
        """Call it when `fileno` can be read."""
        self._armed, self._rang = False, bool(os.read(self.fileno(), 4096))
        if not self._rang and self._watcher and self._watcher.stdin:
            self._watcher.stdin.close()

    def stir(self) -> None:
        """An edit, a transcript's line, a key or a command: more is likely to follow."""
        self._stirred = time.monotonic()

    def looked(self, cost: float | None = None) -> None:
        self._looked, self._rang = time.monotonic(), False
        if cost is not None:  # a busy machine makes a look slower, never quicker, than it costs
            self._cost = max(0.002, min(cost, self._cost * 1.5))

    def due(self) -> float:
        if self._armed:  # inotify misses a few things, such as another machine's writes over NFS
            return self._looked + min(60, max(15, self._cost / _WHILE_WATCHED))
        quickly = max(_SOONEST, self._cost / _WHILE_ACTIVE)
        if self._rang:
            return self._looked + quickly
        is_active = time.monotonic() - self._stirred < _ACTIVE_SECONDS
        pause = quickly if is_active else max(0.8, self._cost / _WHILE_IDLE)
        return self._looked + min(60, pause * self._laziness)
