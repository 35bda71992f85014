"""The agent, the disk, and the sessions that there are."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator

from spwn_env.cli import gc
from spwn_env.cli.status import SessionStatus, all_statuses
from spwn_env.features.agents import CLAUDE, agents_in_use, claude, programs
from spwn_env.model.finding import Finding
from spwn_env.util import files, output
from spwn_env.workspaces import guards

_LOW_DISK = 2 * 10**9


def agent() -> Iterator[Finding]:
    if found := [str(path) for path in map(programs.on_host, agents_in_use()) if path]:
        yield Finding("agent", "ok", ", ".join(found))
    else:
        remedy = "Install your agent on this machine, or in the image."
        yield Finding("agent", "warning", "No agent is on PATH.", remedy)
    values = {name: os.environ[name] for name in CLAUDE.variables if name in os.environ}
    if problem := claude.login_problem(values):
        yield Finding("login", "warning", *problem.split("\n", 1))
    else:
        yield Finding("login", "ok", "Claude's can be carried into a session.")
    for path in claude.hooks_left_behind():
        remedy = f"Move it to {CLAUDE.host_folder / 'hooks'}, or add it to `mounts`."
        yield Finding("agent", "warning", f"Your Claude hook {path} is not in sessions.", remedy)


def disk() -> Iterator[Finding]:
    state = files.state_dir()
    folder = next(path for path in (state, *state.parents) if path.exists())
    free = shutil.disk_usage(folder).free
    message = f"{output.size(free)} free at {folder}"
    if free < _LOW_DISK:
        yield Finding("disk", "warning", message, "Free some space; `spwn-env gc` may help.")
    else:
        yield Finding("disk", "ok", message)


def sessions(*, search_engines: bool) -> Iterator[Finding]:
    if not search_engines:  # every further call would wait as long
        return
    statuses = all_statuses()
    counts = Counter(seen.status for seen in statuses)
    yield Finding("sessions", "ok", ", ".join(f"{n} {s}" for s, n in counts.items()) or "None.")
    for seen in statuses:
        yield from _trouble(seen)
    if found := [each.what for each in gc.leftovers() if not each.is_cache]:
        yield Finding("leftovers", "warning", "\n".join(found), "Run `spwn-env gc`.")
    else:
        yield Finding("leftovers", "ok", "None.")


def _trouble(seen: SessionStatus) -> Iterator[Finding]:
    session = seen.session
    if seen.status == "unreachable":
        remedy = "It comes back when its engine or machine does."
        yield Finding("sessions", "warning", f"{session.id}: {seen.why}", remedy)
    elif "memory" in seen.why:
        yield Finding("sessions", "warning", f"{session.id} {seen.why}", "Raise limits.memory.")
    failures = dict(session.state.failures) if seen.has_record else {}
    if "service" in seen.why:
        remedy = "`spwn-env logs` shows why, and `spwn-env up` starts it again."
        failures.setdefault("services", (f"It {seen.why}.", remedy))
    else:
        failures.pop("services", None)
    for cause, remedy in failures.values():
        yield Finding("sessions", "error", f"{session.id}: {cause}", remedy)
    changes = session.alerts.read_text().splitlines() if session.alerts.exists() else []
    if seen.has_record and session.record.repo:
        changes += guards.changes(session, guards.replaced(session))
    if changes:
        message = "\n  ".join([f"While {session.id} could write them:", *changes])
        remedy = f"If that was not you, undo it. Then delete {session.alerts}."
        yield Finding("guards", "warning", message, remedy)
