"""A pod for each session, with a copy of the worktree at its own path."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import Keep, Observation, Plan, Provider
from spwn_env.providers.kubernetes import manifest, pods
from spwn_env.providers.kubernetes.gc import check, orphans
from spwn_env.providers.synced import SyncedProvider
from spwn_env.providers.synced.site import RemotePaths
from spwn_env.transports.kubectl import Cluster, KubectlTransport, Refused
from spwn_env.transports.shell import Shell
from spwn_env.util import output

if TYPE_CHECKING:
    from spwn_env.features.agents.uploaded import Facts

__all__ = ["check", "orphans", "provider"]


class KubernetesProvider(SyncedProvider):
    """`record.place` has the `cluster`, the `pod`'s name, its `restarts`, and its `user`."""

    files_outlive_machine = False
    # A pod that has been told to end still answers, and a command must not start in it.
    inspects_quickly = True

    @cached_property
    def transport(self) -> KubectlTransport:
        return KubectlTransport(self._cluster, self._name, manifest.CONTAINER)

    def pin(self) -> None:
        """`plan` does it, which knows the context."""

    def plan(self, spec: Spec) -> Plan:
        manifest.require_possible(spec)
        record = self.session.record
        if record.spec is None or "cluster" not in record.place:
            record.place["cluster"] = msgspec.to_builtins(Cluster.chosen(spec.kubernetes))
            # No other machine's session, and none whose record was lost, has a pod of this name.
            record.place["pod"] = f"{self.session.name}-{os.urandom(3).hex()}"
            # Before the Spec is recorded: a mistyped context must not have to be cleaned up.
            self._cluster.get("pod", self._name)
        return Plan(spec, {})

    def check(self) -> None:
        trial = manifest.pod(f"{self._name}-trial", self.session.spec, self.site(), {}, {})
        try:
            pods.create(self._cluster, trial, "--dry-run=server")
        except Refused as refusal:
            if "quota" not in refusal.cause:  # the pod that it replaces still counts
                raise

    def site(self, home: str = "") -> RemotePaths:
        return manifest.site(self.session.repo.worktree)

    def inspect_machine(self) -> Observation:
        pod = self._pod()
        if why := pods.why_gone(pod):
            return Observation("missing", why)
        status = pods.container(pod)
        if (restarts := self._known_restarts()) is None:
            return Observation("missing", "never started")
        if pods.is_running(pod) and status["restartCount"] == restarts:
            return Observation("running")
        is_oom = pods.last_end(status).get("reason") == "OOMKilled"
        return Observation("stopped", "was killed for lack of memory" if is_oom else "restarted")

    def create_machine(self) -> None:
        session = self.session
        for warning in manifest.warnings(session.spec):
            output.warn(warning)
        labels = {**session.labels, manifest.MACHINE: manifest.machine()}
        notes = {manifest.SESSION: session.id, manifest.REPO: session.repo.main}
        site = RemotePaths.of(session) or self.site()
        pods.create(self._cluster, manifest.pod(self._name, session.spec, site, labels, notes))
        try:
            self._note_start()
        except SpwnEnvError:
            with suppress(SpwnEnvError):  # left there, it might start later, for nobody
                pods.remove(self._cluster, self._name)
            raise

    def start_machine(self) -> None:
        """The kubelet restarts the container. Only the volume is as it was."""
        self._note_start()
        if not self._user["HOME"].startswith(manifest.VOLUME):
            self.session.record.done = []  # setup may have filled the image's own home

    def recover_machine(self) -> bool:
        pod = None if self._known_restarts() is None else self._pod()
        return bool(pod) and pods.is_running(pod) and not pods.has_lost_its_node(pod)

    def remove_machine(self, keep: Keep) -> None:
        if self._pod():
            pods.remove(self._cluster, self._name)
        self.session.record.place.pop("restarts", None)
        self.session.save()

    def destroy(self, keep: Keep) -> None:
        try:
            super().destroy(keep)
        except Unreachable:
            if not self._ended_meanwhile():
                raise
            super().destroy(keep)

    def provide_agents(self, shell: Shell, site: RemotePaths, facts: "Facts") -> Mapping[str, str]:
        # An image's own HOME is often root's.
        entry = os.fsdecode(shell.run("head -n 1 /etc/passwd")).split(":")
        self.session.record.place["user"] = {"USER": entry[0], "HOME": entry[5]}
        return super().provide_agents(shell, site, facts)

    def variables(self) -> dict[str, str]:
        return {**self._user, "SHELL": self.session.record.shell}

    def forwarder(self) -> list[str]:
        return self.transport.forwarder(self.ports)

    def describe_copy(self, site: RemotePaths) -> str:
        return f"{super().describe_copy(site)}, in {self._cluster}"

    def _note_start(self) -> None:
        pod = pods.wait_until_running(self._cluster, self._name)
        self.session.record.place["restarts"] = pods.container(pod)["restartCount"]
        self.session.save()

    def _known_restarts(self) -> int | None:
        """As now recorded: a supervisor may have read the record before this pod was made."""
        stored = Session(self.session.folder)
        return stored.record.place.get("restarts") if stored.load() else None

    def _ended_meanwhile(self) -> bool:
        """A pod that is ending may be gone before its last sync is through."""
        with suppress(Unreachable):
            return bool(pods.why_gone(self._pod())) and pods.wait_until_gone(
                self._cluster, self._name
            )
        return False

    def _pod(self) -> Any:
        pod = self._cluster.get("pod", self._name)
        if pod is None:
            self._cluster.require_same_server()
        return pod

    @property
    def _cluster(self) -> Cluster:
        return msgspec.convert(self.session.record.place["cluster"], Cluster)

    @property
    def _name(self) -> str:
        return str(self.session.record.place["pod"])

    @property
    def _user(self) -> dict[str, str]:
        return dict(self.session.record.place.get("user", {"HOME": ""}))


def provider(session: Session) -> Provider:
    return KubernetesProvider(session)
