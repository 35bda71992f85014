"""Closing the way from a session to the loopback of the computer whose VM runs it.

Each product leads host.docker.internal there, where spwn's API opens terminals with no login, and
none has a switch for one container. So a short-lived container adds routing rules to the session's
network namespace. The session lacks the capability to take them out.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from spwn_env import scripts
from spwn_env.errors import FAILURES, UsageError, explain
from spwn_env.features import secrets
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import Vm
from spwn_env.providers.docker.container import Container, label_flags
from spwn_env.util import output

NAME = "host.docker.internal"
REMEDY = "For an unattended agent, set `[network] allow`, which leaves only the listed names."
# Further names, and the usual addresses: a config can change what a name leads to.
_WAYS = {
    "Docker Desktop": ("gateway.docker.internal", "192.168.65.1", "192.168.65.254"),
    "OrbStack": ("0.250.250.254",),
    "Colima": ("192.168.5.2",),
    "Rancher Desktop": ("192.168.5.2",),
    "Podman": ("host.containers.internal", "192.168.127.254"),
}
_DNS = 53
_PORT = r"\.(?:docker|containers|lima|orb)\.internal:(\d{1,5})\b"


def network_of(spec: Spec) -> str:
    """Its "own", one that is "shared" with the VM or a container, or "none" with a way there."""
    modes = {arg.partition(":")[0] for arg in spec.run_args}
    if spec.allow is not None or "--network=none" in modes:
        return "none"
    return "shared" if modes & {"--network=host", "--network=container"} else "own"


def close(own: Container, vm: Vm, image: Callable[[], Image]) -> None:
    """Once for each start of the container. `image` is one that no session has written to."""
    session = own.session
    found = own.find() if network_of(session.spec) == "own" else None
    started = found["State"]["StartedAt"] if found else ""
    if started == session.state.loopback_closed:
        return
    session.state.loopback_problem = ""
    try:
        if found:
            _add_rules(own, vm, image(), found["HostConfig"]["PortBindings"] or ())
    except FAILURES as error:
        session.state.loopback_problem = explain(error).cause
        output.warn(f"{problem(session)}\n{REMEDY}")
    session.state.loopback_closed = started
    session.save()


def problem(session: Session) -> str:
    return (
        f"Session {session.id} can reach this computer's loopback at {NAME}, and so spwn's API. "
        f"Closing that failed. {session.state.loopback_problem}"
    )


def _add_rules(own: Container, vm: Vm, image: Image, published: Iterable[str]) -> None:
    if not (perl := image.system.programs.get("perl")):
        raise UsageError("It takes perl, which the image lacks.", "Install it.")
    ports = _open_ports(own)
    rules = [NAME, *_WAYS.get(vm.name, ()), *(f"to:{port}" for port in ports)]
    # A connection to a published port may come from one of those addresses.
    rules += [f"from:{port.partition('/')[0]}" for port in published]
    words = ["run", "--rm", "--pull=never", "--no-healthcheck", f"--network=container:{own.name}"]
    words += ["--user=0", "--cap-drop=ALL", "--cap-add=NET_ADMIN", "--workdir=/"]
    words += ["--security-opt=no-new-privileges", "--env=RES_OPTIONS=timeout:1 attempts:1"]
    words += label_flags(own.session)
    words += [f"--entrypoint={perl}", image.tag, "-e", scripts.source("inside/close-loopback.pl")]
    own.engine.run(*words, *rules, env={"DOCKER_DEFAULT_PLATFORM": ""}, timeout=60)
    _name_closed_ports(own.session.spec, ports)


def _open_ports(own: Container) -> set[int]:
    """Those that the user chose: granted, or named by a passed value or by Docker's proxies."""
    spec, passed = own.session.spec, secrets.resolve(own.session)
    texts = [value for name, value in passed.items() if name not in spec.late_env]
    with suppress(OSError, ValueError):
        texts.append(Path(own.engine.endpoint.config_dir, "config.json").read_text())
    named = {int(port) for text in texts for port in re.findall(_PORT, text)}
    return {port for port in {_DNS, *spec.access.ports, *named} if 0 < port < 65535}


def _name_closed_ports(spec: Spec, ports: set[int]) -> None:
    for name, text in {**spec.env, **spec.late_env}.items():
        for port in {*map(int, re.findall(_PORT, text))} - ports:
            output.warn(
                f"{name} names port {port} of this computer, which is closed to the session.\n"
                f"Add {port} to `ports` under [access]."
            )
