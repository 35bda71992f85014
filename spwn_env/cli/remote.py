"""Called for synced sessions: `sync` by a hook before spwn commits, `keep` by a launcher."""

import argparse
from pathlib import Path

from spwn_env.cli import common
from spwn_env.providers import kind_of, provider_for
from spwn_env.state import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["sync", "keep"])
    parser.add_argument("folder", type=Path, nargs="?", help="default: the hook's session")


def run(args: argparse.Namespace) -> int:
    session = Session(args.folder) if args.folder else common.find_session(None)
    spec = session.record.spec if session.load() else None
    if spec is None or kind_of(spec) in ("docker", "local") or "site" not in session.record.place:
        return int(args.action == "keep")

    from spwn_env.providers.synced import SyncedProvider

    provider = provider_for(session)
    assert isinstance(provider, SyncedProvider)
    if args.action == "keep":
        from spwn_env.providers.synced import keeper

        return 0 if keeper.start(provider) else 1
    if session.record.stage == "created" and provider.inspect_machine().status == "running":
        provider.sync()
    return 0
