"""A folder on another machine. Commands run as the user who logs in: it is no sandbox there."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from shlex import quote

from spwn_env.errors import Finding
from spwn_env.model.record import Paths
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import System
from spwn_env.providers.base import Ability, Forwarding, Keep, Observation, Resolution
from spwn_env.providers.remote import RemoteProvider, RemoteStorage, git_version
from spwn_env.transports import ssh
from spwn_env.transports.shell import Shell
from spwn_env.transports.ssh import SshTransport


class _Storage(RemoteStorage):
    def paths(self) -> Paths:
        # Claude knows a project by its real path, and homes are often linked to a bigger disk.
        home = self._provider.system().home
        folder = quote(f"{home}/.local/state/spwn-env/remote")
        with Shell(self._provider.transport) as shell:
            real = shell.run(f"umask 077; mkdir -p {folder}; cd {folder}; pwd -P")
        root = f"{real.decode(errors='replace')[:-1]}/{self._session.name}"
        project = re.sub(
            r"[^\w.-]+", "-", os.path.basename(self._session.repo.main), flags=re.ASCII
        )
        work = f"{root}/work/{project.strip('.-') or 'project'}"
        return Paths(root, work, f"{home}/.cache/spwn-env/agents")


class _Forwarding(Ability["SshProvider"], Forwarding):
    def command(self) -> list[str]:
        return self._provider.transport.forwarder(self._forwards())

    def stop(self) -> None:
        self._provider.transport.stop_forwarding(self._forwards())

    def _forwards(self) -> dict[str, str]:
        ports = self._session.record.host_ports.items()
        return {f"127.0.0.1:{here}": f"localhost:{there}" for there, here in ports}


class SshProvider(RemoteProvider):
    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self.storage, self.forwarding = _Storage(self), _Forwarding(self)

    @cached_property
    def transport(self) -> SshTransport:
        return SshTransport.of(self.session, self.spec)

    def resolve(self) -> Resolution:
        self.session.state.ssh = self.session.state.ssh or ssh.program()
        # Before the Spec is recorded: a host that was mistyped must not have to be cleaned up.
        self.transport.connect()
        return Resolution()

    def check(self) -> System:
        return self.system()

    def inspect(self) -> Observation:
        return Observation("running")

    def destroy(self, keep: Keep) -> None:
        if keep == "all" or not (paths := self.session.state.sync.paths):
            return
        root = quote(paths.root)
        with Shell(self.transport) as shell:
            # Read-only folders, as in Go's module cache, stop a plain `rm`.
            shell.run(
                f'{self.secrets.path}rm -f "$path" || :\n'
                f"rm -rf {root} 2>/dev/null || {{ chmod -R u+rwX {root} || :; rm -rf {root}; }}"
            )

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        with ssh.trial(spec) as transport, Shell(transport) as shell:
            version = git_version(shell)
        yield Finding("remote", "ok", f"{transport.name} answers, and has git {version}")
