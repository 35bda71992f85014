"""Called by hooks and launchers: `sync` after a command or a turn, `catch-up` before a command,
and `keep` to start the supervisor."""

import argparse
from pathlib import Path

from spwn_env.cli import common
from spwn_env.environment import Environment
from spwn_env.model import notices
from spwn_env.model.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync", "catch-up", "keep"])
    parser.add_argument("folder", type=Path, nargs="?", help="default: the hook's session")


def run(args: argparse.Namespace) -> int:
    session = Session(args.folder) if args.folder else common.find_session(None)
    environment = Environment(session) if session.load() and session.record.spec else None
    if args.action != "keep":
        if environment and session.record.stage == "created":
            try:
                environment.workspace.carry(by_host=args.action == "catch-up")
            finally:
                notices.show(session)
        return 0
    from spwn_env.entry.supervisor import server

    return 0 if environment and session.state.paths and server.start(environment) else 1
