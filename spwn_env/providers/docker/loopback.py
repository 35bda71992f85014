"""Closing this computer's loopback to the containers of an engine in a VM.

Each product leads host.docker.internal there, where spwn's API opens terminals with no login, and
none has a switch for one container. So we add routing rules to each network namespace. Root inside
can neither take them out (no NET_ADMIN) nor send packets round them (no NET_RAW).

The rules end with the namespace, at each stop. So the session's container starts at a gate, which
a helper's success opens, and a service runs in the namespace of a holder, which outlives it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, Unreachable, UsageError
from spwn_env.model.plan import Plan, host_ports_in
from spwn_env.model.spec import NETWORK_KEYS, Spec
from spwn_env.model.system import Vm
from spwn_env.providers.docker import build, container
from spwn_env.providers.docker.container import HOLDER_LABEL, Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import EngineError
from spwn_env.providers.docker.volumes import GATE
from spwn_env.util import files, output

HOST_NAME = "host.docker.internal"
REMEDY = (
    "Or accept that the session can run commands on this computer: set `open_loopback = true` "
    "under [network] in .spwn/env.local.toml."
)
# Further names, and the usual addresses: a config can change what a name leads to.
_HOST_ADDRESSES = {
    "Docker Desktop": ("gateway.docker.internal", "192.168.65.1", "192.168.65.254"),
    "OrbStack": ("0.250.250.254",),
    "Colima": ("192.168.5.2",),
    "Rancher Desktop": ("192.168.5.2",),
    "Podman": ("host.containers.internal", "192.168.127.254", "192.168.127.1"),  # and gvproxy's API
}
_DNS = 53
_QUICK_DNS = {"RES_OPTIONS": "timeout:1 attempts:1"}
# The gate runs nothing of the container's own files, which root inside may have changed.
# inside.sh knows these two paths too. /dev is new at each start.
_CLOSED = "/dev/.spwn-env-closed"
_BUSYBOX = f"{GATE.target}/busybox"
_WAIT = f'until [ -e {_CLOSED} ]; do {_BUSYBOX} sleep 0.05; done; exec "$@"'
_AFTER_CLOSING = (_BUSYBOX, "sh", "-c", _WAIT, "sh")
_HOLD = f'"$@" && : >{_CLOSED} && exec sleep infinity'


def must_close(config: Spec | Plan) -> bool:
    """Tell whether a session in a VM has a way to the loopback that the user has not accepted."""
    is_cut_off = config.allow is not None or "--network=none" in config.run_args
    return not (config.open_loopback or is_cut_off)


def check(config: Spec | Plan) -> None:
    """Raise if a container would use a network namespace that is not the session's to change."""
    flags = (arg.partition("=") for arg in config.run_args)
    modes = [("the session", value) for flag, _, value in flags if flag == "--network"]
    services = config.services if isinstance(config, Plan) else config.service_models
    for name, service in services.items():
        modes.append((f"service {name}", service.get("network_mode", "")))
    for who, mode in modes:
        if mode.partition(":")[0] in ("host", "container"):
            raise UsageError(
                f"With the network mode {mode}, {who} would reach this computer's loopback at "
                f"{HOST_NAME}, and so spwn's API.",
                f"Take that mode out; `ports` and `access.ports` do its job.\n{REMEDY}",
            )


class Loopback:
    def __init__(self, vm: Vm, main: Container) -> None:
        self._vm, self._main, self._engine, self._session = vm, main, main.engine, main.session

    def image(self) -> str:
        """Return the image of the helpers and holders, which the first session builds."""
        with self._refusing():
            return build.own_image(self._engine, self._session, "loopback", self._platform)

    def add_gate(self, new: ContainerSpec) -> None:
        """Make the session's container wait for `close` at each start."""
        self.image()  # without which it would wait for good
        with files.named_lock(GATE.source):
            if not self._engine.api("GET", f"/volumes/{GATE.source}"):
                self._run(["true"])
        new.mounts, new.command = [*new.mounts, GATE], [*_AFTER_CLOSING, *new.command]

    def close(self, plan: Plan) -> None:
        """Add the rules to the session's container, which has just started, and open its gate."""
        main, state = self._main, self._session.state.engine
        found = self.add_rules(main, plan.granted_ports)
        # An earlier release's container has no gate.
        if any(mount["Destination"] == GATE.target for mount in found["Mounts"]):
            main.execute("0", [_BUSYBOX, "touch", _CLOSED])
        state.loopback_closed, state.loopback_problem = found["State"]["StartedAt"], ""
        self._session.save()
        for name, named in plan.named_ports.items():
            for port in named - self._open_ports(plan.granted_ports):
                output.warn(
                    f"{name} names port {port} of this computer, which is closed to the session.\n"
                    f"Add {port} to `ports` under [access]."
                )

    def add_rules(self, running: Container, granted: Iterable[int]) -> Any:
        """Close the loopback to a container. Return that container, as inspected."""
        if not (found := running.find()):
            raise EngineError(f"No such container: {running.name}")
        # A connection to a published port may come from one of the closed addresses.
        published = container.port_bindings(found)
        replies = [f"from:{port.partition('/')[0]}" for port in published]
        self._run(
            [*self._command(granted), *replies],
            env=_QUICK_DNS,
            network=f"container:{running.name}",
            capabilities=["NET_ADMIN"],
        )
        now = running.find()
        if not now or now["State"]["StartedAt"] != found["State"]["StartedAt"]:
            raise SpwnEnvError(f"{running.name} was restarted as it started.", "Try again.")
        return found

    def take_networks(self, services: dict[str, Any], plan: Plan) -> dict[str, Any]:
        """Move the network settings of each service that has a namespace of its own to a holder.
        Return the holders, as Compose services."""
        holders = {}
        for name, service in services.items():
            if not any("NET_RAW" in each.upper() for each in service.get("cap_add", ())):
                service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
            mode = service.get("network_mode", "").partition(":")[0]
            if mode in ("none", "service", "container"):
                continue
            keys = {*NETWORK_KEYS, "networks", "network_mode", "mac_address"} & service.keys()
            sysctls = service.get("sysctls", {})
            holders[f"{name}.network"] = {
                **{key: service.pop(key) for key in keys},
                "sysctls": {key: sysctls.pop(key) for key in list(sysctls) if key[:4] == "net."},
                "image": self.image(),
                "platform": self._platform,
                "pull_policy": "never",
                "entrypoint": ["sh", "-c", _HOLD, "sh", *self._command(plan.granted_ports)],
                "environment": _QUICK_DNS,
                "init": True,
                "cap_drop": ["ALL"],
                "cap_add": ["NET_ADMIN"],
                "labels": service["labels"] | {HOLDER_LABEL: name},
            }
        return holders

    def helper(self) -> ContainerSpec:
        return ContainerSpec(self.image(), platform=self._platform)

    def wait_for(self, holder: Container) -> None:
        """Wait until a holder has added its rules. It exits if it cannot."""
        with self._refusing():
            try:
                holder.execute("0", [*_AFTER_CLOSING, "true"])
            except EngineError as error:
                raise EngineError(holder.logs(5) or error.cause) from None

    @cached_property
    def _platform(self) -> str:
        """The engine's own, because netlink refuses a program that runs under QEMU."""
        return f"linux/{self._engine.api('GET', '/version')['Arch']}"

    def _run(self, command: list[str], **settings: Any) -> None:
        helper = ContainerSpec(self.image(), command, platform=self._platform, **settings)
        helper.mounts = [replace(GATE, read_only=False)]  # the engine fills it, if it is empty
        with self._refusing():
            container.run_helper(self._engine, self._session, helper, timeout=60)

    def _command(self, granted: Iterable[int]) -> list[str]:
        names = [HOST_NAME, *_HOST_ADDRESSES.get(self._vm.name, ())]
        ports = (f"to:{port}" for port in sorted(self._open_ports(granted)) if 0 < port < 65535)
        return ["perl", "-e", scripts.source("inside/close-loopback.pl"), *names, *ports]

    def _open_ports(self, granted: Iterable[int]) -> set[int]:
        ports, config = {_DNS, *granted}, self._engine.endpoint.config_dir
        with suppress(OSError, ValueError):  # for Docker's proxies
            ports |= host_ports_in(Path(config, "config.json").read_text())
        return ports

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Unreachable:
            raise
        except SpwnEnvError as error:
            raise SpwnEnvError(
                f"This computer's loopback, where spwn's API is, could not be closed to session "
                f"{self._session.short_id}. {error.cause}",
                f"{error.remedy}\n{REMEDY}",
            ) from None
