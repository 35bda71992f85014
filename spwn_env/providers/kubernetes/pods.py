"""A pod's life: starting one or saying why not, telling its state, and removing it."""

import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.providers.kubernetes.manifest import CONTAINER
from spwn_env.transports.kubectl import Cluster, Refused
from spwn_env.util import output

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


class Obstacle(NamedTuple):
    cause: str
    remedy: str
    patience: float = 0  # how long it may last before we give up


def create(cluster: Cluster, manifest: dict[str, Any], *flags: str) -> None:
    # The server checks it all the same; kubectl would first download the cluster's schema.
    stated = msgspec.json.encode(manifest)
    cluster.run("create", "--validate=false", "--filename=-", *flags, input=stated)


def remove(cluster: Cluster, name: str) -> None:
    cluster.run("delete", "pod", name, "--ignore-not-found", "--now", "--wait=false")
    if not wait_until_gone(cluster, name):  # its node is down, and will never confirm it
        cluster.run("delete", "pod", name, "--ignore-not-found", "--force", "--wait=false")


def wait_until_gone(cluster: Cluster, name: str) -> bool:
    return _wait(cluster, name, "delete", _REMOVAL_SECONDS) or not cluster.get("pod", name)


def wait_until_running(cluster: Cluster, name: str) -> Any:
    began, said = time.monotonic(), set()
    since: dict[str, float] = {}  # when each kind of obstacle was first seen
    while True:
        _wait(cluster, name, "condition=ContainersReady", 1 if time.monotonic() < began + 15 else 4)
        pod = cluster.get("pod", name)
        if why := why_gone(pod):
            raise SpwnEnvError(f"The pod {name} {why}, before it was ready.", "Try again.")
        if is_running(pod):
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


def why_gone(pod: Any) -> str:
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


def container(pod: Any) -> dict[str, Any]:
    """The status of the session's own container: a cluster may add others."""
    statuses = pod["status"].get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def is_running(pod: Any) -> bool:
    return "running" in container(pod).get("state", {})


def last_end(status: dict[str, Any]) -> dict[str, Any]:
    """How a container last ended, if it ever has."""
    ends = [status.get(key, {}).get("terminated") for key in ("state", "lastState")]
    return ends[0] or ends[1] or {}


def has_lost_its_node(pod: Any) -> bool:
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
    ended = last_end(status)
    if status["name"] == "init" and (code := ended.get("exitCode")):
        said = ended.get("message", "").strip() or ended.get("reason", "")
        if code == _REFUSED_BY_INIT:
            return Obstacle(*said.rpartition("\n")[::2])
        remedy = "The image needs /bin/sh and git for the node's processor, and enough `limits`."
        return Obstacle(f"Its first container failed with exit code {code}: {said}", remedy)
    return None
