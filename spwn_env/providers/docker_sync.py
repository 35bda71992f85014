"""A container with a copy of the worktree at its own path, on this machine or over SSH.

The copy is in a volume, so it outlives the container, and the host's git folder is never mounted.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, Unreachable, UsageError
from spwn_env.features import secrets
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.providers import Keep, Observation, Plan, Provider
from spwn_env.providers.docker import container, endpoint, ports
from spwn_env.providers.docker.box import Box, step_user, steps_can_be_root, steps_may_use_sudo
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.user_image import Image
from spwn_env.providers.process.ssh import transport_of
from spwn_env.providers.synced import SyncedProvider
from spwn_env.providers.synced.site import RemotePaths
from spwn_env.scripts import assignments
from spwn_env.transports.docker import DockerTransport, VolumeTransport
from spwn_env.transports.shell import Shell
from spwn_env.util import output

if TYPE_CHECKING:
    from spwn_env.features.agents.uploaded import Facts

ROOT = "/var/lib/spwn-env"
AGENTS = "/run/spwn-env/agents"
# On an engine that cannot mount the host's files, all sessions read one copy of each agent.
AGENTS_VOLUME = Mount("spwn-env-agents", AGENTS, read_only=True, kind="volume")
_OWN = 'find /sync /work ! -user "$0" -exec chown -h "$(id -u "$0"):$(id -g "$0")" {} +'
# For what looks there, whatever CLAUDE_CONFIG_DIR and the like say.
_LINK_AGENT_FOLDERS = """for agent in .claude .codex .gemini; do
    [ -e "$HOME/$agent" ] || ln -s "$root/home/$agent" "$HOME/$agent" || :
done"""


class DockerSyncProvider(SyncedProvider):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.inspects_quickly = not (session.record.spec and session.spec.ssh)

    @cached_property
    def transport(self) -> DockerTransport:
        facts = self._image.facts if "image" in self.session.record.place else None
        may_sudo = facts and steps_may_use_sudo(self.session.spec, facts)
        wrapper = [facts.programs["setpriv"], "--no-new-privs"] if facts and may_sudo else []
        return self._exec_as(facts.user if facts else "0", wrapper)

    def pin(self) -> None:
        """`plan` does it, which knows whether the engine is this machine's."""

    def plan(self, spec: Spec) -> Plan:
        session = self.session
        if "endpoint" not in session.record.place:
            self._pin(spec)
        binds = [mount.source for mount in spec.mounts if mount.kind == "bind"]
        if binds and not self._sees_the_hosts_files(spec):
            raise UsageError(
                f"`mounts` has {binds[0]}, but Docker is on another machine.",
                "Use `copy` for files of the repo, `pass_env` for secrets, or a volume.",
            )
        return self._box(spec).plan(spec)

    def check(self) -> None:
        _require_git(self._box().check())

    def volumes(self) -> list[str]:
        return self._box().volumes()

    def logs(self) -> str:
        return self._box().logs()

    def share_values(self, shell: Shell) -> None:
        self._box().restore_values()

    def site(self, home: str = "") -> RemotePaths:
        return RemotePaths(ROOT, self.session.repo.worktree, AGENTS)

    def inspect_machine(self) -> Observation:
        try:
            return self._box().inspect()
        except Unreachable:
            if self.session.spec.ssh:
                transport_of(self.session, self.session.spec).reset()
            raise

    def create_machine(self) -> None:
        session, spec, box = self.session, self.session.spec, self._box()
        image, site = box.image(), RemotePaths.of(session) or self.site()
        _require_git(image)
        if spec.cache:
            output.warn("A synced worktree has no setup cache, so `setup.inputs` is not used.")
        session.record.place |= msgspec.to_builtins({"image": image, "site": site})
        session.save()
        vars(self).pop("transport", None)
        new = box.describe(image)
        new.mounts = [self._volume(box, "sync", site.root), self._volume(box, "work", site.work)]
        new.mounts += self._agent_mounts(image)
        new.mounts += (self._placed(m, image.facts.home) for m in spec.mounts if not m.private)
        if new.entrypoints or new.command:
            values = scripts.exports(secrets.resolve(session))
            new.secret_env = {secrets.VARIABLE: values}
        new.secret_env[secrets.KEPT_VARIABLE] = secrets.packed(session)
        box.run(new)
        self._own_the_copy()
        if spec.workspace_folder:
            box.link(spec.workspace_folder, site.work, image.facts.user)

    def start_machine(self) -> None:
        box = self._box()
        box.restore_values()
        box.start(self._agent_mounts(self._image))

    def recover_machine(self) -> bool:
        engine = self._box().engine
        if not engine.api("GET", f"/volumes/{self.session.name}-work"):
            return False
        container.remove(engine, self.session, self.session.name)
        site, box = self.site(), self._box()
        work = (RemotePaths.of(self.session) or site).work
        mounts = [self._volume(box, "sync", site.root), self._volume(box, "work", work)]
        bare = container.Container(box.image().tag, mounts=mounts, args=["--network=none"])
        bare.run(engine, self.session, self.session.name)
        return True

    def remove_machine(self, keep: Keep) -> None:
        box = self._box()
        box.remove(keep_data=keep != "nothing")
        for role in ("sync", "work") if keep == "volumes" else ():
            box.engine.api("DELETE", f"/volumes/{self.session.name}-{role}")

    def ping(self) -> None:
        self._box().engine.ping()

    def disconnect(self) -> None:
        if self.session.spec.ssh:
            transport_of(self.session, self.session.spec).disconnect()

    def provide_agents(self, shell: Shell, site: RemotePaths, facts: "Facts") -> Mapping[str, str]:
        from spwn_env.features.agents import uploaded

        shell.start(assignments(root=site.root) + _LINK_AGENT_FOLDERS)
        if self._sees_the_hosts_files(self.session.spec):
            return {Path(m.target).name: m.target for m in self._agent_mounts(self._image)}
        writable = container.mount_flag(replace(AGENTS_VOLUME, read_only=False))
        writer = VolumeTransport(Engine.of(self.session).argv(), self._image.tag, writable)
        return uploaded.send_programs(shell, AGENTS, facts.platform, facts.programs, writer)

    def describe_copy(self, site: RemotePaths) -> str:
        machine = f" on {self.session.spec.ssh.host}" if self.session.spec.ssh else ""
        return f"the Docker volume {self.session.name}-work{machine}"

    def variables(self) -> dict[str, str]:
        facts = self._image.facts
        env = {"USER": facts.user, "SHELL": self.session.record.shell}
        return env | ({"IS_SANDBOX": "1"} if facts.rootless or os.getuid() == 0 else {})

    def client(self, command: list[str], *, tty: bool, step: bool) -> list[str]:
        if not step:
            return self.transport.argv(command, tty=tty)
        return self._exec_as(step_user(self.session.spec, self._image.facts), []).argv(command)

    def after_steps(self) -> None:
        """The sync runs as the user, and could not change what a step made as root."""
        if steps_can_be_root(self.session.spec, self._image.facts):
            with suppress(SpwnEnvError):  # the step's own failure says more
                self._own_the_copy()
        super().after_steps()

    @property
    def ports(self) -> dict[int, int]:
        """Docker publishes them on its own machine's loopback."""
        urls, routes = self.session.record.ports, ports.routes(self.session)
        forwarded = routes if self.session.spec.ssh else ()
        return {route.outside: int(urls[route.name].rpartition(":")[2]) for route in forwarded}

    def choose_ports(self) -> None:
        """The box has."""

    def forwarder(self) -> list[str]:
        return transport_of(self.session, self.session.spec).forwarder(self._routes)

    def stop_forwarding(self) -> None:
        transport_of(self.session, self.session.spec).stop_forwarding(self._routes)

    @property
    def _routes(self) -> dict[str, str]:
        return {f"127.0.0.1:{here}": f"127.0.0.1:{there}" for there, here in self.ports.items()}

    def _pin(self, spec: Spec) -> None:
        if spec.ssh is None:
            Engine.current().pin(self.session)
            return
        machine = transport_of(self.session, spec)
        with Shell(machine) as shell:
            self.session.record.place["socket"] = remote_socket(shell)
        config_dir = os.path.abspath(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
        Engine(endpoint.Endpoint(f"unix://{machine.sockets}/docker", config_dir)).pin(self.session)

    def _box(self, spec: Spec | None = None) -> Box:
        spec = spec or self.session.spec
        if spec.ssh:
            machine = transport_of(self.session, spec)
            machine.forward_socket("docker", self.session.record.place["socket"])
        return Box(Engine.of(self.session), self.session)

    def _own_the_copy(self) -> None:
        """The engine makes a volume root's, and the session's own root may have no privileges."""
        engine, name, image = self._box().engine, self.session.name, self._image
        mounts = [Mount(f"{name}-{role}", f"/{role}", kind="volume") for role in ("sync", "work")]
        helper = VolumeTransport([], image.tag, *map(container.mount_flag, mounts))
        engine.run(*helper.argv(["/bin/sh", "-c", _OWN, image.facts.user]))

    def _exec_as(self, user: str, wrapper: list[str]) -> DockerTransport:
        return DockerTransport(Engine.of(self.session).argv(), self.session.name, user, wrapper)

    def _volume(self, box: Box, role: str, target: str) -> Mount:
        name = f"{self.session.name}-{role}"
        labels = {**self.session.labels, container.WORKSPACE_LABEL: role}
        box.engine.api("POST", "/volumes/create", {"Name": name, "Labels": labels})
        return Mount(name, target, kind="volume")

    def _agent_mounts(self, image: Image) -> list[Mount]:
        from spwn_env.features.agents import mounted, programs

        if not self._sees_the_hosts_files(self.session.spec):
            return [AGENTS_VOLUME]
        facts = image.facts
        return mounted.program_mounts(programs.Platform(facts.machine, facts.libc), facts.programs)

    def _placed(self, mount: Mount, home: str) -> Mount:
        return replace(mount, target=self.site().path_of(self.session, mount.target)).in_home(home)

    def _sees_the_hosts_files(self, spec: Spec) -> bool:
        return spec.ssh is None and Engine.of(self.session).endpoint.host.startswith("unix://")

    @property
    def _image(self) -> Image:
        return msgspec.convert(self.session.record.place["image"], Image)


def _require_git(image: Image) -> None:
    if "git" not in image.facts.programs:
        raise UsageError(
            "The image has no git, which a synced worktree needs.",
            'Install it in the image, or use workspace = "bind" on this machine.',
        )


def remote_socket(shell: Shell) -> str:
    """The path of the engine's socket, as the `docker` command there would find it."""
    found = shell.run(scripts.source("inside/find-engine.sh")).decode(errors="replace").strip()
    if not found.startswith("/"):
        raise SpwnEnvError(
            f"Your user on {shell.transport.name} has no Docker socket that it may use.",
            "Start Docker there and join the `docker` group, then try again.",
        )
    return found


def provider(session: Session) -> Provider:
    return DockerSyncProvider(session)
