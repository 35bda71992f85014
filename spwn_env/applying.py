"""Brings a changed config to a working environment: live, or by swapping in a new one.

For a live change, the record takes the new Spec first, and lists the keys as `unapplied`, so that
any later command finishes the job. Tools and setup, which may fail, enter it once they have worked.

During a swap the record is the new environment's, and `replaced` holds the old one's. Whoever finds
it so calls `settle`, which finishes the swap if the new one `was_ready`, and otherwise undoes it.
"""

from contextlib import suppress
from copy import deepcopy

from msgspec.structs import replace

from spwn_env import changes, convergence, creation, steps
from spwn_env.changes import SETUP_INPUTS, Wanted
from spwn_env.entry import launcher, supervisor_client
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, Lost
from spwn_env.model.record import Record
from spwn_env.model.session import Session
from spwn_env.model.spec import CACHEABLE, EVERY_START, Spec

# These take a running environment. Other keys can wait until a stopped one starts.
NEED_RUNNING = {"packages", "setup", "setup.inputs", "tools"}
_OF_INSTALLS = ("detected", "has_guessed_tools", "packages", "tools")  # fields of a Spec
_PORT_VARIABLES = ("SPWN_ENV_PORT_", "SPWN_ENV_URL_")


def can_update(session: Session, wanted: Wanted) -> bool:
    """Tell whether the change can do without a new environment. Raise for a faulty config."""
    if wanted.moved or wanted.change.needing_new:
        return False
    environment = Environment(wanted.running)
    environment.check(is_new=False)
    if updating := environment.provider.updating:
        return updating.adapt(session.spec)
    return wanted.running.spec.limits == session.spec.limits


def update(session: Session, wanted: Record) -> None:
    """Record `wanted`, and run what it adds to setup. `converge` does the rest."""
    spec, old, record = wanted.spec, session.spec, session.record
    assert spec
    keys, before = changes.between(record, wanted).keys, replace(wanted)
    if sets_up := {"setup", "setup.inputs"}.intersection(keys) and _is_set_up(session):
        before.spec = spec = replace(spec, steps=old.steps, cache=old.cache)
        if SETUP_INPUTS in wanted.fingerprints:
            inputs = record.fingerprints.get(SETUP_INPUTS, "")
            before.fingerprints = wanted.fingerprints | {SETUP_INPUTS: inputs}
    if {"packages", "tools"}.intersection(keys):
        installed = {name: getattr(old, name) for name in _OF_INSTALLS}
        _record(session, replace(before, spec=replace(spec, **installed)))
        convergence.start(Environment(session))
        if root := Environment(session, spec).provider.root:
            root.install(spec.tools * ("tools" in keys), spec.packages * ("packages" in keys))
    _record(session, before)
    if sets_up:
        convergence.start(Environment(session))
        _run_changed_steps(session, wanted)


def update_permissions(session: Session, spec: Spec) -> None:
    """Take the grants and allowed names of `spec` now, whatever becomes of its other changes."""
    old = session.spec
    of_container = {key: getattr(old.access, key) for key in ("agent_secrets", "api_keys")}
    spec = replace(
        old,
        access=replace(spec.access, **of_container),
        allow=old.allow if None in (old.allow, spec.allow) else spec.allow,
        asks=tuple(dict.fromkeys([*old.asks, *spec.asks])),
    )
    if changes.between(session.record, wanted := replace(session.record, spec=spec)).keys:
        Environment(session, spec).check(is_new=False)
        _record(session, wanted)


def _record(session: Session, wanted: Record) -> None:
    record, had = session.record, session.spec
    if keys := changes.between(record, wanted).keys:
        launcher.hold_panes(session)
        record.unapplied = sorted({*record.unapplied, *keys})
        record.done = _still_done(record, wanted)
        record.state.stale_variables = sorted({*record.state.stale_variables, *_fixed(session)})
    if keys or (had, record.request, record.repo) != (wanted.spec, wanted.request, wanted.repo):
        record.adopt(wanted)
        session.save()
        supervisor_client.reload(session)  # a grant that was taken away ends here


def _fixed(session: Session) -> list[str]:
    """Name the config's variables that are part of the container, and so outlast their removal."""
    spec = session.spec
    of_ports = (name for name in session.state.env or () if name.startswith(_PORT_VARIABLES))
    return [*of_ports, *(spec.env if spec.entrypoints or not spec.override_command else ())]


def _is_set_up(session: Session) -> bool:
    pending = steps.pending(session).values()
    return all(step.is_guessed or step.phase in EVERY_START for step in pending)


def _still_done(record: Record, wanted: Record) -> list[str]:
    """Name the wanted steps that have run here, just as they are and with the same inputs."""
    assert record.spec and wanted.spec
    inputs = record.fingerprints.get(SETUP_INPUTS)
    again = () if wanted.fingerprints.get(SETUP_INPUTS, inputs) == inputs else CACHEABLE
    done = [step for name, step in record.spec.steps_of().items() if name in record.done]
    wanted_steps = wanted.spec.steps_of().items()
    return [name for name, step in wanted_steps if step in done and step.phase not in again]


def _run_changed_steps(session: Session, wanted: Record) -> None:
    environment, done = Environment(session, wanted.spec), _still_done(session.record, wanted)
    changed = {name: step for name, step in environment.spec.steps_of().items() if name not in done}
    steps.run(environment, changed, done)
    environment.after_steps()
    session.record.adopt(wanted)
    if cache := environment.setup_cache:
        session.record.fingerprints |= cache.fingerprints()  # `npm install` edits its inputs
    session.record.done = done
    session.save()


def swap(session: Session, wanted: Record) -> None:
    """Swap in an environment of `wanted`. The caller holds the panes, and settles a failure."""
    record = session.record
    with suppress(*FAILURES):  # its files stay in any case
        Environment(session).workspace.sync()
    record.replaced = deepcopy(record)
    record.adopt(wanted)
    record.stage, record.was_ready, record.done = "planned", False, []
    session.save()
    environment = Environment(session)
    assert environment.provider.replacing
    with environment.entry.paused(for_good=True):
        environment.provider.replacing.set_aside()
    creation.create(environment)
    convergence.run_pending_steps(environment)
    Environment(session.draft(record.replaced, is_set_aside=True)).save_home()
    convergence.note_ready(environment)
    settle(session)


def settle(session: Session) -> None:
    """Leave the session with one environment, to which `converge` gives ports and services."""
    record = session.record
    if not record.replaced:
        return
    environment = Environment(session)
    old = Environment(session.draft(record.replaced, is_set_aside=True))
    assert old.provider.replacing
    with environment.entry.paused(for_good=True):
        if record.was_ready:
            old.workspace.save_work("all")
            old.provider.replacing.remove()
            _install_again(environment)
            record.replaced, record.unapplied = None, ["ports"]
        else:
            old.provider.replacing.bring_back()
            session.home_archive.unlink(missing_ok=True)
            session.record = kept = record.replaced
            kept.state.bind.empty_folders = record.state.bind.empty_folders
            kept.unapplied = sorted({*kept.unapplied, "network.allow", "ports", "services"})
        session.save()


def _install_again(environment: Environment) -> None:
    """Put back the scripts that both had, and that went with the old one. Without them the new one
    would pass for lost."""
    provider = environment.provider
    with suppress(Lost):
        if provider.mounting and not provider.mounting.is_running():  # as after a reboot
            provider.start(environment.prepared_plan, restart=False)
        environment.install()
