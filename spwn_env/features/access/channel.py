"""Many streams over one exec. The other end is scripts/inside/channel.pl.

A frame is a kind, a stream's number, a length, and that many bytes. Either side may send WINDOW
bytes of a stream ahead of the other's MORE, so a slow reader holds up no other stream. The session
can replace its end with anything, so every size and count has a limit here.
"""

import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from spwn_env.transports.stream import CHUNK, Stream

SETUP, READY, OPEN, DATA, MORE, END, CLOSE, PING, FOUND, TAKEN, STRANGER = range(11)
HEADER = struct.Struct("!BII")
WINDOW = 1 << 19
MOST_STREAMS = 256  # that either side has opened
_LONGEST_NOTE = 4096
_FULL = 1 << 20  # with this much on its way in, we read no more from our sockets
_FLOODED = 4 << 20
_PING_SECONDS, _SILENCE_SECONDS = 10, 30


class Broken(Exception):
    """The link has ended, or the other end does not keep to the protocol."""


class Flow:
    """One stream, and the socket here that it is joined to."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.socket: socket.socket | None = None
        # Sees the first bytes from the socket. If it returns a reply, that ends the stream.
        self.screen: Callable[[bytes], bytes | None] | None = None
        self.unsent = bytearray()
        self.room_there = self.room_here = WINDOW
        self.delivered = 0  # since our last MORE
        self.has_ended_there = self.is_closed_there = False
        self.has_ended_here = self.is_deaf = False


class Channel:
    """One thread calls `run`, and gets the callbacks. Any thread may call the other methods."""

    def __init__(
        self,
        link: Stream,
        on_open: Callable[["Channel", Flow, str], None],
        on_note: Callable[["Channel", int, str], None],
    ) -> None:
        self._link, self._on_open, self._on_note = link, on_open, on_note
        self._flows: dict[int, Flow] = {}
        self._listeners: dict[socket.socket, Callable[[socket.socket], None]] = {}
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._last_number = 0  # ours are even
        self._theirs = 0  # how many of the open streams the session has opened
        self._errands: deque[Callable[[], None]] = deque()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._heard = self._pinged = time.monotonic()

    def run(self, script: str, setup: Sequence[str], patience: float = 0) -> NoReturn:
        """`link` leads to a `perl -`, which may take `patience` more to log in. Raises Broken."""
        try:
            self._start(script, self._heard + _SILENCE_SECONDS + patience)
            self._send(SETUP, 0, os.fsencode("\0".join(setup)))
            self._read_frames()
            while True:
                self._turn()
        except EOFError:
            raise Broken("it has ended") from None
        finally:
            self._bell.close()
            self._run_errands()
            for each in (self._alarm, *self._listeners, *(f.socket for f in self._flows.values())):
                if each:
                    each.close()

    def join(self, flow: Flow, own: socket.socket | None) -> None:
        """Relay between a stream and a socket, which becomes ours. None ends the stream."""

        def errand() -> None:
            if own and flow.number in self._flows:
                own.setblocking(False)
                flow.socket = own
                self._deliver(flow)
            elif own:
                own.close()
            else:
                self._close(flow)

        if not self._ask(errand) and own:
            own.close()

    def forward(
        self,
        listener: socket.socket,
        port: int,
        screen: Callable[[bytes], bytes | None] | None = None,
    ) -> None:
        """Lead each connection to a port inside, until `withdraw`. The listener becomes ours."""

        def welcome(client: socket.socket) -> None:
            if len(self._flows) - self._theirs >= MOST_STREAMS:
                return client.close()
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._last_number += 2
            flow = self._flows[self._last_number] = Flow(self._last_number)
            flow.socket, flow.screen = client, screen
            self._send(OPEN, flow.number, b"%d" % port)

        listener.setblocking(False)
        if not self._ask(lambda: self._listeners.update({listener: welcome})):
            listener.close()

    def withdraw(self, listener: socket.socket) -> None:
        def errand() -> None:
            self._listeners.pop(listener, None)
            listener.close()

        self._ask(errand)

    def _ask(self, errand: Callable[[], None]) -> bool:
        """False if the channel has ended."""
        self._errands.append(errand)
        try:
            self._bell.send(b".")
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def _run_errands(self) -> None:
        while self._errands:
            with suppress(OSError):
                self._errands.popleft()()

    def _start(self, script: str, deadline: float) -> None:
        """Perl reads ahead, so no frame may follow the script until it runs."""
        link, mark = self._link, os.urandom(16).hex()
        self._outgoing += f"$| = 1; print '{mark}';\n{script}\n__END__\n".encode()
        while (found := self._incoming.find(mark.encode())) < 0:
            del self._incoming[: -len(mark)]  # the noise of a login's rc files
            if (left := deadline - time.monotonic()) <= 0:
                raise Broken("it did not start")
            ready = _wait(link.sources, [link.sink] if self._outgoing else [], left)
            self._exchange(*ready)
        del self._incoming[: found + len(mark)]

    def _turn(self) -> None:
        link = self._link
        self._flush()
        joined = {flow.socket.fileno(): flow for flow in self._flows.values() if flow.socket}
        listeners = {each.fileno(): each for each in self._listeners}
        sources = [*link.sources, self._alarm.fileno()]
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
        if self._alarm.fileno() in readable:
            self._alarm.recv(4096)
            self._run_errands()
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
            if size > (WINDOW if kind == DATA else _LONGEST_NOTE):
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
            elif kind in (READY, FOUND, TAKEN, STRANGER):
                self._on_note(self, kind, content.decode(errors="replace"))
            elif kind != PING:
                raise Broken("it sent a frame of no known kind")
        if len(self._outgoing) > _FLOODED:
            raise Broken("it does not read")

    def _open(self, number: int, door: str) -> None:
        if number % 2 == 0 or number in self._flows:
            raise Broken("it opened a stream under a wrong number")
        if self._theirs >= MOST_STREAMS:
            return self._send(CLOSE, number)
        flow = self._flows[number] = Flow(number)
        self._theirs += 1
        self._on_open(self, flow, door)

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
        if not (own := flow.socket):
            return
        try:
            count = own.send(flow.unsent) if flow.unsent else 0
            del flow.unsent[:count]
            flow.delivered += count
            if flow.has_ended_there and not flow.unsent:
                with suppress(OSError):
                    own.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError:  # what it said before it left may still be unread
            flow.is_deaf = True
            flow.unsent.clear()
        if flow.delivered >= WINDOW // 4:
            self._send(MORE, flow.number, flow.delivered.to_bytes(4))
            flow.room_here += flow.delivered
            flow.delivered = 0
        self._close_if_done(flow)

    def _collect(self, flow: Flow) -> None:
        if not (own := flow.socket):
            return
        try:
            chunk = own.recv(min(flow.room_there, CHUNK))
            screen, flow.screen = flow.screen, None
            if screen and (reply := screen(chunk)):
                own.send(reply)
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
        is_over = flow.has_ended_here and (flow.has_ended_there or flow.is_deaf)
        if (is_over or flow.is_closed_there) and not flow.unsent:
            self._close(flow)

    def _close(self, flow: Flow) -> None:
        if self._flows.get(flow.number) is flow:
            del self._flows[flow.number]
            self._theirs -= flow.number % 2
            self._send(CLOSE, flow.number)
        if own := flow.socket:
            flow.socket = None
            own.close()


def _is_worth_reading(flow: Flow) -> bool:
    return flow.room_there > 0 and not (flow.has_ended_here or flow.is_closed_there)


def _wait(sources: list[int], sinks: list[int], seconds: float) -> tuple[set[int], set[int]]:
    """As `select`, which cannot take a descriptor above 1023."""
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
