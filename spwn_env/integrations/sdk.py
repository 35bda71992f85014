"""`spwn-env-claude`, for the Agent SDK's `cli_path`: the whole agent runs in the environment."""

import os
import signal
import sys

from spwn_env.entry import launcher
from spwn_env.errors import COULD_NOT_ENTER, FAILURES, explain
from spwn_env.integrations import attachment
from spwn_env.integrations.routes import Route
from spwn_env.model.repo import worktree_root
from spwn_env.util import output

# What the SDK tells the agent through its environment. None is secret, so they may be arguments.
_FROM_THE_SDK = (
    "CLAUDE_AGENT_SDK_",
    "CLAUDE_CODE_SDK_READS_SESSION_STATE",
    "CLAUDE_CODE_ENTRYPOINT",
    "CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING",
    "TRACEPARENT",
    "TRACESTATE",
)


def main() -> int:
    arguments = sys.argv[1:]
    if arguments == ["-v"]:
        return 0  # the SDK's optional version probe, which runs outside the worker's folder
    try:
        argv = ["claude"] if os.environ.get("SPWN_ENV_SESSION") else _way_in()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(argv[0], [*argv, *arguments])
    except FAILURES as error:
        output.say(str(explain(error)))
        return COULD_NOT_ENTER


def _way_in() -> list[str]:
    folder = os.getcwd()
    route = Route.inherited()
    if route is None:
        route = Route.named(f"worker-{os.urandom(6).hex()}")
        route.open(os.getpid(), worktree_root(folder))  # the launcher takes over this process
    session = attachment.attach(route, folder, routed=False)
    settings = [
        f"{name}={text}" for name, text in os.environ.items() if name.startswith(_FROM_THE_SDK)
    ]
    agent = session.spec.agent_bin or "claude"
    return [*launcher.prefix(session, tty=False), "--cwd", folder, "env", *settings, agent]
