"""The folders of transcripts and memory that a session mounts from the host's agents."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, login
from spwn_env.model.plan import File
from spwn_env.model.session import Session
from spwn_env.util import files


def entries(session: Session, agent: Agent, inside: str) -> Iterator[File]:
    """Describe the shared folders for a Plan. `inside` is the agent's folder there."""
    for name in _shared_names(session, agent):
        yield File(f"{inside}/{name}", agent.host_folder / name, "shared")
    for name in agent.programs_in_state:
        yield File(f"{inside}/{name}", agent.host_folder / name, "shared", permissions=0o500)


def markers(session: Session) -> list[Path]:
    """List a path for each mounted folder, which exists until that folder is removed.
    Claude's get a file, since the host's Claude removes an empty folder and so ends the mount."""
    return [
        agent.host_folder / name / (f".{session.name}" if agent is CLAUDE else "")
        for agent in agents_in_use()
        if login.private_folder(session, agent).is_dir()
        for name in _shared_names(session, agent)
    ]


def make_markers(session: Session) -> None:
    for marker in markers(session):
        if marker.name != f".{session.name}":
            files.private_dir(marker)
        elif not marker.exists():
            (files.private_dir(marker.parent) / marker.name).touch()


def bring_in(session: Session, conversation: str, *, as_copy: bool) -> None:
    """Give the session a transcript from another folder. spwn forks a session with
    `--resume <its parent's conversation>`, in a new worktree."""
    import shutil

    if not re.fullmatch(r"[0-9a-fA-F-]{36}", conversation):
        return
    source = next(CLAUDE.host_folder.glob(f"projects/*/{conversation}.jsonl"), None)
    if not source or source.is_symlink() or source.parent == _project(session):
        return
    draft = login.our_folder(CLAUDE) / f"draft-{os.urandom(4).hex()}"
    try:
        (shutil.copy if as_copy else os.link)(source, draft)
        private = login.private_folder(session, CLAUDE)
        with files.opened_below(private, "projects", source.parent.name) as folder:
            os.replace(draft, source.name, dst_dir_fd=folder)
    finally:
        draft.unlink(missing_ok=True)


def release(session: Session) -> None:
    """Remove the markers, and keep the transcripts of a Claude that ran outside the worktree."""
    import shutil

    private = login.private_folder(session, CLAUDE)
    for path in private.glob("projects/*/*.jsonl"):
        kept = CLAUDE.host_folder / path.relative_to(private)
        if path.resolve() == path and path.is_file() and not os.path.lexists(kept):  # not a link
            files.private_dir(kept.parent)
            shutil.move(path, kept)
    for name in _shared_names(session, CLAUDE):
        with suppress(OSError):
            (CLAUDE.host_folder / name / f".{session.name}").unlink()
    with suppress(OSError):  # only if no transcript was written
        _project(session).rmdir()


def empty_folders(worktrees: Iterable[str]) -> Iterator[Path]:
    """Yield Claude's folders for these worktrees that were made to be mounted, and hold no file."""
    for folder in {CLAUDE.host_folder / "projects" / claude.slug(each) for each in worktrees}:
        is_plain = folder.is_dir() and not folder.is_symlink()
        if is_plain and all(p.is_dir() and not p.is_symlink() for p in folder.rglob("*")):
            yield folder


def _project(session: Session) -> Path:
    return CLAUDE.host_folder / "projects" / claude.slug(session.repo.worktree)


def _shared_names(session: Session, agent: Agent) -> tuple[str, ...]:
    if agent is not CLAUDE:
        return agent.state
    project = f"projects/{claude.slug(session.repo.worktree)}"
    memory = f"projects/{claude.slug(session.repo.main)}/memory"
    is_link = (CLAUDE.host_folder / memory).is_symlink()  # which a session may have made
    return (project,) if is_link else (project, memory)
