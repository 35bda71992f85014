"""The sync's tests of each kind of traffic, once more with its far end in a pod. They look at that
end's files, so this pod, unlike a session's, is the administrator's and mounts their folder."""

import json
import os
import uuid

import pytest

from spwn_env.model.spec import Kubernetes
from spwn_env.providers import kubernetes
from spwn_env.transports.kubectl import Cluster, KubectlTransport
from tests.support import lab
from tests.support.cluster import IMAGE
from tests.unit.test_sync import (  # noqa: F401
    make_pair,
    pair,
    test_an_emptied_remote_is_filled_again,
    test_commits_travel_both_ways_and_so_does_a_rewind,
    test_conflicts_keep_both_sides,
    test_every_kind_of_change_travels,
    test_the_first_sync_makes_a_repository_with_the_history,
)

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    folder, name = str(tmp_path_factory.getbasetemp()), f"sync-{uuid.uuid4().hex[:8]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", lab.value("kubernetes", "LAB_KUBERNETES_ADMIN"))
        patch.setenv("KUBECACHEDIR", str(tmp_path_factory.mktemp("kubectl")))
        cluster = Cluster.chosen(Kubernetes())
        container = {
            "name": "session",
            "image": IMAGE,
            "command": ["sleep", "600"],
            "volumeMounts": [{"name": "tests", "mountPath": folder}],
        }
        spec = {
            "containers": [container],
            "restartPolicy": "Never",
            "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},
            "volumes": [{"name": "tests", "hostPath": {"path": folder}}],
        }
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        cluster.run("create", "--validate=false", "-f-", input=json.dumps(manifest).encode())
        kubernetes.wait_until_running(cluster, name)
        yield cluster, name
        cluster.run("delete", "pod", name, "--now", "--wait=false")


@pytest.fixture(autouse=True)
def far_end_in_a_pod(pod, monkeypatch):
    used = []

    class InPod(KubectlTransport):
        def argv(self, command, *, tty=False):
            used.append(command)
            return super().argv(["env", f"HOME={os.environ['HOME']}", *command])

    monkeypatch.setattr("tests.support.pair.LocalTransport", lambda: InPod(*pod, "session"))
    yield
    assert used, "this test did not reach the pod"
