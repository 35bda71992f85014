"""HTTP for the grants that add a key to a request: reading one from inside, and sending it on."""

import http.client
import json
import re
import select
import socket
import threading
import time
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import SplitResult, unquote, urlsplit

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.channel import CHUNK, Call
from spwn_env.features.access.grant import Refused
from spwn_env.features.agents import is_loopback
from spwn_env.util import tls

_SECONDS = 900  # a model may think for long before its first word
_IDLE_SECONDS = 30  # a router may have forgotten an older connection, and would not say so
_HOP_BY_HOP = (
    *("connection", "keep-alive", "transfer-encoding", "content-length", "te", "trailer"),
    *("upgrade", "host", "expect", "proxy-authorization", "proxy-connection"),
)


def serve(call: Call, answer: "Callable[[Exchange], None]") -> None:
    """Give each request of the connection to `answer`, which may raise Refused."""
    with suppress(ConnectionError):
        Exchange(call, answer)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, call: Call, answer: "Callable[[Exchange], None]") -> None:
        self.call, self._answer = call, answer
        self._upstream: http.client.HTTPConnection | None = None
        self._origin, self._last_used = ("", ""), 0.0
        super().__init__(call.stream, ("", 0), None)  # type: ignore[arg-type]

    def finish(self) -> None:
        super().finish()
        if self._upstream:
            self._upstream.close()

    def _handle(self) -> None:
        self._body = self._pieces()
        try:
            path = unquote(self.path.partition("?")[0])
            if not re.fullmatch("/[!-~]*", self.path) or re.search(r"\\|/\.\.?(?![^/;])", path):
                raise Refused(f"{path[:100]!r} is not a plain path.")
            self._answer(self)
            deque(self._body, 0)
        except Refused as error:
            self.call.refuse(error.cause)
            self.fail(403, f"spwn-env: {error}")
        except SpwnEnvError as error:
            self.call.log(f"failed: {error.cause}")
            self.fail(502, f"spwn-env: {error}")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    @property
    def sent_headers(self) -> dict[str, str]:
        """The headers to send on, by their names in lower case."""
        names = {name.lower() for name in self.headers} - set(_HOP_BY_HOP)
        return {n: " ".join(", ".join(self.headers.get_all(n, [])).split()) for n in names}

    def read_body(self, most: int) -> bytes:
        body = bytearray()
        for piece in self._body:
            body += piece
            if len(body) > most:
                raise Refused(f"That request is longer than {most >> 10} KiB.")
        return bytes(body)

    @contextmanager
    def ask(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        host: Mapping[str, str],
        *,
        patient: bool = False,
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request upstream, and follow no redirect. With no `body`, stream the session's.

        `host` are the user's variables. A `patient` request lasts until the session hangs up.
        """
        parts, headers = urlsplit(url), dict(headers)
        content: bytes | Iterator[bytes] | None = body or None
        if body is None and self.headers["Transfer-Encoding"]:
            content = self._body
        elif body is None and (length := _size(self.headers.get("Content-Length", "0"), 10)):
            content, headers["content-length"] = self._body, str(length)
        link = self._connection_to(parts, host)
        self._last_used = -_IDLE_SECONDS
        try:
            target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
            link.request(method, target, content, headers)
            if patient:
                link.sock.settimeout(None)
                threading.Thread(target=self._hang_up_with_session, args=[link.sock]).start()
            reply = link.getresponse()
        except ConnectionAbortedError:  # the session's
            raise
        except (OSError, http.client.HTTPException) as error:
            cause = f"{parts.hostname} does not answer the user's machine: {error}"
            raise SpwnEnvError(cause, "Try again.") from None
        with reply:
            yield reply
            if reply.isclosed() or reply.length == 0:
                self._last_used = time.monotonic()

    def _hang_up_with_session(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            if self.connection.recv(1, socket.MSG_PEEK):  # its next request
                return
        with suppress(OSError):
            socket.socket.shutdown(upstream, socket.SHUT_RDWR)  # below TLS, which is being read

    def _connection_to(
        self, url: SplitResult, host: Mapping[str, str]
    ) -> http.client.HTTPConnection:
        """Reuse the last connection if possible, which spares each request a TLS handshake."""
        if (last := self._upstream) and last.sock:
            (has_ended := select.poll()).register(last.sock, select.POLLIN)
            is_fresh = time.monotonic() < self._last_used + _IDLE_SECONDS
            if is_fresh and url[:2] == self._origin and not has_ended.poll(0):
                return last
            last.close()
        self._upstream, self._origin = connection(url, host, _SECONDS), url[:2]
        return self._upstream

    def pass_on(
        self, reply: http.client.HTTPResponse, content: bytes | Iterator[bytes] | None = None
    ) -> None:
        """Stream a reply to the session, with `content` in place of its body if that is given."""
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in _HOP_BY_HOP:
                self.send_header(name, value)
        if self.command == "HEAD" or reply.status in (204, 304):
            return self.end_headers()
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        pieces = content or iter(lambda: reply.read1(CHUNK), b"")
        try:
            for piece in [pieces] if isinstance(pieces, bytes) else pieces:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if reply.length:
                raise http.client.IncompleteRead(b"")
            self.wfile.write(b"0\r\n\r\n")
        except (OSError, http.client.HTTPException):
            self.close_connection = True  # so that a reply which broke off does not look whole
        except SpwnEnvError as error:
            self.call.log(f"failed: {error.cause}")
            self.close_connection = True
        return None

    def fail(self, status: int, text: str) -> None:
        """Reply with an error, in the forms that gh and the models' clients show."""
        with suppress(Refused):
            deque(self._body, 0)  # a client reads no reply until it has sent all
        error = {"type": "permission_error" if status == 403 else "api_error", "message": text}
        content = json.dumps({"type": "error", "error": error, "message": text}).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass

    def _pieces(self) -> Iterator[bytes]:
        def read(left: int) -> Iterator[bytes]:
            while left:
                if not (piece := self.rfile.read(min(left, CHUNK))):
                    raise ConnectionAbortedError
                left -= len(piece)
                yield piece

        if not self.headers["Transfer-Encoding"]:
            yield from read(_size(self.headers.get("Content-Length", "0"), 10))
            return
        while size := _size(self.rfile.readline(100).decode("latin-1").strip(), 16):
            yield from read(size)
            self.rfile.readline(2)
        self.rfile.readline(2)


def _size(text: str, base: int) -> int:
    if not re.fullmatch("[0-9a-fA-F]{1,12}" if base == 16 else "[0-9]{1,12}", text):
        raise Refused("A request must state its length.")
    return int(text, base)


def connection(
    url: SplitResult, host: Mapping[str, str], seconds: float
) -> http.client.HTTPConnection:
    """Connect to the server of `url`, by the proxy and the certificates that `host` names."""
    name = url.hostname or ""
    if url.scheme == "http":
        return http.client.HTTPConnection(name, url.port or 80, timeout=seconds)
    trust = tls.context(host.get("SSL_CERT_FILE"), host.get("NODE_EXTRA_CA_CERTS"))
    proxy = host.get("HTTPS_PROXY") or host.get("https_proxy")
    direct = re.findall(r"[^\s,]+", (host.get("NO_PROXY") or host.get("no_proxy") or "").lower())
    is_listed = any(f".{name}".endswith(f".{each.lstrip('*.')}") for each in direct)
    if not proxy or is_listed or "*" in direct or is_loopback(url.netloc):
        return http.client.HTTPSConnection(name, url.port or 443, timeout=seconds, context=trust)
    via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if via.scheme != "http":
        raise SpwnEnvError(
            f"The user's HTTPS_PROXY is a {via.scheme}:// proxy, which spwn-env cannot use.",
            f"The user can set an http:// one or add {name} to NO_PROXY, and run `spwn-env apply`.",
        )
    link = http.client.HTTPSConnection(
        via.hostname or "", via.port or 80, timeout=seconds, context=trust
    )
    login = b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {login}"} if via.username else {}
    link.set_tunnel(name, url.port or 443, headers)
    return link
