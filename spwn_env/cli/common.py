"""What several commands share: finding the session, and asking the user."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from spwn_env.entry import launcher
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.integrations import spwn
from spwn_env.model.record import Request
from spwn_env.model.repo import find_repo, worktree_root
from spwn_env.model.session import Session, all_sessions, loaded_sessions, worktree_id
from spwn_env.util import output

ID_HELP = "a session's id, six or more of its first characters, or its branch"
DEFAULT_ID_HELP = f"{ID_HELP} (default: this worktree's)"
_SHORTEST_ID = 6


def find_session(id: str | None, *, among: Callable[[Session], bool] | None = None) -> Session:
    """Find the session named, else the hook's, else that of the worktree around this folder."""
    if id is not None:
        return _meant_by(id, among)
    if stored := launcher.session_of(spwn.stored_prefix()):
        return stored
    if spwn.in_hook():
        return Session.named(os.environ["SPWN_TERMINAL_ID"])
    worktree = find_repo(os.getcwd()).worktree
    default = Session.named(worktree_id(worktree))
    if not default.folder.exists():  # spwn may have made one, under an id of its default
        wanted = [s for s in loaded_sessions() if s.record.request.folder == worktree]
        if len(wanted) == 1:
            return wanted[0]
    return default


def announce_if_new(session: Session, id: str | None) -> None:
    """Say that a session is about to be made, so that it does not pass for the one meant."""
    if session.folder.exists() or session.id == os.environ.get("SPWN_TERMINAL_ID"):
        return
    if id is not None:
        output.say(f"making a new session, {id}")
    elif (repo := find_repo(os.getcwd())).worktree == repo.main and sessions_here():
        output.say(
            "The main checkout has no session, so this makes one more session.\n"
            "To bring a changed config to those that this repo has, run `spwn-env apply`."
        )


def sessions_here() -> list[Session]:
    """List the sessions of the repo around this folder, also those that were never finished."""
    common_dir, found = find_repo(os.getcwd()).common_dir, []
    for session in loaded_sessions():
        with suppress(UsageError):
            repo = session.record.repo or find_repo(session.record.request.folder)
            found += [session] if repo.common_dir == common_dir else []
    return found


def existing_session(id: str | None) -> Session:
    """Find a session as `find_session` does, and refuse one that has not been made."""
    session = find_session(id)
    if session.folder.is_dir():
        return session
    raise no_such_session(session)


def request_here(provider: str | None = None, image: str | None = None) -> Request:
    of_hook = os.environ.get("SPWN_WORKTREE") if spwn.in_hook() else None
    folder = of_hook or os.getcwd()
    project = os.environ.get("SPWN_PROJECT_DIR") if of_hook else None
    base = os.environ.get("SPWN_BASE_BRANCH") if of_hook else None
    root = str(worktree_root(folder) or os.path.abspath(folder))
    return Request(root, project, provider, image, base)


def asker() -> Callable[[str], bool] | None:
    """Return a way to ask for consent, if anybody is there."""
    if os.environ.get("SPWN_BIN"):
        return spwn.ask
    return _ask_on_terminal if os.isatty(0) and os.isatty(2) else None


def consent(session: Session) -> Callable[[str], bool] | None:
    """Return a way to ask before a pane is ended. Whoever runs the session's hook has agreed."""
    if os.environ.get("SPWN_TERMINAL_ID") == session.id:
        return lambda _: True
    return _ask_on_terminal if os.isatty(0) and os.isatty(2) else None


def confirm(question: str, *, yes: bool, refusal: str) -> None:
    """Return if the user gave --yes, or agrees on the terminal."""
    if not (yes or (sys.stdin.isatty() and _ask_on_terminal(question))):
        raise SpwnEnvError(refusal, "Answer yes on a terminal, or add --yes.")


def no_such_session(session: Session) -> SpwnEnvError:
    """Return the error for an id that matches nothing, with the session that may be meant."""
    from difflib import get_close_matches

    remedy = "`spwn-env ls` lists the sessions, and `spwn-env up` makes one."
    if session.id == worktree_id(str(worktree_root("."))):
        if ids := ", ".join(each.short_id for each in sessions_here()):
            remedy = f"Name one of this repo's: {ids}."
        return UsageError("This worktree has no session.", remedy)
    names = {n: s for s in all_sessions() for n in (s.id, s.short_id, _branch_of(s) or s.id)}
    for nearest in get_close_matches(session.id, names, n=1, cutoff=0):
        remedy = f"The nearest is {names[nearest].short_id}. {remedy}"
    return UsageError(f"There is no session {session.short_id}.", remedy)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _meant_by(text: str, among: Callable[[Session], bool] | None) -> Session:
    """Find the session with this id, else the one `among` the others that it is short for."""
    exact = Session.named(text)
    if exact.folder.exists() or text == os.environ.get("SPWN_TERMINAL_ID"):
        return exact
    matches = []
    for session in all_sessions():
        branch = _branch_of(session)
        if (text == branch or _abbreviates(text, session.id)) and (not among or among(session)):
            matches.append((session, branch))
    if len(matches) > 1:
        listed = "".join(
            f"\n  {session.id}  {branch or ''}".rstrip() for session, branch in matches
        )
        raise UsageError(f"{text} matches several sessions:{listed}", "Give more of the id.")
    return matches[0][0] if matches else exact


def _abbreviates(text: str, id: str) -> bool:
    if len(text) < _SHORTEST_ID or not id.startswith(text):
        return False
    # A script's job-12 is not short for its job-120.
    return not (re.search(r"[\W_]\d+$", text) and id.removeprefix(text).isdigit())


def _branch_of(session: Session) -> str | None:
    with suppress(SpwnEnvError):
        if session.load():
            return (session.record.repo or find_repo(session.record.request.folder)).branch
    return None


def _ask_on_terminal(question: str) -> bool:
    print(output.harmless(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
