"""Publishing a container's ports.

Docker cannot reach a server that listens on localhost alone, as dev servers do. So a small relay
inside listens on the host's port number and connects to localhost; the URL then works inside too.
"""

from spwn_env import scripts
from spwn_env.model.system import System
from spwn_env.providers.docker.container import RELAY, Container

_NOBODY = "65534:65534"


def program_in(system: System) -> str | None:
    return system.programs.get("perl") or system.programs.get("busybox")


def is_down(own: Container) -> bool:
    return bool(own.session.state.relay) and not any(RELAY in line for line in own.processes())


def start(own: Container) -> None:
    """It runs as another user, so the session's own `pkill` does not end it."""
    program = own.session.state.relay
    if not (program and is_down(own)):
        return
    if program.endswith("perl"):
        command = [program, "-e", scripts.source("inside/relay.pl"), RELAY]
    else:
        command = ["/bin/sh", "-c", scripts.source("inside/relay.sh"), RELAY, program]
    for mapping in own.session.state.ports:
        host, _, port = mapping.name.rpartition(":")
        command.append(f"{mapping.inside}:{host or 'localhost'}:{port}")
    own.engine.run("exec", f"--user={_NOBODY}", "--workdir=/", "--env=LC_ALL=C", own.name, *command)
