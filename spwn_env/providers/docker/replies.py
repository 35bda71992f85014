"""What a whole answer of an engine looks like. No verdict may rest on any other.

The structs name only the fields that we cannot do without; callers still get plain JSON.
"""

from typing import Any

import msgspec


class _Answer(msgspec.Struct, rename="pascal"):
    pass


class _State(_Answer):
    status: str
    running: bool


class _Config(_Answer):
    labels: dict[str, str] | None
    env: list[str] | None


class _Container(_Answer):
    id: str
    state: _State
    config: _Config


class _Image(_Answer):
    id: str
    config: dict[str, Any]


class _Labelled(_Answer):
    id: str
    labels: dict[str, str] | None = None


class _Volume(_Answer):
    name: str
    labels: dict[str, str] | None = None


class _Volumes(_Answer):
    volumes: list[_Volume] | None


class _Processes(_Answer):
    titles: list[str]
    processes: list[list[str]] | None


class _Version(_Answer):
    version: str
    api_version: str


class _Info(_Answer):
    server_version: str


def split(raw: bytes) -> tuple[int, bytes]:
    """The status and body of an HTTP reply. Raises ValueError, which says what is wrong with it."""
    head, blank_line, body = raw.partition(b"\r\n\r\n")
    first, *headers = head.lower().split(b"\r\n")
    status = first[9:12]
    if not (first.startswith(b"http/1.") and status.isdigit() and blank_line):
        raise ValueError("is cut short, or is not HTTP")
    for name, _, value in (header.partition(b":") for header in headers):
        if name == b"content-length" and value.strip().isdigit() and len(body) < int(value):
            raise ValueError("is cut short")
    return int(status), body


def decode(path: str, body: bytes) -> Any:
    """The answer to a GET of `path`. Raises ValueError, which says what is wrong with it."""
    try:
        # Not msgspec's own check for UTF-8: a process or a variable may hold any bytes.
        answer = msgspec.json.decode(body.decode(errors="replace"))
        msgspec.convert(answer, _shape(path))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"is not what Docker would send ({error})") from None
    return answer


def outputs(body: bytes) -> tuple[bytes, bytes]:
    """Standard output and error, from frames of: which one, three zeros, a length, and the text."""
    streams, start = (bytearray(), bytearray()), 0
    while start + 8 <= len(body):
        end = start + 8 + int.from_bytes(body[start + 4 : start + 8])
        streams[body[start] > 1].extend(body[start + 8 : end])
        start = end
    return bytes(streams[0]), bytes(streams[1])


def complaint(body: bytes) -> str:
    """The message of an engine's error. Empty for another server's, such as a proxy's."""
    try:
        message = msgspec.json.decode(body.decode(errors="replace"))["message"]
    except (msgspec.MsgspecError, RecursionError, KeyError, TypeError):
        return ""
    return message if isinstance(message, str) and message != "page not found" else ""


def may_be_absent(path: str) -> bool:
    """Whether `path` names one object. A list, or the engine's version, is always there."""
    return _words(path)[1:] not in ([], ["json"])


def _shape(path: str) -> Any:
    match _words(path):
        case ["containers" | "images", "json"] | ["networks"]:
            return list[_Labelled] | None
        case ["containers", _, "json"]:
            return _Container
        case ["containers", _, "top"]:
            return _Processes
        case ["images", *_, "json"]:
            return _Image
        case ["containers", _, "changes"] | ["images", *_, "history"]:
            return list[dict[str, Any]] | None
        case ["networks", _]:
            return _Labelled
        case ["volumes"]:
            return _Volumes
        case ["volumes", _]:
            return _Volume
        case ["version"]:
            return _Version
        case ["info"]:
            return _Info
    return Any


def _words(path: str) -> list[str]:
    return path.partition("?")[0].split("/")[1:]
