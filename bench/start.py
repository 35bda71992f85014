"""Starting and entering a session, beside plain Docker and the tools that do this job today."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from bench.paired import Row, medians
from tests.support.lab import docker

RUN, EXEC = "docker run -d --init", "docker exec true"
SHELL_HOOK = Path(__file__).with_name("shell-hook.sh")


def measure(lab):
    repo = lab.repo()
    described = {".devcontainer.json": json.dumps({"image": lab.image})}
    folder = lab.repo({}, described, hooks=False)
    devcontainer = ["--workspace-folder", folder]

    def shell_hook():
        session = lab.worktree(repo)
        env = {**session.hook_variables("session-created"), "IMAGE": lab.image}
        took = lab.time("sh", SHELL_HOOK, cwd=session.worktree, env=env)
        docker("rm", "--force", f"bench-{session.id}")
        lab.user.git(repo, "worktree", "remove", session.worktree)
        return took

    def remove_devcontainer():
        label = f"--filter=label=devcontainer.local_folder={folder}"
        for container in docker("ps", "--all", "--quiet", label).split():
            docker("rm", "--force", container)

    def devcontainer_up():
        remove_devcontainer()
        return lab.time("devcontainer", "up", *devcontainer, "--update-remote-user-uid-default=off")

    lab.user.closers.append(remove_devcontainer)
    run, up, hook, cli = medians(
        lab.docker_run, lambda: lab.cold_up(repo), shell_hook, devcontainer_up
    )
    yield Row("cold up, image present", up, RUN, run, 1.3)
    yield Row("  a six-call shell hook", hook, RUN, run)
    yield Row("  devcontainer up", cli, RUN, run)

    session = lab.spwn.create(repo)
    container = session.container
    enter, prefix, healthy, cli = medians(
        lambda: lab.time("docker", "exec", container, "true"),
        lambda: lab.time(*session.argv("true")),
        lambda: lab.up(session),
        lambda: lab.time("devcontainer", "exec", *devcontainer, "true"),
        runs=31,
    )
    yield Row("up on a healthy session", healthy, EXEC, enter, 2)
    yield Row("a command through the prefix", prefix, EXEC, enter, 1.2)
    yield Row("  devcontainer exec", cli, EXEC, enter)

    if Path("/proc/self").exists():
        (peak,) = medians(lambda: peak_memory(lab, lab.worktree(repo)), runs=3, warm_up=0)
        yield Row("peak memory of a cold up's own process", peak, target=40, unit="MB")


def peak_memory(lab, session):
    """From /proc: getrusage would count this process's memory, and the docker client's."""
    env = lab.user.environment(session.hook_variables("session-created"))
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    up = subprocess.Popen(["spwn-env", "up"], cwd=session.worktree, env=env, **quiet)
    peak, deadline = 0, time.monotonic() + 60
    while up.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, IndexError):
            peak = int(Path(f"/proc/{up.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        time.sleep(0.001)
    assert up.wait(1) == 0
    return peak * 1024 / 1e6
