"""A second address for the lab's engine, which a test can take away, or make answer badly."""

import socket
import threading
import time
from contextlib import suppress
from functools import partial

from tests.support import lab


def http(status, body=b""):
    return b"HTTP/1.0 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


class Relay:
    def __init__(self, user, name="relay"):
        self.path = user.root / f"{name}.sock"
        self.endpoint = f"unix://{self.path}"
        self.connections = 0
        self.busy_until = 0  # by time.monotonic(): till then, only pings are passed on
        self.answer = (
            None  # given a request's first line: the bytes to reply, or None to pass it on
        )
        self._engine = lab.endpoint().removeprefix("unix://")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self._listener.listen(64)
        threading.Thread(target=self._accept, daemon=True).start()
        user.closers.append(self._close)

    def unplug(self):
        self.path.rename(self.path.with_suffix(".away"))

    def plug_in(self):
        self.path.with_suffix(".away").rename(self.path)

    def _close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._join, args=[client], daemon=True).start()

    def _join(self, client):
        with client, socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self._engine)
            screen = partial(self._screen, client)
            sending = threading.Thread(target=_pour, args=[client, engine, screen], daemon=True)
            sending.start()
            _pour(engine, client)
            sending.join()

    def _screen(self, client, request):
        line = request.partition(b"\r\n")[0].decode(errors="replace")
        if self.answer and " HTTP/1." in line and (reply := self.answer(line)) is not None:
            client.sendall(reply)
            raise ConnectionAbortedError
        if b"/_ping" not in request:
            time.sleep(max(0, self.busy_until - time.monotonic()))


def _pour(source, sink, before=None):
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            if before:
                before(chunk)
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
