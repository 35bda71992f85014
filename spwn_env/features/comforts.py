"""What makes a shell inside feel like the user's own: their time zone, and a lasting history."""

import os
from contextlib import suppress
from pathlib import Path

from spwn_env.environment import Feature
from spwn_env.model.plan import Plan
from spwn_env.model.session import RUN_INSIDE

_HISTORY = "shell-history"
_ZONES = "/usr/share/zoneinfo"


class Comforts(Feature):
    def contribute(self, plan: Plan) -> None:
        if plan.for_setup:
            return
        paths = self.session.state.paths
        # Both folders outlive a rebuild. bash would save only as it exits, which a rebuild denies.
        folder = f"{paths.root}/home" if paths else RUN_INSIDE
        plan.command_env |= {"HISTFILE": f"{folder}/{_HISTORY}", "PROMPT_COMMAND": "history -a"}
        if zone := time_zone():
            plan.command_env["SPWN_ENV_ZONE"] = zone  # see inside.sh


def time_zone() -> str:
    """The host's: its name, a space, and its POSIX rule. Empty for UTC."""
    name = os.environ.get("TZ", "").removeprefix(":")
    path = Path(_ZONES, name or "/etc/localtime")
    with suppress(OSError):
        rule = path.read_bytes().rstrip(b"\n").rpartition(b"\n")[2].decode(errors="replace")
        name = (name if name[:1] not in "/" else str(path.resolve())).rpartition("zoneinfo/")[2]
        return "" if rule == "UTC0" or not rule.isprintable() else f"{name} {rule}"
    return f"{name} {name}" if name else ""
