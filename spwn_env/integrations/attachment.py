"""Which environment a route's commands go to, and getting it ready for them."""

import os
from pathlib import Path

from spwn_env import config, lifecycle
from spwn_env.changes import Ask
from spwn_env.errors import UsageError
from spwn_env.integrations import leases
from spwn_env.integrations.routes import Route, RouteRecord, Target
from spwn_env.model.plan import describe_ports
from spwn_env.model.record import Request
from spwn_env.model.repo import find_repo, worktree_root
from spwn_env.model.session import Session, worktree_id
from spwn_env.model.spec import Spec
from spwn_env.util import files


def attach(route: Route, folder: str, ask: Ask | None = None, *, routed: bool = True) -> Session:
    """Lease the environment for commands that start in `folder`, and have it running.

    `routed` is False when the whole agent is inside, where any provider will do.
    """
    record = route.read()
    root = str(worktree_root(folder) or "")
    worktree = _worktree_for(root, record) or find_repo(folder).worktree
    inherited_key = os.environ.get("SPWN_ENV_KEY", "")
    key = record.key or inherited_key
    # An environment shows one worktree, so a key has a further one for each other worktree.
    ids = [key, f"{key}@{worktree_id(worktree)}"] if key else [worktree_id(worktree)]

    request = Request(worktree, is_routed=routed)

    for session in map(Session.named, ids):
        if routed and not session.load():
            _require_host_files(worktree)
        with leases.locked(session):
            if not session.load():
                lifecycle.reserve(session, request)
                leases.let_expire(session, key)
            elif session.id != ids[-1] and leases.worktree_of(session) != worktree:
                continue
            leases.take(session, route.name, route.holders)
            route.add_target(Target(inherited_key, root, worktree, str(session.folder)), record.key)
            leases.start_watcher()
            _make_ready(route, session, request, ask)
            break
    return session


def release(route: Route) -> None:
    """Remove the environments that were made for a route's commands and have no other user."""
    for folder in dict.fromkeys(target.session for target in route.read().targets):
        session = Session(Path(folder))
        if leases.expiry_key(session) is not None:
            with leases.locked(session):
                (session.leases_dir / route.name).unlink(missing_ok=True)
                if not leases.is_leased(session):
                    lifecycle.down(session)


def _describe_ports(session: Session) -> str:
    ports = describe_ports(session.record.ports)
    services = ", ".join(session.spec.service_models)
    said = [ports and f"The user reaches the environment's port {ports}."]
    said += [services and f"Its services, each reached by its name: {services}."]
    return " ".join(filter(None, said))


def _make_ready(route: Route, session: Session, request: Request, ask: Ask | None) -> None:
    told = route.told / session.folder.name
    # A changed config makes a new environment, which must not happen under anyone's feet.
    in_use = session.record.stage == "created" and (
        told.exists() or leases.is_leased(session, ignoring=route.name) or session.open_panes()
    )
    keep_config = in_use or leases.expiry_key(session) is None
    if request.is_routed:
        _require_host_files(request.folder, session.record.spec if keep_config else None)
    if keep_config:
        lifecycle.revive(session, ask)
    else:
        lifecycle.up(session, request, ask=ask, strict=False)
    ports = _describe_ports(session)
    if ports and not (told.exists() and told.read_text() == ports):
        files.write_atomically(route.news, f"spwn-env: {ports}\n")
    if request.is_routed:
        files.write_atomically(told, ports)


def _require_host_files(worktree: str, recorded: Spec | None = None) -> None:
    if not config.can_route(worktree, recorded):
        raise UsageError(
            "Shell commands cannot be routed to this environment: it has its own copy "
            "of the files, while the agent would go on reading and editing the ones here.",
            'Use a provider on this machine with workspace = "bind", or put the whole agent '
            "inside with `spwn-env exec -- claude`.",
        )


def _worktree_for(root: str, record: RouteRecord) -> str:
    """Choose the worktree for `root`. A repo nested in a known worktree is part of that one.

    The session can make nested repos, and must not get to choose its config that way.
    """
    known = {record.home, *(target.worktree for target in record.targets)} - {""}
    around = [path for path in known if Path(root).is_relative_to(path)]
    if not around:
        return root or record.home
    nearest = max(around, key=len)
    entries = Path(find_repo(nearest).common_dir, "worktrees").glob("*/gitdir")
    linked = [
        (entry.parent / os.fsdecode(entry.read_bytes()).rstrip("\n")).resolve().parent
        for entry in entries
    ]
    holding = [str(path) for path in linked if Path(root).is_relative_to(path)]
    return max([nearest, *holding], key=len)
