"""The interface of a grant: one key of `[access]`."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spwn_env.config import secret_store
from spwn_env.errors import SpwnEnvError
from spwn_env.features.agents import PROXIES
from spwn_env.features.agents.description import PLACEHOLDER
from spwn_env.features.base import Part
from spwn_env.model.session import Session
from spwn_env.providers import support
from spwn_env.util import files

if TYPE_CHECKING:
    from spwn_env.features.access.channel import CallHandler, CommandHandler

COMMANDS = "commands"  # the socket that all stubs call
# The variables by which the user's machine reaches an HTTPS server.
NETWORK = (*PROXIES, "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")
# Above the ports that we take on a host, and below the kernel's ephemeral ones.
_PORTS = range(29000, 32700)


class Refused(SpwnEnvError):
    """A call that the session may not make. `line`, under [access], would allow it."""

    def __init__(self, why: str, line: str = "") -> None:
        where = "under [access] in .spwn/env.local.toml, and run `spwn-env apply`"
        super().__init__(why, line and f"To allow it, the user can add `{line}` {where}.")

    def __str__(self) -> str:
        return super().__str__().strip()


def bypassing_proxy(values: Mapping[str, str]) -> dict[str, str]:
    """Return `values` with our ports inside added to NO_PROXY: no proxy can reach them."""
    direct = values.get("NO_PROXY") or values.get("no_proxy") or "localhost"
    if direct == "*" or not any(name in values for name in PROXIES):
        return dict(values)
    return {**values, **dict.fromkeys(("NO_PROXY", "no_proxy"), f"{direct},127.0.0.1")}


class Inside:
    """Where the channel's files, sockets and ports are in an environment."""

    def __init__(self, session: Session) -> None:
        self._session, self._support = session, support.of(session.spec)

    def file(self, name: str) -> str:
        return f"{self._session.paths.scripts}/{name}"

    def command(self, name: str) -> str:
        return self.file(f"bin/{name}")

    def socket(self, name: str) -> str:
        return f"{self.sockets}/{name}.sock"

    def port(self, purpose: str) -> int:
        """Choose a fixed port that another session on the machine is unlikely to have."""
        return _PORTS[int(files.digest(self._session.name, purpose), 16) % len(_PORTS)]

    def placeholder(self, *purpose: str) -> str:
        """Derive a secret that only this session knows, and that is the same each time."""
        seed = self.seed()
        return PLACEHOLDER + files.digest(seed, *purpose) + files.digest(*purpose, seed)

    def seed(self) -> Path:
        """Return the file that the placeholders come from, and make it if there is none."""
        seed = self._session.placeholder_seed
        if not seed.exists():
            files.write_atomically(draft := seed.with_suffix(f".{os.getpid()}"), os.urandom(32))
            with suppress(FileExistsError):
                os.link(draft, seed)
            draft.unlink()
        return seed

    @property
    def sockets(self) -> str:
        """The sockets' folder. Its path is short, and never in a folder that a VM shares."""
        name = f"spwn-env-{self._session.name[-8:]}"  # a socket's path has at most 107 bytes
        if self._support.has_container:
            return f"/dev/shm/{name}"
        # A sandbox has its own /tmp. On another machine, any user could take a name there first.
        folder = "/tmp" if self.shares_our_loopback else os.path.dirname(self._session.paths.cache)
        return f"{folder}/{name}"

    @property
    def has_own_network(self) -> bool:
        is_hosts = re.search(r"--net(work)?[= ]host\b", " ".join(self._session.spec.run_args))
        return self._support.has_container and not is_hosts

    @property
    def shares_our_loopback(self) -> bool:
        return self._session.spec.provider == "local"


class Grant(Part):
    """Handlers run in the supervisor, each call in a thread. They trust nothing that they read."""

    @property
    def inside(self) -> Inside:
        return Inside(self.session)

    def check(self) -> None:
        """Raise what could not be honoured, before anything is made or destroyed."""

    def host_names(self) -> Iterable[str]:
        """Name the variables that each `up` keeps for `host_variables`. They do not go inside."""
        return ()

    def host_variables(self) -> dict[str, str]:
        """Return the supervisor's variables, which may be only a pane's, and the kept ones."""
        return secret_store.known(self.session, self.spec)

    def variables(self) -> dict[str, str]:
        """Return variables for every command inside. They are written down: give no secret."""
        return {}

    def git_config(self) -> list[tuple[str, str]]:
        """Return settings that override those of every repo inside."""
        return []

    def files(self) -> dict[str, str]:
        """Return texts to put at `inside.file(name)`. On PATH, bin/ is first and fallback/ last."""
        return {}

    def commands(self) -> "dict[str, CommandHandler]":
        """Return a handler for each program on PATH whose arguments and streams come here."""
        return {}

    def listeners(self) -> "dict[str, CallHandler]":
        """Return handlers by a name, for `inside.socket(name)`, or by a port of localhost inside.
        Only the session's user gets through."""
        return {}

    def briefing(self) -> str:
        """Return a sentence that tells the agent what it can do."""
        raise NotImplementedError
