"""Telling the agent and the log when git, gh or curl fails for want of a grant.

These never call the host, so each gets a wrapper on PATH. It blocks nothing: the environment may
have a login of its own.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spwn_env import scripts
from spwn_env.features.access.grant import Refused
from spwn_env.features.access.inside import Inside
from spwn_env.model.session import Session

if TYPE_CHECKING:
    from spwn_env.features.access.calls import Command

REPORT = "spwn-env-refused"
_MOST_REMEMBERED = 1000


def wrappers(session: Session, call: str) -> dict[str, str]:
    """Programs by name, to go before the real ones on PATH. `call` runs a command of the host's."""
    granted, paths = set(session.spec.access.granted()), session.state.paths
    names = {"git", "gh"} - granted if _has_remote(session) else set()
    # Most refused connections are to a server of the session's own, so this takes a sign that the
    # user grants things at all.
    if granted and not Inside(session).shares_our_loopback:
        names.add("curl")
    worktree = paths.work if paths else session.repo.worktree
    report = f'spwn_report() (SPWN_ENV_IN_PASSING=1 {call} {REPORT} "$@" </dev/null >&2)\n'
    rest = report + scripts.source("inside/ungranted.sh")
    return {
        name: f"#!/bin/sh\n{scripts.assignments(spwn_name=name, spwn_worktree=worktree)}{rest}"
        for name in sorted(names)
    }


class Reports:
    def __init__(self, session: Session) -> None:
        self._spec = session.spec
        self._logged: set[str] = set()

    def answer(self, command: "Command") -> int:
        if not (found := self._refusal(command.args)):
            return 0
        command.call.key, refusal = found
        if refusal.cause not in self._logged:
            command.call.refuse(refusal.cause)
        if (
            command.call.key != "git" and len(self._logged) < _MOST_REMEMBERED
        ):  # agents poll the others
            self._logged.add(refusal.cause)
        command.write_error(f"spwn-env: {refusal}\n".encode())
        return 0

    def _refusal(self, words: list[str]) -> tuple[str, Refused] | None:
        """With the key that it is about."""
        match words:
            case ["fetch" | "push" as action]:
                why = f"This session cannot {action} with the user's login."
                return "git", Refused(why, f'git = "{action}"')
            case ["gh"]:
                why = "This session cannot use the user's login to GitHub."
                return "gh", Refused(why, "gh = true")
            case ["port", port] if re.fullmatch("[0-9]{1,5}", port):
                granted = self._spec.access.ports
                if int(port) not in (*granted, *self._spec.ports):
                    why = (
                        f"Nothing in this session listens on port {port}, and it may not reach "
                        "that port of the user's machine."
                    )
                    return "ports", Refused(why, f"ports = {[*granted, int(port)]}")
        return None


def _has_remote(session: Session) -> bool:
    """Without asking git: `up` is in a hurry."""
    with suppress(OSError):
        return b'[remote "' in Path(session.repo.common_dir, "config").read_bytes()
    return False
