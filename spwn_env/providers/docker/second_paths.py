"""The worktree at the paths where a devcontainer expects it, besides its own.

They are mounts, so they are there before the first process, and the engine fills a volume below
one of them with what the image has there.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from spwn_env.model.repo import Repo
from spwn_env.model.spec import Mount, Spec
from spwn_env.util import files


def of(spec: Spec, repo: Repo) -> list[str]:
    paths = [*filter(None, [spec.workspace_folder]), *spec.other_folders]
    if f"/workspaces/{os.path.basename(repo.worktree)}" in paths:  # an older Spec lists no others
        paths.append(f"/workspaces/{os.path.basename(repo.main)}")
    worktree = Path(repo.worktree)
    apart = (
        p for p in paths if not (worktree.is_relative_to(p) or Path(p).is_relative_to(worktree))
    )
    return list(dict.fromkeys(apart))


def free(paths: Iterable[str], mounts: list[Mount]) -> list[str]:
    """Those with no mount at or below them, and no folder of the user's around them."""
    ours = files.state_dir().resolve()

    def is_in_the_way(mount: Mount, path: str) -> bool:
        is_users = mount.kind == "bind" and not Path(mount.source).resolve().is_relative_to(ours)
        is_around = is_users and Path(path).is_relative_to(mount.target)
        return is_around or Path(mount.target).is_relative_to(path)

    return [path for path in paths if not any(is_in_the_way(mount, path) for mount in mounts)]


def repeated(mounts: list[Mount], worktree: str, paths: Iterable[str]) -> list[Mount]:
    """`mounts`, with each one at or below the worktree at every one of `paths` too."""
    by_target = {mount.target: mount for mount in mounts}
    for path in paths:
        for mount in mounts:
            if Path(mount.target).is_relative_to(worktree):
                twin = replace(mount, target=path + mount.target[len(worktree) :])
                if mount.kind == "volume" and mount.target == worktree:
                    # Or the image's files would land in a synced copy, and then on the host.
                    twin = replace(twin, options=("volume-nocopy=true",))
                by_target.setdefault(twin.target, twin)
    return sorted(by_target.values(), key=lambda mount: mount.target.count("/"))


def image_volumes(declared: Iterable[str], worktree: str, paths: list[str]) -> Iterator[str]:
    """Where in the worktree the image's own `VOLUME`s below `paths` are."""
    for target in map(os.path.normpath, declared):
        yield from (worktree + target[len(p) :] for p in paths if target.startswith(f"{p}/"))
