"""Called for synced sessions: `sync` by a hook before spwn commits, `keep` by a launcher."""

import argparse
from pathlib import Path

from spwn_env.cli import common
from spwn_env.environment import Environment
from spwn_env.model.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync", "keep"])
    parser.add_argument("folder", type=Path, nargs="?", help="default: the hook's session")


def run(args: argparse.Namespace) -> int:
    session = Session(args.folder) if args.folder else common.find_session(None)
    environment = Environment(session) if session.load() and session.record.spec else None
    if args.action == "sync":
        if environment:
            environment.workspace.before_turn_commit()
        return 0
    from spwn_env.entry.supervisor import server

    return 0 if environment and session.state.paths and server.start(environment) else 1
