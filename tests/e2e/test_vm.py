"""`make test-vm`: from the imitation of a Mac, on an engine in a real VM with cgroup v2."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import lab, mac, network
from tests.support.model_api import DUMMY_KEY

pytestmark = pytest.mark.timeout(3600)
both_workspaces = pytest.mark.parametrize("workspace", ["bind", "sync"])


class PatientUser(mac.MacUser):
    def run(self, *argv, **options):
        return super().run(*argv, **{"timeout": 1200, **options})


@pytest.fixture
def user(monkeypatch):
    monkeypatch.setenv("LAB_DOCKER_HOST", lab.value("vm", "LAB_VM_HOST"))
    with PatientUser(socket=".colima/default/docker.sock") as user:
        yield user


@both_workspaces
def test_the_main_job(user, spwn, image, model_api, workspace):
    repo = user.repo({"image": image, "workspace": workspace})
    session = spwn.create(repo, env={"ANTHROPIC_API_KEY": DUMMY_KEY})
    plan = model_api.plan("uname -r >kernel && git add kernel && git commit -qm Inside")
    command = [session.agent(), "-p", plan.prompt, "--session-id", session.agent_session]
    session.run(*command, "--dangerously-skip-permissions", env=model_api.claude_env)
    session.turn()
    assert "cloud" in user.git(repo, "show", f"{session.branch}:kernel")
    assert "Inside" in user.git(repo, "log", "--format=%s", session.branch)
    assert session.transcript()

    user.commit(session.worktree, {"new": ""}, "On the host")
    lab.docker("rm", "--force", session.container)
    assert session.sh("git log -1 --format=%s; git status --porcelain") == "On the host"
    session.delete()
    assert user.leftovers() == []


def test_a_build_with_a_port_and_limits(user, spwn, image):
    config = {"dockerfile": "Dockerfile", "ports": [3000], "limits": {"memory": "128m", "pids": 99}}
    dockerfile = f"FROM {image}\nCOPY README.md /\nRUN cp /README.md /built\n"
    session = spwn.create(user.repo(config, {"Dockerfile": dockerfile}, approve=True))
    assert session.sh("cat /built") == "A scratch project."
    network.serve(session, 3000, "a preview")
    assert network.get(network.ports(session)["3000"]) == "a preview"

    assert session.sh("cd /sys/fs/cgroup; cat memory.max pids.max").split() == [str(2**27), "99"]
    (listed,) = user.spwn_env("ls", "--json").json()
    assert 0 < listed["memory_bytes"] < 2**27
    starved = session.run("python3", "-c", "b'x' * 10**9", check=False)
    assert "lack of memory" in starved.stderr and "Colima's VM" in starved.stderr


def test_only_the_granted_port_of_the_macs_loopback_is_open(user, spwn, image):
    def server():
        made = ThreadingHTTPServer(("127.0.0.1", 0), pages)
        threading.Thread(target=made.serve_forever, daemon=True).start()
        user.closers += [made.server_close, made.shutdown]
        return made.server_port

    pages = functools.partial(SimpleHTTPRequestHandler, directory=user.bin)
    api, granted = server(), server()
    url = f"http://host.docker.internal:{api}/"
    assert "claude" in lab.docker("run", "--rm", image, "curl", "-fs", url)
    session = spwn.create(user.repo({"image": image, "access": {"ports": [granted]}}, approve=True))
    assert not network.reaches(session, url)
    for host in ("localhost", "host.docker.internal"):
        assert network.reaches(session, f"http://{host}:{granted}/")
    with network.HostServer() as elsewhere:
        assert network.reaches(session, f"http://{lab.bridge()}:{elsewhere.server_port}/")


@both_workspaces
def test_a_service_with_cached_setup_and_a_fork(user, spwn, image, workspace):
    """The service has no health check, which would keep an emulated processor busy."""
    web = {"image": lab.image("busybox"), "command": "httpd -f -h /data", "init": True}
    compose = {"services": {"web": web | {"volumes": ["data:/data"]}}, "volumes": {"data": {}}}
    run = "mkdir -p deps && date +%s%N | tee ~/ran >deps/ran"
    config = {"image": image, "workspace": workspace, "services": {"compose": "compose.yaml"}}
    config["setup"] = {"run": run, "inputs": ["README.md"], "outputs": ["deps"]}
    repo = user.repo(config, {".gitignore": "deps\n*.local\n", "compose.yaml": json.dumps(compose)})
    parent = spwn.create(repo)
    service = lab.docker("ps", "-q", f"--filter=name={parent.id}.*-web-")
    lab.docker("exec", service, "sh", "-c", "echo row >/data/index.html")
    change = "echo a >deps/added; echo b >key.local; echo c >/tmp/tool"
    ran, served = parent.sh(f"cat deps/ran; curl -fsS http://web/; {change}").split()
    assert served == "row"

    worktree = user.root / "fork"
    user.git(repo, "worktree", "add", "--quiet", "-b", "fork", worktree, parent.branch)
    forked = user.spwn_env("up", "--from", parent.id, cwd=worktree)
    parent.delete()
    show = "cat ~/ran deps/* *.local /tmp/tool; curl -fsS http://web/"
    shown = user.spwn_env("exec", "--", "sh", "-c", show, cwd=worktree, check=False)
    assert shown.output.split() == [ran, "a", ran, "b", "c", "row"], forked.output
    user.spwn_env("down", cwd=worktree)

    second = spwn.create(repo)
    assert second.sh("cat deps/*") == ran
    second.delete()
    user.spwn_env("gc")
    assert user.leftovers() == []
