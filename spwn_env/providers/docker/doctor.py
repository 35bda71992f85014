"""Does the engine answer, has it the image, and what is cached on it?"""

from collections.abc import Iterator

from spwn_env.model.finding import Finding
from spwn_env.model.spec import Spec
from spwn_env.providers.docker import endpoint, snapshots
from spwn_env.providers.docker.engine import Engine
from spwn_env.transports import ssh
from spwn_env.transports.shell import Shell
from spwn_env.util import output


def diagnose(spec: Spec) -> Iterator[Finding]:
    if spec.ssh:
        with ssh.trial(spec) as transport, Shell(transport) as shell:
            socket = endpoint.socket_on(shell)
        yield Finding("remote", "ok", f"{transport.name} answers, and has Docker at {socket}")
        return
    engine = Engine.current()
    engine.argv()
    version = engine.api("GET", "/version")
    name = "Podman" if engine.is_podman() else "Docker"
    yield Finding("engine", "ok", f"{name} {version['Version']} at {engine.endpoint.host}")
    if not spec.image:
        yield Finding("image", "ok", "It is built when a session needs it.")
    elif engine.inspect("images", spec.image):
        yield Finding("image", "ok", f"{spec.image} is here.")
    else:
        remedy = f"The first session pulls it. To do that now: docker pull {spec.image}"
        yield Finding("image", "warning", f"{spec.image} is not on the engine.", remedy)
    for snapshot in snapshots.stored():
        if about := snapshot.about:
            holds = ", ".join([*about.outputs, "the container's changes"])
            users = f"sessions using it: {snapshot.users}"
            yield Finding(
                "snapshot", "ok", f"{about.repo}: {holds}; {output.size(about.size)}; {users}"
            )
