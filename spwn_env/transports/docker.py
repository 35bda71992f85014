"""A running container, by `docker exec`."""

from collections.abc import Sequence

from spwn_env.transports import Transport
from spwn_env.transports.stream import Stream
from spwn_env.util import process


class DockerTransport(Transport):
    unset = ("DOCKER_CERT_PATH", "DOCKER_CONTEXT", "DOCKER_HOST", "DOCKER_TLS", "DOCKER_TLS_VERIFY")

    def __init__(
        self,
        docker: Sequence[str],
        container: str,
        user: str,
        wrapper: Sequence[str] = (),
        host: str = "",
    ) -> None:
        """`docker` is the command, with its engine, whose address is `host`. `wrapper` goes before
        each command inside."""
        self.name = f"the container {container}"
        self._docker, self._container, self._user = docker, container, user
        self._wrapper, self._host = wrapper, host
        self._exec = ["/usr/bin/env", "DOCKER_CLI_HINTS=false", *docker, "exec", "-i"]
        self._target = [f"--user={user}", container, *wrapper]

    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        # Docker holds back its detach keys, and the default is Ctrl-P, Claude's history key.
        terminal = ["-t", "--detach-keys=ctrl-^,ctrl-^,ctrl-^"] if tty else []
        return [*self._exec, *terminal, *self._target, *command]

    def open(self, command: Sequence[str]) -> Stream:
        if self._host.startswith("unix://"):
            from spwn_env.transports.docker_stream import ANSWER_SECONDS, DockerStream

            engine, whole = self._host.removeprefix("unix://"), [*self._wrapper, *command]
            try:
                return DockerStream(engine, self._container, self._user, whole)
            except TimeoutError:
                raise self.unreachable(f"no reply within {ANSWER_SECONDS} s") from None
            except OSError:
                pass  # the `docker` command may know a way, or else says what is wrong
        return super().open(command)

    def run_beside(self, script: str, *args: str) -> None:
        """Run a script in a second container, which sees this one's processes and has its own
        limit on their number. Does nothing unless this one is running."""
        env, template = self.environment(), "--format={{if .State.Running}}{{.Image}}{{end}}"
        inspect = [*self._docker, "container", "inspect", template, self._container]
        if image := process.run(inspect, timeout=30, env=env).stdout.decode().strip():
            flags = [f"--pid=container:{self._container}", f"--user={self._user}"]
            flags += ["--network=none", "--pids-limit=64", "--security-opt=no-new-privileges"]
            flags.append(f"--label=spwn-env.name={self._container}")
            command = ["--entrypoint=/bin/sh", image, "-c", script, "sh", *args]
            process.run([*self._docker, "run", "--rm", *flags, *command], timeout=60, env=env)


class VolumeTransport(Transport):
    """A container for each command, as root, with no network and only the given mounts."""

    unset = DockerTransport.unset

    def __init__(self, docker: Sequence[str], image: str, *flags: str) -> None:
        self.name = "Docker's machine"
        self._run = [*docker, "run", "--rm", "-i", "--network=none", "--user=0", *flags]
        self._image = image

    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        return [*self._run, f"--entrypoint={command[0]}", self._image, *command[1:]]
