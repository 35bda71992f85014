"""The commands that make, change, stop and remove a session's environment."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from spwn_env import lifecycle
from spwn_env.cli import common
from spwn_env.cli.commands import Group, argument, flag, one_of
from spwn_env.entry import launcher
from spwn_env.errors import FAILURES, UsageError, explain
from spwn_env.integrations import spwn
from spwn_env.model.plan import port_address
from spwn_env.model.record import Parent
from spwn_env.model.repo import worktree_root
from spwn_env.model.session import Session
from spwn_env.providers import registry, support
from spwn_env.util import output

commands = Group()

_DOWN_HELP = f"{common.ID_HELP} (default: from SPWN_EXEC, SPWN_TERMINAL_ID or this worktree)"
_ALL = flag("--all", help="all of this repo's, even if one fails")
_SHARED = ".spwn/env.toml"


@commands.add(
    "up",
    argument("--id", help=f"{common.ID_HELP} (default: the hook's, or this worktree's)"),
    argument("--provider", help=f"where to run: {', '.join(support.NAMES)}"),
    argument("--image", help="use this image in place of the config's"),
    argument(
        "--from", dest="parent", metavar="ID", help="start as a copy of that session's environment"
    ),
    flag("--rebuild", help="replace the environment, even if its config has not changed"),
    flag("--json", help="print the result as JSON"),
)
def up(args: Namespace) -> None:
    """Create or start a session's environment, and make it match its config. spwn's hook runs this
    for each new session, and reads from its output how to run commands inside."""
    id = args.id or os.environ.get("SPWN_TERMINAL_ID") or args.id
    session = common.find_session(id, among=_could_be_meant)
    # First of all: with no prefix, spwn would run the session on the host.
    for_spwn = spwn.in_hook() or not (args.json or os.isatty(1))
    stream = sys.stderr if args.json else sys.stdout  # spwn reads both
    if for_spwn:
        spwn.report_prefixes(session, stream)
    common.announce_if_new(session, id)
    request = common.request_here(args.provider, args.image)
    try:
        if args.parent is None:
            parent = spwn.parent_of_fork(request)
        else:
            parent = Parent(common.find_session(args.parent).id, "asked")
        ask, consent = common.asker(), common.consent(session)
        lifecycle.up(
            session, request, rebuild=args.rebuild, ask=ask, consent=consent, parent=parent
        )
    except UsageError:
        if not for_spwn and session.load() and session.record.spec is None:
            lifecycle.down(session)  # nobody holds its prefix
        raise
    finally:
        _note_predecessor(session)
        # Even after a failure: spwn drops these whenever it is given a prefix.
        if for_spwn and hasattr(session, "record") and session.record.spec:
            spwn.report_programs(session, stream)
    session.keep()
    if args.json:
        return common.print_json(_summary(session))
    missing = " or ".join(session.state.missing_agents)
    outcome = f"is up, but cannot run {missing}" if missing else "is ready"
    output.say(f"{session.short_id} {outcome} ({session.spec.provider})")
    for port, url in session.record.ports.items():
        output.say(f"port {port} is at {port_address(port, url)}")


def _could_be_meant(session: Session) -> bool:
    """Pass over a session that a script made elsewhere: `--id` also names new sessions."""
    if not hasattr(session, "record"):
        return True
    request = session.record.request
    return bool(request.project) or request.folder == common.request_here().folder


def _note_predecessor(session: Session) -> None:
    """Remember the container of spwn's example hook, whose only trace our prefix replaces."""
    name = spwn.shell_example_container(spwn.stored_prefix())
    if name and session.folder.is_dir():
        session.predecessor.write_text(name)


def _summary(session: Session) -> dict[str, object]:
    return {
        "id": session.id,
        "provider": session.spec.provider,
        "status": "running",
        "worktree": session.repo.worktree,
        "ports": session.record.ports,
        "exec": shlex.join(launcher.prefix(session, tty=True)),
        "execHeadless": shlex.join(launcher.prefix(session, tty=False)),
        "execShell": session.record.shell,
        "execBin": session.spec.agent_bin,
    }


def for_each(sessions: Sequence[Session], act: Callable[[Session], object]) -> int:
    """Act on every session, whichever of them fail. Return the exit code."""
    code = 0
    for session in sessions:
        try:
            act(session)
        except FAILURES as error:
            output.say(f"{session.short_id}: {explain(error)}")
            code = 1
    return code


def _for_all_here(act: Callable[[Session], object]) -> int:
    if not (sessions := common.sessions_here()):
        output.say("this repo has no sessions")
    return for_each(sessions, act)


@commands.add("apply", argument("id", nargs="?", help=f"{common.ID_HELP} (default: all)"))
def apply(args: Namespace) -> int:
    """Bring a changed config to one session, or to all of this repo's, and exit 1 if any fails.
    If a change needs a new container, which ends the session's open panes, you are asked first."""
    if args.id is not None:
        _apply(common.existing_session(args.id))
        return 0
    return _for_all_here(_apply)


def _apply(session: Session) -> None:
    had = dict(session.record.ports) if session.load() else {}
    outcome = lifecycle.apply(session, common.asker(), common.consent(session))
    new = session.record.ports.items() - had.items()
    ports = (f"port {port} is at {port_address(port, url)}" for port, url in sorted(new))
    line = "; ".join([outcome, *ports, *_other_config(session)])
    print(output.harmless(f"{session.short_id}: {line}"), flush=True)


def _other_config(session: Session) -> list[str]:
    """Say so if the user may have edited a file that this session does not read."""
    here = Path(worktree_root(os.getcwd()) or "/", _SHARED)
    its = Path(session.record.request.folder, _SHARED)
    if here.is_file() and its.is_file() and here.read_bytes() != its.read_bytes():
        return [f"its worktree has another {_SHARED}, so merge this one or use env.local.toml"]
    return []


@commands.add("stop", one_of(argument("id", nargs="?", help=common.DEFAULT_ID_HELP), _ALL))
def stop(args: Namespace) -> int | None:
    """Stop a session's environment, to free its memory. Its processes end and its files stay. The
    next command starts it again, with its services. This works on Docker only."""
    if args.all:
        return _for_all_here(_stop_if_able)
    _stop(common.existing_session(args.id))
    return None


def _stop(session: Session) -> None:
    lifecycle.stop(session)
    output.say(f"stopped {session.short_id}; its next command starts it again")


def _stop_if_able(session: Session) -> None:
    if session.record.spec and registry.provider_of(session).control:
        _stop(session)
    else:
        output.say(f"{session.short_id} stays as it is: it has nothing that can be stopped")


@commands.add("down", one_of(argument("id", nargs="?", help=_DOWN_HELP), _ALL))
def down(args: Namespace) -> int | None:
    """Remove a session's environment, with its services and their data. The worktree stays."""
    if args.all:
        return _for_all_here(remove)
    prefix = spwn.stored_prefix() if args.id is None else []
    if name := spwn.shell_example_container(prefix):
        _remove_example_container(name)
        if not spwn.in_hook():
            return None
    elif args.id is None and spwn.has_foreign_prefix() and not spwn.in_hook():
        raise UsageError(
            "SPWN_EXEC is not a prefix of spwn-env's, so nothing was removed.",
            "Name the session: `spwn-env down ID`.",
        )
    session = common.find_session(args.id)
    if args.id is None and spwn.is_deleting_a_shell_of(session):
        output.say(f"{session.short_id} stays: only a shell of it was deleted")
    elif not (remove(session) or name):
        said = f"{session.short_id} has no environment"
        output.say(said if spwn.in_hook() else str(common.no_such_session(session)))
    return None


def remove(session: Session) -> bool:
    """Remove a session, and say so. False when there was nothing to remove."""
    if session.predecessor.exists():
        _remove_example_container(session.predecessor.read_text())
    removed = lifecycle.down(session)
    if alias := session.through_links():
        removed |= lifecycle.down(alias)
    if removed:
        output.say(f"removed {session.short_id}")
    return removed


def _remove_example_container(name: str) -> None:
    if registry.remove_example_container(name):
        output.say(f"removed {name}")
