"""Copying a session's container, files and volumes for its fork.

The container's own changes become a snapshot. The rest goes straight to where the fork keeps it.
"""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from spwn_env.errors import SpwnEnvError
from spwn_env.model.copies import IgnoredFiles
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker import container, copying, services, snapshots, volumes
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.copying import Job, LiveSource
from spwn_env.providers.docker.engine import EngineError
from spwn_env.providers.docker.transport import DockerTransport
from spwn_env.transports.shell import Shell
from spwn_env.util import files


class DockerFork:
    def __init__(self, main: Container, parent: Session, ignored: IgnoredFiles) -> None:
        self._main, self._engine, self._session = main, main.engine, main.session
        self._parent, self._worktree, self._ignored = parent, parent.repo.worktree, ignored
        assert main.session.state.engine.image and parent.state.engine.image
        self._plain_image = main.session.state.engine.image.tag  # as yet, no session has changed it
        self._system = parent.state.engine.image.system
        self._source = LiveSource(main, parent)
        self._found = Container(main.engine, parent).find()
        if not self._found:
            raise SpwnEnvError("Its container is gone.", "")

    def before_create(self, *, with_container: bool) -> None:
        """Copy what must be there when the fork's container and services start."""
        engine, session = self._engine, self._session
        # Those of an attempt that was killed.
        Container(engine, session, copying.helper_name(session)).remove()
        services.remove(engine, session, spare={})
        mounts = list(map(_mount, self._found["Mounts"]))
        late = {mount.source for mount in mounts if self._is_named_late(mount)}
        jobs = [
            Job(copying.volume(name), copying.volume(volumes.ensure(engine, session, key)))
            for key, name in volumes.of_data(engine, self._parent).items()
            if name not in late
        ]
        if self._worktree != session.repo.worktree and self._names_on_host():
            ends = (Mount(self._worktree, ""), Mount(session.repo.worktree, ""))
            jobs.append(Job(*ends, names=lambda *_: self._names_on_host()))
        with self._source:
            self._copy(jobs)
            if with_container:
                self._take_container()

    def after_create(self) -> None:
        """Fill each of the fork's mounts from the one that the parent has in that place."""
        mine = {each["Destination"]: _mount(each) for each in self._main.find()["Mounts"]}
        jobs = {}
        for source in map(_mount, self._found["Mounts"]):
            path = source.target
            if Path(path).is_relative_to(self._worktree):
                path = self._session.repo.worktree + path[len(self._worktree) :]
            if not (twin := mine.get(path)) or twin.source == source.source:
                continue
            if self._is_work_volume(source) and source.target == self._worktree:
                jobs[twin.source] = Job(source, twin, partial(self._names_in_copy, mine))
            elif self._is_output(source) or self._is_named_late(source):
                jobs[twin.source] = Job(source, twin)
        if jobs:
            with self._source:
                self._copy(list(jobs.values()))

    def _copy(self, jobs: list[Job]) -> None:
        engine, read = self._engine, {job.source.source for job in jobs}

        def is_read(mount: Any) -> bool:
            source = _mount(mount).source
            is_in_worktree = self._worktree in read and Path(source).is_relative_to(self._worktree)
            return source in read or is_in_worktree

        listed = container.of_session(engine, self._parent)
        found = filter(None, (engine.inspect("containers", each["Id"]) for each in listed))
        writers = [each["Id"] for each in found if any(map(is_read, each["Mounts"]))]
        self._source.copy(self._plain_image, jobs, writers)

    def _names_on_host(self) -> list[str]:
        """List the ignored files in the host's worktree that the parent's containers can see."""
        parent, described = self._parent, self._parent.spec.services
        seen = [self._worktree]
        if any(map(self._is_work_volume, map(_mount, self._found["Mounts"]))):
            seen = described.host_files() if described else []
        names = [
            name
            for name in (self._ignored.on_host() if seen else ())
            if name not in (parent.state.snapshot.outputs)
            and any(_overlap(f"{self._worktree}/{name}", path) for path in seen)
        ]
        self._ignored.make_room(names)
        return names

    def _names_in_copy(self, mounts: dict[str, Mount], shell: Shell, folder: str) -> list[str]:
        """List the ignored files of a synced copy, but for those whose replacement would end one
        of the fork's mounts."""
        chosen = self._ignored.in_copy(shell.run, folder)
        taken = {str(each) for path in mounts for each in (path, *Path(path).parents)}
        return [name for name in chosen if f"{self._session.repo.worktree}/{name}" not in taken]

    def _is_work_volume(self, mount: Mount) -> bool:
        return mount.source == f"{self._parent.name}-work"

    def _is_output(self, mount: Mount) -> bool:
        is_overlay = mount.source.startswith(f"{self._parent.name}-output-")
        return is_overlay or Path(mount.source).is_relative_to(self._parent.outputs_dir)

    def _is_named_late(self, mount: Mount) -> bool:
        """True for a plain volume whose name is known only once the fork's container exists: an
        anonymous one, or one that is named for its path."""
        if not re.fullmatch(f"[0-9a-f]{{64}}|{self._parent.name}_[0-9a-f]{{12}}", mount.source):
            return False
        return not (self._engine.api("GET", f"/volumes/{mount.source}") or {}).get("Options")

    def _take_container(self) -> None:
        if not self._has_database_open():
            with suppress(EngineError):  # a file was cut short while it was read
                return self._take_snapshot(pausing=[])
        return self._take_snapshot(pausing=[self._found["Id"]])

    def _take_snapshot(self, pausing: list[str]) -> None:
        engine, session, key = self._engine, self._session, snapshots.fork_key(self._session)
        with (
            files.named_lock(f"snapshot-{key}"),
            snapshots.taking(engine, key, session) as (snapshot, about),
        ):
            snapshot.use(session.folder)
            about.fork = session.id
            with self._source.paused(pausing):
                about.size = snapshot.commit(engine, self._parent, self._system, pause=False)
        session.state.engine.image = Image(snapshot.tag, self._system)

    def _has_database_open(self) -> bool:
        """Tell whether a file of the container's own is open to read and write. A log is not."""
        if self._found["State"]["Status"] != "running":
            return False
        transport = DockerTransport(Container(self._engine, self._parent), self._system.user)
        elsewhere = ("/dev", "/proc", *(each["Destination"] for each in self._found["Mounts"]))
        with suppress(SpwnEnvError), Shell(transport) as shell:
            listed = os.fsdecode(shell.run("ls -l /proc/[0-9]*/fd 2>/dev/null || :"))
            paths = re.findall(r"(?m)^lrw.* -> (/.*)(?<! \(deleted\))$", listed)
            return any(not any(map(Path(path).is_relative_to, elsewhere)) for path in paths)
        return True


def _mount(inspected: Any) -> Mount:
    if inspected["Type"] == "volume":
        return Mount(inspected["Name"], inspected["Destination"], kind="volume")
    # Docker Desktop reports a source as its VM has it.
    return Mount(inspected["Source"].removeprefix("/host_mnt"), inspected["Destination"])


def _overlap(one: str, other: str) -> bool:
    return Path(one).is_relative_to(other) or Path(other).is_relative_to(one)
