"""Setup and lifecycle commands. A step counts as done only once it has succeeded."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from spwn_env import scripts
from spwn_env.errors import SetupFailed, SpwnEnvError
from spwn_env.features import secrets
from spwn_env.model.session import Session
from spwn_env.model.spec import Command, Phase, Spec, Step
from spwn_env.providers import Provider
from spwn_env.util import files, output, process

CACHEABLE: tuple[Phase, ...] = ("on_create", "update_content")
EVERY_START: tuple[Phase, ...] = ("post_start", "post_attach")


def named(spec: Spec, phases: Sequence[Phase] = get_args(Phase)[1:]) -> dict[str, Step]:
    """The steps of these phases in their order, by the name under which they are marked done."""
    return {
        f"{index}:{step.name}": step
        for phase in phases
        for index, step in enumerate(spec.steps)
        if step.phase == phase
    }


def is_cached(spec: Spec) -> bool:
    return bool(spec.provider == "docker" and spec.cache and named(spec, CACHEABLE))


def pending(session: Session) -> dict[str, Step]:
    tried = {*session.record.done, *failures(session)}
    return {name: step for name, step in named(session.spec).items() if name not in tried}


def failures(session: Session) -> dict[str, list[str]]:
    """The cause and the remedy of what failed since the last start: "setup", "services", or a
    step of every start. Only the first keeps commands out."""
    found: dict[str, list[str]] = session.record.place.get("failures", {})
    return found


def note_failure(session: Session, name: str, error: SpwnEnvError) -> None:
    session.record.place["failures"] = failures(session) | {name: [error.cause, error.remedy]}


def run_on_host(session: Session, spec: Spec, worktree: str) -> None:
    for step in named(spec, ["initialize"]).values():
        _run(session, step, step.commands, dict(os.environ), step.cwd or worktree)


def run_inside(provider: Provider, step: Step, *, values: str, cwd: str | None = None) -> None:
    """Run a step through a launcher that panes cannot use yet. `values` is from host_values."""
    session = provider.session
    script = session.folder / "enter-step"
    files.write_atomically(script, provider.launcher())
    enter = ("/bin/sh", str(script), "--pipe", "--cwd", cwd or step.cwd or "", "--")
    env = {**os.environ, "SPWN_ENV_STEP": "1", secrets.VARIABLE: values}
    commands = [(*enter, *command) for command in step.commands]
    if step.phase == "post_attach":
        commands = [(*enter, *_in_background(command)) for command in step.commands]
    _run(session, step, commands, env, "/", provider.ping)


def values_for(session: Session, *, agents: bool = True) -> str:
    container = session.record.place.get("container_env")
    return scripts.exports(secrets.resolve(session, container, agents=agents))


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
            retry = "`up`" if step.phase in EVERY_START else "`up` or pane"
            raise (SpwnEnvError if step.phase == "initialize" else SetupFailed)(
                f"{step.name} failed with {how}." + (f" Its output ends:\n{tail}" if tail else ""),
                f"Fix {step.name}; the next {retry} tries it again. "
                "`spwn-env logs` has all of its output.",
            )
    output.trace(step.name, time.monotonic() - started)
