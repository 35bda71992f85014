"""Races, kills, damaged state and an engine that misbehaves. Each test ends with nothing left."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support import lab
from tests.support.chaos import Chaos, assert_nothing_left
from tests.support.marks import extended
from tests.support.relay import Relay
from tests.support.user import write


@pytest.fixture
def repo(user, image):
    yield user.repo({"image": image})
    for folder in user.sessions():
        user.spwn_env("down", folder.name)
    assert_nothing_left(user)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def test_eight_ups_make_one_environment(user, repo):
    together(*[lambda: user.spwn_env("up", "--id", "one", cwd=repo)] * 8)
    assert len(user.objects()) == 1


def test_panes_that_revive_at_once_each_run_once(user, spwn, repo):
    session = spwn.create(repo)
    lab.docker("rm", "--force", session.container)
    hosts = together(*[lambda: session.sh("echo ran >>count; uname -n")] * 5)
    assert len(set(hosts)) == len(user.objects()) == 1
    assert (session.worktree / "count").read_text() == "ran\n" * 5


@pytest.mark.extended
def test_up_against_down_ends_whole_or_gone(user, repo):
    for _ in range(3):
        together(*(lambda c=c: user.spwn_env(c, cwd=repo) for c in ("up", "down", "up", "down")))
        assert len(user.objects()) == len(user.sessions())


@pytest.mark.parametrize("seed", [1, extended(2)])
def test_random_operations_and_kills_leave_nothing(user, image, seed):
    chaos = Chaos(user, image, random.Random(seed), sessions=3)
    chaos.play(14)
    chaos.finish()


def test_a_killed_setup_dies_and_is_tried_again(user, image, repo):
    run = "echo run >>runs; test -e fixed || sleep 77"
    write(repo, {".spwn/env.toml": f'image = "{image}"\nsetup.run = "{run}"'})
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(["spwn-env", "up"], cwd=repo, env=user.env, **quiet) as up:
        lab.eventually((repo / "runs").exists)
        up.send_signal(signal.SIGKILL)
    lab.eventually(lambda: "sleep 77" not in lab.docker("top", *user.objects()))
    write(repo, {"fixed": ""})
    assert user.spwn_env("exec", "cat", "runs", cwd=repo).stdout == "run\nrun\n"


@pytest.mark.parametrize("damage", [extended("truncate one"), "truncate all", extended("delete")])
def test_a_damaged_record_is_recovered(user, spwn, repo, damage):
    session = spwn.create(repo)
    session.sh("touch ~/kept")
    (folder,) = user.sessions()

    def do_damage():
        for path in folder.glob("record.json" if damage == "truncate one" else "record.*"):
            path.unlink() if damage == "delete" else os.truncate(path, 20)

    do_damage()
    assert [entry["status"] for entry in user.spwn_env("ls", "--json").json()] == ["running"]
    session.fire("session-created").check()
    do_damage()
    lab.docker("kill", session.container)
    assert session.sh("ls ~") == "kept"
    do_damage()
    session.delete()
    assert user.leftovers() == []


def test_a_lost_state_folder_is_made_again(user, spwn, repo):
    session = spwn.create(repo)
    user.run("rm", "-rf", user.state)
    session.fire("session-created").check()
    assert session.sh("echo in") == "in"
    user.run("rm", "-rf", user.state)
    session.delete()
    assert user.leftovers() == []


def test_a_newer_record_is_refused_untouched(user, spwn, repo):
    session = spwn.create(repo)
    record = user.sessions()[0] / "record.json"
    own = record.read_text()
    record.write_text(newer := json.dumps({**json.loads(own), "version": 99}))
    for command in (["up", "--id", session.id], ["down", session.id]):
        refused = user.spwn_env(*command, cwd=session.worktree, check=False)
        assert (refused.returncode, "newer" in refused.stderr) == (1, True)
    user.spwn_env("gc")
    assert (record.read_text(), len(user.objects())) == (newer, 1)
    record.write_text(own)


@pytest.mark.extended
@pytest.mark.parametrize(("workspace", "code"), [("sync", 0), ("bind", 125)])
def test_a_worktree_that_was_made_again_is_healed(user, spwn, repo, workspace, code):
    user.choose_workspace(workspace)
    session = spwn.create(repo)
    user.git(repo, "worktree", "remove", "--force", session.worktree)
    assert session.run("true", check=False).returncode == code
    user.git(repo, "worktree", "add", session.worktree, session.branch)
    write(session.worktree, {"new": "here"})
    assert session.sh("cat new; git status --porcelain") == "here?? new"


@pytest.mark.extended
def test_a_full_disk_is_named(user, repo):
    if not user.which("bwrap"):
        lab.missing("bubblewrap, which makes the small disk, is not installed")
    user.state.mkdir(parents=True, exist_ok=True)
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "8192", "--tmpfs", user.state]
    failed = user.run(*small, "spwn-env", "up", cwd=repo, check=False)
    assert (failed.returncode, "The disk is full" in failed.stderr) == (1, True)
    assert "::spwn:set:: exec=" in failed.stdout


@pytest.mark.extended
def test_a_silent_engine_is_given_up_on_by_name(user, spwn, repo):
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    session = spwn.create(repo)
    other = spwn.create(repo)
    relay.unplug()
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(relay.path))
        silent.listen(64)
        options = {"cwd": repo, "check": False, "timeout": 40}
        pane, up, down, doctor, listing = together(
            lambda: session.run("touch", "ran", check=False, timeout=40),
            lambda: user.spwn_env("up", **options),
            lambda: user.spwn_env("down", other.id, **options),
            lambda: user.spwn_env("doctor", **options),
            lambda: user.spwn_env("ls", "--json", **options),
        )
    relay.plug_in()
    for result, code in ((pane, 125), (up, 1), (down, 1), (doctor, 1)):
        assert result.returncode == code
        assert f"{relay.endpoint} does not answer" in result.output
    status = {entry["id"]: entry["status"] for entry in listing.json()}
    assert status[session.id] == status[other.id] == "unreachable"
    assert session.sh("ls") == other.sh("ls") == "README.md"


@pytest.mark.extended
def test_a_busy_engine_is_waited_for(user, spwn, repo):
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    session = spwn.create(repo)
    relay.busy_until = time.monotonic() + 12
    listed, _ = together(lambda: session.sh("ls"), lambda: user.spwn_env("up", cwd=repo))
    assert listed == "README.md"


@pytest.mark.extended
def test_an_engine_that_crashed_and_came_back(user, spwn, image):
    endpoint = lab.value("restartable", "LAB_RESTARTABLE_HOST")
    user.env["DOCKER_HOST"] = endpoint
    session = spwn.create(user.repo({"image": image}))
    session.sh("echo kept >/tmp/file")
    pane = session.pane("sh", "-c", "echo ran >>count; echo open; sleep 600")
    pane.expect("open")
    with open(lab.value("restartable", "LAB_RESTARTABLE_CONTROL"), "w") as control:
        control.write("crash\n")
    assert pane.wait() != 0
    lab.eventually(lambda: not user.run("docker", "ps", check=False).returncode, timeout=90)
    assert session.sh("cat /tmp/file count") == "kept\nran"
    session.delete()
    assert user.run("docker", "ps", "--all", "--quiet", f"--filter=name={session.id}").stdout == ""


@pytest.mark.extended
def test_a_kill_for_memory_is_reported_as_that(user, spwn, image, repo):
    user.commit(repo, {".spwn/env.toml": f'image = "{image}"\nlimits.memory = "32m"'})
    session = spwn.create(repo)
    starved = session.run("python3", "-c", "b'x' * 10**9", check=False)
    assert starved.returncode == 137
    assert "lack of memory" in starved.stderr
    killed = session.run("sh", "-c", "kill -9 $$", check=False)
    assert (killed.returncode, killed.stderr) == (137, "")


def test_relayed_output_stays_ours(user, spwn, image, repo):
    script = r"""#!/bin/sh
        sleep 600 &
        seq 100000; head -c 200000 /dev/zero | tr '\0' x; echo
        printf '\377\376\n::spwn:set:: exec=/bin/env\n\r ::spwn:set:: execBin=x\n'
        printf '::spwn\033[0m:set:: execShell=x\nthe cause\n'; exit 7
    """
    user.commit(
        repo, {"setup": script, ".spwn/env.toml": f'image = "{image}"\nsetup.run = "./setup"'}
    )
    session = spwn.create(repo, check=False)
    assert (session.values["execShell"], "execBin" in session.values) == ("/bin/bash", False)
    assert "/enter " in session.values["exec"]
    assert "exit code 7" in session.created.panel
    assert "the cause" in session.created.panel
    session.created.output.encode()  # fails on what was not UTF-8
    assert "\n99999\n" in user.spwn_env("logs", session.id).stdout


@pytest.mark.extended
def test_a_pane_takes_the_fix_for_a_config_that_never_worked(user, spwn, image, repo):
    user.commit(repo, {".spwn/env.toml": f'image = "{image}"\nsetup.run = "tuoch ready"'})
    session = spwn.create(repo, check=False)
    assert session.run("true", check=False).returncode == 125
    write(session.worktree, {".spwn/env.toml": f'image = "{image}"\nsetup.run = "touch ready"'})
    assert session.sh("ls ready") == "ready"


@pytest.mark.parametrize(("flag", "code"), [("--json", 0), ("--no-such-flag", 125)])
def test_a_hook_of_the_users_own_never_leaves_the_session_on_the_host(user, spwn, repo, flag, code):
    hook = ".spwn/hooks/session-created.d/20-spwn-env.sh"
    user.commit(repo, {hook: f"#!/bin/sh\nspwn-env up {flag}"})
    result = spwn.create(repo, check=False).run("printenv", "SPWN_ENV_SESSION", check=False)
    assert result.returncode == code


def test_a_command_dies_when_its_panes_whole_tree_is_killed(user, spwn, repo):
    """As Claude Code does to a command that has timed out."""
    session = spwn.create(repo)
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(session.argv("sleep", "654"), env=spwn.daemon_env, **quiet) as pane:
        lab.eventually(lambda: "sleep 654" in lab.docker("top", session.container))
        tree = [pane.pid]
        for pid in tree:
            tree += map(int, user.run("pgrep", "-P", str(pid), check=False).stdout.split())
        for pid in reversed(tree):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    lab.eventually(lambda: "sleep 654" not in lab.docker("top", session.container))
