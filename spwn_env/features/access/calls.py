"""What a grant's handler is given: a connection from inside, or a stub's arguments and streams."""

import io
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from spwn_env.features.access.channel import Channel, Flow
from spwn_env.model.session import Session
from spwn_env.util import output

# Between scripts/inside/call.pl and us, a message is a kind, a length, and that many bytes.
_HEADER = struct.Struct("!BI")
_INPUT, _OUTPUT, _ERROR, _EXIT, _ARGUMENTS = range(5)
_LONGEST_MESSAGE = 1 << 20
_LONGEST_LINE = 500
CHUNK = 1 << 16


def log(session: Session, key: str, text: str) -> None:
    """Add a line to the access log, which `spwn-env logs` shows."""
    line = " ".join(output.harmless(text).split())[:_LONGEST_LINE]
    with suppress(OSError):
        output.log(session.access_log, f"{time.strftime('%F %T')} {key}: {line}\n".encode())


def scratch(session: Session) -> Path:
    """Return the folder for handlers' large files. A new supervisor empties it."""
    return session.supervisor_dir / "scratch"


class Call:
    """One connection from inside."""

    def __init__(self, session: Session, key: str, channel: Channel, flow: Flow) -> None:
        self.session, self.key, self.channel, self.flow = session, key, channel, flow
        self._is_joined = False
        self._stream: socket.socket | None = None

    @property
    def stream(self) -> socket.socket:
        if not self._stream:
            self._stream, far = socket.socketpair()
            self.join(far)
        return self._stream

    def join(self, peer: socket.socket) -> None:
        """Relay the call to a connected socket, in place of using `stream`."""
        self._is_joined = True
        self.channel.join(self.flow, peer)

    def log(self, text: str) -> None:
        log(self.session, self.key, text)

    def refuse(self, why: str) -> None:
        self.log(f"refused: {why}")

    def close(self) -> None:
        if self._stream:
            with suppress(OSError):
                self._stream.shutdown(socket.SHUT_RDWR)  # a thread may still be reading it
            self._stream.close()
        elif not self._is_joined:
            self.channel.join(self.flow, None)


class Command:
    """One run of a stub. With no `name`, it only asks whether the channel works."""

    def __init__(self, call: Call) -> None:
        self.call, self.log = call, call.log
        self._writing = threading.Lock()
        kind, content = self._receive()
        words = [os.fsdecode(word) for word in content.split(b"\0")]
        if kind != _ARGUMENTS or len(words) < 2:
            raise ConnectionAbortedError
        self.cwd, self.name, *self.args = words
        self.stdin = io.BufferedReader(_Input(self))

    def write(self, data: bytes) -> None:
        self._send(_OUTPUT, data)

    def write_error(self, data: bytes) -> None:
        self._send(_ERROR, data)

    def exit(self, code: int) -> None:
        self._send(_EXIT, b"%d" % code)

    def run(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str | Path,
        stdin: Iterator[bytes] | None = None,
        on_error: Callable[[bytes], None] | None = None,
    ) -> int:
        """Run a program here with the stub's streams, and end it if the stub goes away.

        `stdin` may be what to give it in place of the stub's input, and `on_error` takes its error
        output. It stays in the supervisor's process group, which ends with the supervisor.
        """
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, bufsize=0
        )
        threading.Thread(target=self._feed, args=[child, stdin]).start()
        errors = threading.Thread(target=_copy, args=[child.stderr, on_error or self.write_error])
        errors.start()
        assert child.stdout
        _copy(child.stdout, self.write)
        code = child.wait()
        errors.join(2)  # what it left running, such as an SSH master, may hold the pipe
        return code if code >= 0 else 128 - code

    def _feed(self, child: subprocess.Popen[bytes], stdin: Iterator[bytes] | None) -> None:
        assert child.stdin
        with suppress(OSError), io.BufferedWriter(child.stdin) as sink:
            for chunk in stdin or iter(lambda: self.stdin.read1(CHUNK), b""):
                sink.write(chunk)
                sink.flush()
        with suppress(OSError):
            while True:
                self._receive()
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(number)

    def _send(self, kind: int, content: bytes) -> None:
        with self._writing:
            self.call.stream.sendall(_HEADER.pack(kind, len(content)) + content)

    def _receive(self) -> tuple[int, bytes]:
        kind, size = _HEADER.unpack(self._read_exactly(_HEADER.size))
        if size > _LONGEST_MESSAGE:
            raise ConnectionAbortedError
        return kind, self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            if not (chunk := self.call.stream.recv(size - len(content))):
                raise ConnectionAbortedError
            content += chunk
        return content


CallHandler = Callable[[Call], None]
CommandHandler = Callable[[Command], int]  # returns the exit code


def _copy(source: IO[bytes], sink: Callable[[bytes], None]) -> None:
    with suppress(OSError), source:
        while chunk := source.read(CHUNK):
            sink(chunk)


class _Input(io.RawIOBase):
    """A stub's input. The stub reads none until we ask, since it may be a terminal or a script."""

    def __init__(self, command: Command) -> None:
        self._command, self._unread = command, memoryview(b"")
        self._has_asked = self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._has_asked:
            self._has_asked = True
            self._command._send(_INPUT, b"")
        if not (self._unread or self._has_ended):
            self._unread = memoryview(self._command._receive()[1])
            self._has_ended = not self._unread
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count
