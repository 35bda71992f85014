"""A session's networking: its own network, the allow-list's proxy, and the relay for its ports."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from ipaddress import IPv4Network
from typing import Any

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.plan import PROXY_HOST, Plan
from spwn_env.model.record import PortMapping
from spwn_env.model.session import Session
from spwn_env.model.spec import Limits, Mount, Spec
from spwn_env.model.system import System
from spwn_env.providers.docker import build, container
from spwn_env.providers.docker.container import NAME_LABEL, RELAY, Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files, output

ForSidecar = Callable[[], tuple[ContainerSpec, str]]  # and the program of its relay
# Docker's own pools are cut into about 30 large networks, so we cut small ones from another range.
_POOL_VARIABLE, _POOL, _PREFIX = "SPWN_ENV_SUBNETS", "10.231.0.0/16", 26
# With no address on its bridge, the engine's own machine is out of reach too.
_CLOSED = {"com.docker.network.bridge.inhibit_ipv4": "true"}
# Docker answers for the session's own names. It passes others to this address, where nobody is.
NO_DNS = "127.0.0.1"
_NOBODY = "65534:65534"
# Ends the relay's listeners, and spares the connections that it has open.
_END_RELAY = """for _ in 1 2 3 4 5 6 7 8 9 10; do
    found=$(grep -l '[s]pwn-env-relay' /proc/[0-9]*/cmdline 2>/dev/null)
    found=$(grep -L '[r]elay-link' $found </dev/null 2>/dev/null | tr -cs 0-9 ' ')
    kill -s KILL $found 2>/dev/null || exit 0
    sleep 0.05
done"""


def check(spec: Spec) -> None:
    """Raise if the user's `--network` rules out another setting."""
    kind = (chosen := _users_network(spec)).partition(":")[0]
    clashes = {
        "`[network] allow`": kind and spec.allow is not None,
        "services": kind in ("host", "none", "container") and spec.service_models,
        "`ports`": kind in ("none", "container") and spec.ports,
    }
    for what in filter(clashes.get, clashes):
        raise UsageError(f"--network={chosen} cannot go with {what}.", "Take one of them out.")


def reachable_ports(spec: Spec, system: System, names: list[str]) -> list[str] | None:
    if _users_network(spec) == "host":
        return None
    if _relay_program(system):
        return names
    output.warn(
        "The image has neither perl nor busybox, so its ports reach only a server that listens "
        "on 0.0.0.0, and no service. Start servers with --host 0.0.0.0, or install perl."
    )
    return list(filter(str.isdecimal, names))


def attach(main: Container, new: ContainerSpec, plan: Plan) -> None:
    """Make the session's network if it needs one, and add that and its ports to `new`."""
    engine, session, state = main.engine, main.session, main.session.state
    state.engine.ports, state.engine.relay, state.engine.has_sidecar = [], None, False
    old = session.record.replaced and session.draft(session.record.replaced, is_set_aside=True)
    if not (old and _published_by(Container(engine, old))):  # else they follow once it has ended
        map_ports(session, plan)
    session.save()
    if _needs_network(plan):
        ensure(engine, session, is_closed=plan.allow is not None)
        new.network, new.aliases = session.name, plan.compose.aliases if plan.compose else ()
        new.run_args = [arg for arg in new.run_args if not arg.startswith("--network=")]
    else:
        container.remove_networks(engine, session.name)
    if plan.allow is None:
        new.ports = {each.outside: each.inside for each in state.engine.ports}
    else:
        new.dns = [NO_DNS]
        new.run_args = [arg for arg in new.run_args if not arg.startswith("--dns=")]


def map_ports(session: Session, plan: Plan) -> None:
    state, ports = session.state.engine, {} if _users_network(plan) == "host" else plan.ports
    state.relay = _relay_program(plan.system) if ports else None
    had = {each.name: each for each in state.ports}
    state.ports = [
        had.get(name, PortMapping(name, port, port if state.relay else int(name)))
        for name, port in ports.items()
    ]


def join(main: Container, spec: Spec) -> None:
    """Connect a container to the session's network, if it needs that and is not on it."""
    if spec.allow is None and not spec.service_models:
        return
    joined = ensure(main.engine, main.session, is_closed=spec.allow is not None)
    had = main.find()["NetworkSettings"]["Networks"].get(main.session.name)
    path, aliases = f"/networks/{joined['Id']}", spec.services.aliases if spec.services else ()
    is_current = had and had["NetworkID"] in ("", joined["Id"], main.session.name)
    if is_current and set(aliases) <= set(had["Aliases"] or ()):
        return
    if had:
        main.engine.api("POST", f"{path}/disconnect", {"Container": main.name, "Force": True})
    member = {"Container": main.name, "EndpointConfig": {"Aliases": aliases}}
    main.engine.api("POST", f"{path}/connect", member)
    main.session.state.engine.ports_work = True


def connect(main: Container, plan: Plan) -> None:
    """Give a new container the user's network too, and start the relay for its ports."""
    if (chosen := _users_network(plan)) and _needs_network(plan):
        main.engine.run("network", "connect", "--", chosen, main.name)
    main.session.state.engine.ports_work = True
    if main.session.state.engine.relay:
        start_relay(main, plan)


def ensure(engine: Engine, session: Session, *, is_closed: bool = False) -> Any:
    """Return the session's own network, which it has only for services or an allow-list."""
    if (found := _find(engine, session)) and found["Internal"] == is_closed:
        return found
    container.remove_networks(engine, session.name)
    wanted = {"Name": session.name, "Labels": session.labels, "CheckDuplicate": True}
    wanted |= {"Driver": "bridge", "Internal": is_closed, "Options": _CLOSED if is_closed else {}}
    subnets = _subnets()
    first = int(files.digest(session.name), 16) % len(subnets)
    for subnet in (subnets[first:] + subnets[:first])[:200]:
        try:
            engine.api(
                "POST", "/networks/create", wanted | {"IPAM": {"Config": [{"Subnet": subnet}]}}
            )
            return _find(engine, session)
        except EngineError as error:
            if not any(sign in error.cause for sign in ("overlap", "already used")):
                raise
    raise SpwnEnvError(
        "No subnet is free for this session's network.",
        f"Run `spwn-env gc`, or set {_POOL_VARIABLE} to an unused range such as 10.99.0.0/16.",
    )


def start_proxy(main: Container, plan: Plan) -> None:
    """Start the allow-list's proxy, the one container that is on and off the session's network.
    It is made anew, as it holds nothing but its log."""
    engine, session, proxy = main.engine, main.session, _proxy(main)
    joined, ports = ensure(engine, session, is_closed=True), session.state.engine.ports
    new = ContainerSpec(
        build.own_image(engine, session, "proxy"),
        ["/start.sh"],
        user=_NOBODY,
        env={
            "ALLOW": " ".join(plan.allow or ()),
            "CLIENTS": joined["IPAM"]["Config"][0]["Subnet"],
            "FORWARD": _forwards(main),
        },
        mounts=[Mount("", "/tmp", kind="tmpfs")],
        network="",
        ports={each.outside: each.outside for each in ports},
        limits=Limits(pids=1024),
        capabilities=(),
        read_only=True,
        sysctls={"net.ipv4.ip_forward": "0"},
        log_options={"max-size": "1m", "max-file": "2"},
    )
    proxy.remove()
    proxy.create(new)
    member = {"Container": proxy.name, "EndpointConfig": {"Aliases": [PROXY_HOST]}}
    engine.api("POST", f"/networks/{joined['Id']}/connect", member)
    proxy.start()
    deadline = time.monotonic() + 30
    while "Accepting connections" not in (said := proxy.logs()):
        if proxy_is_down(main) or time.monotonic() > deadline:
            proxy.remove()
            raise SpwnEnvError(
                f"The allow-list's proxy did not start, so neither will the session.\n{said}",
                "Try again; `spwn-env doctor` may help.",
            )
        time.sleep(0.01)


def update_proxy(main: Container, plan: Plan) -> None:
    """Give the proxy the Plan's names and ports. Its open connections end only if they must."""
    proxy = _proxy(main)
    if plan.allow is None:
        proxy.remove()
        return
    # As start.sh writes them.
    names = (re.sub(r"^\*", "[a-z0-9_.-]+", name.replace(".", r"\.")) for name in plan.allow)
    lines = [rf"^{name}\.?$" for name in names]
    if not proxy_is_down(main) and container.variables(proxy.find())["FORWARD"] == _forwards(main):
        had = proxy.sh(_NOBODY, "cat /tmp/allowed").decode().split()
        if set(had) <= set(lines):
            add = r'printf "%s\n" "$@" >>/tmp/allowed; kill -s USR1 $(pidof tinyproxy)'
            if new := [line for line in lines if line not in had]:
                proxy.sh(_NOBODY, add, *new)
            return
    start_proxy(main, plan)


def remove_forwarders(main: Container) -> None:
    _proxy(main).remove()
    _sidecar(main).remove()


def proxy_is_down(main: Container) -> bool:
    found = _proxy(main).find()
    networks = found["NetworkSettings"]["Networks"] if found else {}
    return not (main.name in networks and found["State"]["Status"] == "running")


def refusals(main: Container) -> str:
    """List the names that the proxy has refused."""
    names = Counter(re.findall(r'refused on filtered \w+ "(.*)"', _proxy(main).logs()))
    return "".join(f"refused by [network] allow: {name} ({n}x)\n" for name, n in names.items())


def relay_is_down(main: Container) -> bool:
    state = main.session.state
    holders = [main] if state.engine.relay else []
    if state.engine.has_sidecar and "ports" not in state.failures:
        if not _published_by(sidecar := _sidecar(main)):
            return True
        holders.append(sidecar)
    return not all(any(RELAY in line for line in each.processes()) for each in holders)


def can_relay(main: Container, system: System) -> bool:
    """Tell whether a container can get ports that it was not made with."""
    found = main.find()
    is_stopped = found and not found["State"]["Running"]
    networks = (found and found["NetworkSettings"]["Networks"]) or {}
    has_address = any(each["IPAddress"] or is_stopped for each in networks.values())
    return bool(_relay_program(system) and has_address and "host" not in networks)


def restart_relay(main: Container, plan: Plan, for_sidecar: ForSidecar) -> None:
    """Start the relay with the record's ports. An engine publishes no further port of a container,
    so a sidecar passes those on."""
    state, sidecar = main.session.state.engine, _sidecar(main)
    main.sh(_NOBODY, _END_RELAY)
    if state.relay:
        start_relay(main, plan)
    published = _published_by(main)
    late = [each for each in state.ports if each.outside not in published and plan.allow is None]
    state.has_sidecar = bool(late)
    sidecar.remove()
    if not late:
        return
    networks = main.find()["NetworkSettings"]["Networks"]
    name, (new, program) = min(networks), for_sidecar()
    new.user, new.network, new.capabilities, new.read_only = _NOBODY, name, (), True
    new.ports, new.limits = {each.outside: each.inside for each in late}, Limits(pids=1024)
    routes = [f"{each.inside}:{networks[name]['IPAddress']}:{each.inside}" for each in late]
    try:
        sidecar.run(new)
        _run_relay(sidecar, program, routes)
    except EngineError as error:  # such as a port that is taken, which need block no command
        main.session.note_failure("ports", error)


def start_relay(main: Container, plan: Plan) -> None:
    """Start the relay inside, which listens on each port's number on the host, and connects to
    localhost. Docker cannot reach a server that listens on localhost alone, as dev servers do.

    It runs as another user, so the session's own `pkill` does not end it.
    """
    # First, because busybox's relay checks only the last route.
    routes = [f"local{port}:{to}" for port, to in _published(plan).items()]
    for mapping in main.session.state.engine.ports:
        host, _, port = mapping.name.rpartition(":")
        routes.append(f"{mapping.inside}:{host or 'localhost'}:{port}")
    for line in _run_relay(main, main.session.state.engine.relay or "", routes).splitlines():
        output.warn(f"A service's port is not at localhost:{output.harmless(line)}.")


def _run_relay(target: Container, program: str, routes: list[str]) -> bytes:
    if program.endswith("perl"):
        command = [program, "-e", scripts.source("inside/relay.pl"), RELAY]
    else:
        command = ["/bin/sh", "-c", scripts.source("inside/relay.sh"), RELAY, program]
    return target.execute(_NOBODY, [*command, *routes], WorkingDir="/", Env=["LC_ALL=C"])


def _published_by(holder: Container) -> set[int]:
    """Return the ports of the engine's machine that a running container holds."""
    found = holder.find()
    bindings = container.port_bindings(found) if found and found["State"]["Running"] else {}
    return {int(each["HostPort"] or 0) for some in bindings.values() for each in some}


def _forwards(main: Container) -> str:
    ports = main.session.state.engine.ports
    return " ".join(f"{each.outside}:{main.name}:{each.inside}" for each in ports)


def _published(plan: Plan) -> dict[int, str]:
    """Return where each port that the Compose file publishes leads, so that a project's .env works
    as it does on the host. One on which the session itself may listen stays free."""
    if not (project := plan.compose):
        return {}
    local = (project.main, *project.attached)
    taken = {int(name) for name in plan.ports if name.isdecimal()}
    taken |= {to for name in local for to in project.published.get(name or "", {}).values()}
    return {
        port: f"{'localhost' if name in local else name}:{to}"
        for name, ports in project.published.items()
        for port, to in ports.items()
        if port not in taken and (name in local or name in plan.services)
    }


def _relay_program(system: System) -> str | None:
    return system.programs.get("perl") or system.programs.get("busybox")


def _proxy(main: Container) -> Container:
    return Container(main.engine, main.session, container.proxy_name(main.session))


def _sidecar(main: Container) -> Container:
    return Container(main.engine, main.session, f"{main.session.name}-ports")


def _users_network(config: Spec | Plan) -> str:
    names = (a.removeprefix("--network=") for a in config.run_args if a.startswith("--network="))
    return next((name for name in names if name not in ("bridge", "default")), "")


def _needs_network(plan: Plan) -> bool:
    return plan.allow is not None or bool(plan.services)


def _find(engine: Engine, session: Session) -> Any:
    found = engine.api("GET", f"/networks/{session.name}")
    if found and (found["Labels"] or {}).get(NAME_LABEL) != session.name:
        raise SpwnEnvError(
            f"A network named {session.name} exists, and spwn-env did not make it.",
            "Remove it, or use another session id.",
        )
    return found


def _subnets() -> list[str]:
    said = os.environ.get(_POOL_VARIABLE) or _POOL
    try:
        subnets = IPv4Network(said.strip()).subnets(new_prefix=_PREFIX)
        return [str(subnet) for subnet, _ in zip(subnets, range(1024), strict=False)]
    except ValueError:
        raise UsageError(
            f"{_POOL_VARIABLE} is {said!r}.", f"Set it to a range such as {_POOL}."
        ) from None
