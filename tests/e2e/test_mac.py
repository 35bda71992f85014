"""On the lab's imitation of a Mac, where the conformance suite runs too."""

import json
import random
import re
import signal

import pytest

from spwn_env.util import files
from tests.support import lab, mac, network
from tests.support.marks import WORKSPACES, extended
from tests.support.model_api import DUMMY_KEY
from tests.support.spwn import Spwn
from tests.support.user import toml, write

NET_ADMIN_AND_RAW = 1 << 12 | 1 << 13
MACH_O = b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"


@pytest.fixture
def user():
    with mac.MacUser() as user:
        yield user


@pytest.fixture
def unshared():
    folder = mac.folder("Volumes")
    yield folder
    files.remove_tree(folder)


@pytest.mark.extended
@pytest.mark.parametrize("workspace", WORKSPACES)
def test_the_main_job_where_the_vm_remembers_files_for_an_hour(image, model_api, workspace):
    with mac.MacUser(stale=True) as user:
        user.choose_workspace(workspace)
        config = {"image": image, "env": {"STAGE": "one"}}
        session = Spwn(user).create(user.repo(config), env={"ANTHROPIC_API_KEY": DUMMY_KEY})
        plan = model_api.plan("echo $STAGE >result && git add result && git commit -qm Inside")
        command = [session.agent(), "-p", plan.prompt, "--session-id", session.agent_session]
        env = {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}
        session.run(*command, "--dangerously-skip-permissions", env=env)
        session.turn()
        assert user.git(session.project, "show", f"{session.branch}:result") == "one"
        assert "Inside" in user.git(session.project, "log", "--format=%s", session.branch)
        assert session.transcript()
        user.commit(session.worktree, {"new": ""}, "On the host")
        assert session.sh("git log -1 --format=%s; git status --porcelain") == "On the host"

        write(session.worktree, {".spwn/env.toml": toml(config | {"env": {"STAGE": "two"}})})
        session.fire("session-created").check()
        assert session.sh("echo $STAGE") == "two"

        user.spwn_env("down", session.id)
        session.fire("session-created").check()
        assert session.sh("echo $STAGE; git log -1 --format=%s result") == "two\nInside"
        session.delete()
        assert user.leftovers() == []


@pytest.mark.extended
def test_a_first_session(user, spwn, image, unshared):
    """With a skill that the VM cannot see, and dependencies that were installed on the Mac."""
    user.choose_workspace("bind")
    write(unshared, {"tea/SKILL.md": "Steep it.\n"})
    (user.home / ".claude/skills").mkdir(parents=True)
    (user.home / ".claude/skills/tea").symlink_to(unshared / "tea")
    own_line = {"statusLine": {"type": "command", "command": "echo My own line"}}
    write(user.home, {".claude/settings.json": json.dumps(own_line)})
    ignored = {".gitignore": "node_modules\n.venv\n"}
    repo = user.repo({"image": image}, ignored)
    write(repo, {".venv/pyvenv.cfg": "home = /opt/homebrew/opt/python@3.13/bin\n"})
    (repo / "node_modules/esbuild/bin").mkdir(parents=True)
    (repo / "node_modules/esbuild/bin/esbuild").write_bytes(MACH_O)
    said = user.spwn_env("init", cwd=repo).stdout
    assert "/login" in said and 'workspace = "sync"' in said and "loopback" not in said

    session = spwn.create(repo)
    assert "node_modules was installed for macOS" in session.created.output
    listing = "touch node_modules/own; find node_modules .venv -type f"
    assert session.sh(listing) == "node_modules/own"
    assert [path.name for path in (session.worktree / "node_modules").iterdir()] == ["esbuild"]

    pane = session.pane(session.agent())
    pane.expect_screen("Type /login once")
    pane.close()

    session.fire("session-created", env={"CLAUDE_CODE_OAUTH_TOKEN": "a-later-token"}).check()
    assert session.sh("echo $CLAUDE_CODE_OAUTH_TOKEN") == "a-later-token"
    pane = session.pane(session.agent())
    pane.expect_screen("My own line")
    assert "Type /login" not in pane.screen
    pane.close()
    lab.docker("rm", "--force", session.container)
    user.forget_values(session)
    for _ in range(2):  # the pane that revives it, and a later one
        lost = session.run("sh", "-c", "echo ${CLAUDE_CODE_OAUTH_TOKEN-unset}")
        assert lost.stdout == "unset\n"
        assert len(re.findall("Missing from this session: .*OAUTH_TOKEN", lost.stderr)) == 1

    write(user.home, {".docker/config.json": json.dumps({"credsStore": "gone"})})
    found = user.spwn_env("doctor", "--json", cwd=repo, check=False).json()
    by_check = {each["check"]: f"{each['status']}: {each['message']}" for each in found}
    assert by_check["sharing"].startswith("ok: Docker Desktop can mount")
    assert "host.docker.internal" in by_check["network"]
    assert "docker-credential-gone is not installed" in by_check["engine"]


@pytest.mark.extended
def test_the_macs_loopback_is_closed_but_for_the_ports_that_the_user_chose(user, spwn, image):
    """The lab's bridge stands in for it, and is also where a published port's clients come from."""
    name = "host.docker.internal"
    with network.HostServer() as api, network.HostServer() as granted, network.HostServer() as own:
        closed, *others = (f"http://{name}:{each.server_port}" for each in (api, granted, own))
        described = {"image": image, "runArgs": [f"--add-host={name}:{lab.bridge()}"]}
        config = {"ports": [3000], "access": {"ports": [granted.server_port]}}
        config |= {"env": {"API": closed}}
        repo = user.repo(config, {".devcontainer.json": json.dumps(described)}, approve=True)
        session = spwn.create(repo, env={"ANTHROPIC_BASE_URL": others[1]})
        assert f"Add {api.server_port} to `ports`" in session.created.output
        closed = [closed, closed.replace(name, lab.bridge())]
        others.append(f"http://localhost:{granted.server_port}")

        def reached():
            return [url for url in (*closed, *others) if network.reaches(session, url)]

        assert reached() == others
        network.serve(session, 3000, "a preview")
        assert network.get(network.ports(session)["3000"]) == "a preview"
        lab.docker("kill", session.container)
        assert reached() == others
        lab.docker("restart", "-t0", session.container)
        assert "it was restarted" in session.fire("session-created").check().output
        assert reached() == others

        write(session.worktree, {".spwn/env.toml": "ports = [3001]"})
        assert "nothing restarted" in user.spwn_env("apply", cwd=repo).stdout
        assert reached() == others[1:2]
        network.serve(session, 3001, "a later one")
        assert network.get(network.ports(session)["3001"]) == "a later one"


def test_no_code_of_a_session_or_a_service_runs_while_the_loopback_is_open(user, spwn):
    """Each container asks for both servers as soon as it starts. The image has no perl."""
    name, image = "host.docker.internal", lab.image("busybox")
    user.choose_workspace("bind")
    with network.HostServer() as api, network.HostServer() as granted:
        ask = "; ".join(f"wget -qO- {name}:{each.server_port}" for each in (api, granted))
        each = {"image": image, "extra_hosts": [f"{name}:{lab.bridge()}"], "init": True}
        each["command"] = ["sh", "-c", f"{ask}; exec httpd -f -h /etc"]
        services = {"app": each, "web": each | {"hostname": "www", "restart": "on-failure"}}
        described = {"dockerComposeFile": "compose.yaml", "service": "app"}
        contents = {".devcontainer.json": described, "compose.yaml": {"services": services}}
        contents = {path: json.dumps(content) for path, content in contents.items()}
        env = {"ANTHROPIC_BASE_URL": f"http://{name}:{granted.server_port}"}
        session = spwn.create(user.repo(None, contents, approve=True), env=env)
        mine = f"--filter=label=spwn-env.session={session.id}"
        main, web, holder = sorted(lab.docker("ps", mine, "--format={{.Names}}").split())

        def check(starts):
            lab.eventually(lambda: granted.requests >= starts, "the containers' requests")
            assert (api.requests, granted.requests) == (0, starts)

        check(2)
        assert session.sh("wget -qO- web/hostname") == "www"
        for container in main, web:
            bounding = lab.docker("exec", container, "grep", "CapBnd", "/proc/1/status")
            assert not int(bounding.split()[1], 16) & NET_ADMIN_AND_RAW

        lab.docker("restart", "-t0", web)
        check(3)
        lab.docker("restart", "-t0", holder)
        assert "web cut off" in session.fire("session-created").check().output
        check(4)

        # Root has changed the shell that the container starts with.
        shell = f'#!/bin/ash\nwget -qO- {name}:{api.server_port} 2>&-\nexec /bin/ash "$@"'
        replace = 'rm /bin/sh && echo "$0" >/bin/sh && chmod +x /bin/sh'
        lab.docker("exec", "--user=0", main, "ash", "-c", replace, shell)
        user.spwn_env("stop", session.id)
        assert session.sh("wget -qO- www/hostname") == "www"
        check(6)
        session.delete()
        assert user.leftovers() == []


@pytest.mark.extended
def test_a_command_after_a_start_by_hand_waits_until_the_loopback_is_closed(user, spwn, image):
    user.choose_workspace("bind")
    described = {"image": image, "runArgs": [f"--add-host=host.docker.internal:{lab.bridge()}"]}
    session = spwn.create(
        user.repo({}, {".devcontainer.json": json.dumps(described)}, approve=True)
    )
    with network.HostServer() as api:
        lab.docker("restart", "-t0", session.container)
        url = f"http://{lab.bridge()}:{api.server_port}"
        assert session.sh(f"curl -fs {url} || echo refused") == "refused"


@pytest.mark.parametrize(
    "obstacle", ["the session's network", *map(extended, ["a service's network", "no helper"])]
)
def test_up_refuses_where_the_loopback_cannot_be_closed(user, image, obstacle):
    described, config = {"image": image}, {}
    service = {"image": lab.image("busybox"), "command": "sleep 600", "network_mode": "host"}
    if obstacle == "the session's network":
        described["runArgs"] = ["--network=host"]
    elif obstacle == "a service's network":
        config["services"] = {"compose": "compose.yaml"}
    else:
        offline = 'case "$*" in *spwn-env/loopback*) echo offline; exit 1 ;; esac'
        real = "/Applications/Docker.app/Contents/Resources/bin/docker"
        write(user.bin, {"docker": f'#!/bin/sh\n{offline}\nexec {real} "$@"\n'})
    contents = {".devcontainer.json": described, "compose.yaml": {"services": {"web": service}}}
    contents = {path: json.dumps(content) for path, content in contents.items()}
    repo = user.repo(config, contents, approve=True)
    refused = user.spwn_env("up", cwd=repo, check=False)
    assert refused.returncode and "`open_loopback = true`" in refused.stderr
    assert not lab.docker("ps", "-q", f"--filter=label=spwn-env.owner={user.owner}")

    write(repo, {".spwn/env.local.toml": "network.open_loopback = true"})
    user.spwn_env("up", cwd=repo)
    assert "It is open to the session" in user.spwn_env("doctor", cwd=repo, check=False).stdout


def test_a_folder_that_is_not_shared_is_named_with_the_products_remedy(user, spwn, image, unshared):
    user.choose_workspace("bind")
    repo = user.repo({"image": image}, name=unshared / "project")
    refused = user.spwn_env("up", cwd=repo, check=False)
    assert refused.returncode == 2
    assert f"Docker Desktop cannot mount {repo}" in refused.stderr
    assert "File sharing" in refused.stderr
    assert "File sharing" in user.spwn_env("doctor", cwd=repo, check=False).stdout

    env = {"XDG_STATE_HOME": unshared / "state"}
    repo = user.repo({"image": image})
    assert "set XDG_STATE_HOME" in user.spwn_env("up", cwd=repo, env=env, check=False).stderr
    user.spwn_env("down", cwd=repo, env=env)


def test_a_change_of_case_is_synced_with_a_disk_that_ignores_it(user, spwn, image, unshared):
    contents = {"src/code": "", "notes": ""}
    repo = user.repo({"image": image}, contents, name=unshared / "project")
    assert user.git(repo, "config", "core.ignorecase") == "true"
    session = spwn.create(repo)
    session.sh("git mv README.md Readme.md && git mv src Src && git commit -qm Rename")
    user.git(session.worktree, "mv", "notes", "draft")  # Linux would skip a rename to the same file
    user.git(session.worktree, "mv", "draft", "Notes")
    names, changes = ["Notes", "Readme.md", "Src"], ["R", "notes", "->", "Notes"]
    assert session.sh("LC_ALL=C ls; git status --short").split() == names + changes
    assert sorted(path.name for path in session.worktree.glob("[!.]*")) == names
    assert user.git(session.worktree, "status", "--short").split() == changes


@pytest.mark.extended
def test_the_local_provider_ends_orphans_whose_variables_it_cannot_read(user, spwn):
    repo = user.repo({"provider": "local", "pass_env": ["PASSED"]}, approve=True)
    session = spwn.create(repo, env={"PASSED": "a value"})
    assert session.sh("echo $PASSED") == "a value"
    user.forget_values(session)
    assert re.search(r"Missing from this session: .*PASSED", session.run("true").stderr)

    def running(command):
        return user.run("ps", "-ax", "-o", "args=").stdout.splitlines().count(command)

    in_pane, headless, left = (f"sleep 300.{random.randrange(10**9)}" for _ in range(3))
    session.sh(f"{left} >/dev/null 2>&1 </dev/null &")
    for key, command in ("exec", in_pane), ("execHeadless", headless):
        pane = session.pane("sh", "-c", f"(trap '' HUP; {command} &); echo started; cat", key=key)
        pane.expect("started")
        lab.eventually(lambda: running(command), "the start")  # noqa: B023
        pane.process.send_signal(signal.SIGKILL)
        lab.eventually(lambda: not running(command), "the end")  # noqa: B023
    assert running(left) == 1
    session.delete()
    assert not running(left)


@pytest.mark.extended
def test_another_spelling_does_not_reach_a_protected_file(user, spwn, image):
    user.choose_workspace("bind")
    session = spwn.create(user.repo({"image": image}))
    names = (".git", ".spwn/env.toml")
    before = [(session.worktree / name).read_text() for name in names]
    assert session.sh("cat readme.MD") == "A scratch project."
    session.sh("for name in .GIT .gIt .SPWN/env.toml .spwn/ENV.toml; do echo '#' >>$name; done; :")
    # No mount covers a file's other spellings, so .git is put back, a moment later.
    lab.eventually(lambda: [(session.worktree / name).read_text() for name in names] == before)


@pytest.mark.extended
@pytest.mark.parametrize("workspace", ["sync", "bind"])
def test_a_kill_for_memory_names_the_vm_and_a_later_stop_is_not_one(user, spwn, image, workspace):
    user.choose_workspace(workspace)
    session = spwn.create(user.repo({"image": image, "limits": {"memory": "32m"}}))
    starved = session.run("python3", "-c", "b'x' * 10**9", check=False)
    assert "lack of memory" in starved.stderr and "Docker Desktop's VM" in starved.stderr
    pane = session.pane("sh", "-c", "echo ready; cat")
    pane.expect("ready")
    lab.docker("kill", session.container)
    pane.expect("was stopped")
    assert "lack of memory" not in pane.text
    assert "it was stopped" in session.run("true").stderr
