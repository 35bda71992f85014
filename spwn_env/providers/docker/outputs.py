"""A session's private copy of a snapshot's output folders, mounted over the worktree's own."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from spwn_env import files, process
from spwn_env.errors import SpwnEnvError
from spwn_env.providers.docker.container import mount_flag
from spwn_env.spec import Mount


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


def copy(cached: Path | None, own: Path, target: str) -> Mount:
    """Hard links would be quicker, but a write through one changes the cache."""
    folder = files.private_dir(own) / "copy"
    if cached is None:
        folder.mkdir()
        return Mount(str(folder), target)
    cp = process.require("cp", "Install coreutils.")
    for flags in (["-a", "-c" if sys.platform == "darwin" else "--reflink=auto"], ["-a"]):
        files.remove_tree(folder)
        copied = process.run([cp, *flags, str(cached), str(folder)], timeout=3600)
        if not copied.returncode:
            return Mount(str(folder), target)
    raise SpwnEnvError(
        f"{target} could not be copied from the cache: {os.fsdecode(copied.stderr[-300:])}",
        "Free some space (`spwn-env gc` may help), then try again.",
    )
