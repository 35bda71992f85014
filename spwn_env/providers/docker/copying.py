"""Copying folders and volumes on the engine's side, in a short-lived container.

Files that are in use are copied while their writers run. If any has changed meanwhile, those are
paused and it is copied again. The result is what a power cut would have left.
"""

import os
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from shlex import join
from typing import NamedTuple

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker import container
from spwn_env.providers.docker.container import Container, ContainerSpec
from spwn_env.transports.docker import DockerTransport
from spwn_env.transports.shell import Reply, Shell
from spwn_env.util import output

_SCRIPT = "/dev/shm/copy.sh"
_NAMES_AT_ONCE = 400


class Job(NamedTuple):
    source: Mount
    target: Mount
    # Which entries to copy, if not all. It is given a shell, and the source's path there.
    names: Callable[[Shell, str], list[str]] | None = None


def volume(name: str) -> Mount:
    return Mount(name, "", kind="volume")


def helper_name(session: Session) -> str:
    return f"{session.name}-copying"


def copy(own: Container, image: str, jobs: Sequence[Job]) -> int:
    """For files that nothing writes meanwhile. Returns the size of the targets in bytes."""
    if not jobs:
        return 0
    with helper(own, image, [jobs]) as (batch,):
        batch.start()
        return batch.size()


class Batch:
    """Jobs that are copied as of one moment. Each has its number in the helper."""

    def __init__(self, jobs: Mapping[int, Job], shell: Callable[[], Shell]) -> None:
        self.jobs, self._shell = jobs, shell
        self._copied: dict[int, list[str]] = {}
        self._replies: list[Reply] = []

    def start(self) -> None:
        """The other methods wait for the copy."""
        self._copied = {number: self._names(number) for number in self.jobs}
        for number, names in self._copied.items():
            self._send("first", number, names)

    def is_whole(self) -> bool:
        """Whether nothing has changed since the helper started."""
        self._wait()
        for number, names in self._copied.items():
            if self._names(number) != names:
                return False
            self._send("changed", number, names)
        return not self._wait()

    def catch_up(self) -> None:
        """Copy what has changed. The writers must be paused."""
        for number, names in self._copied.items():
            self._send("again", number, _outermost({*names, *self._names(number)}))
        self._wait()

    def size(self) -> int:
        self._wait()
        return 1024 * int(self._shell().run("du -sk /to").split()[0])

    def _names(self, number: int) -> list[str]:
        if not (choose := self.jobs[number].names):
            return ["."]
        return sorted(f"./{name}" for name in choose(self._shell(), f"/from/{number}"))

    def _send(self, action: str, number: int, names: Sequence[str]) -> None:
        for first in range(0, len(names), _NAMES_AT_ONCE):
            words = ["sh", _SCRIPT, action, str(number), *names[first : first + _NAMES_AT_ONCE]]
            self._replies.append(self._shell().start(join(words)))

    def _wait(self) -> bytes:
        began, replies, self._replies = time.monotonic(), self._replies, []
        printed = b"".join(reply.wait() for reply in replies)
        if replies:
            output.trace("waited for copy.sh", time.monotonic() - began)
        return printed


@contextmanager
def helper(
    own: Container, image: str, groups: Sequence[Sequence[Job]], reads: str = ""
) -> Iterator[list[Batch]]:
    """Gives a batch for each group, and they can run side by side. `reads` is the name of another
    session, which may be writing the sources."""
    engine, session, name = own.engine, own.session, helper_name(own.session)
    new = ContainerSpec(image, args=["--user=0", "--network=none", "--no-healthcheck"])
    new.args.append("--security-opt=label=disable")
    new.args += [f"--label={container.READS_LABEL}={reads}"] if reads else []
    numbers = count()
    numbered = [{next(numbers): job for job in group} for group in groups]
    for number, job in ChainMap(*numbered).items():
        new.mounts.append(replace(job.source, target=f"/from/{number}", read_only=True))
        new.mounts.append(replace(job.target, target=f"/to/{number}"))
    transport = DockerTransport(engine.argv(), name, "0", host=engine.endpoint.host)
    with ExitStack() as stack:
        shells = [cache(lambda: stack.enter_context(Shell(transport))) for _ in groups]
        if new.mounts:
            stack.callback(container.remove, engine, session, name)
            new.run(engine, session, name)
            shell = next(shell for shell, group in zip(shells, groups, strict=True) if group)()
            shell.write(_SCRIPT, scripts.source("inside/copy.sh").encode())
            if reads:
                shell.run(f"sh {_SCRIPT} begin 0")
        yield list(map(Batch, numbered, shells))


def overlay_changes(upper: str, lower: str, shell: Shell, source: str) -> list[str]:
    """For `Job.names`, when both ends are overlays of `lower`: what the source's own layer holds.

    A folder that it only leads through has the same inode at both ends.
    """
    in_both, unread = set[str](), [""]
    while unread:
        for name in _entries(upper, unread.pop()):
            if _is_folder(f"{upper}/{name}") and _is_folder(f"{lower}/{name}"):
                in_both.add(name)
                unread.append(name)

    def described(root: str) -> set[str]:
        script = f"cd {root}; xargs -0 stat -c '%i %f %u %n' 2>/dev/null || :"
        asked = os.fsencode("".join(f"./{name}\0" for name in in_both))
        return set(os.fsdecode(shell.run(script, asked)).split("\n")) if in_both else set()

    alike = described(source) & described(source.replace("/from/", "/to/"))
    passed = {line.partition(" ./")[2] for line in alike} & in_both
    names, unread = list[str](), [""]
    while unread:
        for name in _entries(upper, unread.pop()):
            (unread if name in passed else names).append(name)
    return names


def _outermost(names: set[str]) -> list[str]:
    return sorted(name for name in names if names.isdisjoint(f"./{p}" for p in Path(name).parents))


def _entries(root: str, folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(f"{root}/{folder}")]
    except (FileNotFoundError, NotADirectoryError):  # its writer runs
        return []


def _is_folder(path: str) -> bool:
    """And one that we can read: root may have made it."""
    return os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK | os.X_OK)
