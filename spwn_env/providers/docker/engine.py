"""Talking to one engine, with a deadline on every call.

Short calls go straight to its API, in a millisecond; starting the `docker` command takes twenty
and importing the SDK two hundred. A call that is slow goes on only while the engine answers pings.
"""

import os
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.model.record import Endpoint
from spwn_env.model.session import Session
from spwn_env.providers.docker import endpoint, replies
from spwn_env.util import output, process

if TYPE_CHECKING:
    import docker

_QUIET_SECONDS = 3
_PING_SECONDS = 6
_REDIRECTING = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY")
_REMEDIES = {
    "no space left": "Free some space on the engine's disk: `spwn-env gc`, `docker system prune`.",
    "address pool": "Docker has run out of networks. Run `spwn-env gc`, or `docker network prune`.",
    "invalid mount option": "Podman cannot mount a path with a comma in it. Rename that folder.",
    "bind source path": 'If the engine is on another machine, set workspace = "sync".',
}


class EngineError(SpwnEnvError):
    """The engine answered, and refused."""

    def __init__(self, message: str, status: int = 0) -> None:
        remedy = _remedy_for(message, "Fix that and try again; `spwn-env doctor` may help.")
        super().__init__(f"Docker says: {message.strip()[-1500:]}", remedy)
        self.status = status


class Engine:
    def __init__(self, at: Endpoint, program: str | None = None) -> None:
        self.endpoint = at
        self._program = program
        self._way_out = ""

    @classmethod
    def current(cls) -> "Engine":
        return cls(endpoint.current())

    @classmethod
    def of(cls, session: Session) -> "Engine":
        """The engine that `pin` recorded."""
        assert session.state.endpoint
        engine = cls(session.state.endpoint, session.state.client)
        engine._way_out = f"\nIf that engine is gone for good, delete {session.folder}."
        return engine

    def is_absent(self) -> bool:
        """Whether there is not even a socket, as on a machine that does not use Docker."""
        host = self.endpoint.host
        return host.startswith("unix://") and not os.path.exists(host.removeprefix("unix://"))

    def pin(self, session: Session) -> None:
        session.state.endpoint, session.state.client = self.endpoint, self.argv()[0]

    def argv(self, *args: str) -> list[str]:
        if not (self._program and os.access(self._program, os.X_OK)):
            self._program = process.require(
                "docker", 'Install Docker, or set provider = "local" to run on this machine.'
            )
        return [self._program, *endpoint.flags(self.endpoint), *args]

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """The variables for a `docker` command."""
        inherited = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
        return {**inherited, "PATH": self.search_path(), **(extra or {})}

    def search_path(self) -> str:
        """Where credential helpers are looked for. They often lie beside the real `docker`."""
        folders = process.search_path()
        if program := self._program or process.find("docker"):
            folders += map(os.path.dirname, (program, os.path.realpath(program)))
        return os.pathsep.join(dict.fromkeys(folders))

    def api(self, method: str, path: str, body: object = None, *, timeout: float = 120) -> Any:
        """The answer to a GET, and {} for an action that was done. None if the object is absent.

        Raises EngineError if the engine refuses, and Unreachable if it cannot say.
        """
        started, what = time.monotonic(), _named(method, path)
        status, content = self._request(method, path, body, timeout)
        output.trace(f"Docker API: {method} {path[:200]}", time.monotonic() - started)
        if method != "GET" and (200 <= status < 300 or status == 304):
            return {}
        if status == 200:
            try:
                return replies.decode(path, content)
            except ValueError as error:
                raise self._faulty(f"its reply to {what} {error}") from None
        if status == 301 and path.startswith("/images/"):
            return None  # a name with an empty part, which no image has
        message = replies.complaint(content)
        is_absent = status == 404 and (method != "GET" or replies.may_be_absent(path))
        if not (message and (is_absent or _is_refusal(method, path, status, message))):
            said = message or content.decode(errors="replace")
            raise self._faulty(f"it answered {what} with status {status}", said)
        if not (is_absent and "no such" in message.lower()):
            self._require_working()
        if is_absent:
            return None
        raise EngineError(message, status)

    def inspect(self, kind: str, name: str) -> Any:
        """One of the "containers" or "images", or None."""
        return self.api("GET", f"/{kind}/{quote(name, safe='/:@')}/json")

    def labelled(self, kind: str, *labels: str) -> Any:
        """The "containers", "images", "networks" or "volumes" that have all these labels."""
        filters = quote(msgspec.json.encode({"label": labels}))
        path = {"containers": "/containers/json?all=1&", "images": "/images/json?"}
        found = self.api("GET", f"{path.get(kind, f'/{kind}?')}filters={filters}")
        listed = (found["Volumes"] if kind == "volumes" else found) or []
        # Callers delete what they get, and a proxy may have dropped the filter.
        return [each for each in listed if _has_labels(each.get("Labels") or {}, labels)]

    def logs(self, container: str) -> bytes:
        status, content = self._request(
            "GET", f"/containers/{container}/logs?stdout=1&stderr=1", None, 30
        )
        return b"".join(replies.outputs(content)) if status == 200 else b""

    def execute(self, container: str, user: str, command: Sequence[str]) -> bytes:
        """The output of a command of ours that must succeed, without the time of `docker exec`."""
        attached = dict.fromkeys(("AttachStdout", "AttachStderr"), True)
        wanted = {**attached, "User": user, "Cmd": command, "WorkingDir": "/", "Env": ["LC_ALL=C"]}
        status, content = self._request("POST", f"/containers/{container}/exec", wanted, 120)
        if not (status == 201 and (id := re.search(rb'"Id":\s*"(\w+)"', content))):
            self._require_working()
            raise EngineError(replies.complaint(content) or f"{container} cannot be entered")
        path = f"/exec/{id[1].decode()}"
        status, content = self._request("POST", f"{path}/start", {"Tty": False}, 300)
        printed, errors = replies.outputs(content) if status == 200 else (b"", content)
        if status != 200 or (self.api("GET", f"{path}/json") or {}).get("ExitCode"):
            raise EngineError((errors or printed).decode(errors="replace"))
        return printed

    def run(
        self,
        *args: str,
        input: bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout: float = 300,
    ) -> bytes:
        """The output of a `docker` command that must succeed."""
        argv, pipe, started = self.argv(*args), subprocess.PIPE, time.monotonic()
        with subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=self.environment(env)
        ) as child:
            try:
                unsent: bytes | None = input
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        printed, errors = child.communicate(unsent, _QUIET_SECONDS)
                        break
                    unsent = None
                    self._keep_waiting(f"docker {args[0]}", started + timeout)
            finally:
                child.kill()
                output.trace(shlex.join(argv), time.monotonic() - started)
        if child.returncode:
            self._require_working()
            lines = (errors or printed).decode(errors="replace").splitlines()
            raise EngineError("\n".join(line for line in lines if "--help'" not in line))
        return printed

    def stream(
        self,
        args: Sequence[str],
        log: Path,
        *,
        on_line: Callable[[str], None] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> process.Outcome:
        """Run a `docker` command that takes as long as it takes, such as a build."""
        argv, env = self.argv(*args), self.environment(env)
        outcome = process.stream(argv, log, on_line=on_line, on_silence=self.ping, env=env)
        if outcome.code:
            self._require_working()
        return outcome

    def sdk(self) -> "docker.APIClient":
        import docker

        at, tls = self.endpoint, endpoint.tls_files(self.endpoint)
        pair = (tls["cert"], tls["key"]) if {"cert", "key"} <= set(tls) else None
        config = docker.TLSConfig(pair, tls.get("ca"), at.tls_verify) if at.tls_dir else False
        version = self.api("GET", "/version")["ApiVersion"]
        by_ssh = at.host.startswith("ssh:")
        return docker.APIClient(at.host, version, 10, config, use_ssh_client=by_ssh)

    def security(self) -> set[str]:
        """Such as "rootless" and "selinux". Slow, so it is asked once for each image."""
        info = self.api("GET", "/info")
        options = (option.split(",")[0] for option in info.get("SecurityOptions") or [])
        names = {option.removeprefix("name=") for option in options}
        return names | ({"rootless"} if info.get("Rootless") else set())  # Podman's way

    def was_killed_by_request(self, container_id: str) -> bool:
        """OOMKilled stays set once any process was killed for memory, so the events must tell."""
        with suppress(SpwnEnvError):
            filters = (f"container={container_id}", "event=oom", "event=kill")
            words = ["--since=1", "--until=-1s", "--format={{.Action}}"]  # it rounds down
            listed = self.run("events", *words, *(f"--filter={f}" for f in filters), timeout=5)
            return listed.split()[-1:] == [b"kill"]
        return False

    def is_podman(self) -> bool:
        """Docker takes 30 ms to tell its version."""
        return self._request("GET", "/libpod/_ping", None, _PING_SECONDS)[0] == 200

    def ping(self) -> None:
        status, content = self._request("GET", "/_ping", None, _PING_SECONDS)
        if status != 200:
            said = replies.complaint(content)
            raise self._faulty(f"it answered a ping with status {status}", said)

    def _require_working(self) -> None:
        """A failure is the engine's verdict on one request only if it can answer another."""
        self.api("GET", "/containers/json?limit=1")

    def _faulty(self, how: str, said: str = "") -> Unreachable:
        said = " ".join(said.split())[:300].rstrip(".")
        remedy = "Restart it, then try again. Nothing will run on your machine in the meantime."
        return Unreachable(
            f"Docker at {self.endpoint.host} is not working: {how}{said and f': {said}'}.",
            _remedy_for(said, remedy),
        )

    def _keep_waiting(self, what: str, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise Unreachable(
                f"Docker at {self.endpoint.host} does not answer ({what}).",
                "Restart it, then try again.",
            )
        self.ping()

    def _request(self, method: str, path: str, body: object, timeout: float) -> tuple[int, bytes]:
        body = b"" if body is None else body
        content = body if isinstance(body, bytes) else msgspec.json.encode(body)
        # In HTTP/1.0 the reply is not chunked, and ends with the connection.
        head = f"{method} {path} HTTP/1.0\r\nHost: docker\r\nContent-Length: {len(content)}\r\n"
        deadline = time.monotonic() + timeout
        chunks: list[bytes] = []
        try:
            with self._connect() as link:
                link.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + content)
                link.settimeout(_PING_SECONDS if path == "/_ping" else _QUIET_SECONDS)
                while not chunks or chunks[-1]:
                    try:
                        chunks.append(link.recv(1 << 18))
                    except TimeoutError:
                        self._keep_waiting(_named(method, path), deadline)
            if not chunks[0]:
                raise ConnectionResetError  # as when a tunnel's far end is closed
        except PermissionError:
            raise Unreachable(
                f"You may not use Docker at {self.endpoint.host}.",
                "Add your user to the `docker` group, then log in again.",
            ) from None
        except OSError:
            raise Unreachable(
                f"Docker is not running at {self.endpoint.host}.",
                "Start it, then try again. Nothing will run on your machine in the meantime."
                + self._way_out,
            ) from None
        try:
            return replies.split(b"".join(chunks))
        except ValueError as error:
            raise self._faulty(f"its reply to {_named(method, path)} {error}") from None

    @contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        if self.endpoint.host.startswith("unix://"):
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(_PING_SECONDS)
                link.connect(self.endpoint.host.removeprefix("unix://"))
                yield link
            return
        link, far = socket.socketpair()
        dial = self.argv("system", "dial-stdio")  # TLS and SSH as the `docker` command does them
        with far:
            child = subprocess.Popen(
                dial,
                stdin=far.fileno(),
                stdout=far.fileno(),
                stderr=subprocess.DEVNULL,
                env=self.environment(),
            )
        with link, child:
            try:
                yield link
            finally:
                child.kill()


def _is_refusal(method: str, path: str, status: int, message: str) -> bool:
    """Docker reports a failed action as 500 too. A question can fail only by being a bad one."""
    if method != "GET":
        return 400 <= status <= 501
    if path.startswith("/images/") and replies.may_be_absent(path):
        return status == 400 or "invalid reference" in message
    return status == 409 and path.endswith("/top")  # it has just stopped


def _has_labels(found: Mapping[str, str], wanted: Sequence[str]) -> bool:
    pairs = (label.partition("=") for label in wanted)
    return all(found.get(key) == value if sign else key in found for key, sign, value in pairs)


def _named(method: str, path: str) -> str:
    return f"{method} {path.partition('?')[0][:100]}"


def _remedy_for(message: str, otherwise: str) -> str:
    return next((remedy for sign, remedy in _REMEDIES.items() if sign in message), otherwise)
