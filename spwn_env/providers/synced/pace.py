"""How often the keeper looks for changes. With only `sh` and `git` there, it has to poll."""

import time

_ACTIVE_SECONDS = 20
_IDLE_SHARE = 0.012  # of a core
_ACTIVE_SHARE = 0.2


class Pace:
    """Quick while anything happens: an edit, a transcript's line, a key, a command's start."""

    QUICK = 0.25

    def __init__(self) -> None:
        self._stirred = time.monotonic()
        self._cost = 0.005  # seconds, of a look that finds nothing
        self._failures = 0

    def stir(self) -> None:
        self._stirred = time.monotonic()

    def after_look(self, cost: float | None) -> float:
        """How long to wait. A busy machine makes a look slower, never quicker, than it costs."""
        if cost is not None:
            self._cost = max(0.002, min(cost, self._cost * 1.5))
        return self._pause()

    def between_looks_at_the_host(self) -> float:
        """Its files change seldom, and every command starts with a look at them."""
        return self._pause() * (3 if self._is_active() else 5)

    def reached(self) -> None:
        self._failures = 0

    def after_failure(self) -> float:
        self._failures += 1
        return float(min(15, self._failures))

    def _pause(self) -> float:
        if self._is_active():
            return max(self.QUICK, self._cost / _ACTIVE_SHARE)
        return max(0.8, self._cost / _IDLE_SHARE)

    def _is_active(self) -> bool:
        return time.monotonic() - self._stirred < _ACTIVE_SECONDS
