"""Up, apply, revive and down: each takes the session's lock, and decides what has to happen."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import structs

from spwn_env import applying, changes, convergence, creation, steps
from spwn_env.changes import Ask, Wanted
from spwn_env.config import approval, registries, secret_store
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, SetupFailed, SpwnEnvError, Unreachable, UsageError
from spwn_env.features import secrets
from spwn_env.model.record import Parent, Record, Request, State
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.providers import registry, support
from spwn_env.providers.base import Keep
from spwn_env.util import files, output

_REPLACED = "{why}, so it has a new environment"
_LEFT_ALONE = (
    "{why}, which takes a new environment. It has an open pane, so it was left alone. "
    "Close that, or run `spwn-env apply` at a terminal"
)
_STILL_WORKING = (
    "The session goes on as it was set up before. Fix that, then run `spwn-env apply`. "
    "`spwn-env logs` has all of its output."
)


def reserve(session: Session, request: Request) -> None:
    """Make the prefix work without making the environment: its first command will."""
    if not (session.launcher.exists() and session.load()):
        with files.locked(session.folder):
            _open(session, request)


def up(
    session: Session,
    request: Request,
    *,
    rebuild: bool = False,
    ask: Ask | None = None,
    consent: Ask | None = None,
    strict: bool = True,
    parent: Parent | None = None,
) -> None:
    """Make the environment match its config. Without `strict`, a failure that blocks no command,
    such as a service's, is only a warning. `ask` gets approval, and `consent` ends panes."""
    with _locked(session):
        if rebuild:  # the way to take a token back
            secrets.take_back(session)
            session.registry_variables.unlink(missing_ok=True)
            session.home_archive.unlink(missing_ok=True)
        _open(session, request)
        registries.remember(session)
        if parent:
            _note_parent(session, request, parent)
        session.state.failures.clear()  # each is tried again
        if rebuild:
            session.state.lost = ""
        if outcome := _up(session, request, ask, consent, rebuild=rebuild):
            output.say(f"{session.short_id}: {outcome}")
        _report_failures(session, strict=strict)


def apply(session: Session, ask: Ask | None, consent: Ask | None) -> str:
    """Do as `up` for a session that has an environment, and say what came of it."""
    with _locked(session):
        if not (_load(session) and session.record.spec):
            return "it has no environment yet, and its first command reads the config"
        registries.remember(session)
        session.state.failures.clear()
        outcome = _up(session, session.record.request, ask, consent, wakes=False)
        _report_failures(session, strict=True)
        return outcome or "up to date"


def revive(session: Session, ask: Ask | None = None) -> None:
    """Bring the environment back from its recorded config, which the session cannot have edited."""
    with _locked(session):
        if not _load(session):
            raise SpwnEnvError(
                f"Session {session.short_id} has no record: it was removed, or damaged.",
                "Run its session-created hook again, or `spwn-env up` in its worktree.",
            )
        record = session.record
        # A changed config would end the pane in which somebody is repairing the setup.
        if record.was_ready or (record.stage == "created" and session.open_panes()):
            _converge_as_recorded(session, ask)
        else:
            _up(session, record.request, ask)
        _report_failures(session, strict=False)


def stop(session: Session, *, if_idle: bool = False) -> None:
    """The launcher stays, and revives it like any other that has stopped."""
    with _locked(session):
        if not (_load(session) and session.record.spec):
            raise UsageError(f"{session.short_id} has no environment.", "`spwn-env ls` lists them.")
        if not if_idle or session.is_idle():
            Environment(session).stop(if_idle=if_idle)


def down(session: Session) -> bool:
    """Remove the environment, then our files. False when there was nothing to remove."""
    with _locked(session):
        known = _load(session)
        if known and session.record.spec:
            Environment(session).destroy("nothing")
        secret_store.forget(session)
        session.launcher.unlink(missing_ok=True)
        files.remove_tree(session.folder)
    return known


@contextmanager
def _locked(session: Session) -> Iterator[None]:
    """The lock, without the folder that taking it makes for a session that is not there."""
    waiting = f"waiting for another spwn-env that is at work on {session.short_id}"
    with files.locked(session.folder, on_wait=lambda: output.say(waiting)):
        try:
            yield
        finally:
            with suppress(OSError):
                session.folder.rmdir()


def _open(session: Session, request: Request) -> None:
    if is_new := not _load(session, search=session.launcher.exists()):
        session.record = Record(id=session.id, request=request, created=time.time())
        session.save()
    if is_new or not session.launcher.exists():
        launcher.hold_panes(session)
    secrets.remember(session, session.record.spec)


def _note_parent(session: Session, request: Request, parent: Parent) -> None:
    """Only a session that has never had an environment becomes a fork: it has no data to lose."""
    record, source = session.record, Session.named(parent.id)
    if record.forked_from == parent.id or (record.spec and parent.how == "found"):
        return
    if record.spec:
        raise UsageError(
            f"Session {session.short_id} has an environment already, which a copy would replace.",
            "Choose another --id, or run `spwn-env down` on that session first.",
        )
    if not (source.load() and source.record.spec):
        raise UsageError(f"No session matches {source.short_id}.", "`spwn-env ls` lists them.")
    if source.repo.common_dir != find_repo(request.folder).common_dir:
        raise UsageError(
            f"Session {source.short_id} belongs to another repository, {source.repo.main}.",
            "Run this in a worktree of that one.",
        )
    record.forked_from, record.fork = parent
    session.save()


def _up(
    session: Session,
    request: Request,
    ask: Ask | None,
    consent: Ask | None = None,
    *,
    rebuild: bool = False,
    wakes: bool = True,
) -> str:
    """Return what has changed, if anything. Without `wakes`, a stopped session stays so unless the
    change has to be tried."""
    request = _completed(session, request)
    repo = find_repo(request.folder, request.project)
    _refuse_another_worktree(session, repo)
    wanted = changes.resolve(session, request, repo, ask, rebuild=rebuild)
    is_new = wanted.starts_anew or (wanted.why and _report_if_lost(session))
    is_asleep = not (wakes or is_new) and _is_stopped(session)
    if is_new:
        outcome = _start_anew(session, wanted, rebuild=rebuild)
    elif wanted.why and not applying.can_update(session, wanted):
        outcome = _replace_if_agreed(session, wanted, ask, consent, is_asleep)
    else:
        outcome = _update(session, wanted, is_asleep)
        if is_asleep and applying.NEED_RUNNING.isdisjoint(wanted.change.keys):
            return outcome and f"{wanted.why}; it is stopped, and its next start applies that"
    if (how := session.record.fork) == "asked" or (how and session.spec.fork):
        _revive_if_lost(Session.named(session.record.forked_from or ""))
    convergence.converge(Environment(session), initialized=wanted.is_initialized)
    return outcome


def _completed(session: Session, request: Request) -> Request:
    """Add what the first request said. Until there is a Spec, record the result for a retry."""
    record = session.record
    request = structs.replace(request, base=request.base or record.request.base)
    if request.folder == record.request.folder:  # an `up` that is typed by hand names no project
        request = structs.replace(request, project=request.project or record.request.project)
    if record.spec is None:
        record.state = State()
        if record.request != request:
            record.request = request
            session.save()
    return request


def _report_if_lost(session: Session) -> bool:
    environment = Environment(session)
    if is_lost := environment.inspect().status == "missing":
        convergence.report_loss(environment)
    return is_lost


def _start_anew(session: Session, wanted: Wanted, *, rebuild: bool) -> str:
    record = session.record
    if wanted.why and record.spec and (wanted.moved or record.stage != "planned"):
        _discard(session, wanted.why, _check(session, wanted, rebuild=rebuild))
    _adopt(session, wanted)
    return wanted.why and _REPLACED.format(why=wanted.why)


def _update(session: Session, wanted: Wanted, is_asleep: bool) -> str:
    services = ", ".join(changes.restarted_services(session.record, wanted.running.record))
    with _going_on_after_failure(session, wanted, is_asleep):
        applying.update(session, wanted.running.record)
    return wanted.why and f"{wanted.why}; {f'only {services}' if services else 'nothing'} restarted"


def _replace_if_agreed(
    session: Session, wanted: Wanted, ask: Ask | None, consent: Ask | None, is_asleep: bool
) -> str:
    applying.update_permissions(session, wanted.new.spec)
    if _may_end_panes(session, wanted.why, consent):
        with _going_on_after_failure(session, wanted, is_asleep):
            _replace(session, wanted, ask)
        return _REPLACED.format(why=wanted.why)
    rest = changes.between(session.record, wanted.running.record).why
    taken = "" if rest == wanted.change.why else ". Its grants and allowed names are up to date"
    return _LEFT_ALONE.format(why=wanted.moved or rest) + taken


def _converge_as_recorded(session: Session, ask: Ask | None) -> None:
    find_repo(session.repo.worktree)  # refuses one that is gone
    approval.require(session.repo, session.spec, ask)
    convergence.converge(Environment(session))


def _is_stopped(session: Session) -> bool:
    mounting = registry.provider_of(session).mounting
    return bool(mounting and not mounting.is_running())


@contextmanager
def _going_on_after_failure(session: Session, wanted: Wanted, was_asleep: bool) -> Iterator[None]:
    """If a change fails, leave the session working with what it has taken, and say what that is."""
    try:
        yield
    except Unreachable:
        raise
    except (*FAILURES, KeyboardInterrupt) as error:
        applying.settle(session)
        record, keys = session.record, wanted.change.keys
        with suppress(*FAILURES):  # the first failure says more
            if record.was_ready and not (was_asleep and _is_stopped(session)):
                _converge_as_recorded(session, None)
        left = {*record.unapplied, *record.state.failures}
        left.update(changes.between(record, wanted.running.record).keys)
        if rest := ", ".join(key for key in keys if key in left):
            taken = ", ".join(key for key in keys if key not in left)
            output.say(f"{session.short_id}: applied: {taken or 'nothing'}; not applied: {rest}")
        if isinstance(error, SetupFailed):
            raise SetupFailed(error.cause, _STILL_WORKING) from None
        raise


def _may_end_panes(session: Session, why: str, consent: Ask | None) -> bool:
    panes = session.open_panes()
    question = (
        f"Session {session.short_id} needs a new environment: {why}.\n"
        f"End its {'open pane' if panes == 1 else f'{panes} open panes'}?"
    )
    return not panes or bool(consent and consent(question))


def _replace(session: Session, wanted: Wanted, ask: Ask | None) -> None:
    """Give a working session a new environment, once that is known to work."""
    record, new, old = session.record, wanted.new, Environment(session)
    record.state.lost = ""
    if record.was_ready:  # or a pane that opens during the checks would be ended unasked
        launcher.hold_panes(session)
    keep = _check(session, wanted)
    if old.provider.replacing and record.was_ready and keep == "all":
        output.say(f"making a new environment beside the old one: {wanted.why}")
        if not wanted.is_initialized:
            steps.run_on_host(session, new.spec, new.repo)
        applying.swap(session, new.record)
        return
    is_here = record.repo == new.repo  # else the old one's worktree is gone
    if record.was_ready and is_here and new.spec.steps and support.of(new.spec).has_container:
        _try_setup(session, new.record.request, ask)
    if record.was_ready and is_here and old.provider.home:
        convergence.start(old)
        old.workspace.pack_ignored_files()
    if record.was_ready or not session.home_archive.exists():  # else it never got that one
        old.save_home()
    record.was_ready = False  # so that whichever environment comes next gets it
    _discard(session, wanted.why, keep)
    _adopt(session, wanted)


def _try_setup(session: Session, request: Request, ask: Ask | None) -> None:
    """Try a config in a session of its own, where two environments cannot be one session's."""
    trial = _trial_of(session)
    output.say("trying the new config first")
    try:
        secret_store.keep(trial, secret_store.recall(session))
        up(trial, request, ask=ask, strict=False)
    finally:
        with suppress(FileNotFoundError):
            trial.log.replace(session.log)
        down(trial)


def _trial_of(session: Session) -> Session:
    return Session.named(f"trial-{session.name[-8:]}")


def _discard(session: Session, why: str, keep: Keep) -> None:
    output.say(f"making a new environment: {why}")
    creation.discard(Environment(session), keep)


def _adopt(session: Session, wanted: Wanted) -> None:
    record, new = session.record, wanted.new.record
    if record.spec is None or wanted.moved:
        session.record = new
    else:
        record.was_ready &= not changes.between(record, new).keys
        record.adopt(new)
    session.save()


def _check(session: Session, wanted: Wanted, *, rebuild: bool = False) -> Keep:
    """Raise if a new environment would be refused. Return what it keeps of the old one."""
    Environment(wanted.new).check()
    if not wanted.moved:
        return "all"
    if changes.location(session.spec) == changes.location(wanted.new.spec):
        return "volumes"
    control = registry.provider_of(session).control
    if not rebuild and control and (volumes := control.volumes()):
        raise UsageError(
            f"The new provider cannot take over this session's data ({', '.join(volumes)}).",
            "Change the config back, or run `spwn-env up --rebuild`, which deletes that data.",
        )
    return "nothing"


def _revive_if_lost(parent: Session) -> None:
    """Give a fork's parent a container again, through which its volumes can be copied."""
    with suppress(SpwnEnvError):  # the fork says what it could not copy
        if not (parent.load() and parent.record.was_ready):
            return
        if parent.record.stage != "created" or Environment(parent).inspect().status == "missing":
            revive(parent)
            output.warn(
                f"{parent.short_id} had lost its container, so this fork gets its ignored files "
                "and data, but not what was installed there after setup."
            )


def _report_failures(session: Session, *, strict: bool) -> None:
    failures = {name: SetupFailed(*each) for name, each in session.state.failures.items()}
    errors = [name for name in failures if strict and not session.spec.is_guessed(name)]
    for name in (name for name in failures if name not in errors[-1:]):
        output.warn(str(failures[name]))
    if errors:
        raise failures[errors[-1]]


def _refuse_another_worktree(session: Session, repo: Repo) -> None:
    held = session.repo.worktree if session.record.spec else repo.worktree
    if held != repo.worktree and os.path.isdir(held):
        raise UsageError(
            f"Session {session.short_id} belongs to another worktree, {held}.",
            "Choose another --id, or run `spwn-env down` on that session first.",
        )


def _load(session: Session, *, search: bool = True) -> bool:
    """Read the record, and finish or undo a change of environment that was killed. If the record
    is lost, `search` asks the providers for a copy."""
    if not session.load():
        if not (search and registry.recover(session)):
            return False
        session.is_damaged = True
    if session.is_damaged:
        output.say(f"recovered the record of {session.short_id}")
        session.save()
    if (trial := _trial_of(session)).folder.exists():
        down(trial)
    applying.settle(session)
    return True
