"""The agents' folders of a session that can mount the host's files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, login, private, seeding
from spwn_env.features.agents.description import Kit, Note
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.util import files

LOGIN_INSIDE = "/run/spwn-env/login"


def provision(
    session: Session, kit: Kit, brief: str, can_mount: Callable[[Path], bool]
) -> Iterator[Mount]:
    """Make and fill an agent's folders. Yields the mounts that put them inside."""
    agent, own = kit.agent, private.folder(session, kit.agent)
    with files.locked(login.our_folder(agent)):
        files.private_dir(login.shared_folder(agent))
        files.private_dir(own)
        login.share(agent)
    with suppress(FileExistsError):
        (own / agent.login).symlink_to(f"{LOGIN_INSIDE}/{agent.name}/{agent.login}")
    yield Mount(str(own), kit.folder)
    yield Mount(str(login.shared_folder(agent)), f"{LOGIN_INSIDE}/{agent.name}")
    new = list(seeding.seed(kit, partial(read, session, kit), brief))
    for target, source in _without_links(kit.read_only):
        if can_mount(source):
            yield Mount(str(source), target, read_only=True)
            name = os.path.relpath(target, kit.folder)
            if name.startswith(("hooks", "plugins")):  # their scripts may spell out the host's path
                yield Mount(str(source), str(agent.host_folder / name), read_only=True)
        elif target.startswith(f"{kit.folder}/"):
            new += seeding.tree(target, source)
        else:
            message = f"The engine cannot mount {source}, so it is not in the session."
            kit.notes.append(Note(message, "Move it to a folder that the engine shares."))
    write(session, kit, new)
    yield from make_shared_folders(session, agent, kit.folder)


def make_shared_folders(session: Session, agent: Agent, inside: str) -> list[Mount]:
    mounts = []
    for name in _state_folders(session, agent):
        source = agent.host_folder / name
        if not (source.is_symlink() and name.endswith("/memory")):  # a session made that link
            mounts.append(Mount(str(files.private_dir(source)), f"{inside}/{name}"))
            _marker(session, agent, source).touch()
    for name in agent.programs_in_state:
        source = files.private_dir(agent.host_folder / name)
        mounts.append(Mount(str(source), f"{inside}/{name}", read_only=True))
    return mounts


def read(session: Session, kit: Kit, path: str) -> bytes | None:
    return private.read(*_on_host(session, kit, path))


def write(session: Session, kit: Kit, new: Iterable[seeding.File]) -> None:
    for file in new:
        try:
            private.write(*_on_host(session, kit, file.path), file)
        except (NotADirectoryError, IsADirectoryError):
            message = f"The session has put a link or a folder in the way of {file.path}."
            kit.notes.append(Note(message, "Remove it there, and run `spwn-env up --rebuild`."))


def _on_host(session: Session, kit: Kit, path: str) -> tuple[Path, str]:
    if path.startswith(f"{kit.folder}/"):
        return private.folder(session, kit.agent), os.path.relpath(path, kit.folder)
    return files.private_dir(session.private_main), os.path.relpath(path, kit.repo.main)


def markers(session: Session) -> list[Path]:
    """A path for each shared folder, which is there until that folder is removed."""
    folders = ((a, a.host_folder / n) for a in agents_in_use() for n in _state_folders(session, a))
    return [_marker(session, agent, path) for agent, path in folders if not path.is_symlink()]


def _marker(session: Session, agent: Agent, folder: Path) -> Path:
    """The host's Claude removes a folder that is empty, which would end the mount."""
    return folder / f".{session.name}" if agent is CLAUDE else folder


def remove(session: Session) -> None:
    """Remove the session's folders, and with the last session the shared login."""
    from spwn_env.features.agents import transcripts

    transcripts.rescue(session)
    for marker in filter(Path.is_file, markers(session)):
        marker.unlink()
    for agent in agents_in_use():
        ours = login.our_folder(agent)
        if not ours.is_dir():
            continue
        with files.locked(ours):
            for folder in ours.glob(f"{session.name}*"):
                files.remove_tree(folder)
            if not any(ours.glob("spwn-env-*")):
                files.private_dir(login.shared_folder(agent))
                login.share(agent)
                if agent.host_login.exists() or not login.exists(agent):
                    files.remove_tree(ours)
    with suppress(OSError):  # only if no transcript was written
        (CLAUDE.host_folder / "projects" / claude.slug(session.repo.worktree)).rmdir()


def _state_folders(session: Session, agent: Agent) -> tuple[str, ...]:
    if agent is not CLAUDE:
        return agent.state
    transcripts, project = claude.slug(session.repo.worktree), claude.slug(session.repo.main)
    return f"projects/{transcripts}", f"projects/{project}/memory"


def _without_links(folders: Mapping[str, Path]) -> Iterator[tuple[str, Path]]:
    """A link, as dotfile managers make, leads nowhere inside; so mount what it leads to."""
    for target, folder in folders.items():
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        if any(entry.is_symlink() for entry in entries):
            yield from ((f"{target}/{e.name}", e.resolve()) for e in entries if os.path.exists(e))
        else:
            yield target, folder
