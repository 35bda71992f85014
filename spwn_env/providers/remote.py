"""What providers share that can only look at their machine through a transport."""

import re
from contextlib import suppress
from functools import cached_property
from shlex import join

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.features import secrets
from spwn_env.model.system import System, parse_probe
from spwn_env.providers.base import SyncProvider
from spwn_env.transports.shell import ScriptFailed, Shell

_OLDEST_GIT = (2, 25)


class RemoteProvider(SyncProvider):
    def system(self) -> System:
        return self._probed[0]

    def plain_env(self) -> dict[str, str]:
        return self._probed[1]

    def after_steps(self) -> None:
        vars(self).pop("_probed", None)

    def share_secrets(self) -> None:
        """The copy is in the machine's memory."""
        with self.shell() as shell:
            kept = shell.run(self._secrets_path + '[ ! -O "$path" ] || cat "$path"')
            with suppress(ValueError):
                secrets.restore(self.session, kept.decode())
            if (current := secrets.packed(self.session).encode()) != kept:
                write = 'umask 077; rm -f "$path"; set -C; cat >"$path"'
                with suppress(ScriptFailed):  # it has no such place
                    shell.run(self._secrets_path + write, current)

    @property
    def _secrets_path(self) -> str:
        return scripts.assignments(path=f"/dev/shm/{self.session.name}")

    @cached_property
    def _probed(self) -> tuple[System, dict[str, str]]:
        # Tagged, so that `down` also ends whatever the user's rc files start.
        tagged = ["env", f"SPWN_ENV_PANE={self.session.token_prefix}probe"]
        with self.shell() as shell:
            git_version(shell)
            probe = join([*tagged, "sh", "-c", scripts.source("inside/probe.sh")])
            return parse_probe(shell.run(f"{probe} || :"))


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
