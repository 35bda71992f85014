"""What is around a session's container: its network, proxy, ports, volumes and services."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from spwn_env.errors import SetupFailed, UsageError
from spwn_env.features import steps
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers.docker import container, network, ports, proxy, services, volumes
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import output


def plan(engine: Engine, session: Session, spec: Spec) -> dict[str, str]:
    """Get the services' images. Returns what they are made from."""
    model = spec.services.model if spec.services else {}
    mounts = (
        each for service in services.wanted(spec).values() for each in service.get("volumes", [])
    )
    needed = [each["source"] for each in mounts if each["type"] == "bind"]
    needed += [
        e["file"]
        for kind in ("secrets", "configs")
        for e in model.get(kind, {}).values()
        if "file" in e
    ]
    if needed and _is_elsewhere(engine, spec):
        raise UsageError(
            f"A service mounts {needed[0]}, but Docker is on another machine.",
            "Put those files in the service's image, with `build:` and COPY.",
        )
    for mount in spec.mounts if spec.services and spec.services.main else ():
        if mount.kind == "bind" and Path(mount.source).is_relative_to(session.repo.worktree):
            with suppress(FileExistsError):
                Path(mount.source).mkdir(parents=True)  # as Compose would
    return services.plan(engine, session, spec)


def check(session: Session) -> None:
    _check_network(session, _chosen_network(session.spec))
    services.check(session.spec)


def attach(engine: Engine, session: Session, new: Container) -> None:
    """Before `docker run`: make what it needs, and add that to `new`."""
    spec, chosen = session.spec, _chosen_network(session.spec)
    check(session)
    services.remove(engine, session, spare=services.wanted(spec))
    if chosen == "host":
        ports.assign_as_they_are(session)
    else:
        ports.assign(engine, session, new.image)
    new.env |= ports.variables(session)
    volumes.attach(engine, session, new)

    if network.is_needed(session):
        network.ensure(engine, session)
        aliases = spec.services.aliases if spec.services else ()
        new.args = [arg for arg in new.args if not arg.startswith("--network=")]
        new.args += [f"--network={session.name}", *(f"--network-alias={name}" for name in aliases)]
    else:
        network.remove(engine, session)
    if spec.allow is None:
        new.args += [f"--publish=127.0.0.1:{r.outside}:{r.inside}" for r in ports.routes(session)]
    else:
        proxy.start(engine, session)
        new.args = [arg for arg in new.args if not arg.startswith("--dns=")]
        new.args.append(f"--dns={network.NO_DNS}")
        new.env |= proxy.variables(session)


def started(engine: Engine, session: Session) -> None:
    spec, chosen = session.spec, _chosen_network(session.spec)
    if chosen and network.is_needed(session):
        own = container.find(engine, session, session.name)
        if chosen not in own["NetworkSettings"]["Networks"]:
            engine.run("network", "connect", "--", chosen, session.name)
    ports.started(engine, session)
    if services.wanted(spec):
        try:
            services.start(engine, session)
        except SetupFailed as failure:
            steps.note_failure(session, "services", failure)
    if session.record.ports and not spec.ssh and _is_elsewhere(engine, spec):
        forwards = " ".join(f"-L {r.outside}:127.0.0.1:{r.outside}" for r in ports.routes(session))
        output.say(f"the ports are on Docker's machine; reach them with `ssh -N {forwards} HOST`")


def problem(engine: Engine, session: Session, inspected: Any) -> str | None:
    """What is down around a running container. Completes "the environment …"."""
    if session.spec.allow is not None and proxy.is_down(engine, session):
        return "lost its proxy"
    if ports.relay_is_down(engine, session):
        return "lost the relay for its ports"
    return services.problem(engine, session, inspected) if services.wanted(session.spec) else None


def repair(engine: Engine, session: Session) -> None:
    """Before the container starts, or when `problem` found one. `started` does the rest."""
    if session.spec.allow is not None and proxy.is_down(engine, session):
        proxy.start(engine, session)


def remove(engine: Engine, session: Session, keep_data: bool) -> None:
    """With `keep_data` the services run on, and the next `attach` sees which are still wanted.
    Without it, the volumes go with all else that has the session's label."""
    container.remove(engine, session, proxy.name_of(session))
    if not keep_data:
        services.remove(engine, session, spare={})
        network.remove(engine, session)


def logs(engine: Engine, session: Session) -> str:
    """The end of each service's output, and the names that the proxy refused."""
    return "".join([*services.logs(engine, session), proxy.refusals(engine, session)])


def _chosen_network(spec: Spec) -> str | None:
    names = (
        arg.removeprefix("--network=") for arg in spec.run_args if arg.startswith("--network=")
    )
    return next((name for name in names if name not in ("bridge", "default")), None)


def _check_network(session: Session, chosen: str | None) -> None:
    spec, kind = session.spec, (chosen or "").partition(":")[0]
    clashes = {
        "`[network] allow`": kind and spec.allow is not None,
        "services": kind in ("host", "none", "container") and services.wanted(spec),
        "`ports`": kind in ("none", "container") and spec.ports,
    }
    for what, clash in clashes.items():
        if clash:
            raise UsageError(f"--network={chosen} cannot go with {what}.", "Take one of them out.")


def _is_elsewhere(engine: Engine, spec: Spec) -> bool:
    is_near = engine.endpoint.host.startswith(("unix://", "tcp://127.", "tcp://localhost"))
    return spec.ssh is not None or not is_near
