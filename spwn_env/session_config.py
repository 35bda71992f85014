"""Reads the present config for one session: to apply it, or only to see what is outdated."""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from spwn_env import changes, config, steps
from spwn_env.config import approval, variables
from spwn_env.environment import Environment
from spwn_env.features import secrets
from spwn_env.model import migrations
from spwn_env.model.record import Record, Request
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec, WorkspaceKind
from spwn_env.providers import support
from spwn_env.util import output

Ask = Callable[[str], bool]


class Wanted(NamedTuple):
    new: Session  # as a new environment would be. Its record is only in memory.
    running: Session  # the same, less what only a newer release would do otherwise
    is_initialized: bool  # whether the config's initializeCommand has just run
    starts_anew: bool  # there is no working environment to keep
    moved: str  # why the session has to start out in a new place, if it does
    change: changes.Change  # from the record to `running`

    @property
    def why(self) -> str:
        return self.moved or self.change.why


def resolve(
    session: Session, request: Request, repo: Repo, ask: Ask | None, *, rebuild: bool
) -> Wanted:
    """Read the config, have it approved, and get its images. Destroy nothing."""
    record = session.record
    if starts_anew := rebuild or record.stage != "created":
        session.log.unlink(missing_ok=True)
    previous = None if rebuild else _previous_spec(record)
    load = partial(_load, request, repo, previous, keeps_detected=record.fork or not starts_anew)
    loaded, is_initialized = _approved(session, repo, load, ask, starts_anew)
    moved = changes.of_place(record, repo, loaded.spec)
    new = session.draft(_successor(session, request, loaded.spec) if moved else deepcopy(record))
    new.record.request, new.record.repo = request, repo
    for warning in loaded.warnings if starts_anew or moved else ():
        output.warn(warning)
    for line in loaded.found if starts_anew else ():
        output.say(f"found {line}")
    fingerprints, metadata = Environment(new, loaded.spec).resolve()
    spec = config.with_image_metadata(loaded.spec, repo, metadata) if metadata else loaded.spec
    if spec != loaded.spec:
        approval.require(repo, spec, ask)
    new.record.spec, new.record.fingerprints = spec, dict(fingerprints)
    running = new
    if not (starts_anew or moved):
        running = session.draft(_without_upgrade(record, new.record, loaded, output.say))
    change = changes.between(record, running.record) if record.spec else changes.Change([], [], "")
    if rebuild:
        change = change._replace(why="--rebuild was given")
    return Wanted(new, running, is_initialized, starts_anew, moved, change)


def outdated(session: Session) -> list[str]:
    """Name the config keys that differ from what the session runs with. This runs nothing of the
    repo's, fetches nothing and asks nothing."""
    record = session.record
    repo = find_repo(record.request.folder, record.request.project)
    loaded = _load(record.request, repo, record.spec, preview=True)
    wanted = replace(record, spec=loaded.spec)
    if not changes.of_place(record, repo, loaded.spec):
        fingerprints, metadata = Environment(session.draft(record), loaded.spec).look()
        wanted.fingerprints = dict(fingerprints)
        if metadata:
            wanted.spec = config.with_image_metadata(loaded.spec, repo, metadata)
    wanted = _without_upgrade(record, wanted, loaded, lambda _: None)
    return sorted({*changes.between(record, wanted).keys, *record.unapplied})


def expander(spec: Spec) -> Callable[[str], str]:
    """Return a function that fills the host's variables into a text of `spec`."""
    host = {**os.environ, **variables.file_values(spec.env_files)}
    return partial(variables.expand_host, host=host)


def _without_upgrade(
    record: Record, wanted: Record, loaded: config.Config, say: Callable[[str], None]
) -> Record:
    """Keep what the session has wherever the files are unchanged, and only our defaults, our
    default image or our reading is newer. Those are no reason to lose a container."""
    old, spec, fingerprints = record.spec, wanted.spec, wanted.fingerprints
    assert old and spec
    if "sudo" not in loaded.origins and not old.sudo:
        spec = replace(spec, sudo=False)
    if "image" in record.fingerprints and not any(
        s.image or s.build or s.features for s in (old, spec)
    ):
        fingerprints = fingerprints | {"image": record.fingerprints["image"]}
    if migrations.explains_change(record, spec, fingerprints, loaded.sources, expander, say):
        spec, fingerprints = old, record.fingerprints
    return replace(wanted, spec=spec, fingerprints=fingerprints)


def _previous_spec(record: Record) -> Spec | None:
    """Return the Spec whose workspace and detected values hold where the config is silent. A
    session keeps its own, and a fork takes its parent's, as it can be a copy of no other."""
    if record.fork and not record.spec:
        parent = Session.named(record.forked_from or "")
        if parent.load() and parent.record.spec and (record.fork == "asked" or parent.spec.fork):
            return parent.spec
    return record.spec


def _load(
    request: Request,
    repo: Repo,
    previous: Spec | None,
    *,
    keeps_detected: object = True,
    preview: bool = False,
    uninitialized: bool = False,
) -> config.Config:
    workspace: WorkspaceKind = "bind" if request.is_routed else "sync"
    if previous and support.of(previous).has_container:
        workspace = support.of(previous).workspace
    return config.load(
        repo,
        provider=request.provider,
        image=request.image,
        default_workspace=workspace,
        previous=previous if keeps_detected else None,
        preview=preview,
        uninitialized=uninitialized,
    )


def _approved(
    session: Session,
    repo: Repo,
    load: Callable[..., config.Config],
    ask: Ask | None,
    starts_anew: bool,
) -> tuple[config.Config, bool]:
    """Return the config, and whether its initializeCommand has run: that may make its files."""
    loaded, last = load(uninitialized=True), session.record.spec
    first = tuple(loaded.spec.steps_of(["initialize"]).values())
    initializes = bool(first) and (starts_anew or not loaded.is_whole or _lacks_a_file(last))
    if initializes:
        secrets.remember(session, loaded.spec)
        # What else it seems to ask for may only come of the missing files.
        if approval.pending(repo, Spec(steps=first, asks=loaded.first_asks)):
            approval.require(repo, loaded.spec, ask)
        steps.run_on_host(session, loaded.spec, repo)
        loaded = load()
    secrets.remember(session, loaded.spec)
    approval.require(repo, loaded.spec, ask)
    return loaded, initializes


def _lacks_a_file(spec: Spec | None) -> bool:
    built = [spec.build.dockerfile] if spec and spec.build and not spec.build.inline else []
    return bool(spec and not all(map(os.path.exists, (*spec.env_files, *built))))


def _successor(session: Session, request: Request, spec: Spec) -> Record:
    """Return the record with which the session would start out in its new place."""
    old = session.record
    new = Record(id=old.id, request=request, created=old.created)
    if changes.location(session.spec) == changes.location(spec):
        new.state.engine, new.ports = old.state.engine.pinned(), old.ports
        if [support.of(each).workspace for each in (session.spec, spec)] == ["bind", "sync"]:
            from spwn_env.features.leaving_bind import stashes

            new.state.sync.left_bind, new.state.sync.stashes = True, stashes(session)
    return new
