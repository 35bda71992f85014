"""`docker exec -i` on the engine's own socket. A `docker` process costs 6 MB while it waits."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from spwn_env.transports.stream import CHUNK, Stream

ANSWER_SECONDS = 8
_HEADER = 8  # of a frame: which output it is, three zeros, and its length
_ERROR_OUTPUT = 2
_UPGRADE = "Connection: Upgrade\r\nUpgrade: tcp\r\n"


class _Created(msgspec.Struct):
    Id: str


class DockerStream(Stream):
    def __init__(self, engine: str, container: str, user: str, command: Sequence[str]) -> None:
        """`engine` is the socket's path. Raises OSError if it does not start the command."""
        attached = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
        wanted = {**attached, "User": user, "Cmd": list(command)}
        with _post(engine, f"/containers/{container}/exec HTTP/1.0", wanted) as link:
            body = b"".join(iter(lambda: link.recv(CHUNK), b""))
        try:
            id = msgspec.json.decode(body, type=_Created).Id
        except msgspec.MsgspecError:
            raise ConnectionAbortedError from None
        self._link = _post(engine, f"/exec/{id}/start HTTP/1.1", {"Tty": False}, _UPGRADE)
        self._link.setblocking(False)
        self.sources, self.sink = [self._link.fileno()], self._link.fileno()
        self._unread = bytearray()

    @property
    def alive(self) -> bool:
        try:
            return bool(self._link.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def read(self, source: int) -> bytes:
        try:
            chunk = self._link.recv(CHUNK)
        except BlockingIOError:
            return b""
        except OSError:
            chunk = b""
        if not chunk:
            self.sources = []
            raise EOFError
        unread, printed = self._unread, []
        unread += chunk
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[4:_HEADER])):
            if unread[0] >= _ERROR_OUTPUT:
                self._complain(bytes(unread[_HEADER:end]))
            else:
                printed.append(unread[_HEADER:end])
            del unread[:end]
        return b"".join(printed)

    def write(self, data: bytes | memoryview) -> int:
        try:
            return self._link.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            raise EOFError from None

    def close(self) -> None:
        self.closed = True
        self._link.close()


def _post(engine: str, request: str, body: object, headers: str = "") -> socket.socket:
    """A connection from which the head of a successful reply has been read, and no more."""
    content = msgspec.json.encode(body)
    headers += f"Host: docker\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    with ExitStack() as unless_successful:
        link = unless_successful.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(ANSWER_SECONDS)
        link.connect(engine)
        link.sendall(f"POST {request}\r\n{headers}\r\n\r\n".encode() + content)
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := link.recv(1)) or len(head) > 1 << 14:
                raise ConnectionResetError
            head += byte
        if head[9:12] not in (b"101", b"200", b"201"):
            raise ConnectionAbortedError
        unless_successful.pop_all()
    return link
