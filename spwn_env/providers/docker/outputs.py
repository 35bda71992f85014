"""A session's private copy of a snapshot's output folders, mounted over the worktree's own."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from spwn_env.errors import SpwnEnvError
from spwn_env.model.spec import Mount
from spwn_env.providers.docker.container import mount_flag
from spwn_env.util import files, process


def can_overlay(rootless: bool, *paths: Path) -> bool:
    if os.environ.get("SPWN_ENV_SNAPSHOT_MODE") == "copy" or rootless or sys.platform != "linux":
        return False
    # The kernel's option list has no quoting for these.
    return not any(re.search(r'[,:\\"]', str(path)) for path in paths)


def overlay(cached: Path, own: Path, target: str, labels: Mapping[str, str]) -> str:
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


def was_mounted(own: Path) -> bool:
    """The kernel makes this folder when it mounts an overlay."""
    return (own / "work" / "work").exists()


def empty(own: Path, target: str) -> Mount:
    folder = files.private_dir(own) / "copy"
    folder.mkdir()
    return Mount(str(folder), target)


def fill(folder: Path, cached: Path) -> None:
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
