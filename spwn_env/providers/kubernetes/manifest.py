"""A session's pod, as the `restricted` Pod Security level wants it. It holds no variable."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.model.plan import Plan
from spwn_env.model.record import Paths
from spwn_env.model.spec import DEFAULT_SHM, Spec
from spwn_env.providers import support
from spwn_env.util import files

CONTAINER = "session"
VOLUME = "/var/lib/spwn-env"
SESSION, OWNER, MACHINE, REPO = (
    f"spwn-env.{key}" for key in ("session", "owner", "machine", "repo")
)
# That of `node`, `vscode` and `ubuntu` in their images.
_USUAL_UID = 1000
_RESTRICTING_ARGS = ("--network=none", "--read-only", "--ulimit", "--cpuset-cpus", "--runtime")


def paths(worktree: str) -> Paths:
    return Paths(f"{VOLUME}/ours", worktree, f"{VOLUME}/ours/agents")


def machine() -> str:
    """Two machines with the same uid and home folder have the same owner label."""
    return files.digest(os.uname().nodename)[:16]


def require_possible(spec: Spec) -> None:
    """Beyond what providers/support.py refuses."""
    if not spec.image:
        raise UsageError("The kubernetes provider cannot do without an `image`.", support.PUSH)
    for word in spec.run_args:
        if word.startswith(_RESTRICTING_ARGS):
            cause = f"The kubernetes provider cannot enforce {word}."
            raise UsageError(cause, "Take it out of `runArgs`.")


def warnings(spec: Spec) -> Iterator[str]:
    if spec.user in ("root", "0"):
        yield f"A pod never runs as root, so `user` is not used: it runs as uid {_USUAL_UID}."


def pod(
    name: str, plan: Plan, labels: Mapping[str, str], notes: Mapping[str, str]
) -> dict[str, Any]:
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
    init = _container("init", plan, {VOLUME: ""}, "image/pod-init.sh", VOLUME, user)
    main = _container(CONTAINER, plan, mounts, "inside/pod-main.sh", paths.scripts)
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


def _container(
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
