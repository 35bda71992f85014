"""When to look at one end of a sync for changes: when a watcher says so, or else at intervals."""

import select
import time
from collections.abc import Sequence
from contextlib import suppress

from spwn_env.transports import Transport
from spwn_env.transports.stream import Stream

_SOONEST = 0.2  # seconds between looks
_ACTIVE_SECONDS = 20
# The shares of a core that looks may take.
_WHILE_ACTIVE, _WHILE_IDLE = 0.2, 0.012
# Seconds between looks for what a watcher misses, such as another machine's writes over NFS.
_WATCHED_AND_ACTIVE, _WATCHED_AND_IDLE = 15.0, 600.0


class Schedule:
    def __init__(self, laziness: float = 1) -> None:
        """With no watcher, it polls `laziness` times less often."""
        self._laziness = laziness
        self.is_watched = self._rang = False
        self._looked = self._stirred = time.monotonic()
        self._cost = 0.02  # seconds, of a look that finds nothing

    def ring(self) -> None:
        """Something has changed."""
        self._rang = True

    def stir(self) -> None:
        """An edit, a transcript's line, a key or a command: more is likely to follow."""
        self._stirred = time.monotonic()

    def looked(self, cost: float | None = None) -> None:
        self._looked, self._rang = time.monotonic(), False
        if cost is not None:  # a busy machine makes a look slower, never quicker, than it costs
            self._cost = max(0.002, min(cost, self._cost * 1.5))

    def due(self) -> float:
        quickly = max(_SOONEST, self._cost / _WHILE_ACTIVE)
        if self._rang:
            return self._looked + quickly
        is_active = time.monotonic() - self._stirred < _ACTIVE_SECONDS
        if self.is_watched:
            pause = _WATCHED_AND_ACTIVE if is_active else _WATCHED_AND_IDLE
            return self._looked + max(quickly, pause)
        pause = quickly if is_active else max(0.8, self._cost / _WHILE_IDLE)
        return self._looked + min(60, pause * self._laziness)


class FileWatcher(Schedule):
    """For the session's end, which watch.pl watches if it can."""

    _stream: Stream | None = None

    def watch(self, transport: Transport, script: str, folders: Sequence[str]) -> None:
        """Start watch.pl, which that end has at `script`, unless that has been tried."""
        if self._stream is None:
            self._stream = transport.open(["perl", script, *folders])
        if not (self._stream.closed or self.is_watched or self._rang):
            with suppress(EOFError):
                self.is_watched = bool(self._stream.write(b"\n"))

    def stop(self) -> None:
        stream, self._stream, self.is_watched = self._stream, None, False
        if stream:
            stream.close()

    def wait(self, seconds: float, *others: int) -> list[int]:
        """Until it has something to say, or one of `others` can be read. Returns those."""
        stream = self._stream if self.is_watched else None
        sources = [*others, *(stream.sources if stream else ())]
        ready = select.select(sources, [], [], max(0, seconds))[0]
        if stream:
            try:
                if [source for source in ready if source not in others and stream.read(source)]:
                    self.is_watched, self._rang = False, True
            except EOFError:
                self.is_watched = False
                stream.close()
        return [source for source in ready if source in others]
