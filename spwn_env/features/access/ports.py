"""Ports that the channel carries: the host's at localhost inside, for `access.ports`, and a URL on
the host for each port that the session listens on.

Browsers keep cookies by name and not by port, so each session has a name of its own under
.localhost, which they resolve by themselves.
"""

import re
import socket
import threading
from contextlib import suppress
from functools import partial

import msgspec

from spwn_env.errors import UsageError
from spwn_env.features.access.channel import Call, CallHandler, Channel, Command, log
from spwn_env.features.access.grant import Grant
from spwn_env.model.session import Session
from spwn_env.util import files

_RANGE = range(25000, 29000)  # above those of declared ports, which a stopped session wants back
_MOST_PORTS = 64
_TRIES = 200
_WAIT_SECONDS = 4


class Ports(Grant):
    def check(self) -> None:
        for port in set(self.spec.access.ports) & set(self.spec.ports):
            raise UsageError(
                f"Port {port} is in both `ports` and `access.ports`.",
                "Keep it in `ports` if its server runs inside, and else in `access.ports`.",
            )

    def listeners(self) -> dict[str, CallHandler]:
        if self.inside.shares_our_loopback:
            return {}
        return {str(port): partial(_connect, port) for port in self.spec.access.ports}

    def briefing(self) -> str:
        ports = ", ".join(map(str, self.spec.access.ports))
        return f"These ports of localhost lead to the user's machine: {ports}."


def _connect(port: int, call: Call) -> None:
    for address in ("127.0.0.1", "::1"):
        try:
            server = socket.create_connection((address, port), timeout=10)
        except OSError:
            continue
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        call.log(f"connected to {port}")
        return call.join(server)
    call.log(f"failed: nothing on this machine listens on {port}.")


def urls_of(session: Session, *, is_supervised: bool) -> dict[str, str]:
    """Return URLs by their port inside. Those that were found end with the supervisor."""
    ports = session.record.host_ports
    with suppress(OSError, msgspec.MsgspecError):
        if is_supervised:
            found = msgspec.json.decode(session.found_ports.read_bytes(), type=dict[str, int])
            ports = found | ports
    return {name: f"http://{session.host_name}:{port}" for name, port in ports.items()}


def listen(port: int) -> socket.socket | None:
    """Listen on the host's loopback alone. Return None if the port is taken."""
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", port), backlog=128)
    return None


class Urls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._listeners: dict[int, socket.socket] = {}
        self._has_changed = threading.Condition()
        self._has_looked = False
        self.forget()

    def update(self, channel: Channel, listed: str) -> None:
        """Give a URL to each port in `listed`, where the session says that it listens."""
        ports = [int(word) for word in re.findall(r"\b[1-9][0-9]{0,4}\b", listed)]
        declared = self._session.record.ports
        wanted = sorted({port for port in ports if str(port) not in declared})[:_MOST_PORTS]
        for port in set(self._listeners) - set(wanted):
            channel.withdraw(self._listeners.pop(port))
        for port in set(wanted) - set(self._listeners):
            first = int(files.digest(self._session.name, str(port)), 16)
            candidates = (_RANGE[(first + step) % len(_RANGE)] for step in range(_TRIES))
            if listener := next(filter(None, map(listen, candidates)), None):
                self._listeners[port] = listener
                url = f"http://{self._session.host_name}:{listener.getsockname()[1]}"
                log(self._session, "urls", f"port {port} is at {url}")
                channel.forward(listener, port, self._check_host)
        found = {port: each.getsockname()[1] for port, each in sorted(self._listeners.items())}
        with suppress(OSError):
            files.write_atomically(self._session.found_ports, msgspec.json.encode(found))
        with self._has_changed:
            self._has_looked = True
            self._has_changed.notify_all()

    def forget(self) -> None:
        """Forget the URLs. The channel has ended, and has closed their listeners."""
        self._listeners.clear()
        self._has_looked = False
        self._session.found_ports.unlink(missing_ok=True)

    def look_up(self, command: Command) -> int:
        """Answer `spwn-env-url [PORT]`."""
        port = command.args[0] if command.args else ""
        if command.args[1:] or not re.fullmatch(r"(\S+:)?[0-9]+|", port):
            command.write_error(b"Usage: spwn-env-url [PORT]\n")
            return 2
        with self._has_changed:
            self._has_changed.wait_for(
                lambda: port in self._all() if port else self._has_looked, _WAIT_SECONDS
            )
        urls = self._all()
        if port and port not in urls:
            command.write_error(f"spwn-env: Nothing here listens on port {port}.\n".encode())
            return 1
        lines = [urls[port]] if port else [f"{name} {url}" for name, url in urls.items()]
        command.write("".join(f"{line}\n" for line in lines).encode())
        return 0

    def _all(self) -> dict[str, str]:
        return urls_of(self._session, is_supervised=True)

    def _check_host(self, start: bytes) -> bytes | None:
        """Return a refusal for an HTTP request under another name: it would bring that name's
        cookies, or come from a web page whose DNS leads here. Other protocols pass."""
        if not re.match(rb"[A-Z]+ /", start):
            return None
        own = re.escape(self._session.host_name.encode())
        names = rb"([\w-]+\.)*%s|localhost|127\.0\.0\.1" % own
        head, is_whole, _ = start.partition(b"\r\n\r\n")
        if host := re.search(rb"(?i)\r\nhost: *([^\r]*)\r\n", head + b"\r\n"):
            if re.fullmatch(rb"(?i)(%s)\.?(:\d+)?" % names, host[1]):
                return None
        elif is_whole:
            return None
        text = f"This port belongs to {self._session.host_name}.\n"
        status = "HTTP/1.1 421 Misdirected Request\r\nConnection: close"
        return f"{status}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
