"""A pod for each session, with a copy of the worktree at its own path."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from spwn_env.errors import Finding, SpwnEnvError, Unreachable
from spwn_env.model.plan import Plan, outline
from spwn_env.model.record import Paths
from spwn_env.model.session import Session, all_sessions, owner_of
from spwn_env.model.spec import Spec
from spwn_env.model.system import System
from spwn_env.providers.base import Forwarding, Keep, Leftover, Observation, Resolution, Status
from spwn_env.providers.kubernetes import manifest, pods
from spwn_env.providers.remote import RemoteProvider, RemoteStorage
from spwn_env.scripts import assignments
from spwn_env.transports.kubectl import Cluster, KubectlTransport, Refused
from spwn_env.transports.shell import Shell
from spwn_env.util import files, output, process

# Prints a line for each change that is not committed, and for each commit at the tip of a ref.
_LIST_WORK = """cd "$work"; [ -n "$(ls -A)" ] || exit 0
git status --porcelain --ignore-submodules=none -unormal
git rev-list --no-walk --all"""

# The pod's first container writes /etc/passwd last. busybox cannot compare ctimes.
_CHANGED_AT_HOME = """cd; { find . -xdev ! -type d -cnewer /etc/passwd ||
    find . -xdev ! -type d -newer /etc/passwd || :; } 2>/dev/null"""


class _Storage(RemoteStorage):
    provider: "KubernetesProvider"
    outlives_rebuild = False
    # A pod that has been told to end still answers, and a command must not start in it.
    inspects_quickly = True

    def paths(self) -> Paths:
        session = self.provider.session
        return session.state.sync.paths or manifest.paths(session.repo.worktree)

    def describe(self) -> str:
        return f"{super().describe()}, in {self.provider._cluster}"

    def reach(self, status: Status) -> bool:
        if status == "stopped":
            self.provider._note_start()
            return True
        pod = None if self.provider._known_restarts() is None else self.provider._pod()
        return bool(pod) and pods.is_running(pod) and not pods.has_lost_its_node(pod)

    def has_ended(self) -> bool:
        """Wait for a pod that is ending, which may be gone before its last sync is through."""
        provider = self.provider
        with suppress(Unreachable):
            is_ending = pods.why_gone(provider._pod())
            return bool(is_ending) and pods.wait_until_gone(provider._cluster, provider._name)
        return False


class _Forwarding(Forwarding):
    def __init__(self, provider: "KubernetesProvider") -> None:
        self._provider = provider

    def command(self) -> list[str]:
        host_ports = self._provider.session.record.host_ports
        ports = {int(there): here for there, here in host_ports.items()}
        return self._provider.transport.forwarder(ports) if ports else []


class _Home:
    def __init__(self, provider: "KubernetesProvider") -> None:
        self._provider = provider

    def save(self) -> None:
        if self._provider.inspect().status != "running":
            return
        archive = self._provider.session.home_archive
        with self._provider.shell() as shell, open(archive.with_suffix(".part"), "wb") as draft:
            # tar exits with 1 if a file changes meanwhile.
            shell.start(f"{_CHANGED_AT_HOME} | tar -cf - -T - || [ $? = 1 ]", sink=draft).wait()
        if os.path.getsize(draft.name):
            os.replace(draft.name, archive)

    def restore(self) -> None:
        from spwn_env.providers import home

        with self._provider.shell() as shell:
            listed = os.fsdecode(shell.run(_CHANGED_AT_HOME)).splitlines()
        home.restore(self._provider, {name.removeprefix("./") for name in listed}, set())


class KubernetesProvider(RemoteProvider):
    storage: _Storage

    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self.storage, self.forwarding, self.home = _Storage(self), _Forwarding(self), _Home(self)

    @cached_property
    def transport(self) -> KubectlTransport:
        return KubectlTransport(self._cluster, self._name, manifest.CONTAINER)

    def resolve(self) -> Resolution:
        manifest.require_possible(self.spec)
        state = self.session.state
        if state.pod.cluster is None:
            state.pod.cluster = Cluster.chosen(self.spec.kubernetes)
            # No other machine's session, and none whose record was lost, has a pod of this name.
            state.pod.name = f"{self.session.name}-{os.urandom(3).hex()}"
            # Before the Spec is recorded: a mistyped context must not have to be cleaned up.
            self._cluster.get("pod", self._name)
        return Resolution()

    def check(self) -> System | None:
        try:
            _try_pod(self._cluster, self.spec)
        except Refused as refusal:
            if "quota" not in refusal.cause:  # the pod that it replaces still counts
                raise
        # The pod that runs can tell, if the next is to have the same image.
        last = Session(self.session.folder)
        is_same = (
            last.load() and last.record.stage == "created" and last.spec.image == self.spec.image
        )
        return self.system() if is_same and self.inspect().status == "running" else None

    def prepare(self) -> None:
        """Make the pod now: it mounts nothing of ours, and only it can say what its image has."""
        for warning in manifest.warnings(self.spec):
            output.warn(warning)
        self._create(outline(self.spec, self.storage.paths()))

    def _create(self, plan: Plan) -> None:
        session = self.session
        labels = {**session.labels, manifest.MACHINE: manifest.machine()}
        notes = {manifest.SESSION: session.id, manifest.REPO: session.repo.main}
        pods.create(self._cluster, manifest.pod(self._name, plan, labels, notes))
        try:
            self._note_start()
        except SpwnEnvError:
            with suppress(SpwnEnvError):  # left there, it might start later, for nobody
                pods.remove(self._cluster, self._name)
            raise
        with Shell(self.transport) as shell:  # an image's own HOME is often root's
            entry = os.fsdecode(shell.run("head -n 1 /etc/passwd")).split(":")
        session.state.pod.user = {"USER": entry[0], "HOME": entry[5]}

    def system(self) -> System:
        system = super().system()
        variables = {**self.session.state.pod.user, "SHELL": self.session.record.shell}
        return replace(system, login_env=system.login_env | variables)

    def inspect(self) -> Observation:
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

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:
        """The kubelet restarts the container. Only the volume is as it was."""
        self._note_start()
        if not self.session.state.pod.user.get("HOME", "").startswith(manifest.VOLUME):
            self.session.record.done = []  # setup may have filled the image's own home

    def destroy(self, keep: Keep) -> None:
        if self._pod():
            pods.remove(self._cluster, self._name)
        self.session.state.pod.restarts = None
        self.session.save()

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        manifest.require_possible(spec)
        cluster = Cluster.chosen(spec.kubernetes)
        _try_pod(cluster, spec)
        rights = [(verb, "") for verb in ("get", "list", "watch", "delete")] + [("create", "exec")]
        for verb, part in rights + [("create", "portforward")] * bool(spec.ports):
            if cluster.attempt("auth", "can-i", verb, "pods", f"--subresource={part}").returncode:
                raise Refused(
                    f"You may not {verb} {f'pods/{part}'.rstrip('/')} in {cluster}.",
                    "Ask the cluster's administrator for the role in docs/reference/kubernetes.md.",
                )
        message = f"A pod with this config is accepted in {cluster}, at {cluster.server}."
        yield Finding("remote", "ok", message)

    def _note_start(self) -> None:
        pod = pods.wait_until_running(self._cluster, self._name)
        self.session.state.pod.restarts = pods.container(pod)["restartCount"]
        self.session.save()

    def _known_restarts(self) -> int | None:
        """As now recorded: a supervisor may have read the record before this pod was made."""
        stored = Session(self.session.folder)
        return stored.state.pod.restarts if stored.load() else None

    def _pod(self) -> Any:
        pod = self._cluster.get("pod", self._name)
        if pod is None:
            self._cluster.require_same_server()
        return pod

    @property
    def _cluster(self) -> Cluster:
        assert self.session.state.pod.cluster
        return Cluster.at(self.session.state.pod.cluster)

    @property
    def _name(self) -> str:
        return self.session.state.pod.name


def _try_pod(cluster: Cluster, spec: Spec) -> None:
    trial = manifest.pod("spwn-env-trial", outline(spec, manifest.paths("/worktree")), {}, {})
    pods.create(cluster, trial, "--dry-run=server")


def orphans(spec: Spec | None) -> Iterator[Leftover]:
    """This machine's pods that no record names.

    It searches the namespaces of the other sessions, and that of `spec`, an approved config.
    """
    owner = owner_of(files.state_dir())
    ours = f"--selector={manifest.OWNER}={owner},{manifest.MACHINE}={manifest.machine()}"
    for cluster in _clusters(spec):
        try:
            listed = (cluster.get("pods", ours) or {}).get("items", [])
        except SpwnEnvError as error:
            output.warn(f"{error.cause} It was not searched.")
            continue
        for pod in filter(_is_orphan, listed):
            name = pod["metadata"]["name"]
            if _may_hold_work(cluster, pod):
                output.warn(
                    f"The pod {name} has no record, and may hold work that is not here; it stays. "
                    f"Take what you need, then run {cluster.hint('delete', 'pod', name)}."
                )
            else:
                what = f"the pod {name}, which has no record"
                yield Leftover(what, partial(pods.remove, cluster, name))


def _clusters(spec: Spec | None) -> list[Cluster]:
    clusters = []
    for session in all_sessions():
        with suppress(SpwnEnvError):
            if session.load() and session.state.pod.cluster:
                clusters.append(Cluster.at(session.state.pod.cluster))
    if spec and spec.provider == "kubernetes":
        with suppress(SpwnEnvError):
            clusters.append(Cluster.chosen(spec.kubernetes))
    return list({(each.server, each.namespace): each for each in clusters}.values())


def _is_orphan(pod: Any) -> bool:
    """A record names its pod before that is made."""
    try:
        session = Session.named(pod["metadata"].get("annotations", {}).get(manifest.SESSION, ""))
        return not session.load() or session.state.pod.name != pod["metadata"]["name"]
    except SpwnEnvError:  # not one that we made, or a newer release's
        return False


def _may_hold_work(cluster: Cluster, pod: Any) -> bool:
    """With no record there is no last sync to compare with, so all must be in the host's repo."""
    if pod["status"].get("phase") != "Running":
        return False
    repo = pod["metadata"]["annotations"].get(manifest.REPO, "")
    (main,) = (each for each in pod["spec"]["containers"] if each["name"] == manifest.CONTAINER)
    work = next(each["mountPath"] for each in main["volumeMounts"] if each.get("subPath") == "work")
    try:
        with Shell(KubectlTransport(cluster, pod["metadata"]["name"], manifest.CONTAINER)) as shell:
            listed = shell.run(assignments(work=work) + _LIST_WORK)
    except SpwnEnvError:
        return True
    if not listed:
        return False
    if not os.path.isdir(repo) or not all(line.isalnum() for line in listed.splitlines()):
        return True
    git = ["git", "-C", repo, "rev-list", "--max-count=1", "--stdin", "--not", "--all"]
    unknown = process.run(git, input=listed, timeout=60)
    return bool(unknown.returncode or unknown.stdout)
