"""A pod for each session, with a copy of the worktree at its own path."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import Finding, SpwnEnvError, Unreachable, UsageError
from spwn_env.model.plan import Plan, outline
from spwn_env.model.record import Paths
from spwn_env.model.session import Session, all_sessions, owner_of
from spwn_env.model.spec import DEFAULT_SHM, Spec
from spwn_env.model.system import System
from spwn_env.providers import support
from spwn_env.providers.base import (
    Ability,
    Forwarding,
    Keep,
    Leftover,
    Observation,
    Resolution,
    Status,
)
from spwn_env.providers.remote import RemoteProvider, RemoteStorage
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
CONTAINER = "session"
VOLUME = "/var/lib/spwn-env"
SESSION, OWNER, MACHINE, REPO = (
    f"spwn-env.{key}" for key in ("session", "owner", "machine", "repo")
)
# That of `node`, `vscode` and `ubuntu` in their images.
_USUAL_UID = 1000
_RESTRICTING_ARGS = ("--network=none", "--read-only", "--ulimit", "--cpuset-cpus", "--runtime")
START_SECONDS = 600  # a new node, then a large image
# For an autoscaler to take notice, or the kubelet to try a pull again.
PATIENCE_SECONDS = 30
_QUIET_SECONDS = 3  # most pods have started by then
_RETRY_SECONDS = 10  # for the kubelet to try a container once more
_REMOVAL_SECONDS = 15
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")  # the Cluster Autoscaler's, and Karpenter's
_NO_SUCH_IMAGE = ("not found", "denied", "unauthorized", "invalidimagename")
_CHECK_THE_IMAGE = "Check the image, or show this to the cluster's administrator."
_REFUSED_BY_INIT = 78  # see scripts/image/pod-init.sh


class _Storage(RemoteStorage):
    _provider: "KubernetesProvider"
    outlives_rebuild = False
    # A pod that has been told to end still answers, and a command must not start in it.
    inspects_quickly = True

    def paths(self) -> Paths:
        return self._session.state.sync.paths or pod_paths(self._session.repo.worktree)

    def describe(self) -> str:
        return f"{super().describe()}, in {self._provider._cluster}"

    def reach(self, status: Status) -> bool:
        if status == "stopped":
            self._provider._note_start()
            return True
        pod = None if self._provider._known_restarts() is None else self._provider._pod()
        return bool(pod) and _is_running(pod) and not _has_lost_its_node(pod)

    def has_ended(self) -> bool:
        """Wait for a pod that is ending, which may be gone before its last sync is through."""
        provider = self._provider
        with suppress(Unreachable):
            is_ending = _why_gone(provider._pod())
            return bool(is_ending) and _wait_until_gone(provider._cluster, provider._name)
        return False


class _Forwarding(Ability["KubernetesProvider"], Forwarding):
    def command(self) -> list[str]:
        host_ports = self._session.record.host_ports
        ports = {int(there): here for there, here in host_ports.items()}
        return self._provider.transport.forwarder(ports) if ports else []


class _Home(Ability["KubernetesProvider"]):
    def save(self) -> None:
        if self._provider.inspect().status != "running":
            return
        archive = self._session.home_archive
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
        return KubectlTransport(self._cluster, self._name, CONTAINER)

    def resolve(self) -> Resolution:
        require_possible(self.spec)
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
        for warning in warnings(self.spec):
            output.warn(warning)
        self._create(outline(self.spec, self.storage.paths()))

    def _create(self, plan: Plan) -> None:
        session = self.session
        labels = {**session.labels, MACHINE: _machine_label()}
        notes = {SESSION: session.id, REPO: session.repo.main}
        create_pod(self._cluster, pod_manifest(self._name, plan, labels, notes))
        try:
            self._note_start()
        except SpwnEnvError:
            with suppress(SpwnEnvError):  # left there, it might start later, for nobody
                _remove_pod(self._cluster, self._name)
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
        if why := _why_gone(pod):
            return Observation("missing", why)
        status = _container_status(pod)
        if (restarts := self._known_restarts()) is None:
            return Observation("missing", "never started")
        if _is_running(pod) and status["restartCount"] == restarts:
            return Observation("running")
        is_oom = _last_end(status).get("reason") == "OOMKilled"
        return Observation("stopped", "was killed for lack of memory" if is_oom else "restarted")

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:
        """The kubelet restarts the container. Only the volume is as it was."""
        self._note_start()
        if not self.session.state.pod.user.get("HOME", "").startswith(VOLUME):
            self.session.record.done = []  # setup may have filled the image's own home

    def destroy(self, keep: Keep) -> None:
        if self._pod():
            _remove_pod(self._cluster, self._name)
        self.session.state.pod.restarts = None
        self.session.save()

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        require_possible(spec)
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
        pod = wait_until_running(self._cluster, self._name)
        self.session.state.pod.restarts = _container_status(pod)["restartCount"]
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
    trial = pod_manifest("spwn-env-trial", outline(spec, pod_paths("/worktree")), {}, {})
    create_pod(cluster, trial, "--dry-run=server")


def orphans(spec: Spec | None) -> Iterator[Leftover]:
    """This machine's pods that no record names.

    It searches the namespaces of the other sessions, and that of `spec`, an approved config.
    """
    owner = owner_of(files.state_dir())
    ours = f"--selector={OWNER}={owner},{MACHINE}={_machine_label()}"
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
                yield Leftover(what, partial(_remove_pod, cluster, name))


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
        session = Session.named(pod["metadata"].get("annotations", {}).get(SESSION, ""))
        return not session.load() or session.state.pod.name != pod["metadata"]["name"]
    except SpwnEnvError:  # not one that we made, or a newer release's
        return False


def _may_hold_work(cluster: Cluster, pod: Any) -> bool:
    """With no record there is no last sync to compare with, so all must be in the host's repo."""
    if pod["status"].get("phase") != "Running":
        return False
    repo = pod["metadata"]["annotations"].get(REPO, "")
    (main,) = (each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)
    work = next(each["mountPath"] for each in main["volumeMounts"] if each.get("subPath") == "work")
    try:
        with Shell(KubectlTransport(cluster, pod["metadata"]["name"], CONTAINER)) as shell:
            listed = shell.run(scripts.assignments(work=work) + _LIST_WORK)
    except SpwnEnvError:
        return True
    if not listed:
        return False
    if not os.path.isdir(repo) or not all(line.isalnum() for line in listed.splitlines()):
        return True
    git = ["git", "-C", repo, "rev-list", "--max-count=1", "--stdin", "--not", "--all"]
    unknown = process.run(git, input=listed, timeout=60)
    return bool(unknown.returncode or unknown.stdout)


def pod_paths(worktree: str) -> Paths:
    return Paths(f"{VOLUME}/ours", worktree, f"{VOLUME}/ours/agents")


def _machine_label() -> str:
    """Tell apart machines that have the same uid and home folder, and so the same owner."""
    return files.digest(os.uname().nodename)[:16]


def require_possible(spec: Spec) -> None:
    """Raise for what a pod cannot do, beyond what providers/support.py refuses."""
    if not spec.image:
        raise UsageError("The kubernetes provider cannot do without an `image`.", support.PUSH)
    for word in spec.run_args:
        if word.startswith(_RESTRICTING_ARGS):
            cause = f"The kubernetes provider cannot enforce {word}."
            raise UsageError(cause, "Take it out of `runArgs`.")


def warnings(spec: Spec) -> Iterator[str]:
    if spec.user in ("root", "0"):
        yield f"A pod never runs as root, so `user` is not used: it runs as uid {_USUAL_UID}."


def pod_manifest(
    name: str, plan: Plan, labels: Mapping[str, str], notes: Mapping[str, str]
) -> dict[str, Any]:
    """Describe a pod as the `restricted` Pod Security level wants it. It holds no variable."""
    settings, paths = plan.kubernetes, plan.paths
    user = "" if plan.user in ("root", "0") else plan.user or ""
    uid, user = (int(user), "") if re.fullmatch("[0-9]+", user) else (_USUAL_UID, user)
    mounts = {
        paths.root: "ours",
        paths.work: "work",
        "/etc/passwd": "passwd",
        "/etc/group": "group",
        "/etc/profile.d/00-spwn-env.sh": "profile",
    }
    others = (each.rstrip("/") for each in plan.second_paths)
    mounts |= dict.fromkeys(filter(None, others), "work")
    selector = {"kubernetes.io/os": "linux"}
    if plan.platform:
        selector["kubernetes.io/arch"] = plan.platform.removeprefix("linux/").partition("/")[0]
    init = _container_manifest("init", plan, {VOLUME: ""}, "image/pod-init.sh", VOLUME, user)
    main = _container_manifest(CONTAINER, plan, mounts, "inside/pod-main.sh", paths.scripts)
    main["imagePullPolicy"] = "IfNotPresent"  # the first container has just asked the registry
    main["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    shm = {"medium": "Memory", "sizeLimit": str(plan.limits.shm or DEFAULT_SHM)}
    if settings.gpus:
        main["resources"]["limits"]["nvidia.com/gpu"] = settings.gpus
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {key: _label_value(value) for key, value in labels.items()},
            "annotations": {
                **settings.annotations,
                **notes,
                "kubectl.kubernetes.io/default-container": CONTAINER,
            },
        },
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": uid,
                "runAsGroup": uid,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "nodeSelector": selector | settings.node_selector,
            "tolerations": settings.tolerations,
            "imagePullSecrets": [{"name": settings.pull_secret}] if settings.pull_secret else [],
            "volumes": [{"name": "session", "emptyDir": {}}, {"name": "shm", "emptyDir": shm}],
            "initContainers": [init],
            "containers": [main],
        },
    }


def _container_manifest(
    name: str, plan: Plan, mounts: Mapping[str, str], script: str, *args: str
) -> dict[str, Any]:
    limits = {}
    if plan.limits.memory:
        limits["memory"] = str(plan.limits.memory)
    if plan.limits.cpus:
        limits["cpu"] = f"{math.ceil(round(plan.limits.cpus * 1000, 3))}m"
    if plan.kubernetes.disk:  # the volume counts against it
        limits["ephemeral-storage"] = str(plan.kubernetes.disk)
    command = ["/bin/sh", "-c", scripts.source(script), "spwn-env", *args]
    return {
        "name": name,
        "image": plan.image,
        "command": [word.replace("$", "$$") for word in command],  # or the kubelet expands it
        "workingDir": "/",
        "resources": {"requests": limits, "limits": dict(limits)},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "session", "mountPath": target, "subPath": part}
            for target, part in mounts.items()
        ],
    }


def _label_value(text: str) -> str:
    """A session's id may be any text, and an annotation has it whole."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:63].strip("-_.")


class Obstacle(NamedTuple):
    cause: str
    remedy: str
    patience: float = 0  # how long it may last before we give up


def create_pod(cluster: Cluster, manifest: dict[str, Any], *flags: str) -> None:
    # The server checks it all the same; kubectl would first download the cluster's schema.
    stated = msgspec.json.encode(manifest)
    cluster.run("create", "--validate=false", "--filename=-", *flags, input=stated)


def _remove_pod(cluster: Cluster, name: str) -> None:
    cluster.run("delete", "pod", name, "--ignore-not-found", "--now", "--wait=false")
    if not _wait_until_gone(cluster, name):  # its node is down, and will never confirm it
        cluster.run("delete", "pod", name, "--ignore-not-found", "--force", "--wait=false")


def _wait_until_gone(cluster: Cluster, name: str) -> bool:
    return _wait(cluster, name, "delete", _REMOVAL_SECONDS) or not cluster.get("pod", name)


def wait_until_running(cluster: Cluster, name: str) -> Any:
    began, said = time.monotonic(), set()
    since: dict[str, float] = {}  # when each kind of obstacle was first seen
    while True:
        _wait(cluster, name, "condition=ContainersReady", 1 if time.monotonic() < began + 15 else 4)
        pod = cluster.get("pod", name)
        if why := _why_gone(pod):
            raise SpwnEnvError(f"The pod {name} {why}, before it was ready.", "Try again.")
        if _is_running(pod):
            return pod
        now = time.monotonic()
        obstacle = _obstacle(pod, _events(cluster, pod) if now > began + _QUIET_SECONDS else [])
        first_seen = since.setdefault(obstacle.remedy, now)
        if now >= min(first_seen + obstacle.patience, began + START_SECONDS):
            cause = output.harmless(obstacle.cause).strip()[:1000]
            raise SpwnEnvError(f"The pod cannot start in {cluster}. {cause}", obstacle.remedy)
        is_due = now > began + _QUIET_SECONDS or obstacle.patience < START_SECONDS
        if is_due and (kind := re.sub(r"\d+", "", obstacle.cause[:60])) not in said:
            output.say(f"waiting for the pod. {obstacle.cause[:300]}")
            said.add(kind)


def _why_gone(pod: Any) -> str:
    """Completes "the pod …" for one that will never run again."""
    if pod is None:
        return "was deleted"
    status = pod["status"]
    if status.get("phase") in ("Failed", "Succeeded"):
        return f"has ended ({status.get('message') or status.get('reason') or status['phase']})"
    if pod["metadata"].get("deletionTimestamp"):
        disrupted = _condition(pod, "DisruptionTarget").get("status") == "True"
        return "was evicted" if disrupted else "was deleted"
    return ""


def _container_status(pod: Any) -> dict[str, Any]:
    """The status of the session's own container: a cluster may add others."""
    statuses = pod["status"].get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def _is_running(pod: Any) -> bool:
    return "running" in _container_status(pod).get("state", {})


def _last_end(status: dict[str, Any]) -> dict[str, Any]:
    """How a container last ended, if it ever has."""
    ends = [status.get(key, {}).get("terminated") for key in ("state", "lastState")]
    return ends[0] or ends[1] or {}


def _has_lost_its_node(pod: Any) -> bool:
    """The control plane has marked it, while its containers' status is the node's last word."""
    containers, whole = (
        _condition(pod, kind).get("status") for kind in ("ContainersReady", "Ready")
    )
    return containers == "True" and whole != "True"


def _wait(cluster: Cluster, name: str, condition: str, seconds: int) -> bool:
    began = time.monotonic()
    wait = ["wait", f"pod/{name}", f"--for={condition}", f"--timeout={seconds}s"]
    met = cluster.attempt(*wait, patience=seconds).returncode == 0
    if not met:
        time.sleep(max(0, began + 1 - time.monotonic()))  # it fails at once where it may not watch
    return met


def _events(cluster: Cluster, pod: Any) -> list[Any]:
    with suppress(Refused):
        selector = f"--field-selector=involvedObject.uid={pod['metadata']['uid']}"
        events = (cluster.get("events", selector) or {}).get("items", [])
        return sorted(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "")
    return []


def _condition(pod: Any, kind: str) -> dict[str, str]:
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})


def _obstacle(pod: Any, events: list[Any]) -> Obstacle:
    scheduled, status = _condition(pod, "PodScheduled"), pod["status"]
    if scheduled.get("reason") == "Unschedulable":
        is_coming = any(event.get("reason") in _NODE_IS_COMING for event in events)
        return Obstacle(
            f"No node can take it: {scheduled.get('message')}",
            "Lower `limits` or `kubernetes.gpus`, change `kubernetes.node_selector` or "
            "`kubernetes.tolerations`, or add a node.",
            START_SECONDS if is_coming else PATIENCE_SECONDS,
        )
    for each in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        if obstacle := _obstacle_of_container(each, events):
            return obstacle
    if events and (event := events[-1]).get("type") == "Warning":  # such as a failed mount
        cause = f"{event.get('reason')}: {event.get('message')}"
        if event.get("reason") == "Failed":  # a container's status can lag behind its event
            return Obstacle(cause, _CHECK_THE_IMAGE, PATIENCE_SECONDS)
        return Obstacle(cause, "Show this to the cluster's administrator.", START_SECONDS)
    last = events[-1].get("message", "") if events else scheduled.get("message", "")
    remedy = "Try again, or show this to the cluster's administrator."
    return Obstacle(f"It is still {status.get('phase')}. {last}", remedy, START_SECONDS)


def _obstacle_of_container(status: Any, events: list[Any]) -> Obstacle | None:
    waiting = status.get("state", {}).get("waiting", {})
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if "Image" in reason:
        # While the kubelet backs off, only an event may have the registry's answer.
        answers = (event.get("message", "") for event in reversed(events))
        message = next((text for text in answers if text.startswith("Failed to pull")), message)
        is_final = any(sign in f"{reason} {message}".lower() for sign in _NO_SUCH_IMAGE)
        return Obstacle(
            f"Its image cannot be pulled: {message}",
            "Check `image`. For a private registry, set `kubernetes.pull_secret`.",
            0 if is_final else PATIENCE_SECONDS,
        )
    if reason.endswith("Error"):
        return Obstacle(f"{reason}: {message}", _CHECK_THE_IMAGE, _RETRY_SECONDS)
    ended = _last_end(status)
    if status["name"] == "init" and (code := ended.get("exitCode")):
        said = ended.get("message", "").strip() or ended.get("reason", "")
        if code == _REFUSED_BY_INIT:
            return Obstacle(*said.rpartition("\n")[::2])
        remedy = "The image needs /bin/sh and git for the node's processor, and enough `limits`."
        return Obstacle(f"Its first container failed with exit code {code}: {said}", remedy)
    return None
