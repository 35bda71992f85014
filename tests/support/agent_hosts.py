"""The hosts that route shell commands: the real Claude Code, and hooks fired as the others do."""

import json
import os
import socket
import subprocess
import sys

from tests.support import lab
from tests.support.model_api import DUMMY_KEY

# Only a real environment has both: a variable alone could be inherited by a shell on the host.
WHERE = 'echo "$SPWN_ENV_SESSION on $(uname -n)"'


def session_in(output):
    """The id in the output of WHERE, which must have run in a container."""
    session, _, machine = output.strip().splitlines()[-1].partition(" on ")
    assert session and machine not in ("", socket.gethostname()), output
    return session


def project(user, host, config, contents=None):
    repo = user.repo(config, contents, hooks=False)
    if host:
        user.spwn_env("init", "--host", host, cwd=repo)
        user.commit(repo)
    return repo


def model_env(model_api):
    return {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}


def claude(user, model_api, folder, *steps, options=(), env=None):
    """Have Claude Code carry out `steps`. Returns the plan, with its results."""
    plan = model_api.plan(*steps)
    argv = ["claude", "-p", plan.prompt, "--allowedTools", "Bash", *options]
    user.run(*argv, cwd=folder, env={**model_env(model_api), **(env or {})})
    assert len(plan.results) == len(steps)
    return plan


def told(model_api):
    """All that the model was sent in the latest request."""
    return json.dumps(model_api.requests[-1][1])


def start(user, *argv, cwd, env=None):
    """A program in the background, which is killed at the end of the test."""
    process = subprocess.Popen(
        [os.fspath(word) for word in argv],
        cwd=cwd,
        env=user.environment(env),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def stop():
        with process:
            process.kill()

    user.closers.append(stop)
    return process


def driver(*plans, **options):
    """The argv of a program that gives each plan to a worker of the Agent SDK."""
    program = lab.CHECKOUT / "tests/support/sdk_driver.py"
    return [sys.executable, "-I", program, json.dumps(options), *(plan.prompt for plan in plans)]


def installed(settings, event):
    """The command that `init` installed for an event."""
    (group,) = json.loads(settings.read_text())["hooks"][event]
    return group["hooks"][0]["command"]


def payload(event, folder, session_id="5d0c1f52-7a54-4c0e-9d43-0b8f6a1e2c77", **fields):
    common = {"session_id": session_id, "transcript_path": f"/nowhere/{session_id}.jsonl"}
    return json.dumps({**common, "cwd": str(folder), "hook_event_name": event, **fields}, indent=2)


def processes_in(container):
    return lab.docker("top", container, "-o", "pid,args")
