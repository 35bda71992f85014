"""Make the session's environment match its config, and report the way in."""

import argparse
import os
import shlex
import sys

from spwn_env import lifecycle
from spwn_env.cli import common
from spwn_env.entry import launcher
from spwn_env.errors import UsageError
from spwn_env.integrations import spwn
from spwn_env.model.record import Parent
from spwn_env.model.session import Session
from spwn_env.providers import support
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--id", help=f"{common.ID_HELP} (default: the hook's, or this worktree's)")
    parser.add_argument("--provider", help=", ".join(support.NAMES))
    parser.add_argument("--image", help="the image, in place of the config's")
    parser.add_argument(
        "--from", dest="parent", metavar="ID", help="start as a copy of that session's environment"
    )
    parser.add_argument("--rebuild", action="store_true", help="make a new one in any case")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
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
        lifecycle.up(session, request, rebuild=args.rebuild, ask=common.asker(), parent=parent)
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
        common.print_json(_summary(session))
        return 0
    output.say(f"{session.id} is ready ({session.spec.provider})")
    for port, url in session.record.ports.items():
        output.say(f"port {port} is at {url}")
    return 0


def _could_be_meant(session: Session) -> bool:
    """`--id` also names new sessions, so one that a script made elsewhere is not in the way."""
    if not hasattr(session, "record"):
        return True
    request = session.record.request
    return bool(request.project) or request.folder == common.request_here().folder


def _note_predecessor(session: Session) -> None:
    """Our prefix replaces the only trace of a container that spwn's example hook made."""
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
