"""The agents' folders of a session that can mount the host's files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, login
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.util import files

LOGIN_INSIDE = "/run/spwn-env/login"


def provision(session: Session, home: str, values: Mapping[str, str]) -> list[Mount]:
    """Make the folders. Returns the mounts that put them under `home`."""
    mounts: list[Mount] = []
    for agent in agents_in_use():
        inside = os.path.join(home, f".{agent.name}")
        private = _seed(session, agent, values)
        mounts.append(Mount(str(private), inside))
        mounts.append(Mount(str(login.shared_folder(agent)), f"{LOGIN_INSIDE}/{agent.name}"))
        mounts += _read_only_folders(agent, inside)
        for name in _state_folders(session, agent):
            source = agent.host_folder / name
            if not (source.is_symlink() and name.endswith("/memory")):  # a session made that link
                mounts.append(Mount(str(files.private_dir(source)), f"{inside}/{name}"))
                _marker(session, agent, source).touch()
        for name in agent.programs_in_state:
            source = files.private_dir(agent.host_folder / name)
            mounts.append(Mount(str(source), f"{inside}/{name}", read_only=True))
    return mounts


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
            files.remove_tree(ours / session.name)
            if not any(ours.glob("spwn-env-*")):
                files.private_dir(login.shared_folder(agent))
                login.share(agent)
                if (agent.host_folder / agent.login).exists() or not login.exists(agent):
                    files.remove_tree(ours)
    with suppress(OSError):  # only if no transcript was written
        (CLAUDE.host_folder / "projects" / claude.slug(session.repo.worktree)).rmdir()


def _seed(session: Session, agent: Agent, values: Mapping[str, str]) -> Path:
    private = login.our_folder(agent) / session.name
    with files.locked(login.our_folder(agent)):
        files.private_dir(login.shared_folder(agent))
        files.private_dir(private)
        login.share(agent)
    for name in agent.copied:
        with suppress(FileNotFoundError, IsADirectoryError):
            files.write_atomically(private / name, (agent.host_folder / name).read_bytes())
    with suppress(FileExistsError):
        (private / agent.login).symlink_to(f"{LOGIN_INSIDE}/{agent.name}/{agent.login}")
    if agent is CLAUDE and not os.path.lexists(private / ".claude.json"):
        state = claude.state_file(session.repo.main, [session.repo.worktree], values)
        files.write_atomically(private / ".claude.json", state)
    return private


def _state_folders(session: Session, agent: Agent) -> tuple[str, ...]:
    if agent is not CLAUDE:
        return agent.state
    transcripts, project = claude.slug(session.repo.worktree), claude.slug(session.repo.main)
    return f"projects/{transcripts}", f"projects/{project}/memory"


def _read_only_folders(agent: Agent, inside: str) -> Iterator[Mount]:
    for name in agent.read_only:
        folder = agent.host_folder / name
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        # A link, as dotfile managers make, leads nowhere inside; so mount what it leads to.
        if not any(entry.is_symlink() for entry in entries):
            entries = [folder] if entries else []
        for entry in filter(Path.exists, entries):
            relative = entry.relative_to(agent.host_folder)
            yield Mount(str(entry.resolve()), f"{inside}/{relative}", read_only=True)
            if name in ("hooks", "plugins"):  # settings name these by the host's path
                yield Mount(str(entry.resolve()), str(entry), read_only=True)
