"""Preview ports: a loopback port on the host for each port inside, or of a service.

Docker cannot reach a server that listens on localhost alone, as dev servers do. So a small relay
inside listens on the host's port number and connects to localhost; the URL then works inside too.
"""

import re
import socket
from typing import NamedTuple

import msgspec

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session, loaded_sessions
from spwn_env.providers.docker import user_image
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import files, output

RELAY = "spwn-env-relay"  # in the command line of each of its processes
# Docker's own choice would change at each start. These are below the kernel's ephemeral ports.
_RANGE = range(21000, 25000)
_NOBODY = "65534:65534"


class Route(NamedTuple):
    name: str  # "3000", or "db:5432"
    outside: int
    inside: int  # the container's port that `outside` leads to


def assign(engine: Engine, session: Session, image: str) -> None:
    """Choose the routes, keeping each port that the session had if it is free."""
    spec, record = session.spec, session.record
    names = [*map(str, spec.ports), *(spec.services.ports if spec.services else ())]
    relay = _relay_in(engine, image) if names else None
    if names and not relay:
        output.warn(
            "The image has neither perl nor busybox, so its ports reach only a server that listens "
            "on 0.0.0.0, and no service. Start servers with --host 0.0.0.0, or install perl."
        )
        names = list(map(str, spec.ports))
    had = {route.name: route.outside for route in routes(session)}
    # Ports that Docker never opened may be taken in a way that we cannot see from here.
    doubtful = () if record.place.pop("routes work", False) else had.values()
    # On another machine, what holds a port here is the session's own tunnel.
    tunnelled = had.values() if spec.ssh else ()
    chosen = []
    with files.locked(files.state_dir() / "ports"):
        taken = {*spec.ports, *doubtful, *_of_other_sessions(session)} if names else set()
        for name in names:
            first = int(files.digest(session.name, name), 16) % len(_RANGE)
            candidates = (had.get(name), *_RANGE[first:], *_RANGE[:first])
            untaken = (port for port in candidates if port and port not in taken)
            port = next((port for port in untaken if port in tunnelled or _is_free(port)), None)
            if port is None:
                raise SpwnEnvError("No loopback port is free.", "Run `spwn-env gc`.")
            taken.add(port)
            chosen.append(Route(name, port, port if relay else int(name)))
        record.place |= {"routes": list(map(list, chosen)), "relay": relay}
        record.ports = {route.name: f"http://127.0.0.1:{route.outside}" for route in chosen}
        session.save()


def assign_as_they_are(session: Session) -> None:
    """On the host's network, a port inside is the host's port."""
    session.record.place |= {"routes": [], "relay": None}
    session.record.ports = {str(port): f"http://127.0.0.1:{port}" for port in session.spec.ports}


def routes(session: Session) -> list[Route]:
    return msgspec.convert(session.record.place.get("routes", []), list[Route])


def variables(session: Session) -> dict[str, str]:
    env: dict[str, str] = {}
    for name, url in session.record.ports.items():
        suffix = re.sub(r"\W", "_", name).upper()
        env |= {f"SPWN_ENV_PORT_{suffix}": url.rpartition(":")[2], f"SPWN_ENV_URL_{suffix}": url}
    return env


def relay_is_down(engine: Engine, session: Session) -> bool:
    if not session.record.place.get("relay"):
        return False
    listed = engine.api("GET", f"/containers/{session.name}/top") or {}
    return not any(RELAY in field for row in listed.get("Processes") or () for field in row)


def started(engine: Engine, session: Session) -> None:
    """Start the relay. It runs as another user, so the session's own `pkill` does not end it."""
    session.record.place["routes work"] = True
    if not relay_is_down(engine, session):
        return
    program = session.record.place["relay"]
    if program.endswith("perl"):
        command = [program, "-e", scripts.source("inside/relay.pl"), RELAY]
    else:
        command = ["/bin/sh", "-c", scripts.source("inside/relay.sh"), RELAY, program]
    for route in routes(session):
        host, _, port = route.name.rpartition(":")
        command.append(f"{route.inside}:{host or 'localhost'}:{port}")
    engine.run("exec", f"--user={_NOBODY}", "--workdir=/", "--env=LC_ALL=C", session.name, *command)


def _relay_in(engine: Engine, image: str) -> str | None:
    found = user_image.find(engine, image)
    programs = found.facts.programs if found else {}
    return programs.get("perl") or programs.get("busybox")


def _of_other_sessions(session: Session) -> set[int]:
    """A stopped session holds no port, but wants its own back."""
    others = (each for each in loaded_sessions() if each.folder != session.folder)
    return {route.outside for each in others for route in routes(each)}


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
