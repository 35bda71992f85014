"""What is decided about a Mac's engine without asking it."""

import os
import socket
import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.record import Endpoint, Image
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.model.system import Machine, System
from spwn_env.providers import mounts
from spwn_env.providers.docker import container, endpoint, user_image, vm
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.providers.docker.loopback import Loopback
from spwn_env.providers.docker.provider import DockerProvider
from spwn_env.util.shared_memory import SharedMemory
from tests.support.user import write


@pytest.fixture
def home(user, monkeypatch):
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(user.home))
    return user.home


@pytest.mark.parametrize("folder", [".docker/bin", ".orbstack/bin", ".rd/bin"])
def test_docker_and_its_helpers_are_found_off_the_path(home, monkeypatch, folder):
    monkeypatch.setenv("PATH", str(home / "empty"))
    write(home, {"app/docker": "#!/bin/sh\n"})
    (home / folder).mkdir(parents=True)
    (home / folder / "docker").symlink_to(home / "app/docker")
    engine = Engine.current()
    assert engine.argv()[0] == str(home / folder / "docker")
    assert {str(home / folder), str(home / "app")} <= {*engine.environment()["PATH"].split(":")}


@pytest.mark.parametrize(
    ("path", "product"),
    [
        (".docker/run/docker.sock", "Docker Desktop"),
        (".orbstack/run/docker.sock", "OrbStack"),
        (".colima/default/docker.sock", "Colima"),
        (".rd/docker.sock", "Rancher Desktop"),
    ],
)
def test_each_product_is_known_by_its_socket(home, monkeypatch, path, product):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(endpoint, "DEFAULT", f"unix://{home}/default.sock")
    (home / path).parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(home / path))
    assert vm.behind(endpoint.current().host).name == product
    (home / "default.sock").symlink_to(home / path)
    assert vm.behind(endpoint.current().host).name == product


@pytest.mark.parametrize(
    "said",
    [
        'invalid mount config for type "bind": bind source path does not exist: /host_mnt{}',
        "Mounts denied: \nThe path {} is not shared from the host and is not known to Docker.",
        "statfs {}: no such file or directory",
    ],
)
def test_each_refusal_of_a_mount_gets_the_products_remedy(home, said):
    engine = Engine(Endpoint("unix:///none", ""))
    shared = vm.SharedFolders(vm.DESKTOP, engine, str, Session.named("any"))
    with pytest.raises(UsageError, match="File sharing") as caught, shared.explained():
        raise EngineError(said.format(home))
    assert f"cannot mount {home}:" in caught.value.cause


def test_a_source_that_only_the_vm_has_is_left_to_the_engine(home):
    mounts.make_mount_points([Mount("/run/host-services/ssh-auth.sock", "/agent.sock")])
    with pytest.raises(SpwnEnvError, match="does not exist"):
        mounts.make_mount_points([Mount(str(home / "absent"), "/absent")])


@pytest.mark.parametrize("programs", [{}, {"git": "/bin/git"}], ids=["for git", "for tools"])
@pytest.mark.parametrize("network", [{}, {"allow": ()}, {"run_args": ("--network=none",)}])
def test_nothing_is_installed_before_the_loopback_is_closed(home, monkeypatch, programs, network):
    engine, helper = MagicMock(), MagicMock()
    engine.inspect.return_value = {"Id": "base", "Config": {}}
    plain = Image("plain", System("me", "/in", programs=programs))
    spec = Spec(workspace="sync", tools=("node@24",), **network)
    made = {user_image._tag("base", spec): plain}
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(user_image, "find", lambda _, tag: made.get(tag))
    monkeypatch.setattr(user_image.registries, "of", lambda *_: MagicMock(script="", exports=""))
    monkeypatch.setattr(container, "helper", lambda *_: nullcontext(helper))
    monkeypatch.setattr(DockerProvider, "engine", engine)
    monkeypatch.setattr(DockerProvider, "machine", Machine(True, True, False, vm.DESKTOP))
    monkeypatch.setattr(Loopback, "add_rules", MagicMock(side_effect=UsageError("still open", "")))
    session = MagicMock()
    session.record.fingerprints = {"image": "base"}
    with pytest.raises(UsageError, match="still open"):
        DockerProvider(session, spec).prepare()
    helper.engine.stream.assert_not_called()


def test_shared_memory_keeps_values_off_the_disk_and_trusts_only_its_own_segment(home):
    memory, pointer = SharedMemory(home / "memory"), home / "memory/segment.json"
    memory.put("one", b"a secret")
    memory.put("two", os.urandom(20000))
    own = pointer.read_text()
    assert SharedMemory(home / "memory").get("one") == b"a secret" and "secret" not in own
    pointer.write_text(own.partition('"mark"')[0] + '"mark":"YW5vdGhlcg=="}')
    assert memory.get("one") is None
    pointer.write_text(own)
    for name in ("one", "two"):
        memory.put(name, None)
    assert not pointer.exists()
    pointer.write_text(own)
    assert memory.get("two") is None
