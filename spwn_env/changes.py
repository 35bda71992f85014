"""Reads the present config for one session, and compares it with what the session runs with."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from spwn_env import config, steps
from spwn_env.config import approval, variables
from spwn_env.environment import Environment
from spwn_env.features import secrets
from spwn_env.model import migrations
from spwn_env.model.record import Record, Request
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.model.spec import DERIVED, Spec, WorkspaceKind
from spwn_env.providers import support
from spwn_env.util import output

SETUP_INPUTS = "setup inputs"  # the fingerprint of the files that a cached setup reads
# A running environment can take these keys. Any other needs a new one.
_LIVE = {
    *("access.browser", "access.gh", "access.git", "access.mcp"),
    *("access.ports", "agent_bin", "copy", "env", "fork", "idle_timeout", "limits.cpus"),
    *("limits.memory", "limits.pids", "network.allow", "packages", "pass_env", "ports"),
    *("services", "setup", "setup.inputs", "shell", "tools"),
}
# The config's key for each field of a Spec that has another name.
_KEYS = {
    **dict.fromkeys(("env_files", "host_names", "late_env"), "env"),
    **dict.fromkeys(("cache", "steps"), "setup"),
    "allow": "network.allow",
    "build": "dockerfile",
    "open_loopback": "network.open_loopback",
    "run_args": "runArgs",
    "sandbox": "local.sandbox",
}
Ask = Callable[[str], bool]


class Change(NamedTuple):
    """The config keys that differ. With none, there is nothing to do."""

    keys: list[str]
    needing_new: list[str]  # those that only a new environment can take
    why: str  # for messages


def between(running: Record, wanted: Record) -> Change:
    old, new = running.spec, wanted.spec
    assert old and new
    of_config = set(_in_specs(old, new))
    made_from = [k for k, v in wanted.fingerprints.items() if running.fingerprints.get(k) != v]
    of_files = {"image": "dockerfile" if new.build else "image", SETUP_INPUTS: "setup.inputs"}
    keys = of_config | {of_files.get(name, "services") for name in made_from}
    why = f"its {' and '.join(made_from)} changed" if made_from else ""
    why = f"its config changed ({', '.join(sorted(keys))})" if of_config else why
    live = _LIVE.union(support.of(new).ignored)
    if (old.allow is None) != (new.allow is None):
        live.remove("network.allow")
    if _mounted_outputs(old) != _mounted_outputs(new):
        live.remove("setup")
    return Change(sorted(keys), sorted(keys - live), why)


def restarted_services(running: Record, wanted: Record) -> list[str]:
    """Name the services that stay, and whose image or settings differ."""

    def described(record: Record) -> dict[str, object]:
        services = record.spec.service_models if record.spec else {}
        return {n: (services[n], record.fingerprints.get(f"image for {n}")) for n in services}

    old = described(running)
    return [name for name, new in described(wanted).items() if old.get(name, new) != new]


def _why_moved(running: Record, repo: Repo, spec: Spec) -> str:
    """Say why the session has to start out in a new place, if it does."""
    if running.spec is None:
        return ""
    if running.repo and running.repo.git_dir != repo.git_dir:
        return "its worktree changed"
    if location(running.spec) != location(spec):
        return "its provider changed"
    is_same = support.of(running.spec).workspace == support.of(spec).workspace
    return "" if is_same else "its workspace changed"


def location(spec: Spec) -> object:
    return spec.provider, spec.ssh, spec.kubernetes.context, spec.kubernetes.namespace


def _in_specs(old: Spec, new: Spec) -> Iterator[str]:
    for name in set(asdict(new)).difference(DERIVED):
        before, after = getattr(old, name), getattr(new, name)
        if name == "allow" and None not in (before, after):
            before, after = set(before), set(after) - (migrations.ADDED_LATER - set(before))
        elif name == "workspace":  # a provider may have only one
            before, after = support.of(old).workspace, support.of(new).workspace
        if name in ("access", "limits"):
            table = asdict(after)
            yield from (f"{name}.{key}" for key in table if table[key] != getattr(before, key))
        elif before != after:
            yield _KEYS.get(name, name)


def _mounted_outputs(spec: Spec) -> set[str]:
    is_bound = support.of(spec).workspace == "bind" and support.uses(spec, "setup.inputs")
    is_mounted = is_bound and spec.cache and spec.cache.mode == "mount"
    return set(spec.cache.outputs) if spec.cache and is_mounted else set()


class Wanted(NamedTuple):
    new: Session  # as a new environment would be. Its record is only in memory.
    running: Session  # the same, less what only a newer release would do otherwise
    is_initialized: bool  # whether the config's initializeCommand has just run
    starts_anew: bool  # there is no working environment to keep
    moved: str  # why the session has to start out in a new place, if it does
    change: Change  # from the record to `running`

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
    moved = _why_moved(record, repo, loaded.spec)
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
    change = between(record, running.record) if record.spec else Change([], [], "")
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
    if not _why_moved(record, repo, loaded.spec):
        fingerprints, metadata = Environment(session.draft(record), loaded.spec).look()
        wanted.fingerprints = dict(fingerprints)
        if metadata:
            wanted.spec = config.with_image_metadata(loaded.spec, repo, metadata)
    wanted = _without_upgrade(record, wanted, loaded, lambda _: None)
    return sorted({*between(record, wanted).keys, *record.unapplied})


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
    if location(session.spec) == location(spec):
        new.state.engine, new.ports = old.state.engine.pinned(), old.ports
        if [support.of(each).workspace for each in (session.spec, spec)] == ["bind", "sync"]:
            from spwn_env.workspaces.leaving_bind import stashes

            new.state.sync.left_bind, new.state.sync.stashes = True, stashes(session)
    return new
