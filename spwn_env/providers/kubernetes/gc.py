"""Finding the pods that belong to no session."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session, all_sessions, owner_of
from spwn_env.model.spec import Spec
from spwn_env.providers.base import Leftover
from spwn_env.providers.kubernetes import manifest, pods
from spwn_env.scripts import assignments
from spwn_env.transports.kubectl import Cluster, KubectlTransport
from spwn_env.transports.shell import Shell
from spwn_env.util import files, output, process

# Prints a line for each change that is not committed, and for each commit at the tip of a ref.
_LIST_WORK = """cd "$work"; [ -n "$(ls -A)" ] || exit 0
git status --porcelain --ignore-submodules=none -unormal
git rev-list --no-walk --all"""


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
            if session.load() and session.state.cluster:
                clusters.append(Cluster.at(session.state.cluster))
    if spec and spec.provider == "kubernetes":
        with suppress(SpwnEnvError):
            clusters.append(Cluster.chosen(spec.kubernetes))
    return list({(each.server, each.namespace): each for each in clusters}.values())


def _is_orphan(pod: Any) -> bool:
    """A record names its pod before that is made."""
    try:
        session = Session.named(pod["metadata"].get("annotations", {}).get(manifest.SESSION, ""))
        return not session.load() or session.state.pod != pod["metadata"]["name"]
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
