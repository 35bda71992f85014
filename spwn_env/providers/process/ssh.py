"""A folder on another machine. Commands run as the user who logs in: it is no sandbox there."""

import os
import re
from functools import cached_property
from shlex import quote

from spwn_env.errors import UsageError
from spwn_env.model.session import Session
from spwn_env.model.spec import Limits, Spec, Ssh
from spwn_env.providers import Plan, Provider
from spwn_env.providers.synced import SyncedProvider
from spwn_env.providers.synced.site import RemotePaths
from spwn_env.transports import ssh
from spwn_env.transports.shell import Shell
from spwn_env.transports.ssh import SshTransport
from spwn_env.util import output

_USE_DOCKER = 'With provider = "docker", the session runs in a container on that machine.'


class SshProvider(SyncedProvider):
    @cached_property
    def transport(self) -> SshTransport:
        return transport_of(self.session, self.session.spec)

    def pin(self) -> None:
        self.session.record.place.setdefault("ssh", ssh.program())

    def plan(self, spec: Spec) -> Plan:
        for key, is_set in {
            "limits": spec.limits != Limits(),
            "network.allow": spec.allow is not None,
            "local.sandbox": spec.sandbox,
        }.items():
            if is_set:
                raise UsageError(f"The ssh provider cannot enforce `{key}`.", _USE_DOCKER)
        # Before the Spec is recorded: a host that was mistyped must not have to be cleaned up.
        transport_of(self.session, spec).connect()
        return Plan(spec, {})

    def create_machine(self) -> None:
        spec = self.session.spec
        unused = {
            "image": spec.image or spec.build,
            "user": spec.user,
            "mounts": spec.mounts,
            "services": spec.services,
            "setup.inputs": spec.cache,
        }
        for key in filter(unused.get, unused):
            output.warn(f"The ssh provider does not use `{key}`. {_USE_DOCKER}")

    def site(self, home: str) -> RemotePaths:
        # Claude knows a project by its real path, and homes are often linked to a bigger disk.
        folder = quote(f"{home}/.local/state/spwn-env/remote")
        with Shell(self.transport) as shell:
            real = shell.run(f"umask 077; mkdir -p {folder}; cd {folder}; pwd -P")
        root = f"{real.decode(errors='replace')[:-1]}/{self.session.name}"
        project = re.sub(r"[^\w.-]+", "-", os.path.basename(self.session.repo.main), flags=re.ASCII)
        work = f"{root}/work/{project.strip('.-') or 'project'}"
        return RemotePaths(root, work, f"{home}/.cache/spwn-env/agents")

    def check(self) -> None:
        from spwn_env.features.agents import uploaded

        with Shell(self.transport) as shell:
            uploaded.git_version(shell)

    def forwarder(self) -> list[str]:
        return self.transport.forwarder(self._routes)

    def stop_forwarding(self) -> None:
        self.transport.stop_forwarding(self._routes)

    @property
    def _routes(self) -> dict[str, str]:
        return {f"127.0.0.1:{here}": f"localhost:{there}" for there, here in self.ports.items()}

    def remove_files(self, shell: Shell, site: RemotePaths) -> None:
        root = quote(site.root)
        # Read-only folders, as in Go's module cache, stop a plain `rm`.
        shell.run(f"rm -rf {root} 2>/dev/null || {{ chmod -R u+rwX {root} || :; rm -rf {root}; }}")


def check(spec: Spec) -> str:
    """For `doctor`: what the machine has, or why it cannot be used."""
    from spwn_env.features.agents import uploaded

    transport = SshTransport(_target(spec), f"doctor {os.getpid()}")
    try:
        with Shell(transport) as shell:
            if spec.provider == "ssh":
                return f"{transport.name} answers, and has git {uploaded.git_version(shell)}"
            from spwn_env.providers.docker_sync import remote_socket

            return f"{transport.name} answers, and has Docker at {remote_socket(shell)}"
    finally:
        transport.disconnect()


def transport_of(session: Session, spec: Spec) -> SshTransport:
    target = _target(spec)
    owner = f"{session.name} {target.host} {target.config}"
    return SshTransport(target, owner, session.record.place.get("ssh"))


def _target(spec: Spec) -> Ssh:
    if spec.ssh is None:
        raise UsageError("The ssh provider needs a machine.", 'Add [ssh] host = "…" to env.toml.')
    return spec.ssh


def provider(session: Session) -> Provider:
    return SshProvider(session)
