"""Remove our own leftovers: sessions whose worktree is gone or that have expired, engine objects
with no session, unused snapshots and old agent builds. Live sessions and unsynced work stay."""

import argparse
from itertools import chain

from spwn_env.errors import SpwnEnvError
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")


def run(args: argparse.Namespace) -> int:
    from spwn_env.cli import leftovers

    found = failed = False
    # Lazily: removing a session frees its snapshot, and that frees the image under it.
    for what, remove in chain(
        leftovers.of_sessions(),
        leftovers.unused_snapshots(),
        leftovers.old_agent_builds(),
        leftovers.on_engines(),
        leftovers.in_clusters(),
    ):
        found = True
        try:
            verb = "Would remove" if args.dry_run else "Kept" if remove() is False else "Removed"
            print(output.harmless(f"{verb} {what}"), flush=True)
        except SpwnEnvError as error:
            output.say(f"kept {what}\n{error}")
            failed = True
    if not found:
        print("Nothing to remove.")
    return int(failed)
