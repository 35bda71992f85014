"""Wave takes its shell only from its own environment, so `spwn-env run -- wave` routes it.

The run holds the lease, and so no event of Wave's, a compaction least of all, ends anything.
"""

import os
from pathlib import Path

from spwn_env.errors import SpwnEnvError
from spwn_env.hosts import briefing, protocol, routes
from spwn_env.hosts.protocol import Event

# Wave passes over a WAVE_SHELL that it cannot run, without a word.
_ROUTED_IN_SH = (
    f'{{ [ -n "${routes.VARIABLE}" ] && [ -x "$WAVE_SHELL" ] && '
    f'[ "$WAVE_SHELL" = "${{{routes.VARIABLE}%/routes/*}}/{routes.SHIM}" ]; }}'
)
HOOKS = (
    protocol.hook("wave", "SessionStart", 60),
    protocol.guard("wave", "Bash", _ROUTED_IN_SH),
)


def init(root: Path | None, *, remove: bool) -> list[str]:
    from spwn_env.hosts.settings.hooks import install

    lines = install((root or Path.home()) / ".wave/settings.json", "wave", () if remove else HOOKS)
    return lines if remove else [*lines, "Start Wave with `spwn-env run -- wave`."]


def start(event: Event) -> None:
    if route := _route():
        protocol.add_context(briefing.after_starting(route, event.cwd))
    else:
        protocol.add_context(str(_not_routed()))


def guard(event: Event) -> None:
    if event.is_for(("Bash",)) and not _route():
        raise _not_routed()


def _route() -> routes.Route | None:
    shell = os.environ.get("WAVE_SHELL", "")
    is_ours = shell == str(routes.shim()) and os.access(shell, os.X_OK)
    return routes.Route.inherited() if is_ours else None


def _not_routed() -> SpwnEnvError:
    return SpwnEnvError(
        "Shell commands are refused: this Wave would run them on the user's machine.",
        "Start Wave with `spwn-env run -- wave`.",
    )


EVENTS = {"SessionStart": start, protocol.GUARD: guard}
