"""doctor's findings about the agents. One is "ok" only when it has started in an environment."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from spwn_env.cli import status
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import Finding, SpwnEnvError
from spwn_env.features.access.api_keys import Routes
from spwn_env.features.agents import Agent, agents_in_use, collecting, passed_variables, programs
from spwn_env.features.agents.feature import Agents
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import support
from spwn_env.util import output, process

_SECONDS_TO_MAKE, _SECONDS_TO_START = 600, 60


def diagnose(repo: Repo | None, spec: Spec | None, *, may_try: bool) -> Iterator[Finding]:
    agents = [a for a in agents_in_use() if programs.on_host(a) or collecting.is_used(a)]
    if not agents:
        remedy = "Install your agent on this machine, or in the image."
        yield Finding("agent", "warning", "No agent is on PATH.", remedy)
    elif repo and spec and may_try:
        yield from _try_all(agents, repo, spec)
    else:
        yield _not_tried(agents, "Run this in a repo, once the errors above are dealt with.")
    here = os.getcwd()
    yield from _set_up(agents, repo or Repo(here, here, here, here), spec or Spec())


def _set_up(agents: list[Agent], repo: Repo, spec: Spec) -> Iterator[Finding]:
    if not support.of(spec).has_own_home:
        return
    names = (*passed_variables(os.environ, spec), *spec.pass_env)
    values = {name: os.environ[name] for name in names if name in os.environ}
    rewrite = None
    if spec.access.api_keys == "proxy":
        routes = Routes(None, os.environ)
        values, rewrite = routes.variables(values), routes.rewrite
    for agent in agents:
        files = collecting.collect(
            agent, repo, spec, values, home="/home/user", work=repo.worktree, rewrite=rewrite
        )
        yield from (Finding("agent", "warning", *note) for note in dict.fromkeys(files.notes))
        if problem := collecting.login_problem(files, spec):
            yield Finding("login", "warning", *problem)
        else:
            yield Finding("login", "ok", f"{agent.title} has one that sessions can use.")


def _try_all(agents: list[Agent], repo: Repo, spec: Spec) -> Iterator[Finding]:
    try:
        with _environment(repo, spec) as session:
            if session is None:
                yield _not_tried(agents, "Start a session of this repo, and run this again.")
                return
            with ThreadPoolExecutor() as pool:
                yield from pool.map(partial(_try, session), agents)
            environment = Environment(session)
            has_had_setup = session.repo.main == repo.main or not spec.steps
            if environment.support.has_own_home and has_had_setup:
                for note in Agents(environment.provider).missing_programs():
                    yield Finding("agent", "warning", *note)
    except SpwnEnvError as error:
        yield _not_tried(agents, f"{error.cause}\n{error.remedy}")


def try_inside(session: Session, command: list[str]) -> tuple[bool, str]:
    """Run a command in the session. Return whether it succeeded, and the end of what it said."""
    with suppress(subprocess.TimeoutExpired):
        argv = [*launcher.prefix(session, tty=False), *command]
        done = process.run(argv, timeout=_SECONDS_TO_START)
        said = done.stderr if done.returncode else done.stdout or done.stderr
        return not done.returncode, output.harmless(said).strip()[-500:]
    return False, "It did not answer."


def _try(session: Session, agent: Agent) -> Finding:
    has_run, said = try_inside(session, [agent.name, "--version"])
    if has_run:
        return Finding("agent", "ok", f"{agent.name} starts inside: {said}")
    remedy = "Install it in the image, or run `spwn-env up --rebuild` to see why it is not there."
    return Finding("agent", "warning", f"{agent.name} does not start inside. {said}", remedy)


def _not_tried(agents: list[Agent], remedy: str) -> Finding:
    names = ", ".join(agent.name for agent in agents)
    return Finding("agent", "warning", f"Not tried in an environment: {names}.", remedy)


def running_session(repo: Repo, spec: Spec) -> Session | None:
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
    if running := running_session(repo, spec):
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
    lines = (f"{k} = {msgspec.json.encode(value).decode()}\n" for k, value in keys.items() if value)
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
