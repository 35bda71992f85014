"""What providers share that can only look at their machine through a transport."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from shlex import join

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import System, parse_probe
from spwn_env.providers.base import Ability, Provider, Setup, Storage
from spwn_env.transports import Transport
from spwn_env.transports.shell import ScriptFailed, Shell

_OLDEST_GIT = (2, 25)


class RemoteSecrets(Ability[Provider]):
    """Keeps the copy in the machine's memory."""

    @property
    def path(self) -> str:
        return scripts.assignments(path=f"/dev/shm/{self._session.name}")

    def renew(self, merge: Callable[[str], str]) -> None:
        with self._provider.shell() as shell:
            kept = shell.run(self.path + '[ ! -O "$path" ] || cat "$path"').decode(errors="replace")
            if (packed := merge(kept)) != kept:
                write = 'umask 077; rm -f "$path"; set -C; cat >"$path"'
                with suppress(ScriptFailed):  # it has no such place
                    shell.run(self.path + write, packed.encode())


class RemoteStorage(Ability[Provider], Storage):
    def describe(self) -> str:
        return f"{self._session.paths.work} on {self._provider.transport.name}"

    def cache_transport(self) -> AbstractContextManager[Transport]:
        return nullcontext(self._provider.transport)

    def disconnect(self) -> None:
        self._provider.transport.disconnect()


class _Setup(Setup):
    found: System | None = None

    def finish(self) -> None:
        self.found = None


class RemoteProvider(Provider):
    secrets: RemoteSecrets
    setup: _Setup

    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self.secrets, self.setup = RemoteSecrets(self), _Setup()

    def system(self) -> System:
        if self.setup.found:
            return self.setup.found
        # Tagged, so that `down` also ends whatever the user's rc files start.
        tagged = ["env", f"SPWN_ENV_PANE={self.session.token_prefix}probe"]
        with self.shell() as shell:
            git_version(shell)
            probe = join([*tagged, "sh", "-c", scripts.source("inside/probe.sh")])
            found, plain = parse_probe(shell.run(f"{probe} || :"))
        self.setup.found = replace(found, plain_env=plain)
        return self.setup.found


def git_version(shell: Shell) -> str:
    """Raises for a machine that cannot hold a copy."""
    place = shell.transport.name
    system, *git = shell.run("uname -s; git --version 2>&1 || :").decode(errors="replace").split()
    if system != "Linux":
        raise UsageError(f"{place} runs {system}.", "A synced environment needs Linux.")
    version = re.match(r"git version (\d+)\.(\d+)", " ".join(git))
    if not version or tuple(map(int, version.groups())) < _OLDEST_GIT:
        raise UsageError(
            f"The sync needs git 2.25 or later on {place}, which says: {' '.join(git)}",
            "Install git there.",
        )
    return git[2]
