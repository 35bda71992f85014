"""Ports: each one inside, or of a service, gets a port on the host's loopback."""

import re
import socket
from contextlib import suppress

from spwn_env.environment import Feature
from spwn_env.errors import SpwnEnvError
from spwn_env.model import notices
from spwn_env.model.plan import Plan
from spwn_env.model.session import loaded_sessions, ports_lock
from spwn_env.util import files

# An engine's own choice would change at each start. These are below the kernel's ephemeral ports.
_RANGE = range(21000, 25000)


class Ports(Feature):
    def prepare(self) -> None:
        spec, record = self.spec, self.session.record
        wanted = [*map(str, spec.ports), *(spec.services.ports if spec.services else ())]
        names = self.provider.reachable_ports(wanted) if wanted else []
        if names is None:
            record.ports = {str(port): _url(port) for port in spec.ports}
            return
        # Ports that never worked may be taken in a way that we cannot see from here.
        is_proven = record.state.ports_work or not record.state.ports
        record.state.ports_work &= not names
        self._choose(names, avoid=set() if is_proven else set(record.host_ports.values()))

    def contribute(self, plan: Plan) -> None:
        plan.ports = self.session.record.host_ports
        plan.env |= self._variables()

    def reclaim(self) -> None:
        """Before they are forwarded again: move any that another program has taken meanwhile."""
        record = self.session.record
        before = record.ports
        self._choose(list(before), avoid=set())
        if moved := [name for name in before if record.ports[name] != before[name]]:
            if record.state.env is not None:
                record.state.env |= self._variables()
            self.session.save()
            self.environment.entry.install()
            for name in moved:
                taken = f"Another program took the address of port {name}."
                notices.post(self.session, f"{taken} It is now at {record.ports[name]}.")

    def reclaim_if_unlocked(self) -> None:
        """Whoever holds the session's lock has just done it."""
        with suppress(BlockingIOError), files.locked(self.session.folder, wait=False):
            if self.session.load():
                self.reclaim()

    def _choose(self, names: list[str], avoid: set[int]) -> None:
        """Keep each port that the session had, if it is free."""
        session, had = self.session, self.session.record.host_ports
        self.provider.stop_forwarding()
        with files.locked(ports_lock()):
            # A stopped session holds no port, but wants its own back.
            others = (each for each in loaded_sessions() if each.folder.name != session.folder.name)
            taken = {port for each in others for port in each.record.host_ports.values()}
            taken |= {*avoid, *self.spec.ports}
            chosen = {}
            for name in names:
                first = int(files.digest(session.name, name), 16) % len(_RANGE)
                candidates = (had.get(name), *_RANGE[first:], *_RANGE[:first])
                port = next((p for p in candidates if p and p not in taken and _is_free(p)), None)
                if port is None:
                    raise SpwnEnvError("No loopback port is free.", "Run `spwn-env gc`.")
                taken.add(port)
                chosen[name] = _url(port)
            session.record.ports = chosen
            session.save()

    def _variables(self) -> dict[str, str]:
        env: dict[str, str] = {}
        for name, port in self.session.record.host_ports.items():
            suffix = re.sub(r"\W", "_", name).upper()
            env |= {f"SPWN_ENV_PORT_{suffix}": str(port), f"SPWN_ENV_URL_{suffix}": _url(port)}
        return env


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"
