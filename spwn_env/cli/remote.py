"""Called for synced sessions: `sync` by a hook before spwn commits, `keep` by a launcher."""

import argparse
from contextlib import suppress
from pathlib import Path

from spwn_env.cli import common
from spwn_env.model.session import Session
from spwn_env.providers import provider_for
from spwn_env.util import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync", "keep"])
    parser.add_argument("folder", type=Path, nargs="?", help="default: the hook's session")


def run(args: argparse.Namespace) -> int:
    session = Session(args.folder) if args.folder else common.find_session(None)
    place = session.record.place if session.load() and session.record.spec else {}
    if "guards" in place and args.action == "sync":  # spwn is about to run git in a bound worktree
        from spwn_env.workspaces import guards

        # It saves the record. An `up` that holds the lock reports the same.
        with suppress(BlockingIOError), files.locked(session.folder, wait=False):
            if session.load():
                guards.report_changes(session, guards.replaced(session))
    if "site" not in place:
        return int(args.action == "keep")

    from spwn_env.providers.synced import SyncedProvider

    provider = provider_for(session)
    assert isinstance(provider, SyncedProvider)
    if args.action == "keep":
        from spwn_env.entry.supervisor import server

        return 0 if server.start(provider) else 1
    if session.record.stage == "created" and provider.inspect_machine().status == "running":
        provider.sync()
    return 0
