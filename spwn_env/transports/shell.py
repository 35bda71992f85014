"""One long-lived `sh` over a transport, so that a request costs a round trip and no more."""

import io
import os
import select
import socket
import time
from collections import deque
from collections.abc import Mapping
from typing import IO, NoReturn

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.scripts import assignments
from spwn_env.transports import CHUNK, ProcessStream, Transport
from spwn_env.util import output

ANSWER_SECONDS = 8  # for a request to be acknowledged
SILENCE_SECONDS = 900  # for one that is being worked on
_LONG_SCRIPT = 16_384  # characters


class ScriptFailed(SpwnEnvError):
    """The link is fine, and what we ran there failed."""

    def __init__(self, name: str, code: int, errors: str) -> None:
        super().__init__(
            f"A command failed on {name}: {errors.strip()[-1000:] or f'exit code {code}'}",
            "Fix that there, then try again.",
        )
        self.code = code


class Reply:
    """The answer to a request that may still be on its way."""

    def __init__(self, shell: "Shell", sink: IO[bytes] | None) -> None:
        self._shell = shell
        self.sink = sink or io.BytesIO()
        self.code: int | None = None
        self.errors = ""

    def wait(self) -> bytes:
        """Return the output, unless it went to a sink. Raises ScriptFailed or Unreachable."""
        while self.code is None:
            self._shell.receive_next()
        if self.code:
            raise ScriptFailed(self._shell.transport.name, self.code, self.errors)
        return self.sink.getvalue() if isinstance(self.sink, io.BytesIO) else b""


class Shell:
    """Scripts run one after another, each under `set -e` in a subshell. Not for several threads."""

    def __init__(
        self,
        transport: Transport,
        env: Mapping[str, str] | None = None,
        *,
        link: socket.socket | None = None,
    ) -> None:
        """`link` is from another process's `hand_over`."""
        transport.connect()
        self.transport = transport
        self._mark = f"<{os.urandom(16).hex()}>".encode()
        self._awaited: deque[Reply] = deque()
        self._heard, self._definitions = bytearray(), b""
        # One on this machine finishes its request though we are killed, and so leaves no git lock.
        self._stream = (
            ProcessStream(transport.argv(["sh"]), env, apart=True)
            if env
            else (link and transport.adopt(link)) or transport.open(["sh"])
        )
        self._write(b"mark='%s'\n%s" % (self._mark, scripts.source("inside/serve.sh").encode()))
        # What comes before the mark is the noise of a login's rc files.
        self._read_to_mark(io.BytesIO(), ANSWER_SECONDS + transport.login_seconds())

    def __enter__(self) -> "Shell":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return not self._stream.closed and self._stream.alive

    def define(self, script: str) -> None:
        """Set functions and variables for every later script."""
        self._definitions += os.fsencode(script) + b"\n"

    def start(self, script: str, *, sink: IO[bytes] | None = None) -> Reply:
        """Send a script without waiting for it, or for those before it."""
        return self._send("run", script, 0, sink)

    def run(self, script: str, input: bytes | IO[bytes] = b"") -> bytes:
        started, name = time.monotonic(), script.split(maxsplit=1)[0]
        if len(script) > _LONG_SCRIPT and not input:
            # sh reads a script byte by byte, in quadratic time, so send a long one as input.
            # With the braces, a script that a lost link cuts short does not run at all.
            script, input = 'eval "$(cat)"', os.fsencode(f"{{ {script}\n}}")
        source = io.BytesIO(input) if isinstance(input, bytes) else input
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        reply = self._send("run", script, size, None)
        # Nothing may follow the input until the reply is here: some `head`s read ahead.
        while chunk := source.read(CHUNK):
            self._write(chunk)
        try:
            return reply.wait()
        finally:
            output.trace(f"{self.transport.name}: {name}", time.monotonic() - started)

    def write(self, path: str, content: bytes) -> None:
        """Replace a file there with a private one, unless the link is cut half-way."""
        self.run(
            f"umask 077; {assignments(path=path, size=str(len(content)))}"
            '[ -d "${path%/*}" ] || mkdir -p "${path%/*}"\n'
            'cat >"$path.part"; [ "$(wc -c <"$path.part")" -eq "$size" ]\n'
            'mv -f "$path.part" "$path"',
            content,
        )

    def hand_over(self) -> socket.socket | None:
        """Return the link, if it is a socket, for another process's Shell: a new exec is slow."""
        if not (self._stream.link and self.alive):
            return None
        self._write(b"leave\n")
        return self._stream.link.dup()

    def close(self) -> None:
        self._stream.close()

    def receive_next(self) -> None:
        if self._stream.closed:
            self._fail("the connection was closed")
        reply = self._awaited.popleft()
        while not self._heard:
            self._exchange(b"", ANSWER_SECONDS)
        del self._heard[0]
        self._read_to_mark(reply.sink, SILENCE_SECONDS)
        verdict = io.BytesIO()
        self._read_to_mark(verdict, SILENCE_SECONDS)
        code, _, errors = verdict.getvalue().partition(b" ")
        reply.code, reply.errors = int(code) if code.isdigit() else 1, output.harmless(errors)

    def _send(self, kind: str, script: str, size: int, sink: IO[bytes] | None) -> Reply:
        if definitions := self._definitions:
            self._definitions = b""
            defined = self._send("define", ":", len(definitions), None)
            self._write(definitions)
            defined.wait()
        text = os.fsencode(script) + b"\n"
        self._write(b"%s %d %d\n%s" % (kind.encode(), text.count(b"\n"), size, text))
        self._awaited.append(Reply(self, sink))
        return self._awaited[-1]

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._exchange(rest, SILENCE_SECONDS) :]

    def _read_to_mark(self, sink: IO[bytes], patience: float) -> None:
        while (end := self._heard.find(self._mark)) < 0:
            certain = max(0, len(self._heard) - len(self._mark))
            self._move(certain, sink)
            self._exchange(b"", patience)
        self._move(end, sink)
        del self._heard[: len(self._mark)]

    def _move(self, count: int, sink: IO[bytes]) -> None:
        try:
            sink.write(self._heard[:count])
        except OSError:
            self.close()  # the rest of this reply would be taken for the next one
            raise
        del self._heard[:count]

    def _exchange(self, data: bytes | memoryview, patience: float) -> int:
        """Read what has come, and write what fits of `data`. Returns how much that was."""
        stream = self._stream
        if stream.closed:
            self._fail("the connection was closed")
        sinks = [stream.sink] if data else []
        readable, writable, _ = select.select(stream.sources, sinks, [], patience)
        if not readable and not writable:
            self.transport.reset()
            self._fail(f"no reply within {patience:.0f} s")
        try:
            for source in readable:
                self._heard += stream.read(source)
            return stream.write(data) if writable else 0
        except EOFError:
            self._fail("the connection was closed")

    def _fail(self, why: str) -> NoReturn:
        raise self.transport.unreachable(output.harmless(self._stream.last_words()).strip() or why)
