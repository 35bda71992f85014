"""Running commands in a container: by `docker exec` for a pane, and by HTTP for our own shells."""

import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from spwn_env.model.spec import Limits
from spwn_env.providers.docker import container, replies
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import EngineError
from spwn_env.transports import CHUNK, Stream, Transport

_ANSWER_SECONDS = 8


class DockerTransport(Transport):
    unset = ("DOCKER_CERT_PATH", "DOCKER_CONTEXT", "DOCKER_HOST", "DOCKER_TLS", "DOCKER_TLS_VERIFY")

    def __init__(self, target: Container, user: str, wrapper: Sequence[str] = ()) -> None:
        """`wrapper` goes before each command inside."""
        self.name = f"the container {target.name}"
        self._target, self._user, self._wrapper = target, user, wrapper

    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        # Docker holds back its detach keys, and the default is Ctrl-P, Claude's history key.
        terminal = ["-t", "--detach-keys=ctrl-^,ctrl-^,ctrl-^"] if tty else []
        docker = self._target.engine.argv("exec", "-i", *terminal, f"--user={self._user}")
        inside = [self._target.name, *self._wrapper, *command]
        # On one thread, the client starts sooner and holds a fifth less memory.
        return ["/usr/bin/env", "DOCKER_CLI_HINTS=false", "GOMAXPROCS=1", *docker, *inside]

    def open(self, command: Sequence[str]) -> Stream:
        opened, inside = ExitStack(), [*self._wrapper, *command]
        attached = self._target.attach(self._user, inside, _ANSWER_SECONDS, AttachStdin=True)
        try:
            return _ExecStream(opened.enter_context(attached)[1].link, opened.close)
        except EngineError as error:
            raise self.unreachable(error.cause) from None

    def adopt(self, link: socket.socket) -> Stream:
        return _ExecStream(link, link.close)

    def run_beside(self, script: str, *args: str) -> None:
        """Run a script in a helper, which sees this container's processes and has its own limit
        on their number. Does nothing unless this container is running."""
        target = self._target
        if (found := target.find()) and found["State"]["Running"]:
            spec = ContainerSpec(found["Image"], ["/bin/sh", "-c", script, "sh", *args], self._user)
            spec.pid_namespace, spec.limits = f"container:{target.name}", Limits(pids=64)
            with suppress(EngineError):
                container.run_helper(target.engine, target.session, spec, timeout=60)


class _ExecStream(Stream):
    """An exec on our own connection, because a `docker` process costs 6 MB while it waits."""

    link: socket.socket

    def __init__(self, link: socket.socket, close: Callable[[], None]) -> None:
        self.link, self._close, self._unread = link, close, bytearray()
        self.link.setblocking(False)
        self.sources, self.sink = [self.link.fileno()], self.link.fileno()

    @property
    def alive(self) -> bool:
        try:
            return bool(self.link.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def read(self, source: int) -> bytes:
        try:
            chunk = self.link.recv(CHUNK)
        except BlockingIOError:
            return b""
        except OSError:
            chunk = b""
        if not chunk:
            self.sources = []
            raise EOFError
        self._unread += chunk
        printed = []
        for is_error, text in replies.take_frames(self._unread):
            if is_error:
                self._complain(text)
            else:
                printed.append(text)
        return b"".join(printed)

    def write(self, data: bytes | memoryview) -> int:
        try:
            return self.link.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            raise EOFError from None

    def close(self) -> None:
        self.closed = True
        self._close()
