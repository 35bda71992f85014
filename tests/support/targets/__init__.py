"""The providers that tests/e2e/test_conformance.py runs against: one module each, found by name.

A module defines `TARGET`, a subclass of Target.
"""

import importlib
import pkgutil
from typing import ClassVar


class Target:
    # {name of a conformance test: why this provider cannot pass it}
    exceptions: ClassVar[dict[str, str]] = {}
    # Ways to break an environment that its prefix must heal: each is a method taking a session.
    faults: ClassVar[tuple[str, ...]] = ()

    def __init__(self, user, request):
        """Prepare the user's machine. `request` gives module- and session-scoped fixtures."""
        self.user = user

    def config(self):
        """The keys of env.toml that choose this provider, with git, python3 and ps inside."""
        raise NotImplementedError

    def exists(self, session):
        """Whether the engine, machine or cluster still holds anything of the session."""
        raise NotImplementedError

    def beside_panes(self, session, *command):
        """Run a command where it sees the processes of all the session's panes."""
        return session.run(*command)


def discover():
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").TARGET for name in names}
