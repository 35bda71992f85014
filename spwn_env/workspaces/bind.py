"""The mounts that show a worktree at its own path, less what steers the host.

After each turn the host runs git and hooks in this folder, so whatever steers them is code on the
host. docs/security.md lists what these mounts cannot close.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spwn_env.errors import SpwnEnvError
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Mount
from spwn_env.util import files
from spwn_env.workspaces import protected


class Layout(NamedTuple):
    mounts: list[Mount]
    guarded: list[str]  # read-only
    watched: list[str]  # no mount can hold these: links, and files that must not appear
    empty_folders: list[str]  # guarded folders of the worktree that only hold the name


def lay_out(repo: Repo, git_config: Mapping[str, str]) -> Layout:
    """Makes the guarded paths that do not exist yet, in ways that git does not commit."""
    worktree, entry, common = Path(repo.worktree), Path(repo.git_dir), Path(repo.common_dir)
    writable = [worktree, common, entry]
    own_folders = [*protected.FOLDERS, *protected.hook_folders(repo, git_config)]
    folders = [worktree / name for name in own_folders]
    folders += [common / "hooks", common / "info", common / "worktrees"]
    made = [common / "config.worktree", entry / "config.worktree"]
    existing = [common / "config", *_nested_worktrees(repo), *_our_folders()]
    existing += [worktree / name for name in protected.included_files(repo, git_config)]
    existing += [worktree / name for name in protected.FILES]
    if entry != common:
        existing += [worktree / ".git", entry / "commondir", entry / "gitdir", common / "modules"]
    for module in _submodules(entry / "modules"):
        folders.append(module / "hooks")
        existing.append(module / "config")

    for path in (*folders, *made):
        if not os.path.lexists(path) and _is_plain(path):
            with suppress(FileExistsError):
                path.touch() if path in made else path.mkdir(parents=True)
    guarded, watched = [], [common / "commondir"]
    for path in dict.fromkeys([*folders, *made, *existing]):
        real, exists = Path(os.path.realpath(path)), os.path.exists(path)
        if _below(path, writable) and (real != path or not exists):
            watched.append(path)
        if exists and _below(real, writable):
            guarded.append(real)

    # A mount point cannot be renamed, but a plain folder above it could, with the mount in it.
    above = [p for path in guarded for p in path.parents if _below(p, writable)]
    writable += [path for path in above if not _below(path, guarded)]
    mounts = {path: Mount(str(path), str(path)) for path in writable}
    for path in guarded:
        mounts[path] = Mount(str(path), str(path), read_only=True)
    empty = [name for name in own_folders if worktree / name in guarded]
    return Layout(
        list(mounts.values()),
        list(map(str, dict.fromkeys(guarded))),
        list(map(str, watched)),
        [name for name in empty if (worktree / name).is_dir() and not os.listdir(worktree / name)],
    )


def make_folders(repo: Repo, names: Iterable[str]) -> None:
    for path in (Path(repo.worktree, name) for name in names):
        if not _is_plain(path) or path.is_file():
            raise SpwnEnvError(f"{path} is not a plain folder, and setup fills it.", "Remove it.")
        path.mkdir(parents=True, exist_ok=True)


def remove_empty_folders(repo: Repo, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            os.rmdir(os.path.join(repo.worktree, name))


def merged(*groups: Iterable[Mount]) -> list[Mount]:
    """One mount per target, the last one given, and each after those that it lies in."""
    by_target = {mount.target: mount for group in groups for mount in group}
    return sorted(by_target.values(), key=lambda mount: mount.target.count("/"))


def require_source(mount: Mount) -> None:
    if mount.kind == "bind" and not os.path.exists(mount.source):
        raise SpwnEnvError(
            f"{mount.source} is to be mounted, but does not exist.",
            "Make it, or take it out of `mounts`.",
        )


def make_mount_points(mounts: list[Mount]) -> None:
    """Make the mount points that lie in other mounts, which an engine would make as root."""
    for mount in mounts:
        require_source(mount)
        around = [outer for outer in mounts if mount.target.startswith(outer.target + "/")]
        if not around or around[-1].kind != "bind":
            continue
        point = Path(os.path.realpath(around[-1].source) + mount.target[len(around[-1].target) :])
        if not _is_plain(point):
            raise SpwnEnvError(f"{point} is a link, where a mount is to go.", "Remove the link.")
        if not point.exists():
            is_file = mount.kind == "bind" and not os.path.isdir(mount.source)
            (point.parent if is_file else point).mkdir(parents=True, exist_ok=True)
            if is_file:
                point.touch()


def _is_plain(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _below(path: Path, folders: Iterable[Path]) -> bool:
    return str(path).startswith(tuple(f"{folder}/" for folder in folders))


def _our_folders() -> list[Path]:
    """These lie in the worktree when the home folder is itself a repo."""
    return [files.state_dir(), files.cache_dir(), files.xdg_dir("XDG_CONFIG_HOME", ".config")]


def _nested_worktrees(repo: Repo) -> Iterator[Path]:
    if repo.git_dir == repo.common_dir:
        for pointer in Path(repo.common_dir).glob("worktrees/*/gitdir"):
            other = (pointer.parent / os.fsdecode(pointer.read_bytes()).rstrip("\n")).resolve()
            if other.exists():
                yield other.parent


def _submodules(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir() if folder.is_dir() and _is_plain(folder) else ():
        is_git_dir = (path / "HEAD").exists()
        if is_git_dir:
            yield path
        yield from _submodules(path / "modules" if is_git_dir else path)
