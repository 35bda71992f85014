"""Making a snapshot of a setup, and starting a container from one with a copy of its outputs."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.spec import CACHEABLE, Mount
from spwn_env.providers.docker import container, privileges, snapshots, user_image
from spwn_env.providers.docker.container import Container, mount_flag
from spwn_env.providers.docker.engine import EngineError
from spwn_env.providers.docker.snapshots import Snapshot
from spwn_env.util import files, process

# Starts the container with more mounts and more arguments.
Run = Callable[[list[Mount], list[str]], None]


class CachedSetup:
    def __init__(self, own: Container) -> None:
        self._own, self._engine, self._session = own, own.engine, own.session
        self._snapshot: Snapshot | None = None
        with suppress(OSError):  # files of root's wait for `down`
            files.remove_tree(self._session.outputs_dir)
        self._folder = files.private_dir(self._session.outputs_dir / os.urandom(4).hex())

    def use(self, key: str) -> bool:
        for snapshot in snapshots.stored(key):
            if snapshot.about and (image := user_image.find(self._engine, snapshot.tag)):
                snapshot.use(self._folder)
                self._snapshot, self._session.state.image = snapshot, image
                return True
        return False

    def file_with_a_secret(self, targets: list[str], secrets: Sequence[str]) -> str | None:
        session, own = self._session, self._own
        if not secrets:
            return None
        changes = self._engine.api("GET", f"/containers/{own.name}/changes") or []
        listed = "".join(f"{change['Path']}\0" for change in changes)
        system = _image(session).system
        found = own.sh(
            "0" if privileges.steps_can_be_root(session.spec, system) else system.user,
            scripts.source("inside/find-values.sh"),
            *targets,
            input=os.fsencode("\n".join([*secrets, "", listed])),
        )
        return os.fsdecode(found).partition("\n")[0] or None

    def commit(self, snapshot: Snapshot, outputs: Sequence[str]) -> None:
        session, engine = self._session, self._engine
        system = user_image.probe(engine, session.name, _image(session).system)
        labels = {container.CACHE_LABEL: "snapshot"}
        labels[user_image.SYSTEM_LABEL] = container.as_label(system)
        container.commit(engine, session, session.name, snapshot.tag, labels)
        layer = engine.api("GET", f"/images/{snapshot.tag}/history")[0]["Size"]
        du = [process.require("du", "Install coreutils."), "-sk", str(snapshot.folder)]
        size = layer + 1024 * int(process.run(du, timeout=600).stdout.split()[0])
        about = (session.repo.main, engine.endpoint, size, tuple(outputs))
        snapshot.finish(snapshots.About(snapshots.VERSION, *about))

    def run_on_overlays(self, targets: list[str], run: Run) -> bool:
        """False where the engine does not mount them, with no container left."""
        snapshot, session = self._snapshot, self._session
        if not (snapshot and targets) or (ignored := snapshot.folder / "no-overlay").exists():
            return False
        # The kernel's option list has no quoting for these.
        is_awkward = re.search(r'[,:\\"]', f"{snapshot.folder}{self._folder}")
        if is_awkward or os.environ.get("SPWN_ENV_SNAPSHOT_MODE") == "copy":
            return False
        own = [self._folder / str(index) for index in range(len(targets))]
        args = [
            _overlay(snapshot.output(index), own[index], target, session.labels)
            for index, target in enumerate(targets)
        ]
        try:
            run([], args)
            if all(map(_was_mounted, own)):
                return True
            ignored.touch()  # Podman drops the options, and gives an empty volume
        except EngineError as error:
            if "mount" not in error.cause:
                raise
        container.remove(self._engine, session, session.name)
        return False

    def run_on_copies(self, targets: list[str], run: Run, *, fill_first: bool) -> None:
        """The engine syncs its files to disk, and after a copy that waits for all of the copy. So
        the container comes first, unless it starts a program that may need the outputs."""
        copies = [files.private_dir(self._folder / str(i)) / "copy" for i in range(len(targets))]
        for copy in copies:
            copy.mkdir()
        mounts = [Mount(str(copy), target) for copy, target in zip(copies, targets, strict=True)]
        if not fill_first:
            run(mounts, [])
        for index, copy in enumerate(copies):
            if self._snapshot:
                _fill(copy, self._snapshot.output(index))
        if fill_first:
            run(mounts, [])


def markers(session: Session) -> list[Path]:
    """Only an overlay goes on needing the snapshot."""
    overlays = (work.parent for work in session.outputs_dir.glob("*/*/work"))
    folders = {own.parent for own in overlays if _was_mounted(own)}
    return [Snapshot.tagged(_image(session).tag).marker(folder) for folder in folders]


def do_without_snapshot(session: Session) -> None:
    """The cache was deleted. Put empty folders under the overlays, and have setup fill them."""
    snapshot = Snapshot.tagged(_image(session).tag)
    for own in (work.parent for work in session.outputs_dir.glob("*/*/work")):
        files.private_dir(snapshot.output(int(own.name)))
        if not snapshot.marker(own.parent).exists():
            snapshot.use(own.parent)
    cached = session.spec.steps_of(CACHEABLE)
    session.record.done = [name for name in session.record.done if name not in cached]
    session.save()


def _image(session: Session) -> Image:
    assert session.state.image
    return session.state.image


def _overlay(cached: Path, own: Path, target: str, labels: Mapping[str, str]) -> str:
    """The argument of `docker run` for a volume that shows `cached` and writes to `own`."""
    upper, work = own / "changes", own / "work"
    for folder in (upper, work):
        folder.mkdir(parents=True)
    options = (
        "type=overlay",
        "device=overlay",
        f"o=lowerdir={cached},upperdir={upper},workdir={work}",
    )
    mount = Mount("", target, kind="volume")
    marks = (f"volume-label={key}={value.strip()}" for key, value in labels.items())
    return mount_flag(
        mount, "volume-nocopy=true", *marks, *(f"volume-opt={option}" for option in options)
    )


def _was_mounted(own: Path) -> bool:
    """The kernel makes this folder when it mounts an overlay."""
    return (own / "work" / "work").exists()


def _fill(folder: Path, cached: Path) -> None:
    """Hard links would be quicker, but a write through one changes the cache."""
    from concurrent.futures import ThreadPoolExecutor

    entries = list(map(str, cached.iterdir()))
    # Many small files keep one `cp` waiting on the processor, not on the disk.
    workers = min(os.cpu_count() or 1, 8)
    shares = min(len(entries), max(workers, len(entries) // 500))
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda first: _copy_into(folder, entries[first::shares]), range(shares)))


def _copy_into(folder: Path, entries: list[str]) -> None:
    cp = process.require("cp", "Install coreutils.")
    for flags in (["-a", "-c" if sys.platform == "darwin" else "--reflink=auto"], ["-af"]):
        copied = process.run([cp, *flags, *entries, str(folder)], timeout=3600)
        if not copied.returncode:
            return
    raise SpwnEnvError(
        f"Setup's result could not be copied from the cache: {os.fsdecode(copied.stderr[-300:])}",
        "Free some space (`spwn-env gc` may help), then try again.",
    )
