"""The Python API. `spwn_env` exports it."""

import os
from collections.abc import Mapping, Sequence

from spwn_env import lifecycle
from spwn_env.entry import launcher
from spwn_env.errors import UsageError
from spwn_env.model.record import Parent, Request
from spwn_env.model.repo import find_repo
from spwn_env.model.session import Session, worktree_id


class Environment:
    """A session's environment, as `up` returns it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.id = session.id
        self.ports: Mapping[str, str] = dict(session.record.ports)

    def argv(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, tty: bool = False
    ) -> list[str]:
        """The arguments that run `command` inside, in the worktree."""
        if isinstance(command, str):
            raise UsageError("The command is a string.", 'Give a list, such as ["sh", "-c", line].')
        for name in env or {}:
            if not name or "=" in name or name.startswith("-"):
                raise UsageError(f"{name!r} cannot be a variable's name.", "Rename it.")
        variables = (f"{name}={value}" for name, value in (env or {}).items())
        return [*launcher.prefix(self._session, tty=tty), "env", *variables, *command]


def up(
    worktree: str | os.PathLike[str], id: str | None = None, *, from_id: str | None = None
) -> Environment:
    """Make the worktree's environment match its config. Raises SpwnEnvError.

    With `from_id`, a new one starts as a copy of that session's.
    Here and in `down` an id is exact: a program's must not turn out to be short for another.
    """
    root = find_repo(os.fspath(worktree)).worktree
    session = Session.named(worktree_id(root) if id is None else id)
    parent = None if from_id is None else Parent(from_id, "asked")
    lifecycle.up(session, Request(root), parent=parent)
    session.keep()
    return Environment(session)


def down(id: str) -> None:
    """Remove an environment, if it is there. Raises SpwnEnvError."""
    session = Session.named(id)
    lifecycle.down(session)
    if alias := session.through_links():
        lifecycle.down(alias)
