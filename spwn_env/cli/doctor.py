"""The `doctor` command. An agent or a tool is "ok" only when it has run in an environment."""

import os
import shutil
import subprocess
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from spwn_env import config
from spwn_env.cli import cleanup, common, status
from spwn_env.cli.commands import Group, flag
from spwn_env.config import approval, permissions
from spwn_env.config.detect import detect
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import Finding, SpwnEnvError, failed
from spwn_env.features.access.api_keys import Routes
from spwn_env.features.agents import Agent, agents_in_use, collecting, passed_variables, programs
from spwn_env.features.agents.feature import Agents
from spwn_env.integrations import spwn
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import registry, support
from spwn_env.util import files, output, process, toml

commands = Group()

_HOOK_COMMANDS = {"session-created": b"spwn-env up", "session-deleted": b"spwn-env down"}
_SETTINGS = (".claude/settings.json", ".wave/settings.json")
_LOW_DISK = 2 * 10**9
_SECONDS_TO_MAKE, _SECONDS_TO_START = 600, 60
# Where it is not `NAME --version`.
_VERSION_COMMANDS = {
    "go": "go version",
    "rust": "cargo --version",
    "python": "python3 --version",
    "java": "java -version",
    "maven": "mvn --version",
    "erlang": "erl -version",
}
# A tool that mise installed may have no program of its name, as ripgrep has not.
_BY_MISE = """tool=$1; shift
export MISE_OFFLINE=1
mise where "$tool" >/dev/null || exit
first=$(find -L $(mise bin-paths "$tool") -maxdepth 1 -type f -perm -100 | head -n 1)
command -v "$1" >/dev/null || set -- "$first" --version
exec "$@"
"""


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
    yield from _agents(repo, spec, may_try=works)
    if repo and spec and works:
        yield from _tools(repo, spec)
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
        for event, command in _HOOK_COMMANDS.items()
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
    if found := [each.what for each in cleanup.leftovers() if not each.is_cache]:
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


def _agents(repo: Repo | None, spec: Spec | None, *, may_try: bool) -> Iterator[Finding]:
    agents = [a for a in agents_in_use() if programs.on_host(a) or collecting.is_used(a)]
    if not agents:
        remedy = "Install your agent on this machine, or in the image."
        yield Finding("agent", "warning", "No agent is on PATH.", remedy)
    elif repo and spec and may_try:
        yield from _try_agents(agents, repo, spec)
    else:
        yield _not_tried(agents, "Run this in a repo, once the errors above are dealt with.")
    here = os.getcwd()
    yield from _logins_and_settings(agents, repo or Repo(here, here, here, here), spec or Spec())


def _logins_and_settings(agents: list[Agent], repo: Repo, spec: Spec) -> Iterator[Finding]:
    if not support.of(spec).has_own_home:
        return
    names = (*passed_variables(os.environ, spec), *spec.pass_env)
    values = {name: os.environ[name] for name in names if name in os.environ}
    rewrite = None
    if spec.access.api_keys == "proxy":
        routes = Routes(None, os.environ)
        values, rewrite = routes.variables(values), routes.rewrite
    for agent in agents:
        found = collecting.collect(
            agent, repo, spec, values, home="/home/user", work=repo.worktree, rewrite=rewrite
        )
        yield from (Finding("agent", "warning", *note) for note in dict.fromkeys(found.notes))
        if problem := collecting.login_problem(found, spec):
            yield Finding("login", "warning", *problem)
        else:
            yield Finding("login", "ok", f"{agent.title} has one that sessions can use.")


def _try_agents(agents: list[Agent], repo: Repo, spec: Spec) -> Iterator[Finding]:
    try:
        with _environment(repo, spec) as session:
            if session is None:
                yield _not_tried(agents, "Start a session of this repo, and run this again.")
                return
            with ThreadPoolExecutor() as pool:
                yield from pool.map(partial(_try_agent, session), agents)
            environment = Environment(session)
            has_had_setup = session.repo.main == repo.main or not spec.steps
            if environment.support.has_own_home and has_had_setup:
                for note in Agents(environment.provider).missing_programs():
                    yield Finding("agent", "warning", *note)
    except SpwnEnvError as error:
        yield _not_tried(agents, str(error))


def _try_inside(session: Session, command: list[str]) -> tuple[bool, str]:
    """Run a command in the session. Return whether it succeeded, and the end of what it said."""
    with suppress(subprocess.TimeoutExpired):
        argv = [*launcher.prefix(session, tty=False), *command]
        done = process.run(argv, timeout=_SECONDS_TO_START)
        said = done.stderr if done.returncode else done.stdout or done.stderr
        return not done.returncode, output.harmless(said).strip()[-500:]
    return False, "It did not answer."


def _try_agent(session: Session, agent: Agent) -> Finding:
    has_run, said = _try_inside(session, [agent.name, "--version"])
    if has_run:
        return Finding("agent", "ok", f"{agent.name} starts inside: {said}")
    remedy = "Install it in the image, or run `spwn-env up --rebuild` to see why it is not there."
    return Finding("agent", "warning", f"{agent.name} does not start inside. {said}", remedy)


def _not_tried(agents: list[Agent], remedy: str) -> Finding:
    names = ", ".join(agent.name for agent in agents)
    return Finding("agent", "warning", f"Not tried in an environment: {names}.", remedy)


def _running_session(repo: Repo, spec: Spec) -> Session | None:
    """Find a session of the repo that runs with this provider and image: the newest, unless this
    worktree has its own."""
    alike = [
        session
        for session in (seen.session for seen in status.all_statuses() if seen.status == "running")
        if session.repo.main == repo.main and "setup" not in session.state.failures
        if (session.spec.provider, session.spec.image) == (spec.provider, spec.image)
    ]
    return max(alike, key=lambda each: (each.repo == repo, each.record.created), default=None)


@contextmanager
def _environment(repo: Repo, spec: Spec) -> Iterator[Session | None]:
    """Find a running session of the repo, or else make a temporary one if that takes no build."""
    if running := _running_session(repo, spec):
        yield running
        return
    is_plain = spec.provider == "docker" and spec.image and not (spec.features or spec.ssh)
    if not (is_plain or spec.provider == "local"):
        yield None
        return
    session = Session.named(f"doctor-{os.urandom(4).hex()}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            _make(session, Path(folder), spec)
            yield session
        finally:
            process.run([*process.own_command(), "down", session.id], timeout=_SECONDS_TO_START)


def _make(session: Session, folder: Path, spec: Spec) -> None:
    """Make the session in an empty repo, so that none of the user's setup or services run."""
    keys = {"provider": spec.provider, "local.sandbox": spec.sandbox}
    if spec.provider == "docker":
        keys = {"provider": "docker", "image": spec.image or ""}
        keys |= {"user": spec.user or "", "platform": spec.platform or ""}
    lines = (f"{k} = {toml.inline(value)}\n" for k, value in keys.items() if value)
    (folder / ".spwn").mkdir()
    (folder / ".spwn/env.toml").write_text("".join(lines))
    git, cli = process.require("git", "Install git."), process.own_command()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SPWN_", "GIT_"))}
    for argv in [git, "init"], [*cli, "approve", "--yes"], [*cli, "up", "--id", session.id]:
        try:
            done = process.run(argv, cwd=str(folder), env=env, timeout=_SECONDS_TO_MAKE)
        except subprocess.TimeoutExpired:
            raise SpwnEnvError("Making one took too long.", "Start a session first.") from None
        if done.returncode:
            raise SpwnEnvError(output.harmless(done.stderr).strip()[-500:], "Fix that first.")
    session.load()


def _tools(repo: Repo, spec: Spec) -> Iterator[Finding]:
    tools = spec.tools
    if not tools or "tools" in support.of(spec).ignored:  # the image or the machine must have them
        found = detect(repo.worktree).tools.items()
        needed = (name for name, file in found if name != "uv@latest" or file.endswith("uv.lock"))
        tools = tuple(dict.fromkeys(name.rpartition("@")[0] for name in needed))
    if tools and (session := _running_session(repo, spec)):
        with ThreadPoolExecutor(4) as pool:
            yield from pool.map(partial(_try_tool, session), tools)
    elif tools:
        remedy = "Start a session of this repo, and run this again."
        yield Finding("tools", "warning", f"Not tried in a session: {', '.join(tools)}.", remedy)


def _try_tool(session: Session, tool: str) -> Finding:
    name = tool.rpartition("@")[0] or tool
    command = _VERSION_COMMANDS.get(name, "").split() or [name, "--version"]
    if tool in session.spec.tools and "tools" not in support.of(session.spec).ignored:
        command = ["/bin/sh", "-c", _BY_MISE, "sh", tool, *command]
    has_run, said = _try_inside(session, command)
    if has_run:
        return Finding("tools", "ok", f"{tool} runs inside: {said}".splitlines()[0])
    remedy = "Check `tools` in .spwn/env.toml, then run `spwn-env up --rebuild` in the session."
    return Finding("tools", "warning", f"{tool} does not run inside. {said}", remedy)
