"""Guards: the read-only mounts that keep a session from writing what steers the host.

A mount ends when the host replaces or removes the path under it, as every `git config` does. Only
a new start puts it back. File times tell cheaply that it may have happened; the environment's own
mount table tells whether it did.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from spwn_env.model.record import Guards
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.util import files, output
from spwn_env.workspaces import protected

# Everyday work on the host changes these, and none of them runs a program.
_HARMLESS = (
    r"branch\..*\.(merge|rebase|vscode-merge-base)\n.*|branch\..*\.(push)?remote\n[\w-]+"
    r"|user\.(name|email)\n.*"
)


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


def arm(
    session: Session, layout: Layout, git_config: Mapping[str, str], outputs: list[str]
) -> None:
    """`outputs` are no guards, but their mounts end in the same way."""
    # A folder cannot be replaced without what is in it, and .git/worktrees is touched all the time.
    innermost = [
        path for path in layout.guarded if not any(p.startswith(f"{path}/") for p in layout.guarded)
    ]
    session.state.guards = Guards(
        [*innermost, *outputs],
        outputs,
        {path: os.stat(path).st_ino for path in innermost if os.path.isdir(path)},
        {path: _changed_at(path) for path in layout.watched},
        list(_digests(git_config)),
    )
    settle(session)


def settle(session: Session) -> None:
    """All is well as of now."""
    session.armed.touch()
    session.reported.touch()


def shell_test(session: Session) -> str:
    """A launcher's condition that holds while nothing needs a closer look."""
    noted, stamp = session.state.guards, '"$spwn_folder/armed"'
    if not noted:
        return ":"
    present = [*noted.guarded, *(path for path, was in noted.watched.items() if was)]
    absent = [path for path, was in noted.watched.items() if not was]
    return " &&\n".join(
        [f"[ -e {path} ] && ! [ {path} -nt {stamp} ]" for path in map(quote, present)]
        + [f"[ ! -e {path} ]" for path in map(quote, absent)]
    )


def touched(session: Session) -> list[str]:
    """The guarded paths whose mounts may have ended."""
    since = _changed_at(session.armed)
    guarded = (session.state.guards or Guards()).guarded
    return [path for path in guarded if not 0 < _changed_at(path) <= since]


def forget_gone(session: Session) -> None:
    """Stop guarding what is gone and would not be made again, such as a nested worktree."""
    noted = session.state.guards or Guards()
    gone = [p for p in touched(session) if p not in noted.outputs and not os.path.lexists(p)]
    if gone:
        layout = lay_out(session.repo, session.repo.git_config())
        gone = [path for path in gone if path not in layout.guarded]
        noted.guarded = [path for path in noted.guarded if path not in gone]
        noted.watched |= {path: 0 for path in gone if path in layout.watched}
        session.save()


def replaced(session: Session) -> list[str]:
    """The best guess at `unmounted`, when there is no mount table to ask."""
    noted = session.state.guards or Guards()

    def is_same_folder(path: str) -> bool:
        return os.path.isdir(path) and os.stat(path).st_ino == noted.folders.get(path)

    known = noted.exposed
    return [path for path in touched(session) if path in known or not is_same_folder(path)]


def unmounted(paths: Iterable[str], mountinfo: str) -> list[str]:
    fields = (line.split(" ") for line in mountinfo.splitlines())
    live = (field[4] for field in fields if len(field) > 4 and not field[3].endswith("//deleted"))
    points = {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point) for point in live}
    return [path for path in paths if path not in points]


def report_changes(session: Session, exposed: Iterable[str]) -> None:
    """Warn, once, of what changed where the session could write."""
    if found := changes(session, exposed)[:20]:
        session.save()
        session.reported.touch()
        with open(session.alerts, "a", errors="replace") as alerts:
            alerts.writelines(f"{change}\n" for change in found)
        listed = "".join(f"\n  {change}" for change in found)
        output.warn(
            f"These steer what runs on your machine, and the session could write them:{listed}\n"
            "If that was not you, undo it before you run git or an agent in this repo."
        )


def changes(session: Session, exposed: Iterable[str]) -> list[str]:
    """What is new since the last report. The record, in memory, takes it as known."""
    noted = session.state.guards
    if not noted or not os.path.isdir(session.repo.worktree):
        return []
    since, found = _changed_at(session.reported), []
    for path, was in noted.watched.items():
        if (now := _changed_at(path)) != was:
            found += [f"{path} {'changed' if was else 'appeared'}"] if now else []
            noted.watched[path] = now
    for path in exposed:
        if os.path.basename(path) in ("config", "config.worktree"):
            settings = _digests(session.repo.git_config("local", "worktree"))
            keys = (key for mark, key in settings.items() if mark not in noted.git_config)
            found += [f"git's {re.sub('//[^/]*@', '//', key)} was set" for key in keys]
            noted.git_config = list(settings)
        elif path not in noted.outputs:
            found += [f"{name} changed" for name in _written_since(path, since)]
    return found


def _digests(git_config: Mapping[str, str]) -> dict[str, str]:
    """Settings can hold tokens, so only digests are stored."""
    risky = (key for key in git_config if not re.fullmatch(_HARMLESS, f"{key}\n{git_config[key]}"))
    return {files.digest(key, git_config[key]): key for key in risky}


def _changed_at(path: str | Path) -> int:
    """0 for a path that does not exist."""
    with suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0


def _written_since(path: str, since: int) -> Iterator[str]:
    found = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    for name in found if os.path.isdir(path) else [path]:
        if _changed_at(name) > since:
            yield name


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
