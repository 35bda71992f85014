"""Ways to run a command somewhere else. Everything above them needs only an `sh` there."""

import os
import select
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.util import output

CHUNK = 1 << 18
UPLOAD_SECONDS = 1800
_INSTALL = (
    'set -e; part=$0.$$.part; mkdir -p "${0%/*}"; cat >"$part" || :; '
    '[ "$(wc -c <"$part")" -eq "$1" ] || rm "$part"; chmod 755 "$part"; mv -f "$part" "$0"'
)


class Stream(ABC):
    """The input and output of a command that runs somewhere else.

    Call `read` when `select` finds one of `sources` readable, and `write` likewise.
    """

    sources: list[int]
    sink: int
    link: socket.socket | None = None  # if the stream is nothing but that
    complaints = b""  # the end of its error output
    closed = False

    @property
    @abstractmethod
    def alive(self) -> bool: ...

    @abstractmethod
    def read(self, source: int) -> bytes:
        """Return some output, or none if something else came. Raises EOFError at its end."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> int:
        """Write, and return how much there was room for. Raises EOFError if nobody reads it."""

    @abstractmethod
    def close(self) -> None:
        """End the command's input."""

    def last_words(self) -> bytes:
        """Close it, and return `complaints` with any that were still on their way."""
        deadline = time.monotonic() + 0.2
        while not self.closed and self.sources and (left := deadline - time.monotonic()) > 0:
            for source in select.select(self.sources, [], [], left)[0]:
                with suppress(EOFError):
                    self.read(source)
        self.close()
        return self.complaints

    def _complain(self, text: bytes) -> None:
        self.complaints = (self.complaints + text)[-1000:]


class ProcessStream(Stream):
    """A stream through a program on this machine, such as `ssh`."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], *, apart: bool = False) -> None:
        """`apart`: neither Ctrl-C nor a signal to our process group reaches the program."""
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=env, start_new_session=apart
        )
        assert child.stdin and child.stdout and child.stderr
        self._child, self._in, self._out, self._err = child, child.stdin, child.stdout, child.stderr
        self.sources, self.sink = [self._err.fileno(), self._out.fileno()], self._in.fileno()
        os.set_blocking(self.sink, False)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def read(self, source: int) -> bytes:
        if not (chunk := os.read(source, CHUNK)):
            self.sources.remove(source)
        if source == self._err.fileno():
            self._complain(chunk)
            return b""
        if not chunk:
            raise EOFError
        return chunk

    def write(self, data: bytes | memoryview) -> int:
        try:
            return self._in.write(data) or 0
        except BrokenPipeError:
            raise EOFError from None

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._in.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(0.01)
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self._child.kill()
        self._child.wait()
        self._out.close()
        self._err.close()


class Transport(ABC):
    name: str  # of the far side, as the user knows it: "devbox"
    unset: tuple[str, ...] = ()  # variables that would send `argv` somewhere else

    @abstractmethod
    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        """Return the host command that runs `command` there, with our standard streams.

        A launcher runs it too, with one more word of letters, digits, dots and dashes.
        `command` is ours, never a user's: other text travels over standard input.
        """

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name not in self.unset}

    def open(self, command: Sequence[str]) -> Stream:
        """Start `command` there. `connect` comes first."""
        return ProcessStream(self.argv(command), self.environment())

    def adopt(self, link: socket.socket) -> "Stream | None":
        """Return the stream whose `link` this was in another process."""
        return None

    def login_seconds(self) -> float:
        """Return how long `argv` may spend on logging in."""
        return 0

    def connect(self) -> None:  # noqa: B027
        """Get ready for `argv`, or raise Unreachable."""

    def reset(self) -> None:  # noqa: B027
        """Let the next `connect` start afresh, because the link has gone silent."""

    def disconnect(self) -> None:  # noqa: B027
        """End whatever `connect` left running."""

    def run_beside(self, script: str, *args: str) -> None:  # noqa: B027
        """Run a script that sees the processes there but is not held to their limit, if we can."""

    def unreachable(self, why: str) -> Unreachable:
        return Unreachable(
            f"{self.name} does not answer: {why}", "Try again when it is back. Nothing is lost."
        )

    def install(self, program: Path, target: str) -> None:
        """Copy a large program there. It appears whole, or not at all."""
        with program.open("rb") as content:
            size = str(os.fstat(content.fileno()).st_size)
            copied = subprocess.run(
                self.argv(["sh", "-c", _INSTALL, target, size]),
                stdin=content,
                env=self.environment(),
                capture_output=True,
                timeout=UPLOAD_SECONDS,
            )
        if copied.returncode:
            said = output.harmless(copied.stderr).strip()
            raise SpwnEnvError(
                f"Could not copy {program.name} to {self.name}: {said}",
                "Check the free space there, then try again.",
            )


class LocalTransport(Transport):
    def __init__(self, wrapper: Sequence[str] = (), name: str = "this machine") -> None:
        self._wrapper, self.name = wrapper, name

    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        return [*self._wrapper, *command]
