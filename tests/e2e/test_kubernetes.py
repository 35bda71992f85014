"""The Kubernetes provider on a real cluster, under the documented role; see support/cluster.py."""

import json
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support import lab
from tests.support.cluster import Namespace
from tests.support.model_api import DUMMY_KEY
from tests.support.spwn import Spwn
from tests.support.user import User, write

SECRET = "a-secret-4711"
PEOPLE = "lab.invalid/people:1"  # it has the users first (1000) and second (1234)


def repo_for(namespace, **config):
    contents, name = {"a": "a\n", ".gitignore": "ignored\n"}, uuid.uuid4().hex[:8]
    return namespace.user.repo(namespace.config(**config), contents, name=name, approve=True)


def create(namespace, *, env=None, **config):
    return Spwn(namespace.user).create(repo_for(namespace, **config), env=env)


@pytest.fixture
def namespace(user):
    return Namespace(user, agent=False)


@pytest.fixture(scope="module")
def doomed():
    """Sessions that cannot start, by the reason that each must give. Some wait half a minute for
    help to come, so they do that while other tests run."""
    with User() as user, ThreadPoolExecutor(8) as pool:
        plain, tight, closed = Namespace(user), Namespace(user), Namespace(user)
        tight.kubectl("create", "quota", "small", "--hard=requests.memory=100Mi")
        lab.eventually(lambda: "used" in tight.kubectl("get", "quota", "small", "-ojson"))
        closed.kubectl("delete", "rolebinding", "spwn-env")
        repos = {
            "Insufficient nvidia.com/gpu": repo_for(plain, kubernetes={"gpus": 1}),
            "connection refused": repo_for(plain, image="127.0.0.1:1/image:1"),
            "image cannot be pulled": repo_for(plain, image="No::Name"),
            "has no git": repo_for(plain, image="lab.invalid/busybox:1"),
            'Set user = "1234"': repo_for(plain, image=PEOPLE, user="second"),
            "exceeded quota: small": repo_for(tight, limits={"memory": "1g"}),
            'cannot get resource "pods"': repo_for(closed),
            "kubectl config get-contexts": repo_for(plain, kubernetes={"context": "typo"}),
        }
        start = Spwn(user).create
        attempts = {why: pool.submit(start, repo, check=False) for why, repo in repos.items()}
        yield (plain, tight), attempts


@pytest.fixture(scope="module")
def shared(module_user):
    return Namespace(module_user)


@pytest.fixture(scope="module")
def session(shared, doomed):
    tolerations = 'kubernetes.tolerations = [{ key = "agents", operator = "Exists" }]'
    write(shared.user.home, {".config/spwn-env/config.toml": tolerations})
    return create(
        shared,
        image=PEOPLE,
        limits={"memory": "1g", "cpus": 1.25},
        ports=[8123],
        pass_env=["PASSED"],
        setup={"run": "echo set up >>~/setup"},
        kubernetes={
            "node_selector": {"kubernetes.io/hostname": "localhost"},
            "pull_secret": "registry",
        },
        env={"PASSED": SECRET},
    )


def status_of(session):
    rows = session.user.spwn_env("ls", "--json").json()
    return next(row["status"] for row in rows if row["id"] == session.id)


def test_the_pod_is_as_configured_and_has_no_secret_or_token(session, shared):
    (pod,) = shared.pods(session)
    spec, limits = pod["spec"], {"cpu": "1250m", "memory": str(1 << 30)}
    assert spec["containers"][0]["resources"] == {"limits": limits, "requests": limits}
    assert spec["nodeSelector"]["kubernetes.io/hostname"] == "localhost"
    assert {"key": "agents", "operator": "Exists"} in spec["tolerations"]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert SECRET not in json.dumps(pod)

    script = """id -un; echo "$HOME $PASSED"; cat ~/setup; find /var/run/ -name token
    bash -lc 'echo "$PATH"' | grep -o -m1 /opt/tools | head -n 1"""
    expected = ["first", f"/home/first {SECRET}", "set up", "/opt/tools"]
    assert session.sh(script).splitlines() == expected


@pytest.mark.extended
def test_claude_finishes_a_turn_in_the_pod_and_its_edit_arrives_first(session, shared, model_api):
    plan = model_api.plan("uname -n >edit")
    env = {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}
    claude = f"claude -p '{plan.prompt}' --dangerously-skip-permissions"
    script = f"{claude} --session-id {session.agent_session}; read -r _"
    with session.pane("sh", "-c", script, env=env):
        lab.eventually(
            lambda: (path := session.transcript()) and plan.answer in path.read_text(), timeout=90
        )
        assert (session.worktree / "edit").read_text() == f"{shared.pod(session)}\n"


@pytest.mark.extended
def test_a_port_is_forwarded_though_nothing_listened_at_first(session):
    url = session.user.spwn_env("ls", "--json").json()[0]["ports"]["8123"]

    def page():
        with suppress(OSError):
            return urllib.request.urlopen(f"{url}/a", timeout=5).read()

    assert url.startswith("http://127.0.0.1:") and not page()
    session.sh("python3 -m http.server --bind 127.0.0.1 8123 >/dev/null 2>&1 &")
    assert lab.eventually(page) == b"a\n"
    assert "could not be forwarded" not in session.user.spwn_env("logs", session.id).output


@pytest.mark.extended
def test_a_restarted_container_keeps_its_files_and_is_set_up_again(session, shared):
    pod = shared.pod(session)
    session.sh("echo kept >ignored")
    end = 'mv "$0" "$0.away"; kill 1; sleep 0.3'
    scripts = "/var/lib/spwn-env/ours/scripts"
    shared.kubectl("exec", pod, "--", "sh", "-c", end, scripts, check=False)
    restore = ["exec", pod, "--", "sh", "-c", '[ ! -e ~first/setup ] && mv -v "$0.away" "$0"']
    lab.eventually(lambda: shared.kubectl(*restore, scripts, check=False), timeout=60)
    lab.eventually(lambda: status_of(session) == "stopped")
    assert session.sh("cat ignored ~/setup") == "kept\nset up"


def test_a_session_stays_with_its_cluster(session, shared):
    session.sh("touch ignored")
    before = shared.kubeconfig.read_text()
    try:
        shared.kubeconfig.write_text(before.replace("current-context: lab", "current-context: x"))
        assert session.sh("echo here") == "here"
        shared.kubeconfig.write_text(before.replace(":6443", ":1"))
        assert status_of(session) == "unreachable"
        refused = session.run("touch", "ran", check=False)
        assert refused.returncode == 125 and "lab cannot be reached" in refused.stderr
        kept = session.user.spwn_env("down", session.id, check=False)
        assert kept.returncode == 1 and shared.pod(session) in kept.stderr
    finally:
        shared.kubeconfig.write_text(before)
    assert session.sh("ls ran ignored 2>/dev/null || :") == "ignored"


@pytest.mark.extended
def test_doctor_tries_the_pod_and_the_role(session, shared):
    def doctor():
        return session.user.spwn_env("doctor", cwd=session.worktree, check=False).output

    assert f"is accepted in the namespace {shared.name}" in " ".join(doctor().split())
    patch = [{"op": "replace", "path": "/rules/1/resources", "value": ["pods/exec"]}]
    shared.kubectl("patch", "role", "spwn-env", "--type=json", f"--patch={json.dumps(patch)}")
    assert "may not create pods/portforward" in " ".join(doctor().split())
    assert len(shared.pods()) == 1


@pytest.mark.extended
def test_a_pod_deleted_under_an_open_pane(namespace):
    session = create(namespace, image=PEOPLE, user="1234", setup={"run": "id -un >ignored"})
    script = "echo ready; while read -r name; do echo >>$name; echo wrote $name; done"
    pane = session.pane("sh", "-c", script)
    pane.expect("ready")
    namespace.kubectl("delete", "pod", namespace.pod(session), "--wait=false")
    assert status_of(session) == "missing"
    pane.type("in-the-grace-period\r")
    lab.eventually((session.worktree / "in-the-grace-period").exists)

    # A new pane does not start in the pod that is ending.
    pane = session.pane("sh", "-c", f"cat ignored; {script}")
    pane.expect("(?s)the last one was deleted.*second.*ready")
    pane.type("synced\r")
    lab.eventually((session.worktree / "synced").exists)
    namespace.kubectl("delete", "pod", namespace.pod(session), "--now")
    assert pane.wait() == 255
    assert "The command was cut off" in pane.text or "ended before the command did" in pane.text

    # Its absence counts only if the context still leads to the same address.
    before = namespace.kubeconfig.read_text()
    namespace.kubeconfig.write_text(before.replace(":6443", ":6443/"))
    assert "now leads to" in session.run("true", check=False).stderr
    namespace.kubeconfig.write_text(before)
    assert session.sh("cat in-the-grace-period synced | wc -l") == "2"

    namespace.kubectl("exec", namespace.pod(session), "--", "touch", session.worktree / "late")
    session.user.spwn_env("down", session.id)
    assert (session.worktree / "late").exists() and not namespace.pods()


@pytest.mark.extended
def test_a_pod_that_cannot_start_says_why_and_is_not_left_behind(doomed):
    namespaces, attempts = doomed
    for reason, attempt in attempts.items():
        created = attempt.result().created
        assert not created.ok and reason in created.panel, created.panel
    assert not any(namespace.pods() for namespace in namespaces)


@pytest.mark.timeout(400)
@pytest.mark.extended
def test_twenty_sessions_at_once_and_gc_among_them(namespace, user):
    repo = repo_for(namespace)
    worktrees = [user.root / f"tree-{number}" for number in range(20)]
    for worktree in worktrees:
        user.git(repo, "worktree", "add", "--quiet", worktree)

    def work(worktree):
        script = 'echo "$SPWN_ENV_SESSION" >id; git add id; git commit -qm Work; uname -n'
        user.spwn_env("up", "--id", worktree.name, cwd=worktree)
        command = ["exec", "--id", worktree.name, "--", "sh", "-c", script]
        return user.spwn_env(*command, cwd=worktree).stdout.strip()

    def pod_names():
        return {pod["metadata"]["name"] for pod in namespace.pods()}

    # Five start at a time: on two cores, twenty make the tests that run beside this one time out.
    with ThreadPoolExecutor(5) as pool:
        pods = list(pool.map(work, worktrees))
    assert len(set(pods)) == 20 and set(pods) == pod_names()
    assert [user.git(tree, "show", "HEAD:id") for tree in worktrees] == [t.name for t in worktrees]

    # Three lose their records. One is in step; the others have an edit and a commit of their own.
    for pod, worktree, change in zip(
        pods, worktrees, [":", "touch new", "git commit --allow-empty -m New"], strict=False
    ):
        user.lose(user.state / "sessions" / worktree.name)
        namespace.kubectl("exec", pod, "--", "sh", "-c", f'cd "$0"; {change}', worktree)
    collected = user.spwn_env("gc", cwd=repo)
    assert f"Removed the pod {pods[0]}" in collected.stdout
    assert all(f"{pod} has no record, and may hold work" in collected.stderr for pod in pods[1:3])
    assert pod_names() == set(pods[1:])

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda worktree: user.spwn_env("down", worktree.name), worktrees[3:]))
    assert pod_names() == set(pods[1:3])
