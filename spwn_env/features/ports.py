"""Ports: each one inside, or of a service, gets a port on the host's loopback."""

import socket
from collections.abc import Collection
from contextlib import suppress

from spwn_env.errors import SpwnEnvError
from spwn_env.features.base import Feature
from spwn_env.model.plan import port_url, port_variables
from spwn_env.model.session import loaded_sessions, ports_lock
from spwn_env.util import files

# An engine's own choice would change at each start. These are below the kernel's ephemeral ports.
_RANGE = range(21000, 25000)


class Ports(Feature):
    def prepare(self) -> None:
        self._assign(are_ours=self.session.record.replaced is not None)

    def reconfigure(self, keys: Collection[str]) -> None:
        if "ports" in keys or "services" in keys:
            self._assign(are_ours=True)

    def _assign(self, *, are_ours: bool) -> None:
        """With `are_ours`, a running environment holds the ports that the session had."""
        spec, record, wanted = self.spec, self.session.record, self.spec.port_names
        names = self.provider.forwarding.reachable(wanted) if wanted else []
        if names is None:
            record.ports = {str(port): port_url(port) for port in spec.ports}
            return
        if are_ours:
            self._choose(names, avoid=set(), held=set(record.host_ports.values()))
            return
        # Ports that never worked may be taken in a way that we cannot see from here.
        is_proven = record.state.engine.ports_work or not record.state.engine.ports
        record.state.engine.ports_work &= not names
        self._choose(names, avoid=set() if is_proven else set(record.host_ports.values()))

    def reclaim(self) -> bool:
        """Move each port that another program has taken, before they are forwarded again.
        Return whether any moved: the scripts inside must then be installed again."""
        record = self.session.record
        before = record.ports
        self._choose(list(before), avoid=set())
        if moved := [name for name in before if record.ports[name] != before[name]]:
            if record.state.env is not None:
                record.state.env |= port_variables(record.host_ports)
            self.session.save()
            for name in moved:
                taken = f"Another program took the address of port {name}."
                self.session.post_notice(f"{taken} It is now at {record.ports[name]}.")
        return bool(moved)

    def _choose(self, names: list[str], avoid: set[int], held: Collection[int] = ()) -> None:
        """Keep each port that the session had, if it is free."""
        session, had = self.session, self.session.record.host_ports
        self.provider.forwarding.stop()
        with files.locked(ports_lock()):
            # A stopped session holds no port, but wants its own back.
            others = (each for each in loaded_sessions() if each.folder.name != session.folder.name)
            taken = {port for each in others for port in each.record.host_ports.values()}
            taken |= {*avoid, *self.spec.ports}
            chosen = {}
            for name in names:
                first = int(files.digest(session.name, name), 16) % len(_RANGE)
                candidates = (had.get(name), *_RANGE[first:], *_RANGE[:first])
                free = (p for p in candidates if p and p not in taken and _is_free(p))
                port = had[name] if had.get(name) in held else next(free, None)
                if port is None:
                    raise SpwnEnvError("No loopback port is free.", "Run `spwn-env gc`.")
                taken.add(port)
                chosen[name] = port_url(port)
            session.record.ports = chosen
            session.save()


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
