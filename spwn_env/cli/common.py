"""What several commands share: finding the session, and asking the user."""

import os
import sys
from collections.abc import Callable

import msgspec

from spwn_env import launcher, output
from spwn_env.hosts import spwn
from spwn_env.repo import find_repo, worktree_root
from spwn_env.state import Request, Session, loaded_sessions, worktree_id


def find_session(id: str | None) -> Session:
    """The session named, else the hook's, else the one of the worktree around this folder."""
    if id is not None:
        return Session.named(id)
    if stored := launcher.session_of(spwn.stored_prefix()):
        return stored
    if spwn.in_hook():
        return Session.named(os.environ["SPWN_TERMINAL_ID"])
    worktree = find_repo(os.getcwd()).worktree
    own = Session.named(worktree_id(worktree))
    if not own.folder.exists():  # spwn may have made one, under an id of its own
        wanted = [s for s in loaded_sessions() if s.record.request.folder == worktree]
        if len(wanted) == 1:
            return wanted[0]
    return own


def request_here(provider: str | None = None, image: str | None = None) -> Request:
    of_hook = os.environ.get("SPWN_WORKTREE") if spwn.in_hook() else None
    folder = of_hook or os.getcwd()
    project = os.environ.get("SPWN_PROJECT_DIR") if of_hook else None
    return Request(str(worktree_root(folder) or os.path.abspath(folder)), project, provider, image)


def asker() -> Callable[[str], bool] | None:
    """A way to ask for consent, if anybody is there."""
    if os.environ.get("SPWN_BIN"):
        return spwn.ask
    return _ask_on_terminal if os.isatty(0) and os.isatty(2) else None


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _ask_on_terminal(question: str) -> bool:
    print(output.harmless(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
