"""What is around a session's container: its network, proxy, ports, volumes and services."""

from collections.abc import Callable
from typing import Any

from spwn_env.errors import SetupFailed, UsageError
from spwn_env.model.plan import Plan
from spwn_env.model.record import PortMapping
from spwn_env.model.spec import Spec
from spwn_env.providers.base import Observation
from spwn_env.providers.docker import container, network, proxy, relay, services, volumes
from spwn_env.providers.docker.container import Container, ContainerSpec
from spwn_env.util import output


class Sidecars:
    def __init__(self, own: Container, spec: Spec) -> None:
        self._own, self._spec = own, spec
        self._engine, self._session = own.engine, own.session
        names = (a.removeprefix("--network=") for a in spec.run_args if a.startswith("--network="))
        self._network = next((name for name in names if name not in ("bridge", "default")), "")

    def fingerprints(self) -> dict[str, str]:
        spec, kind = self._spec, self._network.partition(":")[0]
        clashes = {
            "`[network] allow`": kind and spec.allow is not None,
            "services": kind in ("host", "none", "container") and spec.service_models,
            "`ports`": kind in ("none", "container") and spec.ports,
        }
        for what in filter(clashes.get, clashes):
            cause = f"--network={self._network} cannot go with {what}."
            raise UsageError(cause, "Take one of them out.")
        return services.fingerprints(self._engine, self._session, spec)

    def reachable_ports(self, names: list[str]) -> list[str] | None:
        if self._network == "host":
            return None
        assert self._session.state.image
        if relay.program_in(self._session.state.image.system):
            return names
        output.warn(
            "The image has neither perl nor busybox, so its ports reach only a server that listens "
            "on 0.0.0.0, and no service. Start servers with --host 0.0.0.0, or install perl."
        )
        return list(filter(str.isdecimal, names))

    def attach(self, new: ContainerSpec, plan: Plan) -> None:
        """Before `docker run`: make what it needs, and add that to `new`."""
        engine, session, state = self._engine, self._session, self._session.state
        services.remove(engine, session, spare=plan.services)
        ports = {} if self._network == "host" else plan.ports
        state.relay = relay.program_in(plan.system) if ports else None
        state.ports = [PortMapping(n, p, p if state.relay else int(n)) for n, p in ports.items()]
        session.save()
        volumes.attach(engine, session, new)

        if network.is_needed(session):
            network.ensure(engine, session)
            aliases = self._spec.services.aliases if self._spec.services else ()
            new.args = [arg for arg in new.args if not arg.startswith("--network=")]
            new.args += [f"--network={session.name}", *(f"--network-alias={a}" for a in aliases)]
        else:
            network.remove(engine, session)
        if plan.allow is None:
            new.args += [f"--publish=127.0.0.1:{p.outside}:{p.inside}" for p in state.ports]
        else:
            proxy.start(engine, session)
            new.args = [arg for arg in new.args if not arg.startswith("--dns=")]
            new.args.append(f"--dns={network.NO_DNS}")

    def repair(self) -> None:
        """Before the container starts, or when `inspect` found a fault. `start` does the rest."""
        if self._spec.allow is not None and proxy.is_down(self._engine, self._session):
            proxy.start(self._engine, self._session)

    def start(self, plan: Callable[[], Plan]) -> None:
        engine, session = self._engine, self._session
        is_second = self._network and network.is_needed(session)
        if is_second and self._network not in self._own.find()["NetworkSettings"]["Networks"]:
            engine.run("network", "connect", "--", self._network, session.name)
        session.state.ports_work = True
        relay.start(self._own)
        if self._spec.service_models:
            try:
                services.start(engine, session, plan())
            except SetupFailed as failure:
                session.note_failure("services", failure)

    def inspect(self, found: Any) -> Observation:
        """`found` is the running container, as inspected."""
        engine, session = self._engine, self._session
        if self._spec.allow is not None and proxy.is_down(engine, session):
            return Observation("stopped", "lost its proxy")
        if relay.is_down(self._own):
            return Observation("stopped", "lost the relay for its ports")
        problem = services.problem(engine, session, found) if self._spec.service_models else ""
        # A service that would not start waits for the next `up`, and commands do not.
        is_news = problem and "services" not in session.state.failures
        return Observation("stopped" if is_news else "running", problem or "")

    def remove(self, *, keep_data: bool) -> None:
        """With `keep_data` the services run on, and the next `attach` sees which are still wanted.
        Without it, the volumes go with all else that has the session's label."""
        container.remove(self._engine, self._session, proxy.name_of(self._session))
        if not keep_data:
            services.remove(self._engine, self._session, spare={})
            network.remove(self._engine, self._session)

    def logs(self) -> str:
        """The end of each service's output, and the names that the proxy refused."""
        engine, session = self._engine, self._session
        return "".join([*services.logs(engine, session), proxy.refusals(engine, session)])
