"""Which engine a session is on, and what happens when that engine is away."""

import json
import re
import shutil

import pytest

from tests.support import lab
from tests.support.marks import WORKSPACES
from tests.support.relay import Relay, http
from tests.support.user import write


def test_the_current_context_is_used_and_then_pinned(user, spwn, image):
    repo, chosen, other = user.repo({"image": image}), Relay(user, "chosen"), Relay(user, "other")
    for name, relay in {"chosen": chosen, "other": other}.items():
        user.run("docker", "context", "create", name, "--docker", f"host={relay.endpoint}")
    user.run("docker", "context", "use", "chosen")
    del user.env["DOCKER_HOST"]
    resolved = user.run("docker", "context", "inspect", "-f", "{{.Endpoints.docker.Host}}")
    assert resolved.stdout.strip() == chosen.endpoint

    session = spwn.create(repo)
    assert chosen.connections

    user.run("docker", "context", "use", "other")
    user.run("docker", "context", "rm", "chosen")
    lab.docker("rm", "--force", session.container)
    assert session.sh("echo revived") == "revived"
    assert [row["status"] for row in user.spwn_env("ls", "--json").json()] == ["running"]
    session.delete()
    assert user.leftovers() == []
    assert other.connections == 0


@pytest.mark.extended
def test_the_api_makes_the_container_that_the_docker_command_would(user, image):
    repo = user.repo({"image": image, "pass_env": ["ODD"]}, approve=True)

    def made():
        told = user.spwn_env("up", "-v", "--rebuild", cwd=repo, env={"ODD": "é\udcff"}).stderr
        # After a `down`, the agent's folder has another random ending.
        inspected = re.sub(r'\.[0-9a-f]{12}(?=["/])', "", lab.docker("inspect", *user.objects()))
        (found,) = json.loads(inspected)
        config, host = found["Config"], found["HostConfig"]
        del config["Hostname"], config["Labels"]["spwn-env.record"]
        config["Env"].sort()
        host["CapDrop"] = [name.removeprefix("CAP_") for name in host["CapDrop"]]
        # The command spells out these defaults.
        idle = ("MemorySwappiness", "RestartPolicy", "ConsoleSize")
        settings = {k: v for k, v in (config | host).items() if v and k not in idle}
        return "run --detach" in told, settings

    made()  # an image's first use starts a helper
    by_command, direct = made()
    assert not by_command
    write(user.bin, {"docker": f'#!/bin/sh\nexec {user.which("docker")} "$@"\n'})
    user.spwn_env("down", cwd=repo)
    assert made() == (True, direct)


@pytest.mark.extended
def test_an_engine_that_only_the_docker_command_can_reach(user, spwn, image):
    """As with TLS or SSH. The wrapper leads that address to the lab's engine."""
    script = f"""#!/bin/sh
for word; do
    shift
    [ "$word" != tcp://127.0.0.1:1 ] || word={lab.endpoint()}
    set -- "$@" "$word"
done
exec {user.which("docker")} "$@"
"""
    write(user.bin, {"docker": script})
    (user.bin / "claude").unlink()
    shutil.copy("/bin/echo", user.bin / "codex")
    write(user.home, {".codex/config.toml": ""})
    session = spwn.create(user.repo({"image": image}), env={"DOCKER_HOST": "tcp://127.0.0.1:1"})
    assert session.sh("codex arrived | tee note").endswith("arrived")
    assert (session.worktree / "note").read_text().endswith("arrived\n")
    assert len(user.objects()) == 1


@pytest.mark.extended
def test_the_proxies_of_the_docker_config_reach_the_session(user, spwn, image):
    proxies = {"default": {"httpProxy": "http://127.0.0.1:1"}}
    write(user.home, {".docker/config.json": json.dumps({"proxies": proxies})})
    assert spwn.create(user.repo({"image": image})).sh("echo $http_proxy") == "http://127.0.0.1:1"


def test_an_engine_that_is_away_loses_nothing(user, spwn, image):
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    session = spwn.create(user.repo({"image": image}))
    container = session.container
    relay.unplug()

    refused = session.run("touch", "ran", check=False)
    assert (refused.returncode, refused.stdout) == (125, "")
    assert relay.endpoint in refused.stderr
    again = session.fire("session-created")
    assert not again.ok and relay.endpoint in again.output
    down = user.spwn_env("down", session.id, check=False)
    assert down.returncode == 1 and relay.endpoint in down.stderr
    assert [row["status"] for row in user.spwn_env("ls", "--json").json()] == ["unreachable"]

    relay.plug_in()
    assert session.sh("ls") == "README.md"
    assert session.container == container
    session.delete()
    assert user.leftovers() == []


@pytest.mark.parametrize("workspace", WORKSPACES)
def test_an_engine_that_answers_badly_loses_nothing(user, spwn, image, workspace):
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    session = spwn.create(user.repo({"image": image, "workspace": workspace}))
    session.sh("touch ~/kept")
    lab.docker("kill", session.container)
    failure = http(500, b'{"message": "the daemon is unwell"}')

    def refuses(*command):
        result = user.spwn_env(*command, cwd=session.worktree, check=False)
        return result.returncode == 1 and f"{relay.endpoint} is not working" in result.output

    for reply in failure, http(200, b'{"Id": "abc", "State": {}}')[:-9]:
        relay.answer = lambda _, reply=reply: reply
        assert [row["status"] for row in user.spwn_env("ls", "--json").json()] == ["unreachable"]
        assert refuses("up", "--id", session.id) and refuses("down", session.id)
        assert refuses("doctor")
        assert "not searched" in user.spwn_env("gc").stderr
        pane = session.run("touch", "ran", check=False)
        assert (pane.returncode, "is not working" in pane.stderr) == (125, True)

    def fail_from_the_start_on(request):
        if "/restart" in request:
            relay.answer = lambda request: None if "DELETE" in request else failure
            return failure

    relay.answer = fail_from_the_start_on
    assert refuses("up", "--id", session.id)
    relay.answer = None
    assert session.sh("ls; ls ~") == "README.md\nkept"


@pytest.mark.extended
def test_a_session_that_starts_before_the_engine_waits_for_it(user, spwn, image):
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    relay.unplug()
    session = spwn.create(user.repo({"image": image}), check=False)
    assert session.created.exit_codes and max(session.created.exit_codes.values()) == 1
    assert relay.endpoint in session.created.panel
    assert {"exec", "execHeadless"} <= set(session.values)
    assert session.run("touch", "ran", check=False).returncode == 125
    assert not (session.worktree / "ran").exists()

    relay.plug_in()
    assert session.sh("uname -n") == lab.docker("exec", session.container, "uname", "-n")


@pytest.mark.extended
def test_ls_names_each_status(user, spwn, image):
    session = spwn.create(user.repo({"image": image}))
    for command, status in (["stop"], "stopped"), (["rm"], "missing"):
        lab.docker(*command, session.container)
        assert [row["status"] for row in user.spwn_env("ls", "--json").json()] == [status]
    assert "missing" in user.spwn_env("ls").stdout
