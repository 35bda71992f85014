"""Staging spwn's commit after a turn, so that its files and its HEAD are of one state.

guard.sh calls this from within the turn's `git add -A`, which holds index.lock and waits. We stage
into an index of our own, and guard.sh puts that in place of the one that git then writes.
"""

import itertools
import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from spwn_env.errors import FAILURES, SpwnEnvError, explain
from spwn_env.model.repo import Repo
from spwn_env.util import files, output
from spwn_env.util.git import Git, without_hooks
from spwn_env.workspaces.base import Changed, Gone, Workspace
from spwn_env.workspaces.git import guard

_SETTLE_SECONDS = 10
# How long the sync waits for the turn's commit, if `git add` is followed by none.
_COMMIT_SECONDS = 5


def stage(workspace: Workspace) -> None:
    """Sync, stage and sync again, until the second sync has moved neither HEAD nor the index.

    A sync reads the session's HEAD before its files, so one alone can bring a later state's
    files. Files that were read between two equal readings of HEAD belong to it.
    """
    session, repo = workspace.session, workspace.session.repo
    guard.refresh(repo)
    if Path(repo.worktree, ".spwn/env.local.toml").exists():
        repo.ignore_private_config()
    folder = guard.folder(repo)
    turn = (folder / "turn").read_text()
    index = folder / f"index.{int(turn)}"
    git = Git(repo.git_dir, repo.worktree, **without_hooks(repo.git_config(), {}))
    scratch, deadline = git.with_index(str(index)), time.monotonic() + _SETTLE_SECONDS
    try:
        with ExitStack() as opened:
            is_running = _connect(workspace, opened)
            staged_on, was_busy = None, is_running and workspace.is_git_at_work()
            for attempt in itertools.count():
                _sync(workspace, is_running, "watched" if attempt else "both")
                with files.locked(session.connection_lock):
                    if (state := _state(repo, git)) == staged_on:
                        opened.close()  # or the child would keep the connection's pipes open
                        _keep_lock(folder, turn, scratch)
                        return
                    if attempt > 3 and time.monotonic() > deadline:
                        break
                    _copy_index(repo, index)
                    scratch("add", "-A")
                # A git that ended during the sync may have been half-way when its files were read.
                is_busy = is_running and workspace.is_git_at_work()
                staged_on, was_busy = None if was_busy or is_busy else state, is_busy
        raise SpwnEnvError(
            "Git was still at work in the session.", "If none is, delete index.lock."
        )
    except FAILURES as error:
        (folder / "refused").touch()
        _copy_index(repo, index)
        said = f"A turn was not committed; the next one takes its changes along. {explain(error)}"
        session.post_notice(said)
        output.warn(said)


def send_commit(workspace: Workspace) -> None:
    """Give the session the turn's commit before its next turn begins, or else at the next sync."""
    with suppress(*FAILURES), ExitStack() as opened:
        _sync(workspace, _connect(workspace, opened), "watched")


def _state(repo: Repo, git: Git) -> tuple[object, ...]:
    paths = (Path(repo.git_dir, name) for name in ("index", "MERGE_HEAD"))
    tip = git.attempt("rev-parse", "-q", "--verify", "HEAD").stdout
    return repo.branch, tip, *(path.exists() and path.read_bytes() for path in paths)


def _copy_index(repo: Repo, copy: Path) -> None:
    """Keep the index's time too, by which git knows which entries to doubt."""
    copy.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copy2(Path(repo.git_dir, "index"), copy)


def _connect(workspace: Workspace, opened: ExitStack) -> bool:
    """Connect to the session, and return whether it runs."""
    if workspace.provider.inspect().status in ("stopped", "missing"):
        return False
    opened.enter_context(workspace.connected())
    return True


def _sync(workspace: Workspace, is_running: bool, changed: Changed) -> None:
    with suppress(Gone):
        workspace.sync(changed if is_running else "host")


def _keep_lock(folder: Path, turn: str, scratch: Git) -> None:
    """Leave a child that holds the connection's lock until guard.sh sees the turn end."""
    is_empty = scratch.succeeds("diff", "--cached", "--quiet", "--no-ext-diff", "--no-textconv")
    if is_empty:
        (folder / "nothing-staged").touch()
    if os.fork():
        return
    try:
        os.setsid()
        os.closerange(0, 3)  # git, and spwn, read until their pipes close
        patience = 1 if is_empty else _COMMIT_SECONDS
        deadline = time.monotonic() + patience
        while (folder / "turn").read_text() == turn and time.monotonic() < deadline:
            time.sleep(0.01)
            with suppress(ProcessLookupError):
                os.kill(int(turn), 0)
                deadline = time.monotonic() + patience
    finally:
        os._exit(0)
