"""What a Plan makes of the session's container, and how that is put to an engine."""

from contextlib import nullcontext

import pytest
from msgspec.structs import fields, replace

from spwn_env.model.plan import MainCommand, Plan
from spwn_env.model.record import Endpoint, Paths, Record, Request
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import DEFAULT_PIDS, Limits, Mount, Spec
from spwn_env.model.system import System
from spwn_env.providers.docker import vm
from spwn_env.providers.docker.container_spec import IDLE, ContainerSpec
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.loopback import Loopback
from spwn_env.providers.docker.main_container import describe
from spwn_env.providers.docker.provider import DockerProvider
from spwn_env.providers.mounts import NO_COPY

SUDO = {"sudo": "/usr/bin/sudo", "setpriv": "/usr/bin/setpriv"}
REPO = Repo(worktree="/repo", main="/repo", git_dir="/repo/.git", common_dir="/repo/.git")
IMAGE = {"Entrypoint": ["/entry"], "Cmd": ["serve"], "User": "1000"}


def system(**more):
    return System("agent", "/home/agent", libc="glibc", former_uid="1000", **more)


def main_command(**given):
    nothing = MainCommand((), False, None, None, None, None, {}, ())
    return replace(nothing, **given)


def described(*, held=False, **given):
    plan = Plan(system(), Paths("/root", "/work", "/cache"), image="derived")
    return describe(replace(plan, **given), IMAGE, held=held)


def test_by_default_a_session_idles_as_its_user_and_gains_no_privileges():
    request = described().request()
    assert (request["User"], request["Cmd"]) == ("agent", ["-c", IDLE])
    assert (request["Env"], request["Healthcheck"]) == (["HOME=/home/agent"], {"Test": ["NONE"]})
    assert request["HostConfig"] == {
        "CapDrop": ["MKNOD", "NET_RAW"],
        "Init": True,
        "NetworkMode": "default",
        "PidsLimit": DEFAULT_PIDS,
        "SecurityOpt": ["no-new-privileges"],
        "ShmSize": 1 << 30,
    }


def test_shared_memory_is_as_the_config_has_it():
    assert f"--shm-size={1 << 28}" in described(limits=Limits(shm=1 << 28)).arguments()
    assert described(run_args=("--shm-size=2g",)).limits.shm is None
    assert described(run_args=("--ipc=host",)).limits.shm is None
    assert described(mounts=[Mount("", "/dev/shm", kind="tmpfs")]).limits.shm is None


def test_limits_leave_no_swap():
    new = described(limits=Limits(memory=1 << 28, cpus=1.5, pids=50))
    wanted = {"Memory": 1 << 28, "MemorySwap": 1 << 28, "NanoCpus": 1_500_000_000, "PidsLimit": 50}
    assert wanted.items() <= new.request()["HostConfig"].items()
    flags = {f"--memory={1 << 28}", f"--memory-swap={1 << 28}", "--cpus=1.5", "--pids-limit=50"}
    assert flags <= set(new.arguments())


@pytest.mark.parametrize(
    ("given", "user", "new_privileges"),
    [
        ({"system": system(programs=SUDO)}, "agent", False),
        ({"system": system(programs=SUDO), "has_steps": True}, "agent", True),
        ({"system": system(programs={"sudo": "/sudo"}), "has_steps": True}, "agent", False),
        ({"run_args": ("--security-opt=no-new-privileges=false",)}, "agent", True),
        ({"system": system(may_sudo=True, is_old_docker=True)}, "agent", True),
        ({"system": system(is_old_docker=True)}, "0", False),
        ({"user": "root"}, "agent", False),
        ({"user": "root", "has_steps": True}, "0", False),
    ],
)
def test_only_sudo_setup_or_the_users_flag_keeps_privileges(given, user, new_privileges):
    new = described(**given)
    assert (new.user, new.new_privileges) == (user, new_privileges)


@pytest.mark.parametrize(
    ("given", "user", "command"),
    [
        ({}, "agent", ["/entry", "serve"]),
        ({"command": ("other",)}, "agent", ["/entry", "other"]),
        ({"entrypoint": ("/own",), "user": "nobody"}, "nobody", ["/own"]),
        ({"entrypoints": ("/feature",), "is_overridden": True}, "0", []),
        (
            {"entrypoints": ("/feature",)},
            "0",
            ["/usr/sbin/chroot", "--userspec=agent", "--skip-chdir", "/", "/entry", "serve"],
        ),
    ],
)
def test_the_main_command_runs_as_its_user_and_features_as_root(given, user, command):
    new = described(main_command=main_command(**given))
    assert (new.user, new.command[4:], new.healthcheck) == (user, command, bool(command))


def test_only_a_held_command_waits_for_its_release():
    scripts = [described(main_command=main_command(), held=held).command[2] for held in (0, 1)]
    assert ["until [ -e" in script for script in scripts] == [False, True]


def test_a_secret_is_in_no_argument():
    new = described(secret_env={"TOKEN": "hush"})
    assert "--env=TOKEN" in new.arguments() and "hush" not in " ".join(new.arguments())
    assert "TOKEN=hush" in new.request()["Env"]


def test_the_users_flags_go_to_the_docker_command_before_ours():
    arguments = described(run_args=("--pids-limit=0",)).arguments()
    assert arguments.index("--pids-limit=0") < arguments.index(f"--pids-limit={DEFAULT_PIDS}")
    assert described(run_args=("--shm-size=1g",)).has_user_flags
    for option, is_users in {NO_COPY: False, "volume-subpath=a": True}.items():
        mount = Mount("data", "/data", kind="volume", options=(option,))
        assert described(mounts=[mount]).has_user_flags == is_users


def test_a_mounts_path_stays_one_field():
    new = described(mounts=[Mount('/a,"b"', "/in", read_only=True)])
    assert '--mount="type=bind","target=/in","source=/a,""b""","readonly"' in new.arguments()
    assert new.request()["HostConfig"]["Mounts"] == [
        {"Type": "bind", "Source": '/a,"b"', "Target": "/in", "ReadOnly": True}
    ]


def test_each_field_reaches_both_the_api_and_the_command():
    plain = ContainerSpec("image")
    examples = {"mounts": [Mount("/a", "/b")], "limits": Limits(pids=1), "capabilities": ()}
    by_type = {str: "x", tuple: ("x",), dict: {"1": "2"}}
    for name in {each.name for each in fields(plain)} - {"run_args"}:
        was = getattr(plain, name)
        other = replace(plain, **{name: examples.get(name, by_type.get(type(was), not was))})
        assert other.arguments() != plain.arguments(), name
        assert other.request() != plain.request() or name == "platform", name  # it is in the URL


@pytest.mark.parametrize("product", [None, vm.DESKTOP], ids=["plain", "in a VM"])
def test_create_needs_nothing_of_the_config_but_the_plan(tmp_path, monkeypatch, product):
    created, closed = [], []

    def answer(_, method, path, body=None, **__):
        if path.startswith("/containers/create"):
            created.append(body)
        if path.endswith("/wait"):
            return {"StatusCode": 0}
        return None if method == "GET" else {}

    monkeypatch.setattr(Engine, "api", answer)
    monkeypatch.setattr(Engine, "labelled", lambda *_: [])
    monkeypatch.setattr(Engine, "command_is_customised", lambda _: False)
    monkeypatch.delenv("DOCKER_DEFAULT_PLATFORM", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(vm, "behind", lambda _: product)
    monkeypatch.setattr(Loopback, "add_gate", lambda *_: None)
    monkeypatch.setattr(Loopback, "close", lambda _, plan: closed.append(plan))
    session, paths = Session(tmp_path), Paths("/root", "/repo", "/cache")
    session.record = Record(id="one", request=Request("/repo"), created=0, repo=REPO)
    session.record.fingerprints["image"] = "base"
    session.state.engine.endpoint = Endpoint(f"unix://{tmp_path}/absent", str(tmp_path))
    provider = DockerProvider(session, Spec(workspace="sync"))
    assert provider.ssh is None
    monkeypatch.setattr(provider, "shell", nullcontext)
    del provider.spec

    private = Mount("deps", "/repo/deps", kind="volume", private=True)
    plan = Plan(system(), paths, "derived", mounts=[private], copy=paths, ports={"3000": 21000})
    provider.create(replace(plan, second_paths=("/app",)))
    assert len(closed) == bool(product)
    (main,) = (body["HostConfig"] for body in created if body["User"] == "agent")
    assert main["PortBindings"] == {"3000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "21000"}]}
    mounts = {each["Target"]: each["Source"].removeprefix(session.name) for each in main["Mounts"]}
    assert mounts == {
        "/root": "-sync",
        **dict.fromkeys(["/repo", "/app"], "-work"),
        **dict.fromkeys(["/repo/deps", "/app/deps"], "_deps"),
    }
