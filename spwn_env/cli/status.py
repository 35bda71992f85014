"""The state of every session, found out all at once and changing nothing."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from spwn_env.errors import FAILURES, explain
from spwn_env.model.session import Session, Status, all_sessions
from spwn_env.providers import provider_for


class SessionStatus(NamedTuple):
    session: Session
    has_record: bool
    status: Status
    why: str


def survey() -> list[SessionStatus]:
    sessions = all_sessions()
    # A thread each, so that an engine that does not answer costs one wait.
    with ThreadPoolExecutor(min(len(sessions), 200) or 1) as pool:
        return list(pool.map(_look_at, sessions))


def _look_at(session: Session) -> SessionStatus:
    """A look that fails says nothing about what is there, so it never yields "missing"."""
    has_record = False
    try:
        if not (has_record := session.load() or _read_label(session)):
            return SessionStatus(session, False, "missing", "has no record")
        if session.record.stage != "created":
            return SessionStatus(session, True, "missing", "has not been made yet")
        return SessionStatus(session, True, *provider_for(session).inspect())
    except FAILURES as error:
        return SessionStatus(session, has_record, "unreachable", explain(error).cause)


def _read_label(session: Session) -> bool:
    from spwn_env.providers.docker.engine import Engine
    from spwn_env.providers.docker.recovery import read_label

    engine = Engine.current()
    return not engine.is_absent() and read_label(session, engine)
