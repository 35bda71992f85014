"""Setup and lifecycle commands. A step counts as done only once it has succeeded."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from spwn_env import scripts
from spwn_env.config import approval
from spwn_env.environment import Environment
from spwn_env.errors import SetupFailed, SpwnEnvError, Unreachable
from spwn_env.features import secrets, setup_git
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import CACHEABLE, EVERY_START, Command, Spec, Step
from spwn_env.providers.base import lost_outputs_mark
from spwn_env.util import files, output, process

_GUESSED = (
    "It was only a guess, so the session works without it, and `spwn-env apply` tries it again. "
    "To replace it, set `run` under [setup] in .spwn/env.toml."
)


def pending(session: Session) -> dict[str, Step]:
    done = set(session.record.done)
    if session.spec.cache and lost_outputs_mark(session).exists():
        done -= session.spec.steps_of(CACHEABLE).keys()
    tried = {*done, *session.state.failures}
    return {name: step for name, step in session.spec.steps_of().items() if name not in tried}


def run(
    environment: Environment,
    wanted: Mapping[str, Step],
    done: list[str],
    *,
    for_cache: bool = False,
) -> None:
    """Run steps inside, and add each that succeeds to `done`. Unless this raises, the caller
    then calls `Environment.after_steps`."""
    try:
        for name, step in wanted.items():
            if _attempt(environment, name, step, for_cache):
                done.append(name)
            environment.session.save()
    except Unreachable:
        raise
    except BaseException:
        with suppress(SpwnEnvError):  # the step's own failure says more
            environment.after_steps()
        environment.session.save()
        raise


def _attempt(environment: Environment, name: str, step: Step, for_cache: bool) -> bool:
    """Run a step inside. If its failure need not block commands, note that and return False."""
    provider = environment.provider
    forks_skip_it = not (for_cache or step.phase in EVERY_START) and provider.snapshots
    if notes_git := forks_skip_it and environment.workspace.has_own_git:
        setup_git.run(provider, "watch")
    try:
        run_inside(environment, step, with_agents=not for_cache)
    except SetupFailed as failure:
        if not (step.is_guessed or step.phase in EVERY_START):
            raise
        environment.session.note_failure(name, failure)
        return False
    if notes_git:
        setup_git.run(provider, "save")
    return True


def forget_failures(session: Session) -> None:
    """Have what failed tried again, but for guessed steps: no command should wait for those."""
    failures = session.state.failures
    session.state.failures = {k: v for k, v in failures.items() if session.spec.is_guessed(k)}


def run_on_host(session: Session, spec: Spec, repo: Repo) -> None:
    """Run initializeCommand, unless the session has edited its scripts since they were approved."""
    first = tuple(spec.steps_of(["initialize"]).values())
    approval.require(repo, Spec(steps=first), None)
    for step in first:
        _run(session, step, step.commands, dict(os.environ), step.cwd or repo.worktree)


def run_inside(environment: Environment, step: Step, *, with_agents: bool) -> None:
    """Run a step through a launcher that panes cannot use yet."""
    session = environment.session
    files.write_atomically(session.step_launcher, environment.entry.launcher())
    # Panes work at the worktree's own path, and Poetry, for one, files its work by the path.
    roots = session.repo.worktree, session.spec.workspace_folder
    cwd = session.paths.path_of(step.cwd or "", *roots)
    enter = ("/bin/sh", str(session.step_launcher), "--pipe", "--cwd", cwd, "--")
    values = scripts.exports(secrets.resolve(session, agents=with_agents))
    env = {**os.environ, "SPWN_ENV_STEP": "1", secrets.VARIABLE: values}
    commands = [(*enter, *command) for command in step.commands]
    if step.phase == "post_attach":
        commands = [(*enter, *_in_background(command)) for command in step.commands]
    _run(session, step, commands, env, "/", environment.provider.setup.ping)


def _in_background(command: Command) -> Command:
    return ("/bin/sh", "-c", '"$@" </dev/null >>/tmp/spwn-env-attach.log 2>&1 &', "sh", *command)


def _run(
    session: Session,
    step: Step,
    commands: Sequence[Command],
    env: dict[str, str],
    cwd: str,
    ping: Callable[[], None] | None = None,
) -> None:
    output.say(f"running {step.name}")
    started = time.monotonic()

    show = output.write if output.verbose or os.isatty(2) else None

    def run_one(command: Command) -> process.Outcome:
        return process.stream(
            command, session.log, on_line=show, on_silence=ping, env=env, cwd=Path(cwd)
        )

    if len(commands) == 1:
        outcomes = [run_one(commands[0])]
    else:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(commands) or 1) as pool:
            outcomes = list(pool.map(run_one, commands))
    for code, tail in outcomes:
        if code:
            how = f"exit code {code}" if code > 0 else f"signal {-code}"
            retry = "`apply`" if step.phase in EVERY_START else "`apply` or pane"
            remedy = f"Fix {step.name}; the next {retry} tries it again."
            raise (SpwnEnvError if step.phase == "initialize" else SetupFailed)(
                f"{step.name} failed with {how}." + (f" Its output ends:\n{tail}" if tail else ""),
                f"{_GUESSED if step.is_guessed else remedy} `spwn-env logs` has all of its output.",
            )
    output.trace(step.name, time.monotonic() - started)
