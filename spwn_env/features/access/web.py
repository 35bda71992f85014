"""HTTP for the grants that add a key to a request: reading one from inside, and sending it on."""

import http.client
import json
import re
import ssl
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import SplitResult, unquote, urlsplit

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.calls import Call, Refused
from spwn_env.features.agents.variables import is_loopback

_LARGEST_BODY = 64 << 20
_SECONDS = 900  # a model may think for long before its first word
_CHUNK = 1 << 16
_OF_ONE_HOP = (
    *("connection", "keep-alive", "transfer-encoding", "content-length", "te", "trailer"),
    *("upgrade", "host", "expect", "proxy-authorization", "proxy-connection"),
)


def serve(call: Call, answer: "Callable[[Exchange], None]") -> None:
    """`answer` gets each request of the connection, and may raise Refused."""
    with suppress(ConnectionError):
        Exchange(call, answer)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, call: Call, answer: "Callable[[Exchange], None]") -> None:
        self.call, self._answer, self.body = call, answer, b""
        super().__init__(call.stream, ("", 0), None)  # type: ignore[arg-type]

    def _handle(self) -> None:
        try:
            self.body = self._read_body()
            path = unquote(self.path.partition("?")[0])
            if not re.fullmatch("/[!-~]*", self.path) or re.search(r"\\|/\.\.?(?![^/;])", path):
                raise Refused(f"{path[:100]!r} is not a plain path.")
            self._answer(self)
        except Refused as error:
            self.call.log(f"refused: {error.cause}")
            self.fail(403, f"spwn-env: {error}")
        except SpwnEnvError as error:
            self.call.log(f"failed: {error.cause}")
            self.fail(502, f"spwn-env: {error}")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    @property
    def sent_headers(self) -> dict[str, str]:
        """Those to send on, by their names in lower case."""
        names = {name.lower() for name in self.headers} - set(_OF_ONE_HOP)
        return {n: " ".join(", ".join(self.headers.get_all(n, [])).split()) for n in names}

    @contextmanager
    def ask(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        host: Mapping[str, str],
    ) -> Iterator[http.client.HTTPResponse]:
        """`host` are the user's variables. No redirect is followed."""
        parts = urlsplit(url)
        target = parts._replace(scheme="", netloc="").geturl() or "/"
        with closing(_connection(parts, host)) as link:
            try:
                link.request(method, target, body or None, dict(headers))
                reply = link.getresponse()
            except (OSError, http.client.HTTPException) as error:
                cause = f"{parts.hostname} does not answer the user's machine: {error}"
                raise SpwnEnvError(cause, "Try again.") from None
            with reply:
                yield reply

    def pass_on(self, reply: http.client.HTTPResponse, content: bytes | None = None) -> None:
        """Each piece as it comes; or `content`, if the body has been read."""
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in _OF_ONE_HOP:
                self.send_header(name, value)
        if self.command == "HEAD" or reply.status in (204, 304):
            return self.end_headers()
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            for piece in (
                filter(None, [content]) if content else iter(lambda: reply.read1(_CHUNK), b"")
            ):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            if reply.length:
                raise http.client.IncompleteRead(b"")
            self.wfile.write(b"0\r\n\r\n")
        except (OSError, http.client.HTTPException):
            self.close_connection = True  # so that a reply which broke off does not look whole
        return None

    def fail(self, status: int, text: str) -> None:
        """In the forms that gh and the models' clients show."""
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

    def _read_body(self) -> bytes:
        def read(size: str, base: int) -> bytes:
            digits = "[0-9a-fA-F]" if base == 16 else "[0-9]"
            if (
                not re.fullmatch(digits + "{1,12}", size)
                or len(body) + int(size, base) > _LARGEST_BODY
            ):
                raise Refused(
                    f"A request must state its length, of at most {_LARGEST_BODY >> 20} MiB."
                )
            if len(content := self.rfile.read(int(size, base))) < int(size, base):
                raise ConnectionAbortedError
            return content

        body = bytearray()
        if not self.headers["Transfer-Encoding"]:
            return read(self.headers.get("Content-Length", "0"), 10)
        while piece := read(self.rfile.readline(100).decode("latin-1").strip(), 16):
            body += piece
            self.rfile.readline(2)
        self.rfile.readline(2)
        return bytes(body)


def _connection(url: SplitResult, host: Mapping[str, str]) -> http.client.HTTPConnection:
    name = url.hostname or ""
    if url.scheme == "http":
        return http.client.HTTPConnection(name, url.port or 80, timeout=_SECONDS)
    trust = _trust(host.get("SSL_CERT_FILE"), host.get("NODE_EXTRA_CA_CERTS"))
    proxy = host.get("HTTPS_PROXY") or host.get("https_proxy")
    direct = re.findall(r"[\w-][\w.-]*", host.get("NO_PROXY") or host.get("no_proxy") or "")
    if not proxy or is_loopback(name) or any(f".{name}".endswith(f".{each}") for each in direct):
        return http.client.HTTPSConnection(name, url.port or 443, timeout=_SECONDS, context=trust)
    via = urlsplit(proxy if "://" in proxy else f"//{proxy}")
    link = http.client.HTTPSConnection(
        via.hostname or "", via.port or 80, timeout=_SECONDS, context=trust
    )
    login = b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {login}"} if via.username else {}
    link.set_tunnel(name, url.port or 443, headers)
    return link


@cache
def _trust(*extra: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in filter(None, extra):
        with suppress(OSError):
            context.load_verify_locations(path)
    return context
