"""Copying folders and volumes on the engine's side, in a short-lived container.

Files that are in use are copied twice: all of them while their writers run, and then what has
changed, while those are paused. The result is what a power cut would have left.
"""

import fcntl
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from shlex import join
from typing import NamedTuple

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker import container, user_image
from spwn_env.providers.docker.container import Container, ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.transports.docker import DockerTransport
from spwn_env.transports.shell import Shell
from spwn_env.util import output

_SCRIPT = "/dev/shm/copy.sh"
_NAMES_AT_ONCE = 400
# A write through mmap changes a file's time only if its page is clean, which takes half a minute.
MMAP_SECONDS = 120


class Job(NamedTuple):
    source: Mount
    target: Mount
    # Which entries to copy, if not all. It is given a shell, and the source's path there.
    names: Callable[[Shell, str], list[str]] | None = None
    margin: int = 0  # what changed this many seconds before the first copy is copied again


class Source(NamedTuple):
    """Another session whose files are read, and those of its containers that write them."""

    session: Session
    writers: Sequence[str]


def volume(name: str) -> Mount:
    return Mount(name, "", kind="volume")


def copy(own: Container, image: str, jobs: Sequence[Job], source: Source | None = None) -> int:
    """Returns the size of the targets in bytes, if there is no `source`."""
    if not jobs:
        return 0
    engine, session, name = own.engine, own.session, user_image.helper_name(own.session)
    helper = ContainerSpec(image, args=["--user=0", "--network=none", "--no-healthcheck"])
    helper.args.append("--security-opt=label=disable")
    helper.args += [f"--label={container.READS_LABEL}={source.session.name}"] if source else []
    for index, job in enumerate(jobs):
        helper.mounts.append(replace(job.source, target=f"/from/{index}", read_only=True))
        helper.mounts.append(replace(job.target, target=f"/to/{index}"))
    with ExitStack() as stack:
        tell = stack.enter_context(_watchdog(engine, source.session, name)) if source else None
        stack.callback(container.remove, engine, session, name)
        helper.run(engine, session, name)
        transport = DockerTransport(engine.argv(), name, "0", host=engine.endpoint.host)
        shell = stack.enter_context(Shell(transport))
        shell.write(_SCRIPT, scripts.source("inside/copy.sh").encode())
        copied = []
        for index, job in enumerate(jobs):
            _run(shell, "begin", index, [str(job.margin)])
            copied.append(_names(shell, index, job))
            _run(shell, "first", index, copied[index])
        if not (source and tell):
            return 1024 * int(shell.run("du -sk /to").split()[0])
        with _paused(engine, source.writers, tell):
            for index, job in enumerate(jobs if source.writers else ()):
                _run(shell, "again", index, sorted({*copied[index], *_names(shell, index, job)}))
    return 0


def _names(shell: Shell, index: int, job: Job) -> list[str]:
    return [f"./{name}" for name in job.names(shell, f"/from/{index}")] if job.names else ["."]


def _run(shell: Shell, action: str, index: int, words: Sequence[str]) -> None:
    for first in range(0, len(words), _NAMES_AT_ONCE):
        shell.run(join(["sh", _SCRIPT, action, str(index), *words[first:][:_NAMES_AT_ONCE]]))


@contextmanager
def _paused(engine: Engine, ids: Sequence[str], tell: Callable[[str], None]) -> Iterator[None]:
    """Docker 20.10 deadlocks if a container is paused while an exec, such as a health check, is
    starting in it, and is then inspected. An inspection beforehand waits for such a start."""

    def running() -> list[str]:
        listed = engine.api("GET", "/containers/json") or ()
        return [each["Id"] for each in listed if each["Id"] in ids and each["State"] == "running"]

    def resume(id: str) -> None:
        with suppress(EngineError):  # it has ended, or somebody else has done it
            engine.api("POST", f"/containers/{id}/unpause")

    wanted, began = running(), time.monotonic()
    tell(" ".join(wanted))
    with ExitStack() as stack:
        for id in wanted:
            stack.callback(resume, id)
            engine.inspect("containers", id)
            engine.api("POST", f"/containers/{id}/pause")
        yield
        if running():
            raise SpwnEnvError("Its container was started during the copy.", "Try again.")
    tell("")
    output.trace("the source was paused", time.monotonic() - began)


@contextmanager
def _watchdog(engine: Engine, source: Session, helper: str) -> Iterator[Callable[[str], None]]:
    """It shares our lock, so the next copy waits until it has cleared up after a killed one."""
    argv = ["/bin/sh", str(scripts.FOLDER / "host/resume.sh"), helper, *engine.argv()]
    with open(source.copy_lock, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=engine.environment(),
            start_new_session=True,
            pass_fds=[lock.fileno()],
        ) as child:

            def tell(line: str) -> None:
                assert child.stdin
                child.stdin.write(f"{line}\n".encode())

            yield tell
            tell("done")
