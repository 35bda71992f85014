"""Up, revive and down: the only code that knows the order of things.

The launcher is the `pending` one whenever the environment is not wholly ready, so a pane that
opens then, or after a kill, waits for the lock and finishes the job. Nothing is destroyed until
what is to replace it has passed every check that needs no new environment.
"""

import binascii
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress

from msgspec import json, structs

from spwn_env import config
from spwn_env.entry import launcher
from spwn_env.errors import Lost, SetupFailed, SpwnEnvError, Unreachable, UsageError
from spwn_env.features import secrets, steps
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Record, Request, Session
from spwn_env.model.spec import Spec
from spwn_env.providers import Keep, Provider, kind_of, provider_for
from spwn_env.util import files, output

Ask = Callable[[str], bool]
_RECORD_MARK = b"\n# record: "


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
    strict: bool = True,
) -> None:
    """Make the environment match its config. Without `strict`, a failure that blocks no command,
    such as a service's, is only a warning."""
    with _locked(session):
        if rebuild:  # the way to take a token back
            secrets.forget(session)
        _open(session, request)
        session.record.place.pop("failures", None)  # each is tried again
        _up(session, request, rebuild, ask)
        _report_failures(session, strict=strict)


def revive(session: Session, ask: Ask | None = None) -> None:
    """Bring the environment back from its recorded config, which the session cannot have edited."""
    with _locked_if_known(session):
        if not (session.load() or _recover(session)):
            raise SpwnEnvError(
                f"Session {session.id} has no record: it was removed, or the record is damaged.",
                "Run its session-created hook again, or `spwn-env up` in its worktree.",
            )
        record = session.record
        # A changed config would end the pane in which somebody is repairing the setup.
        if record.was_ready or (record.stage == "created" and session.open_panes()):
            find_repo(session.repo.worktree)
            _approve(session.repo, session.spec, ask)
            _converge(session, provider_for(session), initialized=False)
        else:
            _up(session, record.request, False, ask)
        _report_failures(session, strict=False)


def down(session: Session) -> bool:
    """Remove the environment, then our files. False when there was nothing to remove."""
    with _locked_if_known(session):
        known = session.load() or _recover(session, strict=_enters_docker(session))
        if known and session.record.spec:
            provider_for(session).destroy("nothing")
        secrets.forget(session)
        session.launcher.unlink(missing_ok=True)
        files.remove_tree(session.folder)
    return known


def _locked(session: Session) -> AbstractContextManager[None]:
    waiting = f"waiting for another spwn-env that is at work on {session.id}"
    return files.locked(session.folder, on_wait=lambda: output.say(waiting))


@contextmanager
def _locked_if_known(session: Session) -> Iterator[None]:
    """The lock, without the folder that taking it makes for a session that is not there."""
    with _locked(session):
        try:
            yield
        finally:
            with suppress(OSError):
                session.folder.rmdir()


def _open(session: Session, request: Request) -> None:
    if not (session.load() or (session.launcher.exists() and _recover(session))):
        session.record = Record(id=session.id, request=request, created=time.time())
        session.save()
        _hold_panes(session)
    elif not session.launcher.exists():
        _hold_panes(session)
    secrets.remember(session, session.record.spec)


def _up(session: Session, request: Request, rebuild: bool, ask: Ask | None) -> None:
    record = session.record
    if record.spec is None:
        record.place = {}
        if record.request != request:
            record.request = request
            session.save()
    repo = find_repo(request.folder, request.project)
    _refuse_another_worktree(session, repo)
    starts_anew = rebuild or record.stage != "created"
    if starts_anew:
        session.log.unlink(missing_ok=True)
    loaded = _approved_config(session, request, repo, ask, uninitialized=starts_anew)
    if starts_anew and steps.named(loaded.spec, ["initialize"]):
        steps.run_on_host(session, loaded.spec, repo.worktree)  # they may make files that it names
        loaded = _approved_config(session, request, repo, ask)

    if record.spec is None:
        record.request, record.repo = request, repo
    change = _change_of_place(record, repo, loaded.spec)
    planned = _successor(session, request, repo, loaded.spec) if change else session
    provider = provider_for(planned, loaded.spec)
    provider.pin()
    for warning in loaded.warnings if starts_anew or planned.record.spec is None else ():
        output.warn(warning)
    spec, fingerprints, metadata = provider.plan(loaded.spec)
    if metadata:
        spec = config.with_image_metadata(spec, repo, metadata)
    if spec != loaded.spec:
        _approve(repo, spec, ask)

    why = change or (
        "--rebuild was given" if rebuild else _what_changed(record, spec, fingerprints)
    )
    if why and record.spec and (change or record.stage != "planned"):
        trial = Session(session.folder, session.id)
        trial.record = structs.replace(planned.record, spec=spec, fingerprints=dict(fingerprints))
        provider_for(trial).check()
        keep = _what_to_keep(session, spec, rebuild) if change else "all"
        output.say(f"making a new environment: {why}")
        _discard(session, provider_for(session), keep)
    if change:
        session.record = record = planned.record
        provider = provider_for(session, spec)
    record.request, record.repo = request, repo
    if (record.spec, record.fingerprints) != (spec, fingerprints):
        record.was_ready &= record.stage == "created"
        record.spec, record.fingerprints = spec, dict(fingerprints)
        session.save()
    _converge(session, provider, initialized=starts_anew)


def _change_of_place(record: Record, repo: Repo, spec: Spec) -> str:
    if record.spec is None:
        return ""
    if record.repo and record.repo.git_dir != repo.git_dir:
        return "its worktree changed"
    if _place_of(record.spec) == _place_of(spec):
        return ""
    return f"its {'workspace' if _share_an_engine(record.spec, spec) else 'provider'} changed"


def _successor(session: Session, request: Request, repo: Repo, spec: Spec) -> Session:
    """The session as it would start out in its new place. Its record is only in memory."""
    old, new = session.record, Session(session.folder, session.id)
    new.record = Record(id=old.id, request=request, created=old.created, repo=repo)
    if _share_an_engine(session.spec, spec):
        kept = ("endpoint", "docker", "socket", "routes", "routes work")
        new.record.place = {key: old.place[key] for key in kept if key in old.place}
    return new


def _what_to_keep(session: Session, spec: Spec, rebuild: bool) -> Keep:
    if _share_an_engine(session.spec, spec):
        return "volumes"
    if not rebuild and (volumes := provider_for(session).volumes()):
        raise UsageError(
            f"The new provider cannot take over this session's data ({', '.join(volumes)}).",
            "Change the config back, or run `spwn-env up --rebuild`, which deletes that data.",
        )
    return "nothing"


def _share_an_engine(old: Spec, new: Spec) -> bool:
    return old.provider == new.provider == "docker" and old.ssh == new.ssh


def _approved_config(
    session: Session, request: Request, repo: Repo, ask: Ask | None, *, uninitialized: bool = False
) -> config.Config:
    loaded = config.load(
        repo, provider=request.provider, image=request.image, uninitialized=uninitialized
    )
    secrets.remember(session, loaded.spec)
    _approve(repo, loaded.spec, ask)
    return loaded


def _converge(session: Session, provider: Provider, *, initialized: bool) -> None:
    record = session.record
    status, why = provider.inspect() if record.stage == "created" else ("missing", "")
    if status == "unreachable":
        raise Unreachable(f"The environment {why or 'does not answer'}.", "Try again when it does.")
    if status == "running" and (why := provider.refresh() or ""):
        status = "stopped"
    if status != "running" and not initialized:
        steps.run_on_host(session, session.spec, session.repo.worktree)

    if status == "stopped":
        output.say(f"starting the environment again: it {why or 'was stopped'}")
        try:
            _start(session, provider)
        except Lost as error:
            status, why = "missing", f"would not start ({error.cause})"
    try:
        if status == "missing":
            if record.stage == "created":
                output.say(f"making a new environment: the last one {why or 'was lost'}")
            _create(session, provider)
        _run_pending_steps(session, provider)
    except SetupFailed as failure:
        steps.note_failure(session, "setup", failure)
        session.save()
        files.write_atomically(session.folder / "enter-step", provider.launcher())
        _write_launcher(session, launcher.script(session, "host/unfinished.sh"))
        raise
    if steps.failures(session).pop("setup", None) or not record.was_ready:
        record.was_ready = True
        session.save()
    _write_launcher(session, provider.launcher())


def _report_failures(session: Session, *, strict: bool) -> None:
    failures = [SetupFailed(*each) for each in steps.failures(session).values()]
    for failure in failures[:-1] if strict else failures:
        output.warn(str(failure))
    if strict and failures:
        raise failures[-1]


def _start(session: Session, provider: Provider) -> None:
    _hold_panes(session)
    every_start = steps.named(session.spec, steps.EVERY_START)
    session.record.done = [name for name in session.record.done if name not in every_start]
    session.record.place.pop("failures", None)
    session.save()
    provider.start()
    session.save()


def _create(session: Session, provider: Provider) -> None:
    if session.record.stage != "planned":
        _discard(session, provider, "all")
    session.record.stage = "creating"
    session.record.place.pop("failures", None)
    session.save()
    if session.spec.copy:
        from spwn_env.workspaces.copies import copy_from_main

        copy_from_main(session.repo, session.spec.copy)
    try:
        provider.create()
    except SetupFailed:  # a cached setup's
        session.record.stage = "created"
        raise
    session.record.stage = "created"
    session.save()
    for name in secrets.unset(session):
        output.warn(f"{name} is in pass_env, but is not set. Set it, then run `up --rebuild`.")


def _discard(session: Session, provider: Provider, keep: Keep) -> None:
    _hold_panes(session)
    session.record.stage, session.record.done = "creating", []
    session.save()
    provider.destroy(keep)
    session.record.stage = "planned"


def _run_pending_steps(session: Session, provider: Provider) -> None:
    pending = steps.pending(session)
    if not pending:
        return
    _hold_panes(session)
    try:
        for name, step in pending.items():
            try:
                steps.run_inside(provider, step, values=steps.values_for(session))
                session.record.done.append(name)
            except SetupFailed as failure:
                if step.phase not in steps.EVERY_START:
                    raise
                steps.note_failure(session, name, failure)
            session.save()
    finally:
        if not isinstance(sys.exception(), Unreachable):
            provider.after_steps()
            session.save()


def _hold_panes(session: Session) -> None:
    _write_launcher(session, launcher.script(session, "host/pending.sh"))


def _write_launcher(session: Session, script: str) -> None:
    """It ends with a copy of the record, so that a prefix alone is enough to find the rest."""
    content = os.fsencode(script) + _RECORD_MARK + binascii.b2a_base64(json.encode(session.record))
    if not session.launcher.exists() or session.launcher.read_bytes() != content:
        files.write_atomically(session.launcher, content, 0o700)


def _approve(repo: Repo, spec: Spec, ask: Ask | None) -> None:
    if spec.asks or spec.mounts or spec.steps or spec.services:
        from spwn_env.config import approval

        approval.require(repo, spec, ask)


def _refuse_another_worktree(session: Session, repo: Repo) -> None:
    held = session.repo.worktree if session.record.spec else repo.worktree
    if held != repo.worktree and os.path.isdir(held):
        raise UsageError(
            f"Session {session.id} belongs to another worktree, {held}.",
            "Choose another --id, or run `spwn-env down` on that session first.",
        )


def _place_of(spec: Spec) -> object:
    return kind_of(spec), spec.ssh, spec.kubernetes.context, spec.kubernetes.namespace


def _what_changed(record: Record, spec: Spec, fingerprints: Mapping[str, str]) -> str:
    if record.spec is None:
        return ""
    old, new = structs.asdict(record.spec), structs.asdict(spec)
    keys = [key for key in new if new[key] != old[key] and key not in ("asks", "idle_timeout")]
    if keys:
        return f"its config changed ({', '.join(keys).replace('steps', 'setup')})"
    names = sorted({*fingerprints, *record.fingerprints})
    changed = [name for name in names if fingerprints.get(name) != record.fingerprints.get(name)]
    return f"its {' and '.join(changed)} changed" if changed else ""


def _enters_docker(session: Session) -> bool:
    return session.launcher.exists() and b"\nspwn_container=" in session.launcher.read_bytes()


def _recover(session: Session, *, strict: bool = False) -> bool:
    """Rebuild a lost record from the copy in the launcher, or in a label of the container."""
    from spwn_env.providers.docker.recovery import read_label

    copy = b""
    with suppress(FileNotFoundError, binascii.Error):
        _, mark, end = session.launcher.read_bytes().rpartition(_RECORD_MARK)
        copy = binascii.a2b_base64(end) if mark else b""
    try:
        if not (session.adopt(copy) or read_label(session)):
            return False
    except SpwnEnvError as error:
        if strict and isinstance(error, Unreachable):
            raise
        return False
    output.say(f"recovered the record of {session.id}")
    session.save()
    return True
