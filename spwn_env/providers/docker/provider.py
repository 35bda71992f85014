"""A container on a Docker or Podman engine, here or over SSH, with either workspace.

The modules for builds, networks and services are imported only for a session that has them.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from shlex import join
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from spwn_env.errors import Finding, Lost, SpwnEnvError, Unreachable, UsageError
from spwn_env.model.plan import CHANNEL_PROCESS, KEPT_VARIABLE, Plan
from spwn_env.model.record import Endpoint, Image, Paths
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.model.system import REMOTE, Machine, System
from spwn_env.providers import base, mounts, support
from spwn_env.providers.base import Keep, Observation, Provider, Resolution
from spwn_env.providers.docker import (
    container,
    endpoint,
    images,
    main_container,
    privileges,
    user_image,
    vm,
    volumes,
)
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.providers.docker.transport import DockerTransport
from spwn_env.util import files, output, threads

if TYPE_CHECKING:
    from spwn_env.providers.docker.changing import DockerHome, DockerReplacing, DockerUpdating
    from spwn_env.providers.docker.loopback import Loopback
    from spwn_env.providers.docker.snapshotting import DockerSnapshots
    from spwn_env.transports.ssh import SshTransport


class DockerProvider(Provider):
    mounting: "_Mounting"
    control: "_Control"

    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self._is_synced = support.of(spec).workspace == "sync"
        self._prepared_image: Image | None = None
        self.mounting, self.storage = _Mounting(self), _Storage(self)
        self.storage.inspects_quickly = spec.ssh is None
        self.forwarding, self.setup = _Forwarding(self), _Setup(self)
        self.control, self.logs = _Control(self), _Logs(self)
        self.root, self.secrets = _Root(self), _SecretCopy(self)

    @cached_property
    def snapshots(self) -> "DockerSnapshots":  # type: ignore[override]
        from spwn_env.providers.docker.snapshotting import DockerSnapshots

        return DockerSnapshots(self, self.container)

    @cached_property
    def updating(self) -> "DockerUpdating":  # type: ignore[override]
        from spwn_env.providers.docker.changing import DockerUpdating

        main, spec = self.container, self.spec
        return DockerUpdating(
            main, spec, self.loopback(spec), self.start_services, self._for_sidecar
        )

    @cached_property
    def replacing(self) -> "DockerReplacing":  # type: ignore[override]
        from spwn_env.providers.docker.changing import DockerReplacing

        return DockerReplacing(self, self.container)

    @cached_property
    def home(self) -> "DockerHome":  # type: ignore[override]
        from spwn_env.providers.docker.changing import DockerHome

        return DockerHome(self, self.container)

    @cached_property
    def ssh(self) -> "SshTransport | None":
        if not self.spec.ssh:
            return None
        from spwn_env.transports.ssh import SshTransport

        return SshTransport.of(self.session, self.spec)

    @property
    def engine(self) -> Engine:
        if self.ssh:
            self.ssh.forward_socket("docker", self.session.state.engine.socket)
        return Engine.of(self.session)

    @property
    def container(self) -> Container:
        return Container(self.engine, self.session)

    @property
    def image(self) -> Image:
        assert self.session.state.engine.image
        return self.session.state.engine.image

    @property
    def machine(self) -> Machine:
        host = Engine.of(self.session).endpoint.host
        if self.ssh or not host.startswith(("unix://", "tcp://127.", "tcp://localhost")):
            return REMOTE._replace(can_mount=not self._is_synced)  # bind is the user's word for it
        is_socket = host.startswith("unix://")  # a local port may be a tunnel
        can_mount, product = is_socket or not self._is_synced, vm.behind(host)
        return Machine(True, can_mount, not product, product, self._shares if product else None)

    @property
    def shared_folders(self) -> vm.SharedFolders | None:
        if not ((product := self.machine.vm) and self.machine.can_mount):
            return None
        return vm.SharedFolders(
            product, self.engine, lambda: self.derived_image().tag, self.session
        )

    def loopback(self, config: Spec | Plan) -> "Loopback | None":
        """What closes this computer's loopback, if the session would otherwise reach it. Raises
        for a config with which it cannot be closed."""
        if not (product := self.machine.vm):
            return None
        from spwn_env.providers.docker.loopback import Loopback, check, must_close

        if not must_close(config):
            return None
        check(config)
        return Loopback(product, self.container)

    @property
    def transport(self) -> DockerTransport:
        if self.session.state.engine.image is None:
            return self.exec_as("0")
        setpriv = privileges.setpriv_for_panes(self.spec, self.image.system)
        return self.exec_as(self.image.system.user, [setpriv, "--no-new-privs"] if setpriv else [])

    def resolve(self) -> Resolution:
        spec = self.spec
        if self.session.state.engine.endpoint is None:
            self._pin()
        binds = [mount.source for mount in spec.mounts if mount.kind == "bind"]
        if binds and not self.machine.can_mount:
            raise UsageError(
                f"`mounts` has {binds[0]}, but Docker is on another machine.",
                "Use `copy` for files of the repo, `pass_env` for secrets, or a volume.",
            )
        if spec.allow is not None and self.engine.is_podman():
            raise UsageError(
                "`network.allow` rests on a network option of Docker's, which Podman ignores.",
                "Use Docker, or take it out.",
            )
        image = self._base_image()
        of_services = {}
        if spec.ports or spec.services or spec.allow is not None:
            from spwn_env.providers.docker import network

            network.check(spec)
            of_services = self._service_images(known={})
        metadata = (image["Config"].get("Labels") or {}).get("devcontainer.metadata", "")
        return Resolution({"image": image["Id"], **of_services}, metadata)

    def check(self) -> System:
        loopback = self.loopback(self.spec)
        image = self._image_with_installs()
        for mount in self.spec.mounts:
            mounts.require_source(mount)
        self._require_shared()
        if loopback:
            loopback.image()
        if image.system.rootless:
            privileges.require_cgroups(self.engine, self.spec.limits)
        return image.system

    def prepare(self) -> None:
        self.session.state.engine.image = self._prepared_image = self._image_with_installs()
        self._restore_service_images()
        self._require_shared()

    def system(self) -> System:
        system, plain = self.image.system, {}
        env = {"USER": system.user, "SHELL": self.session.record.shell}
        env["PATH"] = user_image.search_path(system)
        # Or Claude refuses --dangerously-skip-permissions as root.
        env |= {"IS_SANDBOX": "1"} if system.rootless or os.getuid() == 0 else {}
        if self.spec.late_env:  # nothing else reads these
            plain = container.variables(self.engine.inspect("images", self.image.tag))
            plain["HOME"] = system.home
        return replace(system, login_env=system.login_env | env, plain_env=plain)

    def create(self, plan: Plan) -> None:
        session, main, plan = self.session, self.container, replace(plan)
        engine, image, is_empty = main.engine, Image(plan.image, plan.system), False
        if plan.copy:
            is_empty = not (volumes.has_copy(engine, session) or plan.has_mounts_in_copy)
            plan.mount(*(of_copy := volumes.of_copy(engine, session, plan.copy, plan.mounts)))
            plan.mount(*([] if self.machine.can_mount else [volumes.AGENTS]))
        plan.mount(*privileges.policy_mounts(engine, session, plan))
        base_id = session.record.fingerprints["image"]
        named = engine.inspect("images", base_id) or {"Id": base_id, "Config": {}}
        plan.mounts = volumes.mounts_for(engine, session, plan, named)
        mounts.make_mount_points(plan.mounts)
        new = main_container.describe(plan, named["Config"], held=bool(plan.copy))
        with ExitStack() as stack:
            if shared := self.shared_folders:
                binds = (mount.source for mount in plan.mounts if mount.kind == "bind")
                of_services = plan.compose.host_files() if plan.compose else []
                shared.refresh([*vm.with_our_files(binds), *of_services])
                stack.enter_context(shared.explained())
            # An earlier config may have left a network or services, which are to be removed.
            had_network = session.state.engine.ports_work or session.state.engine.ports
            if plan.ports or plan.compose or plan.allow is not None or had_network:
                stack.enter_context(self._run_with_network(main, new, plan))
            else:
                self._run(main, new, plan)
            if plan.copy:
                empty = of_copy if is_empty and not plan.second_paths else []
                # The exec goes first, because Docker locks a container while it unpacks into it.
                with threads.behind(0.01, lambda: volumes.own_copy(engine, session, image, empty)):
                    self.unfinished.enter_context(self.shell())  # which the features then share
        mounts.note_sources(session, plan.mounts)
        if plan.ports and not (self.machine.is_local or self.ssh):
            flags = " ".join(f"-L {port}:127.0.0.1:{port}" for port in plan.ports.values())
            output.say(f"the ports are on Docker's machine; reach them with `ssh -N {flags} HOST`")

    def inspect(self) -> Observation:
        try:
            main = self.container
            found, closed = main.find(), self.session.state.engine.loopback_closed
            if found and container.BARE_LABEL in found["Config"]["Labels"]:
                return Observation("missing", "was being removed")
            if (seen := container.observe(main.engine, found)).status != "running":
                return seen
            if closed not in ("", found["State"]["StartedAt"]):
                return Observation("stopped", "was restarted")
            if self.session.state.engine.loopback_problem:
                return Observation("stopped", "could reach this computer's loopback")
            is_settled = self._has_network and not self.session.record.unapplied
            return self._inspect_network(main) if is_settled else seen
        except Unreachable:
            if self.ssh:
                self.ssh.reset()
            raise

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:
        from spwn_env.providers.docker import network

        main, plan, loopback = self.container, cache(plan), self.loopback(self.spec)
        if not (found := main.find()):
            raise Lost("it was removed", "Try again.")
        if (status := found["State"]["Status"]) == "paused":
            main.engine.api("POST", f"/containers/{main.name}/unpause")
        if self.spec.allow is not None and network.proxy_is_down(main):
            network.start_proxy(main, plan())
        if restart := restart or status not in ("running", "paused"):
            self._restart(found, plan())
        state = self.session.state.engine
        is_new = restart or found["State"]["StartedAt"] != state.loopback_closed
        if loopback and (is_new or state.loopback_problem):
            loopback.close(plan())
        if network.relay_is_down(main):
            network.restart_relay(main, plan(), self._for_sidecar)
        if self.spec.service_models:
            self._restore_service_images()
            self.start_services(plan(), is_repair=True)

    def destroy(self, keep: Keep) -> None:
        from spwn_env.providers.docker import network, snapshots

        session, main = self.session, self.container
        engine = main.engine
        container.remove_helpers(engine, session)
        main_container.remove(main)
        network.remove_forwarders(main)
        if keep == "nothing":
            container.remove_all(engine, session.name)
        elif keep == "volumes":  # services run on, and `create` sees which are still wanted
            volumes.remove_copy(engine, session)
        if keep != "all" and not self._is_synced:
            with suppress(OSError):
                files.remove_tree(session.outputs_dir)
            image = session.state.engine.image
            tag = image.tag if image else session.record.fingerprints["image"]
            ours = map(str, (session.run_dir, session.outputs_dir, session.private_git.parent))
            privileges.reclaim(engine, session, tag, session.repo, *ours)
        if snapshots.drop_of_fork(engine, session):
            base_id = session.record.fingerprints["image"]
            session.state.engine.image = user_image.find_derived(engine, base_id, self.spec)

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        from spwn_env.providers.docker import doctor

        return doctor.diagnose(spec)

    def exec_as(self, user: str, wrapper: Sequence[str] = ()) -> DockerTransport:
        """Return a transport without connecting to the engine, for a launcher needs it too."""
        return DockerTransport(Container(Engine.of(self.session), self.session), user, wrapper)

    def derived_image(self) -> Image:
        """Return the resolved image, with the host's uid as a user."""
        if self._prepared_image:
            return self._prepared_image
        engine, fingerprints = self.engine, self.session.record.fingerprints
        if image := user_image.find_derived(engine, fingerprints["image"], self.spec):
            return image
        named = engine.inspect("images", fingerprints["image"]) or self._base_image()
        fingerprints["image"] = named["Id"]
        return user_image.derive(engine, self.session, named, self.spec)

    def image_with(self, *programs: str) -> Image:
        """Return an image of the session's that has one of these programs, if any has. Prefer one
        that is at hand, so that saving work needs no network."""
        recorded = self.session.state.engine.image
        at_hand = self.derived_image(), recorded and user_image.find(self.engine, recorded.tag)
        fit = (each for each in at_hand if each and each.system.programs.keys() & programs)
        return next(fit, None) or self._image_with_installs()

    def guard(self, helper: Container) -> None:
        """Close this computer's loopback to a helper that installs. That has the engine's default
        network, even if the session has an allow-list or no network."""
        if (product := self.machine.vm) and not self.spec.open_loopback:
            from spwn_env.providers.docker.loopback import Loopback

            Loopback(product, self.container).add_rules(helper, self.spec.access.ports)

    def start_services(self, plan: Plan, *, is_repair: bool = False) -> None:
        if plan.services:
            from spwn_env.providers.docker import services

            services.start(self.container, plan, self.loopback(plan), is_repair=is_repair)

    def give_back(self) -> None:
        """Give the user what root made in the worktree, and in the session's git folder."""
        session, engine, image = self.session, self.engine, self.image
        if self._is_synced:
            volumes.own_copy(engine, session, image)
        else:
            git = str(session.private_git.parent)
            privileges.reclaim(engine, session, image.tag, session.repo, git, only_roots=True)

    def _pin(self) -> None:
        if self.ssh:
            from spwn_env.transports.shell import Shell

            with Shell(self.ssh) as shell:
                self.session.state.engine.socket = endpoint.socket_on(shell)
            at = Endpoint(f"unix://{self.ssh.sockets}/docker", endpoint.config_folder())
        else:
            at = endpoint.current()
        Engine(at).pin(self.session)

    def _base_image(self) -> Any:
        spec = self.spec
        if spec.image and not (spec.build or spec.features):
            return images.present(self.engine, spec.image, images.session_platform(spec))
        from spwn_env.providers.docker import build

        return build.base_image(self.engine, self.session, spec)

    def _for_sidecar(self) -> tuple[ContainerSpec, str]:
        """Describe a container for the ports that came later, and name its relay."""
        if loopback := self.loopback(
            self.spec
        ):  # which is open to it, so the image must be our own
            return loopback.helper(), "perl"
        image = self.image_with("perl", "busybox")
        new = ContainerSpec(image.tag, platform=images.session_platform(self.spec))
        return new, image.system.programs.get("perl") or image.system.programs.get("busybox", "")

    def _image_with_installs(self) -> Image:
        image, spec = self.derived_image(), self.spec
        return self._prepared_image or user_image.with_installs(
            self.engine, self.session, image, spec, self.guard, needs_git=self._is_synced
        )

    def _service_images(self, known: dict[str, str]) -> dict[str, str]:
        if not self.spec.service_models:
            return {}
        from spwn_env.providers.docker import services

        return services.fingerprints(self.engine, self.session, self.spec, known)

    def _restore_service_images(self) -> None:
        """Pull or build again the services' images that were pruned since `resolve`."""
        record = self.session.record
        record.fingerprints |= self._service_images(known=record.fingerprints)

    def _run(self, main: Container, new: ContainerSpec, plan: Plan) -> None:
        new.labels = {} if plan.for_setup else main_container.record_label(self.session)
        state = self.session.state.engine
        state.loopback_closed = state.loopback_problem = ""
        if loopback := self.loopback(plan):
            loopback.add_gate(new)
        main.run(new)
        if loopback:
            loopback.close(plan)

    @contextmanager
    def _run_with_network(self, main: Container, new: ContainerSpec, plan: Plan) -> Iterator[None]:
        """Start the container. Its proxy and its relay go on starting during the block."""
        from spwn_env.providers.docker import network, services

        services.remove(main.engine, self.session, spare=plan.services)
        network.attach(main, new, plan)
        # A devcontainer's services may share the container's network, so they start after it.
        is_devcontainer = bool(plan.compose and plan.compose.main)
        can_start = not _services_need_copy(self.session, plan)

        def start_others() -> None:
            if plan.allow is not None:
                network.start_proxy(main, plan)
            if can_start and not is_devcontainer:
                self.unfinished.enter_context(threads.beside(lambda: self.start_services(plan)))

        try:
            with threads.beside(start_others):
                self._run(main, new, plan)
                with threads.beside(lambda: network.connect(main, plan)):
                    yield
        except SpwnEnvError as error:  # without its proxy, it must not look made
            if not isinstance(error, Unreachable):
                main.remove()
            raise
        if can_start and is_devcontainer:
            self.start_services(plan)

    @property
    def _has_network(self) -> bool:
        return bool(
            self.spec.allow is not None or self.spec.services or self.session.state.engine.relay
        )

    def _inspect_network(self, main: Container) -> Observation:
        from spwn_env.providers.docker import network, services

        if self.spec.allow is not None and network.proxy_is_down(main):
            return Observation("stopped", "lost its proxy")
        if network.relay_is_down(main):
            return Observation("stopped", "lost the relay for its ports")
        problem = services.problem(main, self.spec) if self.spec.service_models else ""
        # A service that would not start waits for the next `up`, and commands do not.
        is_news = problem and "services" not in self.session.state.failures
        return Observation("stopped" if is_news else "running", problem)

    def _restart(self, found: Any, plan: Plan) -> None:
        if self.spec.cache:
            self.snapshots.replace_if_lost()
        present = [m for m in plan.mounts if m.kind != "bind" or os.path.exists(m.source)]
        mounts.make_mount_points(present)
        # Docker Desktop reports a source as its VM has it.
        binds = (each for each in found["Mounts"] if each["Type"] == "bind")
        needed = {each["Destination"]: each["Source"].removeprefix("/host_mnt") for each in binds}
        try:
            with mounts.placeholders(self.session, needed, plan.mounts):
                self.mounting.refresh()
                if self.engine.api("POST", f"/containers/{found['Id']}/restart?t=1") is None:
                    raise Lost("something that it needs is gone", "Try again.")
        except EngineError as error:  # such as a port that is taken
            raise Lost(error.cause, error.remedy) from None

    def _shares(self, path: str) -> bool:
        return not (shared := self.shared_folders) or mounts.is_of_vm(path) or shared.has(path)

    def _require_shared(self) -> None:
        if shared := self.shared_folders:
            shared.require(vm.host_paths(self.spec, self.session.repo))


_Ability = base.Ability[DockerProvider]


class _Mounting(_Ability, base.Mounting):
    def direct_entry(self) -> tuple[str, dict[str, str]]:
        engine, system = Engine.of(self._session), self._provider.image.system
        return "host/docker.sh", {
            "engine": f"Docker at {engine.endpoint.host}",
            "docker": join(engine.argv()),
            "container": self._session.name,
            "user": system.user,
            "memory_remedy": self._provider.control.memory_remedy(),
            "step_user": privileges.step_user(self._spec, system),
            "setpriv": privileges.setpriv_for_panes(self._spec, system),
        }

    def is_running(self) -> bool:
        main = self._provider.container
        return container.observe(main.engine, main.find()).status == "running"

    def run_bare(self, mounts: list[Mount]) -> None:
        provider = self._provider
        main_container.run_bare(provider.container, provider.derived_image().tag, mounts)

    def refresh(self, *paths: str) -> None:
        if shared := self._provider.shared_folders:
            shared.refresh(paths or vm.with_our_files(self._session.state.bind.sources))


class _Storage(_Ability, base.Storage):
    def paths(self) -> Paths:
        return Paths("/var/lib/spwn-env", self._session.repo.worktree, volumes.AGENTS.target)

    def describe(self) -> str:
        machine = f" on {self._spec.ssh.host}" if self._spec.ssh else ""
        return f"the Docker volume {self._session.name}-work{machine}"

    @contextmanager
    def cache_transport(self) -> Iterator[DockerTransport]:
        writable = replace(volumes.AGENTS, read_only=False)
        new = ContainerSpec(self._provider.image.tag, mounts=[writable])
        with container.helper(self._provider.engine, self._session, new) as helper:
            yield DockerTransport(helper, "0")

    def disconnect(self) -> None:
        if ssh := self._provider.ssh:
            ssh.disconnect()

    def has_copy(self) -> bool:
        return volumes.has_copy(self._provider.engine, self._session)

    def reach(self, status: base.Status) -> bool:
        """Use a bare container, which needs none of the mounts, ports or services."""
        provider, session, engine = self._provider, self._session, self._provider.engine
        if not volumes.has_copy(engine, session):
            return False
        image, of_copy = provider.image_with("git"), volumes.of_copy(engine, session, session.paths)
        main_container.run_bare(provider.container, image.tag, of_copy)
        volumes.own_copy(engine, session, image)  # one of them may be new
        return True


class _Forwarding(_Ability, base.Forwarding):
    def reachable(self, names: list[str]) -> list[str] | None:
        from spwn_env.providers.docker import network

        return network.reachable_ports(self._spec, self._provider.image.system, names)

    def command(self) -> list[str]:
        return ssh.forwarder(self._forwards()) if (ssh := self._provider.ssh) else []

    def stop(self) -> None:
        if ssh := self._provider.ssh:
            ssh.stop_forwarding(self._forwards())

    def _forwards(self) -> dict[str, str]:
        """Lead each port here to the one that Docker publishes on its own machine's loopback."""
        here = self._session.record.host_ports
        forwarded = (
            mapping for mapping in self._session.state.engine.ports if mapping.name in here
        )
        return {f"127.0.0.1:{here[m.name]}": f"127.0.0.1:{m.outside}" for m in forwarded}


class _Setup(_Ability, base.Setup):
    def transport(self) -> DockerTransport:
        user = privileges.step_user(self._spec, self._provider.image.system)
        return self._provider.exec_as(user)

    def release(self, plan: Plan) -> None:
        if _services_need_copy(self._session, plan):
            self._provider.start_services(plan)
        main_container.release(self._provider.container, plan, held=bool(plan.copy))

    def ping(self) -> None:
        self._provider.engine.ping()

    def finish(self) -> None:
        main, image = self._provider.container, self._provider.image
        privileges.hand_back(main, image.system)
        if privileges.steps_can_be_root(self._spec, image.system):
            self._provider.give_back()
        if self._spec.service_models and "services" not in self._session.state.failures:
            from spwn_env.providers.docker import services

            services.check_running(main.engine, self._session)
        image.system = user_image.probe(main, image.system)


class _Control(_Ability):
    def stop(self) -> None:
        engine = self._provider.engine
        container.stop(engine, container.of_session(engine, self._session))

    def is_idle(self) -> bool:
        """Tell whether nothing runs but init, and the main process's shell and sleep."""
        lines = self._provider.container.processes()
        return (
            sum(container.RELAY not in line and CHANNEL_PROCESS not in line for line in lines) <= 3
        )

    def usage(self) -> base.Usage | None:
        from spwn_env.providers.docker import usage

        return usage.measure(self._provider.engine, self._session)

    def volumes(self) -> list[str]:
        name = self._session.name
        found = self._provider.engine.labelled("volumes", f"{container.NAME_LABEL}={name}")
        return [each["Name"] for each in found if each["Name"].startswith(f"{name}_")]

    def memory_remedy(self) -> str:
        product = self._provider.machine.vm
        more = product and f"give {product.name}'s VM more with {product.memory_setting}"
        if self._spec.limits.memory:
            return f"Raise limits.memory{f', or {more}' if more else ''}."
        return f"Docker's machine ran out of it: {more or 'run less at a time'}."


class _Logs(_Ability):
    def text(self) -> str:
        from spwn_env.providers.docker import network, services

        main, spec = self._provider.container, self._spec
        said = main.logs(40) if spec.entrypoints or not spec.override_command else ""
        parts = [f"--- the container's own command\n{said}\n"] if said else []
        return "".join([*parts, *services.logs(main.engine, self._session), network.refusals(main)])

    def followers(self) -> dict[str, list[str]]:
        engine, name = self._provider.engine, self._session.name
        found = container.of_session(engine, self._session)
        names = (each["Names"][0].lstrip("/") for each in found if each["State"] == "running")
        follow = engine.argv("logs", "--follow", "--tail=0")
        return {each.removeprefix(name).strip("-_") or "session": [*follow, each] for each in names}


class _Root(_Ability):
    def transport(self) -> DockerTransport:
        return DockerTransport(self._provider.container, "0")

    def give_back(self) -> None:
        self._provider.give_back()

    @contextmanager
    def policy_transport(self) -> Iterator[DockerTransport]:
        main = self._provider.container
        if not (writable := privileges.writable_policy_mounts(main)):
            yield self.transport()
            return
        new = ContainerSpec(self._provider.derived_image().tag, mounts=writable)
        with container.helper(main.engine, self._session, new) as helper:
            yield DockerTransport(helper, "0")

    def install(self, tools: Sequence[str], packages: Sequence[str]) -> None:
        main, image = self._provider.container, self._provider.image
        installer = user_image.Installer(main, self._spec)
        installer.add_packages(packages)
        if tools:
            if extras := user_image.extra_packages(replace(self._spec, sudo=False), image.system):
                installer.try_packages(extras)
            image.system.lacking = installer.add_tools(image.system, tools)
        image.system = user_image.probe(main, image.system)


class _SecretCopy(_Ability):
    def renew(self, merge: Callable[[str], str]) -> None:
        """Only read the copy: it is in the container's config, which cannot change."""
        merge(container.variables(self._provider.container.find()).get(KEPT_VARIABLE, ""))


def _services_need_copy(session: Session, plan: Plan) -> bool:
    if not (plan.copy and plan.services):
        return False
    from spwn_env.providers.docker import services

    return bool(services.worktree_mounts(plan.services, session.repo.worktree))


def recover(session: Session) -> bool:
    """Set a lost record from the container's label. An engine that cannot say is an error only if
    the session may be on it."""
    launcher = session.launcher.read_bytes() if session.launcher.exists() else None
    is_ours = launcher is not None and b"\nspwn_container=" in launcher
    engine = None
    try:
        return Container(engine := Engine.current(), session).read_record()
    except SpwnEnvError as error:
        may_be_ours = is_ours or (launcher is None and engine and not engine.is_absent())
        if may_be_ours and isinstance(error, Unreachable):
            raise
        return False
