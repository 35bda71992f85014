"""What the agent is told, as its session starts, about where its commands run."""

import os
import subprocess
import tempfile

from spwn_env.integrations import routes
from spwn_env.util import output, process

# An image can take minutes to build. The session need not wait: its first command will.
_PATIENCE = 15

WHERE = (
    "Your shell commands run in this project's spwn-env environment (see .spwn/env.toml), under "
    "bash if it has one. The worktree is at the same path there, but the operating system, tools, "
    "home folder and /tmp may not be the user's. Your file tools still work on the user's machine, "
    "so share files with your commands only through the worktree."
)


def before_starting(what_next: str) -> str:
    """What can be said of an environment that is not there yet."""
    from spwn_env.features.agents import briefing

    return f"{WHERE} {what_next}\n- {briefing.protected(is_inside=False)}\n- {briefing.HOW_TO_ASK}"


def after_starting(route: routes.Route, folder: str) -> str:
    """Start the environment for `folder`, and say how that went."""
    with tempfile.TemporaryFile() as messages, tempfile.TemporaryFile() as ports:
        starting = subprocess.Popen(
            [*process.own_command(), "hook", "route", "attach"],
            stdin=subprocess.DEVNULL,
            stdout=ports,
            stderr=messages,
            cwd=folder if os.path.isdir(folder) else "/",
            env={**os.environ, routes.VARIABLE: str(route.folder)},
            start_new_session=True,
        )
        try:
            failed = starting.wait(_PATIENCE) != 0
        except subprocess.TimeoutExpired:
            return before_starting("It is still being prepared, so your first command may wait.")
        answer = messages if failed else ports
        answer.seek(0)
        text = output.harmless(answer.read())[-3000:].strip()
    if failed:
        return f"{WHERE} It could not be started, so commands fail until this is fixed:\n{text}"
    route.news.unlink(missing_ok=True)
    return f"{WHERE}\n{text}"
