"""Starts a container from a cached setup, or from a fork's parent. snapshots.py is the store.

Outputs in a synced copy are kept in a volume. Those of a bound worktree are kept in the cache
folder, and a session mounts an overlay on each, or a copy of it.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import join
from typing import Any

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.model import setup_files
from spwn_env.model.copies import IgnoredFiles
from spwn_env.model.plan import Plan
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Provider, Restored, Written, lost_outputs_mark
from spwn_env.providers.docker import container, copying, privileges, snapshots, user_image, volumes
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.copying import Job, LiveSource
from spwn_env.providers.docker.engine import EngineError
from spwn_env.providers.docker.snapshots import About, Snapshot
from spwn_env.providers.docker.transport import DockerTransport
from spwn_env.providers.mounts import NO_COPY
from spwn_env.transports.shell import Shell
from spwn_env.util import files, globs, process

_OUTPUTS = "/outputs"  # the key of the outputs' volume, which no service's volume has
_OUTPUTS_INSIDE = "/run/spwn-env/outputs"
_FILL = 'cd "$work"; rm -rf -- "$@"; cd "$cached"; cp -a --parents -- "$@" "$work/"'
_PART = "part"  # for State.rows_key: a copy of the services' data was under way


class DockerSnapshots:
    def __init__(self, provider: Provider, main: Container) -> None:
        self._provider, self._main = provider, main
        self._engine, self._session = main.engine, main.session
        self._work = copying.volume(f"{main.session.name}-work")
        self._fork: _Fork | None = None
        self._snapshot: Snapshot | None = None  # the restored one
        self._folder = main.session.outputs_dir  # of the outputs that are to be mounted
        self._plain_image = ""  # for helpers: the one that no setup has changed
        self._had_data = self._is_copy_new = False
        self._unfilled_copies: list[Path] = []  # by the output's index
        self._unfilled_names: list[str] = []  # in a synced copy

    def can_take(self) -> bool:
        self._had_data = self._has_data()  # before the services start
        return not volumes.has_copy(self._engine, self._session)

    def take(self, key: str, written: Written, secrets: Sequence[str]) -> str | None:
        session, engine = self._session, self._engine
        session.state.snapshot.rows_key = key
        if leak := self._file_with_a_secret(written.outputs, secrets):
            return leak
        with snapshots.taking(engine, key, session) as (snapshot, about):
            about.size = snapshot.commit(engine, session, self._image.system)
            self._main.remove()
            jobs = self._keep_data(snapshot, about)
            if volumes.has_copy(engine, session):
                about.outputs, about.synced_at = tuple(written.outputs), session.repo.worktree
                kept = copying.volume(snapshot.add_volume(engine, _OUTPUTS))
                jobs.append(Job(self._work, kept, lambda *_: list(written.outputs)))
            else:
                self._keep_on_host(snapshot, about, written.outputs)
            about.size += copying.copy(self._main, self._image.tag, jobs)
            about.unlisted, about.has_git_changes = tuple(written.unlisted), written.has_git_changes
        session.state.snapshot.tag = snapshot.tag
        return None

    def restore(self, key: str) -> Restored | None:
        state, has_data = self._session.state, self._has_data()
        last, state.snapshot.tag = state.snapshot.tag, ""  # until the outputs are all there
        for snapshot in snapshots.stored(key):
            about = snapshot.about
            image = about and user_image.find(self._engine, snapshot.tag)
            if about and image and self._is_usable(snapshot, about, has_data):
                break
        else:
            return None
        snapshot.use(self._new_outputs_folder())
        self._snapshot, self._plain_image, state.engine.image = snapshot, self._image.tag, image
        is_whole = not has_data or state.snapshot.rows_key in ("", key)
        if about.rows and not has_data:
            self._restore_data(snapshot, about.rows)
        state.snapshot.rows_key = key
        on_host = {name: snapshot.output(index) for index, name in enumerate(about.outputs)}
        if about.synced_at:
            on_host, self._is_copy_new = {}, not volumes.has_copy(self._engine, self._session)
            # A copy that has these outputs keeps them, with what the session has added.
            if self._is_copy_new or last != snapshot.tag:
                self._unfilled_names = setup_files.untracked(self._session.repo, about.outputs)
                self._session.save()  # or a retry would take a new, empty copy for a filled one
            else:
                state.snapshot.tag = last
        written = Written(about.outputs, about.unlisted, about.has_git_changes)
        return Restored(written, on_host, about.synced_at, is_whole)

    def fork(self, parent: Session, ignored: IgnoredFiles, *, with_container: bool) -> None:
        self._fork = _Fork(self._main, parent, ignored)
        self._fork.before_create(with_container=with_container)

    def mount(self, plan: Plan) -> None:
        snapshot, worktree = self._snapshot, self._session.repo.worktree
        folder = self._folder if snapshot else self._new_outputs_folder()
        if snapshot and self._unfilled_names:
            plan.mount(Mount(snapshot.volume(_OUTPUTS), _OUTPUTS_INSIDE, True, "volume"))
        if not plan.outputs:
            return
        targets = [f"{worktree}/{name}" for name in plan.outputs]
        self._remove_overlays()
        if snapshot and (overlays := self._overlays(snapshot, targets)):
            plan.mount(*overlays)
            return
        copies = [files.private_dir(folder / str(i)) / "copy" for i in range(len(targets))]
        for copy, target in zip(copies, targets, strict=True):
            copy.mkdir()
            plan.mount(Mount(str(copy), target))
        self._unfilled_copies = copies if snapshot else []
        # The engine syncs its files to disk, and after a copy that waits for all of the copy. So
        # the container comes first, unless it starts a program that may need the outputs.
        if plan.main_command:
            self._fill_copies()

    def fill(self, plan: Plan) -> None:
        if self._fork:
            self._fork.after_create()
        if not (snapshot := self._snapshot):
            return
        self._fill_copies()
        names = self._unfilled_names
        if names and self._is_copy_new and not plan.has_mounts_in_copy:  # no helper has to start
            places = scripts.assignments(work=plan.worktree, cached=_OUTPUTS_INSIDE)
            with self._provider.shell() as shell:
                shell.run(f"{places}{join(['set', '--', *names])}\n{_FILL}")
        elif names:
            job = Job(copying.volume(snapshot.volume(_OUTPUTS)), self._work, lambda *_: names)
            copying.copy(self._main, self._plain_image, [job])
        self._session.state.snapshot.tag = snapshot.tag

    def markers(self) -> list[Path]:
        """Only an overlay goes on needing the snapshot."""
        folders = {each.parent for each in self._mounted_overlays()}
        return [self._overlaid().marker(folder) for folder in folders]

    def replace_if_lost(self) -> None:
        """Before a restart: if the cache was deleted, put empty folders under the overlays."""
        if all(marker.exists() for marker in self.markers()):
            return
        lost_outputs_mark(self._session).touch()  # first, as new markers will hide the loss
        snapshot, overlays = self._overlaid(), self._mounted_overlays()
        for each in overlays:
            files.private_dir(snapshot.output(int(each.name)))
        for folder in {each.parent for each in overlays}:
            snapshot.use(folder)

    @property
    def _image(self) -> Image:
        assert self._session.state.engine.image
        return self._session.state.engine.image

    def _is_usable(self, snapshot: Snapshot, about: About, has_data: bool) -> bool:
        """Check for pruned volumes, which would come back empty."""
        keys = [_OUTPUTS] if about.synced_at else []
        if self._session.spec.service_models and not has_data:
            if about.rows is None:
                return False
            keys += about.rows
        return all(self._engine.api("GET", f"/volumes/{snapshot.volume(k)}") for k in keys)

    def _file_with_a_secret(self, outputs: Sequence[str], secrets: Sequence[str]) -> str | None:
        if not secrets:
            return None
        session, system = self._session, self._image.system
        changes = self._engine.api("GET", f"/containers/{session.name}/changes") or []
        listed = "".join(f"{change['Path']}\0" for change in changes)
        found = self._main.sh(
            "0" if privileges.steps_can_be_root(session.spec, system) else system.user,
            scripts.source("inside/find-values.sh"),
            *(f"{session.repo.worktree}/{name}" for name in outputs),
            input=os.fsencode("\n".join([*secrets, "", listed])),
        )
        return os.fsdecode(found).partition("\n")[0] or None

    # The services' data. Only a session that has none yet gives it to the cache, or takes it.

    def _has_data(self) -> bool:
        session = self._session
        may_have = session.spec.service_models and session.state.snapshot.rows_key != _PART
        return bool(may_have and volumes.of_data(self._engine, session))

    def _keep_data(self, snapshot: Snapshot, about: About) -> list[Job]:
        engine, session = self._engine, self._session
        if self._had_data or not session.spec.service_models or session.state.failures:
            return []
        from spwn_env.providers.docker import services

        data = services.stop_those_with_data(engine, session)  # so no session has to recover it
        about.rows = tuple(data)
        return [
            Job(copying.volume(name), copying.volume(snapshot.add_volume(engine, key)))
            for key, name in data.items()
        ]

    def _restore_data(self, snapshot: Snapshot, keys: Sequence[str]) -> None:
        engine, session = self._engine, self._session
        session.state.snapshot.rows_key = _PART
        session.save()
        ends = ((snapshot.volume(key), volumes.ensure(engine, session, key)) for key in keys)
        jobs = [Job(copying.volume(source), copying.volume(target)) for source, target in ends]
        copying.copy(self._main, self._plain_image, jobs)
        session.state.snapshot.rows_key = snapshot.key
        session.save()  # now, or a retry would copy again under services that run

    # The outputs of a bound worktree.

    def _new_outputs_folder(self) -> Path:
        if not self._session.record.replaced:  # or the old container still uses them
            with suppress(OSError):  # files of root's wait for `down`
                files.remove_tree(self._session.outputs_dir)
        self._folder = files.private_dir(self._session.outputs_dir / os.urandom(4).hex())
        return self._folder

    def _keep_on_host(self, snapshot: Snapshot, about: About, outputs: Sequence[str]) -> None:
        """Move setup's files into the snapshot. Nothing runs that could swap one for a link."""
        session, worktree = self._session, self._session.repo.worktree
        assert session.spec.cache
        if privileges.steps_can_be_root(session.spec, self._image.system):
            privileges.reclaim(self._engine, session, self._image.tag, None, str(self._folder))
        indexed = enumerate(session.state.snapshot.outputs)
        mounted, sources = {name: self._folder / str(i) / "copy" for i, name in indexed}, {}
        for name in outputs:
            source = mounted.get(name, Path(worktree, name))
            if name not in mounted and not (globs.is_plain(worktree, name) and source.exists()):
                continue
            if name in session.spec.cache.outputs or source.is_file() or any(source.iterdir()):
                sources[name] = source
        about.outputs = tuple(sorted(sources, key=lambda name: sources[name].is_file()))
        for index, name in enumerate(about.outputs):
            setup_files.move(sources[name], snapshot.output(index))
        du = [process.require("du", "Install coreutils."), "-sk", str(snapshot.folder)]
        about.size += 1024 * int(process.run(du, timeout=600).stdout.split()[0])

    def _fill_copies(self) -> None:
        copies, self._unfilled_copies = self._unfilled_copies, []
        for index, copy in enumerate(copies):
            assert self._snapshot
            setup_files.fill(copy, self._snapshot.output(index))

    def _overlays(self, snapshot: Snapshot, targets: Sequence[str]) -> list[Mount]:
        """Return an overlay for each output, or none where the engine cannot mount them. The
        snapshot's first user tries them, and notes the result in its folder."""
        works, fails = snapshot.folder / "overlay", snapshot.folder / "no-overlay"
        # The kernel's option list has no quoting for these.
        is_awkward = re.search(r'[,:\\"]', f"{snapshot.folder}{self._folder}")
        is_unwanted = is_awkward or os.environ.get("SPWN_ENV_SNAPSHOT_MODE") == "copy"
        is_possible = self._provider.machine.same_kernel and not self._image.system.rootless
        if is_unwanted or not is_possible or fails.exists():
            return []
        mounts = [self._overlay(snapshot, index, target) for index, target in enumerate(targets)]
        if not works.exists():
            try:
                trial = ContainerSpec(self._plain_image, ["/bin/sh", "-c", ":"], mounts=mounts)
                container.run_helper(self._engine, self._session, trial)
            except EngineError as error:
                if "mount" not in error.cause:
                    raise
            # Podman drops the options, and gives an empty volume.
            (works if _was_mounted(self._folder / "0") else fails).touch()
        if fails.exists():
            self._remove_overlays()
            return []
        return mounts

    def _overlay(self, snapshot: Snapshot, index: int, target: str) -> Mount:
        """Make a volume that shows a cached output, and writes to the session's own folder."""
        session, base = self._session, self._folder / str(index)
        upper, work = base / "changes", base / "work"
        for folder in (upper, work):
            folder.mkdir(parents=True)
        layers = f"lowerdir={snapshot.output(index)},upperdir={upper},workdir={work}"
        options = {"type": "overlay", "device": "overlay", "o": layers}
        name = f"{session.name}-output-{self._folder.name}-{index}"
        volumes.create(self._engine, name, session.labels, options)
        return Mount(name, target, kind="volume", options=(NO_COPY,))

    def _remove_overlays(self) -> None:
        """Overlays have names, so that each can be mounted twice. So they outlive a container."""
        name = self._session.name
        start = f"{name}-output-{self._folder.name if self._session.record.replaced else ''}"
        self._main.remove()  # such as one whose record was lost
        for volume in self._engine.labelled("volumes", f"{container.NAME_LABEL}={name}"):
            if volume["Name"].startswith(start):
                container.remove_volume(self._engine, volume["Name"])

    def _mounted_overlays(self) -> list[Path]:
        return list(filter(_was_mounted, self._session.outputs_dir.glob("*/*")))

    def _overlaid(self) -> Snapshot:
        return Snapshot.tagged(self._session.state.snapshot.tag or self._image.tag)


def _was_mounted(overlay: Path) -> bool:
    """Look for the folder that the kernel makes when it mounts an overlay."""
    return (overlay / "work" / "work").exists()


class _Fork:
    """Copies a parent's container, files and volumes. The container's own changes become a
    snapshot. The rest goes straight to where the fork keeps it."""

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
        from spwn_env.providers.docker import services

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
