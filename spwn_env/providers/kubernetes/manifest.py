"""A session's pod, as the `restricted` Pod Security level wants it. It holds no variable."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.model.spec import Spec
from spwn_env.providers.synced.site import RemotePaths
from spwn_env.util import files

CONTAINER = "session"
VOLUME = "/var/lib/spwn-env"
SESSION, OWNER, MACHINE, REPO = (
    f"spwn-env.{key}" for key in ("session", "owner", "machine", "repo")
)
# That of `node`, `vscode` and `ubuntu` in their images.
_USUAL_UID = 1000
_RESTRICTING_ARGS = ("--network=none", "--read-only", "--ulimit", "--cpuset-cpus", "--runtime")
_PUSH = 'Build the image, push it where the cluster can pull it, and set image = "…".'


def site(worktree: str) -> RemotePaths:
    return RemotePaths(f"{VOLUME}/ours", worktree, f"{VOLUME}/ours/agents")


def machine() -> str:
    """Two machines with the same uid and home folder have the same owner label."""
    return files.digest(os.uname().nodename)[:16]


def require_possible(spec: Spec) -> None:
    for is_set, cause, remedy in (
        (spec.services, "run `services`", "Deploy them in the cluster, and name them in `env`."),
        (spec.build, "build a `dockerfile`", _PUSH),
        (spec.features, "add devcontainer features", _PUSH),
        (not spec.image, "do without an `image`", _PUSH),
        (
            spec.allow is not None,
            "enforce `network.allow`",
            f"Take it out, and give pods with the label {OWNER} a NetworkPolicy.",
        ),
        (
            spec.limits.pids,
            "enforce `limits.pids`",
            "Take it out. A node sets that for all its pods, as the kubelet's podPidsLimit.",
        ),
        (spec.sandbox, "enforce `local.sandbox`", 'Take it out, or set provider = "local".'),
        (
            any(mount.kind == "bind" for mount in spec.mounts),
            "give a pod the `mounts` of this machine",
            "Use `copy` for files of the repo, and `pass_env` for secrets.",
        ),
        *(
            (word.startswith(_RESTRICTING_ARGS), f"enforce {word}", "Take it out of `runArgs`.")
            for word in spec.run_args
        ),
    ):
        if is_set:
            raise UsageError(f"The kubernetes provider cannot {cause}.", remedy)


def warnings(spec: Spec) -> Iterator[str]:
    if spec.user in ("root", "0"):
        yield f"A pod never runs as root, so `user` is not used: it runs as uid {_USUAL_UID}."
    unused = {
        "`mounts`": spec.mounts,
        "`setup.inputs`": spec.cache,
        "`runArgs`": spec.run_args,
        "the image's own command": spec.entrypoints or not spec.override_command,
    }
    for what in filter(unused.get, unused):
        yield f"The kubernetes provider does not use {what}."


def pod(
    name: str, spec: Spec, site: RemotePaths, labels: Mapping[str, str], notes: Mapping[str, str]
) -> dict[str, Any]:
    settings, user = spec.kubernetes, "" if spec.user in ("root", "0") else spec.user or ""
    uid, user = (int(user), "") if re.fullmatch("[0-9]+", user) else (_USUAL_UID, user)
    mounts = {
        site.root: "ours",
        site.work: "work",
        "/etc/passwd": "passwd",
        "/etc/group": "group",
        "/etc/profile.d/00-spwn-env.sh": "profile",
    }
    if second := (spec.workspace_folder or "").rstrip("/"):
        mounts[second] = "work"
    init = _container("init", spec, {VOLUME: ""}, "image/pod-init.sh", VOLUME, user)
    main = _container(CONTAINER, spec, mounts, "inside/pod-main.sh", site.scripts)
    main["imagePullPolicy"] = "IfNotPresent"  # the first container has just asked the registry
    if settings.gpus:
        main["resources"]["limits"]["nvidia.com/gpu"] = settings.gpus
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {key: _label_value(value) for key, value in labels.items()},
            "annotations": {**notes, "kubectl.kubernetes.io/default-container": CONTAINER},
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
            "nodeSelector": {"kubernetes.io/os": "linux", **settings.node_selector},
            "tolerations": settings.tolerations,
            "imagePullSecrets": [{"name": settings.pull_secret}] if settings.pull_secret else [],
            "volumes": [{"name": "session", "emptyDir": {}}],
            "initContainers": [init],
            "containers": [main],
        },
    }


def _container(
    name: str, spec: Spec, mounts: Mapping[str, str], script: str, *args: str
) -> dict[str, Any]:
    limits = {}
    if spec.limits.memory:
        limits["memory"] = str(spec.limits.memory)
    if spec.limits.cpus:
        limits["cpu"] = f"{math.ceil(round(spec.limits.cpus * 1000, 3))}m"
    command = ["/bin/sh", "-c", scripts.source(script), "spwn-env", *args]
    return {
        "name": name,
        "image": spec.image,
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
