"""The commands that find what is broken or left over: `doctor` and `gc`."""

import math
import os
import shutil
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from spwn_env import config, lifecycle
from spwn_env.cli import common, doctor_agents, doctor_tools, status
from spwn_env.cli.commands import Group, flag
from spwn_env.config import approval, permissions
from spwn_env.errors import Finding, SpwnEnvError, failed
from spwn_env.features.agents import programs
from spwn_env.integrations import leases, spwn
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session, all_sessions, loaded_sessions
from spwn_env.model.spec import Spec
from spwn_env.providers import registry, support
from spwn_env.providers.base import Leftover
from spwn_env.util import files, output, process

commands = Group()

_COMMANDS = {"session-created": b"spwn-env up", "session-deleted": b"spwn-env down"}
_SETTINGS = (".claude/settings.json", ".wave/settings.json")
_LOW_DISK = 2 * 10**9


@commands.add("doctor", flag("--json", help="print the findings as JSON"))
def doctor(args: Namespace) -> int:
    """Check this machine and this repo, and exit 1 if something is broken. This changes nothing."""
    findings = list(_diagnose())
    if args.json:
        common.print_json([finding._asdict() for finding in findings])
    else:
        for check, verdict, message, remedy in findings:
            text = "\n".join(filter(None, [message, remedy])).replace("\n", "\n" + " " * 20)
            print(output.harmless(f"{verdict:9}{check:11}{text}"))
    return int(any(finding.status == "error" for finding in findings))


def _diagnose() -> Iterator[Finding]:
    repo, spec = None, None
    try:
        repo = find_repo(os.getcwd())
    except SpwnEnvError as error:
        message = f"{error.cause} {spwn.NO_HOOK_RULE}"
        yield Finding("repo", "warning", message, "Run this in a repo to check its set-up too.")
        spec = Spec()
    yield from _hooks(repo)
    if repo:
        try:
            loaded = config.load(repo, preview=True)
            spec = loaded.spec
            yield Finding("config", "ok", f"The provider is {spec.provider}.")
            for warning in loaded.warnings:
                yield Finding("config", "warning", warning, "`spwn-env config` shows the rest.")
            yield (consent := _approval(repo, spec))
            if consent.status != "ok" and _is_remote(spec):
                spec = None  # reaching that machine is among the things to approve
        except SpwnEnvError as error:
            yield failed("config", error)
    answers = works = True
    for finding in _provider(spec) if spec else ():
        answers &= not (finding.check == "engine" and finding.status == "error")
        works &= finding.status != "error"
        yield finding
    yield from doctor_agents.diagnose(repo, spec, may_try=works)
    if repo and spec and works:
        yield from doctor_tools.diagnose(repo, spec)
    yield from _disk()
    if answers:  # else every further call would wait as long
        yield from _sessions()


def _provider(spec: Spec) -> Iterator[Finding]:
    try:
        support.require(spec)
        yield from registry.provider_class(spec).diagnose(spec)
    except SpwnEnvError as error:
        yield failed("remote" if _is_remote(spec) else "engine", error)


def _is_remote(spec: Spec) -> bool:
    return bool(spec.ssh) or support.of(spec).is_remote


def _approval(repo: Repo, spec: Spec) -> Finding:
    if waiting := approval.outstanding(repo, spec):
        message = approval.describe(repo, waiting)
        return Finding("approval", "error", message, "Run `spwn-env approve`.")
    return Finding("approval", "ok", "Nothing waits for it.")


def _hooks(repo: Repo | None) -> Iterator[Finding]:
    """Check that the hooks are installed, committed, and in the right order."""
    roots = [Path.home(), *([Path(repo.worktree)] if repo else [])]
    found = {
        event: [path for root in roots for path in _scripts(root, event) if _has(path, command)]
        for event, command in _COMMANDS.items()
    }
    others = [root / name for root in roots for name in _SETTINGS if _routes(root / name)]
    problems = list(_spwn_problems(repo, found, roots)) if any(found.values()) else []
    installed = [*found["session-created"], *others]
    yield from problems
    if not installed and not problems:
        remedy = "Run `spwn-env init`, and commit .spwn."
        yield Finding("hooks", "error" if repo else "warning", "None are installed.", remedy)
    elif not problems:
        yield Finding("hooks", "ok", f"Installed: {', '.join(map(str, installed))}")


def _spwn_problems(
    repo: Repo | None, found: dict[str, list[Path]], roots: list[Path]
) -> Iterator[Finding]:
    for project in dict.fromkeys([repo.worktree, repo.main]) if repo else ():
        if why := spwn.why_no_hook_fires(Path(project)):
            is_here = repo and project == repo.worktree  # the other may be no project of spwn's
            yield Finding("hooks", "error" if is_here else "warning", why.cause, why.remedy)
    for event, paths in found.items():
        if not paths:
            yield Finding("hooks", "error", f"There is no {event} hook.", "Run `spwn-env init`.")
        for path in paths:
            if path.is_relative_to(Path.home() / ".spwn"):
                yield from _order_problems(event, path)
            elif repo and not _is_committed(repo, path):
                message = f"{path} is not committed, so new sessions run on your machine."
                yield Finding("hooks", "error", message, "Commit it.")
    scripts = [path for root in roots for path in _scripts(root, "session-created")]
    if ours := found["session-created"]:
        for later in scripts[scripts.index(ours[-1]) + 1 :]:
            if _has(later, b"::spwn:set::") and _has(later, b"exec="):
                message = f"{later} runs after our hook, and reports a prefix of its own."
                yield Finding("hooks", "error", message, "Remove it.")


def _order_problems(event: str, path: Path) -> Iterator[Finding]:
    """Check a global hook's place beside spwn's scripts that make and remove the worktree."""
    scripts = _scripts(Path.home(), event)
    index = scripts.index(path)
    wrong_side = scripts[index + 1 :] if event == "session-created" else scripts[:index]
    for other in wrong_side:
        if other.name.endswith("-worktree.sh"):
            message = f"{path} runs in the wrong order with {other.name}."
            right = spwn.hook_paths(None)[event]
            yield Finding("hooks", "error", message, f"Move it to {right}.")


def _scripts(root: Path, event: str) -> list[Path]:
    folder = root / ".spwn" / "hooks"
    return [folder / f"{event}.sh", *sorted(folder.glob(f"{event}.d/*"))]


def _routes(settings: Path) -> bool:
    """Tell whether a settings file routes commands. A guard alone, as in Wave's, does not."""
    return _has(settings, b"spwn-env") and _has(settings, b"SessionStart")


def _has(path: Path, text: bytes) -> bool:
    with suppress(OSError):
        return text in path.read_bytes()
    return False


def _is_committed(repo: Repo, path: Path) -> bool:
    name = f"HEAD:{path.relative_to(repo.worktree)}"
    return not process.git("cat-file", "-e", name, cwd=repo.worktree).returncode


def _disk() -> Iterator[Finding]:
    state = files.state_dir()
    folder = next(path for path in (state, *state.parents) if path.exists())
    free = shutil.disk_usage(folder).free
    message = f"{output.size(free)} free at {folder}"
    if free < _LOW_DISK:
        yield Finding("disk", "warning", message, "Free some space; `spwn-env gc` may help.")
    else:
        yield Finding("disk", "ok", message)


def _sessions() -> Iterator[Finding]:
    statuses = status.all_statuses()
    counts = Counter(seen.status for seen in statuses)
    yield Finding("sessions", "ok", ", ".join(f"{n} {s}" for s, n in counts.items()) or "None.")
    for seen in statuses:
        yield from _trouble(seen)
    if lines := [
        f"{session.short_id} in {session.repo.worktree}"
        for session in (seen.session for seen in statuses if seen.has_record)
        if session.record.spec and not session.record.request.is_routed
        if permissions.could_sync(session.spec)
    ]:
        message = 'These use workspace = "bind", so they can run commands on this machine:'
        remedy = "`spwn-env up --rebuild` there moves one to `sync`, unless its config says `bind`."
        yield Finding("workspace", "warning", "\n  ".join([message, *lines]), remedy)
    if found := [each.what for each in _leftovers() if not each.is_cache]:
        yield Finding("leftovers", "warning", "\n".join(found), "Run `spwn-env gc`.")
    else:
        yield Finding("leftovers", "ok", "None.")


def _trouble(seen: status.SessionStatus) -> Iterator[Finding]:
    session = seen.session
    if seen.status == "unreachable":
        remedy = "It comes back when its engine or machine does."
        yield Finding("sessions", "warning", f"{session.short_id}: {seen.why}", remedy)
    elif "memory" in seen.why:
        yield Finding(
            "sessions", "warning", f"{session.short_id} {seen.why}", "Raise limits.memory."
        )
    if keys := status.outdated(seen):
        message = f"{session.short_id} is behind its config: {', '.join(keys)}."
        yield Finding("sessions", "warning", message, "Run `spwn-env apply`.")
    failures = dict(session.state.failures) if seen.has_record else {}
    if "service" in seen.why:
        remedy = "`spwn-env logs` shows why, and `spwn-env apply` starts it again."
        failures.setdefault("services", (f"It {seen.why}.", remedy))
    else:
        failures.pop("services", None)
    for name, (cause, remedy) in failures.items():
        is_guessed = seen.has_record and session.record.spec and session.spec.is_guessed(name)
        yield Finding(
            "sessions", "warning" if is_guessed else "error", f"{session.short_id}: {cause}", remedy
        )
    changes = session.alerts.read_text().splitlines() if session.alerts.exists() else []
    if changes:
        message = "\n  ".join([f"While {session.short_id} could write them:", *changes])
        remedy = f"If that was not you, undo it. Then delete {session.alerts}."
        yield Finding("guards", "warning", message, remedy)


@commands.add("gc", flag("--dry-run", help="only say what would be removed"))
def collect_garbage(args: Namespace) -> int:
    """Remove the sessions that have expired or lost their worktree, and the containers, images and
    caches that no session needs any more. Live sessions and unsynced work stay."""
    found = has_failed = False
    for what, remove, _ in _leftovers():
        found = True
        try:
            verb = "Would remove" if args.dry_run else "Kept" if remove() is False else "Removed"
            print(output.harmless(f"{verb} {what}"), flush=True)
        except SpwnEnvError as error:
            output.say(f"kept {what}\n{error}")
            has_failed = True
    if not found:
        print("Nothing to remove.")
    return int(has_failed)


def _leftovers() -> Iterator[Leftover]:
    """Yield what is ours and serves nobody. Lazily: removing a session frees its snapshot."""
    yield from _dead_sessions()
    yield from _old_agent_builds()
    spec = None
    with suppress(SpwnEnvError):  # with no session left, only a config can say where to look
        repo = find_repo(os.getcwd())
        found = config.load(repo, preview=True).spec
        spec = None if approval.pending(repo, found) else found
    yield from registry.leftovers(spec, lifecycle.down)


def _dead_sessions() -> Iterator[Leftover]:
    for session in all_sessions():
        with suppress(SpwnEnvError):  # a newer release's, or its engine cannot say
            if why := _why_dead(session):
                remove = leases.expire if why == "it has been idle" else _down_if_dead
                yield Leftover(f"session {session.short_id}: {why}", partial(remove, session))


def _old_agent_builds() -> Iterator[Leftover]:
    """Yield the builds that a newer one had replaced before the oldest session began."""
    began = min((session.record.created for session in loaded_sessions()), default=math.inf)
    for builds in programs.cached_builds():
        for old, new in pairwise(builds):
            if os.path.getmtime(new) < began:
                yield Leftover(
                    f"the old build {old}", partial(files.remove_tree, old), is_cache=True
                )


def _why_dead(session: Session) -> str | None:
    if session.open_panes() or _is_locked(session):
        return None
    if not status.load(session):
        return None if session.launcher.exists() else "it was never made"
    if not os.path.isdir(session.record.request.folder):
        return "its worktree is gone"
    return "it has been idle" if leases.expired(session) else None


def _down_if_dead(session: Session) -> bool:
    if not _why_dead(session):
        return False
    lifecycle.down(session)
    return True


def _is_locked(session: Session) -> bool:
    with suppress(BlockingIOError):
        if session.folder.is_dir():
            with files.locked(session.folder, wait=False):
                pass
        return False
    return True
