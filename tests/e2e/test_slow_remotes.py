"""Logins that take longer than a silent server is given, and a pod that is stuck."""

import json

import pytest
import yaml

from spwn_env.errors import SpwnEnvError
from spwn_env.model.plan import outline
from spwn_env.model.spec import Kubernetes, Spec, Ssh
from spwn_env.providers import kubernetes
from spwn_env.transports import kubectl, ssh
from spwn_env.transports.shell import Shell
from tests.support import sshd
from tests.support.cluster import IMAGE, Namespace
from tests.support.user import write


@pytest.mark.extended
def test_a_slow_proxy_is_waited_for(user, request, monkeypatch, capsys):
    servers = sshd.servers(request)
    settings = servers.settings(user)
    pipe = f"exec 3<>/dev/tcp/127.0.0.1/{servers.ports['devbox']}; cat <&3 & exec cat >&3"
    config = user.home / ".ssh/config"
    config.write_text(f"ProxyCommand bash -c 'sleep 4; {pipe}'\n{config.read_text()}")
    monkeypatch.setattr(ssh, "_CONNECT_SECONDS", 1)
    with ssh.trial(Spec(ssh=Ssh(**settings))) as transport, Shell(transport) as shell:
        assert shell.run("echo here") == b"here\n"
    assert "waiting for the login" in capsys.readouterr().err


@pytest.fixture
def namespace(user, monkeypatch):
    made = Namespace(user)
    monkeypatch.setenv("KUBECONFIG", str(made.kubeconfig))
    monkeypatch.setenv("HOME", str(user.home))
    return made


@pytest.mark.extended
def test_a_slow_login_plugin_is_waited_for(user, namespace, monkeypatch, capsys):
    config = yaml.safe_load(namespace.kubeconfig.read_text())
    (account,) = config["users"]
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": account["user"]}
    write(
        user.bin,
        {"login": f"#!/bin/sh\necho Open a browser >&2; sleep 4; echo '{json.dumps(answer)}'"},
    )
    plugin = {"apiVersion": version, "command": str(user.bin / "login"), "interactiveMode": "Never"}
    account["user"] = {"exec": plugin}
    namespace.kubeconfig.write_text(json.dumps(config))
    cluster = kubectl.Cluster.chosen(Kubernetes(namespace=namespace.name))
    monkeypatch.setattr(kubectl, "ANSWER_SECONDS", 2)
    assert cluster.get("pod", "absent") is None
    assert "Open a browser" in capsys.readouterr().err


@pytest.mark.extended
def test_a_pod_has_its_annotations_and_says_why_it_is_stuck(namespace, monkeypatch):
    settings = Kubernetes(namespace=namespace.name, annotations={"a.b/c": "d"})
    spec, cluster = Spec(image=IMAGE, kubernetes=settings), kubectl.Cluster.chosen(settings)
    pod = kubernetes.pod_manifest("stuck", outline(spec, kubernetes.pod_paths("/worktree")), {}, {})
    pod["spec"]["initContainers"][0]["envFrom"] = [{"secretRef": {"name": "absent"}}]
    kubernetes.create_pod(cluster, pod)
    monkeypatch.setattr(kubernetes, "_RETRY_SECONDS", 0)
    with pytest.raises(SpwnEnvError, match='CreateContainerConfigError: secret "absent"'):
        kubernetes.wait_until_running(cluster, "stuck")
    (made,) = namespace.pods()
    assert made["metadata"]["annotations"]["a.b/c"] == "d"
