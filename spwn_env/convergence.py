"""Brings an environment into the state that its record describes, from any state.

The launcher is the `pending` one whenever the environment is not wholly ready, so a pane that
opens then, or after a kill, waits for the session's lock and finishes the job.
"""

import time

from spwn_env import creation, steps
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import Lost, SetupFailed, SpwnEnvError, Unreachable
from spwn_env.model.spec import EVERY_START
from spwn_env.providers.base import Observation
from spwn_env.util import files, output


def converge(environment: Environment, *, initialized: bool = False) -> None:
    session = environment.session
    try:
        start(environment, initialized=initialized)
        run_pending_steps(environment)
    except SetupFailed as failure:
        session.note_failure("setup", failure)
        session.save()
        files.write_atomically(session.step_launcher, environment.entry.launcher())
        environment.after_setup()
        session.write_launcher(launcher.script(session, "host/unfinished.sh"))
        raise
    note_ready(environment)
    environment.after_setup()
    session.write_launcher(environment.entry.launcher())


def start(environment: Environment, *, initialized: bool = False) -> None:
    """Have the environment run with the recorded config, whether or not it is set up."""
    session, record = environment.session, environment.session.record
    seen = environment.inspect() if record.stage == "created" else Observation("missing")
    if seen.status == "running":
        seen = environment.refresh()
    status, why, needs_restart = seen
    if status == "unreachable":
        raise Unreachable(f"The environment {why or 'does not answer'}.", "Try again when it does.")
    if status != "running" and not initialized:
        steps.run_on_host(session, session.spec, session.repo)

    if status == "stopped":
        output.say(f"starting the environment again: it {why or 'was stopped'}")
        try:
            _start(environment, needs_restart)
        except Lost as error:
            status, why = "missing", f"would not start ({error.cause})"
    if status == "missing":
        if record.stage == "created":
            output.say(f"making a new environment: the last one {why or 'was lost'}")
            report_loss(environment)
        creation.create(environment)
    elif record.unapplied:
        environment.update()
        start(environment, initialized=True)  # only now can it tell what else needs repair


def note_ready(environment: Environment) -> None:
    """Note that setup has worked. Only then does an old home folder come in: it would be in the
    way of a setup that expects none."""
    session, record = environment.session, environment.session.record
    if not record.was_ready and session.home_archive.exists() and environment.provider.home:
        environment.provider.home.restore()
    if record.state.failures.pop("setup", None) or not record.was_ready:
        record.was_ready = True
        session.save()
    session.home_archive.unlink(missing_ok=True)


def report_loss(environment: Environment) -> None:
    """Tell the user what went with a lost environment, and keep that for the agent's briefing."""
    gone = []
    if environment.support.has_container:
        gone += ["the home folder", "/tmp", "whatever was installed after setup"]
    gone += environment.workspace.losses()
    if gone:
        text = f"Gone with it are its running programs, {', '.join(gone[:-1])} and {gone[-1]}."
        environment.session.state.lost = f"It was lost on {time.strftime('%F at %R')}. {text}"
        output.warn(text)


def _start(environment: Environment, restart: bool) -> None:
    session = environment.session
    launcher.hold_panes(session)
    every_start = session.spec.steps_of(EVERY_START)
    session.record.done = [name for name in session.record.done if name not in every_start]
    steps.forget_failures(session)
    session.save()
    environment.start(restart=restart)


def run_pending_steps(environment: Environment) -> None:
    session = environment.session
    if not (pending := steps.pending(session)):
        return
    launcher.hold_panes(session)
    steps.run(environment, pending, session.record.done)
    try:
        environment.after_steps()
    except Unreachable:
        raise
    except SpwnEnvError as error:
        # As the last step's failure, this blocks no command, and the next `up` comes here again.
        last = [*pending][-1]
        session.record.done = [name for name in session.record.done if name != last]
        cause = f"Setup ran, but the environment could not be made ready after it. {error.cause}"
        session.state.failures.setdefault(last, (cause, "Fix that, then run `spwn-env apply`."))
    session.save()
