"""The channel: many streams over one exec. The other end is scripts/inside/channel.pl.

A grant's handler is given a stream as a Call, or as the Command of a stub that was run inside.

A frame is a kind, a stream's number, a length, and that many bytes. Either side may send WINDOW
bytes of a stream ahead of the other's MORE, so a slow reader holds up no other stream. The session
can replace its end with anything, so every size and count has a limit here.
"""

import io
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from spwn_env import transports
from spwn_env.model.session import Session
from spwn_env.util import output

SETUP, READY, OPEN, DATA, MORE, END, CLOSE, PING, FOUND, TAKEN, OTHER_USER = range(11)
HEADER = struct.Struct("!BII")
WINDOW = 1 << 19
MOST_STREAMS = 256  # that either side has opened
_LONGEST_EVENT = 4096
_FULL = 1 << 20  # with this much on its way in, we read no more from our sockets
_FLOODED = 4 << 20
_PING_SECONDS, _SILENCE_SECONDS = 10, 30
# Between scripts/inside/call.pl and us, a message is a kind, a length, and that many bytes.
_MESSAGE_HEADER = struct.Struct("!BI")
_INPUT, _OUTPUT, _ERROR, _EXIT, _ARGUMENTS = range(5)
_LONGEST_MESSAGE = 1 << 20
_LONGEST_LINE = 500
CHUNK = 1 << 16


class Broken(Exception):
    """The link has ended, or the other end does not keep to the protocol."""


class Flow:
    """One stream, and the socket here that it is joined to."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.socket: socket.socket | None = None
        self.request: Sequence[str] = ()  # the listener's name, or else a command and its arguments
        # Sees the first bytes from the socket. If it returns a reply, that ends the stream.
        self.check: Callable[[bytes], bytes | None] | None = None
        self.unsent = bytearray()
        self.room_there = self.room_here = WINDOW
        self.delivered = 0  # since our last MORE
        self.has_ended_there = self.is_closed_there = False
        self.has_ended_here = self.is_write_closed = False


class Channel:
    """One thread calls `run`, and gets the callbacks. Any thread may call the other methods."""

    def __init__(
        self,
        link: transports.Stream,
        on_open: Callable[["Channel", Flow, str], None],
        on_event: Callable[["Channel", int, str], None],
    ) -> None:
        self._link, self._on_open, self._on_event = link, on_open, on_event
        self._flows: dict[int, Flow] = {}
        self._listeners: dict[socket.socket, Callable[[socket.socket], None]] = {}
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._last_number = 0  # ours are even
        self._theirs = 0  # how many of the open streams the session has opened
        self._tasks: deque[Callable[[], None]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._heard = self._pinged = time.monotonic()

    def run(self, script: str, setup: Sequence[str], login_seconds: float = 0) -> NoReturn:
        """Start `script` in the link's `perl -`, and relay until Broken is raised."""
        try:
            self._start(script, self._heard + _SILENCE_SECONDS + login_seconds)
            self._send(SETUP, 0, os.fsencode("\0".join(setup)))
            self._read_frames()
            while True:
                self._step()
        except EOFError:
            raise Broken("it has ended") from None
        finally:
            self._wake_writer.close()
            self._run_tasks()
            joined = (flow.socket for flow in self._flows.values() if flow.socket)
            for each in (self._wake_reader, *self._listeners, *joined):
                each.close()

    def join(self, flow: Flow, peer: socket.socket | None) -> None:
        """Relay between a stream and a socket, which we then own. None ends the stream."""

        def task() -> None:
            if peer and flow.number in self._flows:
                peer.setblocking(False)
                flow.socket = peer
                self._deliver(flow)
            elif peer:
                peer.close()
            else:
                self._close(flow)

        if not self._schedule(task) and peer:
            peer.close()

    def forward(
        self,
        listener: socket.socket,
        port: int,
        check: Callable[[bytes], bytes | None] | None = None,
    ) -> None:
        """Lead each connection to a port inside, until `withdraw`. We then own the listener."""

        def accept(client: socket.socket) -> None:
            if len(self._flows) - self._theirs >= MOST_STREAMS:
                return client.close()
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._last_number += 2
            flow = self._flows[self._last_number] = Flow(self._last_number)
            flow.socket, flow.check = client, check
            self._send(OPEN, flow.number, b"%d" % port)

        listener.setblocking(False)
        if not self._schedule(lambda: self._listeners.update({listener: accept})):
            listener.close()

    def withdraw(self, listener: socket.socket) -> None:
        def task() -> None:
            self._listeners.pop(listener, None)
            listener.close()

        self._schedule(task)

    def set_up(self, setup: Sequence[str]) -> None:
        """Give the other end a new list of listeners. Open streams go on."""
        self._schedule(lambda: self._send(SETUP, 0, os.fsencode("\0".join(setup))))

    def end_streams(self, is_revoked: Callable[[Flow], bool]) -> None:
        def task() -> None:
            for flow in list(filter(is_revoked, self._flows.values())):
                self._close(flow)

        self._schedule(task)

    def _schedule(self, task: Callable[[], None]) -> bool:
        """Have the channel's thread run `task`. Return False if the channel has ended."""
        self._tasks.append(task)
        try:
            self._wake_writer.send(b".")
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def _run_tasks(self) -> None:
        while self._tasks:
            with suppress(OSError):
                self._tasks.popleft()()

    def _start(self, script: str, deadline: float) -> None:
        """Send the script and wait until it runs: Perl reads ahead, and would swallow a frame."""
        link, mark = self._link, os.urandom(16).hex()
        self._outgoing += f"$| = 1; print '{mark}';\n{script}\n__END__\n".encode()
        while (found := self._incoming.find(mark.encode())) < 0:
            del self._incoming[: -len(mark)]  # the noise of a login's rc files
            if (left := deadline - time.monotonic()) <= 0:
                raise Broken("it did not start")
            ready = _wait(link.sources, [link.sink] if self._outgoing else [], left)
            self._exchange(*ready)
        del self._incoming[: found + len(mark)]

    def _step(self) -> None:
        link = self._link
        self._flush()
        joined = {flow.socket.fileno(): flow for flow in self._flows.values() if flow.socket}
        listeners = {each.fileno(): each for each in self._listeners}
        sources = [*link.sources, self._wake_reader.fileno()]
        if len(self._outgoing) < _FULL:
            sources += listeners
            sources += (n for n, flow in joined.items() if _is_worth_reading(flow))
        sinks = [n for n, flow in joined.items() if flow.unsent]
        sinks += [link.sink] if self._outgoing else []
        readable, writable = _wait(sources, sinks, _PING_SECONDS)
        for number, flow in joined.items():
            if number in writable:
                self._deliver(flow)
            if number in readable and len(self._outgoing) < _FULL:
                self._collect(flow)
        for number in readable.intersection(listeners):
            with suppress(OSError):
                self._listeners[listeners[number]](listeners[number].accept()[0])
        self._exchange(readable, writable)
        self._read_frames()
        if self._wake_reader.fileno() in readable:
            self._wake_reader.recv(4096)
            self._run_tasks()
        if (now := time.monotonic()) > self._heard + _SILENCE_SECONDS:
            raise Broken("it has gone silent")
        if now >= self._pinged + _PING_SECONDS:
            self._pinged = now
            self._send(PING, 0)

    def _exchange(self, readable: set[int], writable: set[int]) -> None:
        for source in readable.intersection(self._link.sources):
            if chunk := self._link.read(source):
                self._incoming += chunk
                self._heard = time.monotonic()
        if self._link.sink in writable:
            self._flush()

    def _flush(self) -> None:
        if self._outgoing:
            with memoryview(self._outgoing) as view:
                count = self._link.write(view)
            del self._outgoing[:count]

    def _send(self, kind: int, number: int, content: bytes = b"") -> None:
        self._outgoing += HEADER.pack(kind, number, len(content))
        self._outgoing += content

    def _read_frames(self) -> None:
        incoming = self._incoming
        while len(incoming) >= HEADER.size:
            kind, number, size = HEADER.unpack_from(incoming)
            if size > (WINDOW if kind == DATA else _LONGEST_EVENT):
                raise Broken("it sent a frame that is too long")
            if len(incoming) < (end := HEADER.size + size):
                break
            content = incoming[HEADER.size : end]
            del incoming[:end]
            if kind == OPEN:
                self._open(number, content.decode(errors="replace"))
            elif kind in (DATA, MORE, END, CLOSE):
                if flow := self._flows.get(number):
                    self._advance(flow, kind, content)
            elif kind in (READY, FOUND, TAKEN, OTHER_USER):
                self._on_event(self, kind, content.decode(errors="replace"))
            elif kind != PING:
                raise Broken("it sent a frame of no known kind")
        if len(self._outgoing) > _FLOODED:
            raise Broken("it does not read")

    def _open(self, number: int, listener_name: str) -> None:
        if number % 2 == 0 or number in self._flows:
            raise Broken("it opened a stream under a wrong number")
        if self._theirs >= MOST_STREAMS:
            return self._send(CLOSE, number)
        flow = self._flows[number] = Flow(number)
        self._theirs += 1
        self._on_open(self, flow, listener_name)

    def _advance(self, flow: Flow, kind: int, content: bytearray) -> None:
        if kind == MORE:
            flow.room_there = min(WINDOW, flow.room_there + int.from_bytes(content))
            return
        if kind == DATA:
            flow.room_here -= len(content)
            if flow.room_here < 0:
                raise Broken("it sent more than there was room for")
            flow.unsent += content
        else:
            flow.has_ended_there = True
            flow.is_closed_there |= kind == CLOSE
        self._deliver(flow)

    def _deliver(self, flow: Flow) -> None:
        if not (peer := flow.socket):
            return
        try:
            count = peer.send(flow.unsent) if flow.unsent else 0
            del flow.unsent[:count]
            flow.delivered += count
            if flow.has_ended_there and not flow.unsent:
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError:  # what the peer sent before it closed may still be unread
            flow.is_write_closed = True
            flow.unsent.clear()
        if flow.delivered >= WINDOW // 4:
            self._send(MORE, flow.number, flow.delivered.to_bytes(4))
            flow.room_here += flow.delivered
            flow.delivered = 0
        self._close_if_done(flow)

    def _collect(self, flow: Flow) -> None:
        if not (peer := flow.socket):
            return
        try:
            chunk = peer.recv(min(flow.room_there, transports.CHUNK))
            check, flow.check = flow.check, None
            if check and (reply := check(chunk)):
                peer.send(reply)
                return self._close(flow)
        except BlockingIOError:
            return
        except OSError:
            return self._close(flow)
        flow.room_there -= len(chunk)
        flow.has_ended_here = not chunk
        self._send(DATA if chunk else END, flow.number, chunk)
        self._close_if_done(flow)

    def _close_if_done(self, flow: Flow) -> None:
        is_over = flow.has_ended_here and (flow.has_ended_there or flow.is_write_closed)
        if (is_over or flow.is_closed_there) and not flow.unsent:
            self._close(flow)

    def _close(self, flow: Flow) -> None:
        if self._flows.get(flow.number) is flow:
            del self._flows[flow.number]
            self._theirs -= flow.number % 2
            self._send(CLOSE, flow.number)
        if peer := flow.socket:
            flow.socket = None
            peer.close()


def _is_worth_reading(flow: Flow) -> bool:
    return flow.room_there > 0 and not (flow.has_ended_here or flow.is_closed_there)


def _wait(sources: list[int], sinks: list[int], seconds: float) -> tuple[set[int], set[int]]:
    """Wait as `select` does, which itself cannot take a descriptor above 1023."""
    wanted = dict.fromkeys(sources, select.POLLIN)
    for sink in sinks:
        wanted[sink] = wanted.get(sink, 0) | select.POLLOUT
    poll = select.poll()
    for number, events in wanted.items():
        poll.register(number, events)
    found = poll.poll(seconds * 1000)
    return (
        {n for n, events in found if events & ~select.POLLOUT and wanted[n] & select.POLLIN},
        {n for n, events in found if events & ~select.POLLIN and wanted[n] & select.POLLOUT},
    )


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
            self.call.stream.sendall(_MESSAGE_HEADER.pack(kind, len(content)) + content)

    def _receive(self) -> tuple[int, bytes]:
        kind, size = _MESSAGE_HEADER.unpack(self._read_exactly(_MESSAGE_HEADER.size))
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
