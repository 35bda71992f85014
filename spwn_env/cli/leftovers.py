"""What is ours and serves nobody any more."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from spwn_env import config, lifecycle
from spwn_env.config import approval
from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.features.agents import download
from spwn_env.integrations import leases
from spwn_env.model.repo import find_repo
from spwn_env.model.session import Session, all_sessions, loaded_sessions, owner_of
from spwn_env.providers.docker import build, container, recovery, snapshots, user_image
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files, output


class Leftover(NamedTuple):
    what: str
    remove: Callable[[], object]  # returns False, or raises, if it turns out to be needed


def of_sessions() -> Iterator[Leftover]:
    for session in all_sessions():
        with suppress(SpwnEnvError):  # a newer release's, or its engine cannot say
            if why := _why_dead(session):
                remove = leases.expire if why == "it has been idle" else _down_if_dead
                yield Leftover(f"session {session.id}: {why}", partial(remove, session))


def on_engines() -> Iterator[Leftover]:
    for engine in _engines():
        try:
            yield from _orphans(engine)
            yield from _outdated_images(engine)
            for tag in build.unused_images(engine):
                yield Leftover(f"the image {tag}", partial(_remove_image, engine, tag))
        except Unreachable as error:
            output.warn(f"{error.cause} It was not searched.")


def in_clusters() -> Iterator[Leftover]:
    from spwn_env.providers import kubernetes

    spec = None
    with suppress(SpwnEnvError):  # with no session left, only a config can name the cluster
        repo = find_repo(os.getcwd())
        found = config.load(repo, preview=True).spec
        spec = None if approval.pending(repo, found) else found
    yield from map(Leftover._make, kubernetes.orphans(spec))


def unused_snapshots() -> Iterator[Leftover]:
    for snapshot in snapshots.stored():
        if not snapshot.users:
            of = f"of {about.repo}" if (about := snapshot.about) else "that was never finished"
            yield Leftover(f"a setup snapshot {of}", snapshot.drop)


def old_agent_builds() -> Iterator[Leftover]:
    """Those that a newer build had replaced before the oldest session began."""
    began = min((session.record.created for session in loaded_sessions()), default=math.inf)
    for platform in download.builds_dir().glob("*"):
        builds = sorted(platform.glob("claude-*"), key=os.path.getmtime)
        for old, new in pairwise(builds):
            if os.path.getmtime(new) < began:
                yield Leftover(f"the old build {old}", old.unlink)


def _why_dead(session: Session) -> str | None:
    if session.open_panes() or _is_locked(session):
        return None
    if not (session.load() or recovery.read_label(session)):
        return None if session.launcher.exists() else "it was never made"
    if not os.path.isdir(session.record.request.folder):
        return "its worktree is gone"
    return "it has been idle" if leases.expired(session) else None


def _down_if_dead(session: Session) -> bool:
    if not _why_dead(session):
        return False
    lifecycle.down(session)
    return True


def _is_locked(session: Session) -> bool:
    with suppress(BlockingIOError):
        if session.folder.is_dir():
            with files.locked(session.folder, wait=False):
                pass
        return False
    return True


def _engines() -> list[Engine]:
    here = (s for s in loaded_sessions() if s.record.spec and not s.spec.ssh)
    engines = [Engine.of(session) for session in here if "endpoint" in session.record.place]
    with suppress(SpwnEnvError):
        if not (current := Engine.current()).is_absent():
            engines.append(current)
    return list({engine.endpoint.host: engine for engine in engines}.values())


def _orphans(engine: Engine) -> Iterator[Leftover]:
    """Objects whose session has no folder. A session makes its folder before anything else."""
    owner = f"spwn-env.owner={owner_of(files.state_dir())}"
    kinds: dict[str, set[str]] = {}
    for kind in ("containers", "networks", "volumes"):
        for found in engine.labelled(kind, owner):
            if id := found["Labels"].get("spwn-env.session"):
                kinds.setdefault(id, set()).add(kind)
    for id in kinds:
        session = Session.named(id)
        if session.folder.exists():
            continue
        if recovery.read_label(session, engine):
            if not os.path.isdir(session.record.request.folder):
                yield Leftover(f"session {id}: its worktree is gone", partial(_adopt, session))
        elif engine.labelled(
            "volumes", f"{container.NAME_LABEL}={session.name}", container.WORKSPACE_LABEL
        ):
            output.warn(f"A volume of session {id} may hold work that was never synced; it stays.")
        else:
            what = f"the {' and '.join(sorted(kinds[id]))} of session {id}, which has no record"
            yield Leftover(what, partial(container.remove_all, engine, session.name))


def _adopt(session: Session) -> bool:
    files.private_dir(session.folder)
    session.save()
    return lifecycle.down(session)


def _outdated_images(engine: Engine) -> Iterator[Leftover]:
    """Images with our user added, whose base image has been replaced or removed."""
    used = {found.get("ImageID") for found in engine.api("GET", "/containers/json?all=1") or ()}
    labels = f"{container.CACHE_LABEL}=user", f"{user_image.UID_LABEL}={os.getuid()}"
    for image in engine.labelled("images", *labels):
        base = engine.inspect("images", image["Labels"][user_image.BASE_LABEL])
        if image["Id"] not in used and not (base and base["RepoTags"]):
            name = (image["RepoTags"] or [image["Id"]])[0]
            yield Leftover(f"the image {name}", partial(_remove_image, engine, name))


def _remove_image(engine: Engine, name: str) -> bool:
    with suppress(EngineError):  # a container or a snapshot has come to need it
        engine.api("DELETE", f"/images/{name}")
        return True
    return False
