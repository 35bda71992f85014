"""Environments that hold a copy of the worktree: a machine over SSH, a container, a pod.

A subclass gives a transport and says how its machine comes and goes. The sync, the launcher, the
agents and their transcripts are the same for all.
"""

import socket
import time
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from shlex import join, quote
from typing import TYPE_CHECKING

import msgspec

from spwn_env.entry import launcher
from spwn_env.entry.supervisor import client
from spwn_env.errors import Lost, SpwnEnvError
from spwn_env.features import secrets
from spwn_env.providers import Keep, Observation, Provider
from spwn_env.providers.synced.site import RemotePaths, token_prefix
from spwn_env.scripts import assignments
from spwn_env.transports import Transport
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import files, output
from spwn_env.workspaces.sync import notices

if TYPE_CHECKING:
    from spwn_env.features.agents.uploaded import Facts


class SyncedProvider(Provider):
    # False where `remove_machine("all")` cannot keep the files, as with a pod.
    files_outlive_machine = True
    # Whether `inspect_machine` is cheap enough to come before every command.
    inspects_quickly = False

    @property
    @abstractmethod
    def transport(self) -> Transport: ...

    @abstractmethod
    def site(self, home: str) -> RemotePaths:
        """Where things go, given the home folder there. The user must be able to make them."""

    @abstractmethod
    def forwarder(self) -> list[str]:
        """A command that forwards `self.ports`. It may run for good, or exit 0 if the connection
        does the rest; the supervisor runs it again when it fails, and after a reconnection."""

    def inspect_machine(self) -> Observation:
        return Observation("running")

    def create_machine(self) -> None:
        """Return once the transport works."""

    def start_machine(self) -> None:
        """Bring back a `stopped` machine."""

    def recover_machine(self) -> bool:
        """Make a `missing` machine's files reachable for a last sync. False if they are gone."""
        return False

    def remove_machine(self, keep: Keep) -> None:
        """Called once all work is on the host, and the session's processes have ended."""

    def remove_files(self, shell: Shell, site: RemotePaths) -> None:
        """For a machine that stays."""

    def provide_agents(self, shell: Shell, site: RemotePaths, facts: "Facts") -> Mapping[str, str]:
        """The paths there, by name, of the agents that are not on its PATH."""
        from spwn_env.features.agents import uploaded

        return uploaded.send_programs(shell, site.cache, facts.platform, facts.programs)

    def disconnect(self) -> None:
        self.transport.disconnect()

    def describe_copy(self, site: RemotePaths) -> str:
        return f"{site.work} on {self.transport.name}"

    def variables(self) -> dict[str, str]:
        """To set for each command, before the config's own."""
        return {}

    def client(self, command: list[str], *, tty: bool, step: bool) -> list[str]:
        """How the launcher runs a pane's command, or a setup step's."""
        return self.transport.argv(command, tty=tty)

    @property
    def ports(self) -> dict[int, int]:
        """Each port there, and the port on the host's loopback that leads to it."""
        urls = self.session.record.ports
        return {int(port): int(url.rpartition(":")[2]) for port, url in urls.items()}

    def inspect(self) -> Observation:
        seen, site = self.inspect_machine(), RemotePaths.of(self.session)
        if seen.status != "running":
            return seen
        with Shell(self.transport) as shell:
            made = site and shell.run(f"[ ! -f {quote(site.scripts)}/env.sh ] || echo yes")
        return seen if made else Observation("missing", f"is gone from {self.transport.name}")

    def create(self) -> None:
        from spwn_env.features.agents import mounted, uploaded
        from spwn_env.workspaces.sync.connection import Link

        session = self.session
        client.stop(session)
        self.create_machine()
        with Shell(self.transport) as shell:
            facts = uploaded.probe(session, shell)
            site = RemotePaths.of(session) or self.site(facts.home)
            programs = self.provide_agents(shell, site, facts)
            session.record.place |= {"site": msgspec.to_builtins(site), "agents": [*programs]}
            session.record.shell = session.spec.shell or facts.shell
            self.choose_ports()
            self.share_values(shell)
            session.save()
            uploaded.seed_agents(session, shell, site, programs)
            self._write_scripts(shell, site, facts)
            with Link(session, shell) as link:
                link.forget_lost_files()
                link.sync()
        mounted.warn_of_gaps(secrets.resolve(session))
        client.stop(session)  # an open pane may have started one from the half-made record
        self._keep()

    def start(self) -> None:
        client.stop(self.session)
        self.start_machine()
        self.session.save()
        if (seen := self.inspect()).status == "missing":
            raise Lost(f"it {seen.why}", "Try again.")
        client.stop(self.session)  # as in `create`
        self._keep()

    def refresh(self) -> None:
        if not secrets.STORE.exists() and secrets.resolve(self.session):
            client.stop(self.session)  # its environment is the only place for new values
        with Shell(self.transport) as shell:
            self.share_values(shell)
        self._keep()

    def after_steps(self) -> None:
        """Setup may have added to the login's PATH."""
        self.rewrite_scripts()

    def rewrite_scripts(self) -> None:
        from spwn_env.features.agents import uploaded

        if site := RemotePaths.of(self.session):
            with suppress(SpwnEnvError), Shell(self.transport) as shell:
                self._write_scripts(shell, site, uploaded.probe(self.session, shell))

    def sync(self) -> None:
        from spwn_env.workspaces.sync.connection import Gone, Link

        with suppress(Gone), Link(self.session, Shell(self.transport)) as link:
            link.sync()
        notices.show(self.session)

    def destroy(self, keep: Keep) -> None:
        from spwn_env.providers.synced.removal import bring_work_home

        with client.barred(self.session):
            bring_work_home(self, keep_data=keep == "all")
            self.remove_machine(keep)
            self.disconnect()
            if keep != "all" and self.session.record.place.pop("site", None):
                self.session.save()

    def launcher(self) -> str:
        site = RemotePaths.of(self.session)
        assert site
        enter = ["/bin/sh", f"{site.scripts}/enter.sh"]
        return launcher.script(
            self.session,
            "host/supervised.sh",
            token_prefix=token_prefix(self.session),
            unset=" ".join(self.transport.unset),
            client_on_terminal=join(self.client(enter, tty=True, step=False)),
            client_on_pipes=join(self.client(enter, tty=False, step=False)),
            client_for_steps=join(self.client(enter, tty=False, step=True)),
        )

    def choose_ports(self) -> None:
        """Give each port a free one on the host: the same as before, if that can be."""
        former = self.session.record.ports
        urls = {str(port): former.get(str(port), ":0") for port in self.session.spec.ports}
        self.session.record.ports = {name: _free_url(url) for name, url in urls.items()}

    def stop_forwarding(self) -> None:
        """Free the ports that the connection forwards with no supervisor."""

    def reclaim_ports(self) -> None:
        """Before they are forwarded: move any that another program has taken meanwhile."""
        record = self.session.record
        self.stop_forwarding()
        urls = {name: _free_url(url) for name, url in record.ports.items()}
        if moved := [name for name in urls if urls[name] != record.ports[name]]:
            record.ports = urls
            self.session.save()
            self.rewrite_scripts()
            for name in moved:
                taken = f"Another program took the address of port {name}."
                notices.post(self.session, f"{taken} It is now at {urls[name]}.")

    def reclaim_ports_if_unlocked(self) -> None:
        """For the supervisor. Whoever holds the session's lock has just done it."""
        with suppress(BlockingIOError), files.locked(self.session.folder, wait=False):
            if self.session.load():
                self.reclaim_ports()

    def share_values(self, shell: Shell) -> None:
        """Keep a copy of the passed values in the machine's memory, which outlasts our reboot."""
        path = assignments(path=f"/dev/shm/{self.session.name}")
        kept = shell.run(path + '[ ! -O "$path" ] || cat "$path"').decode(errors="replace")
        with suppress(ValueError):
            secrets.restore(self.session, kept)
        if (current := secrets.packed(self.session)) != kept:
            with suppress(ScriptFailed):  # it has no such place
                shell.run(path + 'umask 077; rm -f "$path"; set -C; cat >"$path"', current.encode())

    def _write_scripts(self, shell: Shell, site: RemotePaths, facts: "Facts") -> None:
        from spwn_env.features.agents import uploaded

        ours = {"DISABLE_AUTOUPDATER": "1"} if self.session.record.place.get("agents") else {}
        if self.session.record.ports:
            from spwn_env.providers.docker.ports import variables

            ours |= variables(self.session)
        uploaded.write_scripts(self.session, shell, site, facts, ours | self.variables())

    def _keep(self) -> None:
        is_running = client.is_running(self.session)
        if self.ports and not is_running:
            self.reclaim_ports()
        notices.show(self.session)
        if is_running:
            return
        client.start(self.session)
        deadline = time.monotonic() + 10
        for port, here in self.ports.items():
            while not _listens(here):
                if time.monotonic() > deadline:
                    log = client.folder_of(self.session) / "log"
                    output.warn(f"Port {port} is not forwarded yet. {log} may say why.")
                    break
                time.sleep(0.02)


def _free_url(url: str) -> str:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", int(url.rpartition(":")[2])))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
