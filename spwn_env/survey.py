"""The state of every session, found out all at once and changing nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.providers import provider_for
from spwn_env.state import Session, Status, all_sessions


class Sighting(NamedTuple):
    session: Session
    has_record: bool
    status: Status
    why: str


def survey() -> list[Sighting]:
    sessions = all_sessions()
    # A thread each, so that an engine that does not answer costs one wait.
    with ThreadPoolExecutor(min(len(sessions), 200) or 1) as pool:
        return list(pool.map(_look_at, sessions))


def _look_at(session: Session) -> Sighting:
    try:
        if not (session.load() or _read_label(session)):
            return Sighting(session, False, "missing", "has no record")
    except SpwnEnvError as error:
        return Sighting(session, False, "unreachable", error.cause)
    if session.record.stage != "created":
        return Sighting(session, True, "missing", "has not been made yet")
    try:
        return Sighting(session, True, *provider_for(session).inspect())
    except Unreachable as error:
        return Sighting(session, True, "unreachable", error.cause)
    except SpwnEnvError as error:
        return Sighting(session, True, "missing", error.cause)


def _read_label(session: Session) -> bool:
    from spwn_env.providers.docker.recovery import read_label

    with suppress(SpwnEnvError):
        return read_label(session)
    return False
