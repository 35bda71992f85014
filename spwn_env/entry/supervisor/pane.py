"""The supervisor's end of the two pipes of one launcher; see scripts/host/supervised.sh."""

import os
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

from spwn_env.util import output


class Pane:
    def __init__(self, pipe: Path) -> None:
        self.token = pipe.name
        self.terminal = ""  # the path of its terminal on the host, if it has one
        self.busy_since = time.monotonic()  # of its command; infinite before and after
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
        """The next request, or None once the launcher has ended."""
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

    def last_typed(self) -> float:
        with suppress(OSError):
            return os.stat(self.terminal).st_atime
        return 0

    def close(self) -> None:
        self._reply_pipe.unlink(missing_ok=True)
        self._pipe.unlink(missing_ok=True)
        os.close(self._requests)
        replies, self._replies = self._replies, None
        if replies is not None:
            os.close(replies)
