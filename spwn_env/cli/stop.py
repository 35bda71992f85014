"""Stop a session's environment, to free its memory. Its processes end and its files stay. The next
command starts it again."""

import argparse

from spwn_env import lifecycle
from spwn_env.cli import common
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help=f"{common.ID_HELP} (default: this worktree's)")


def run(args: argparse.Namespace) -> int:
    session = common.find_session(args.id)
    lifecycle.stop(session)
    output.say(f"stopped {session.id}; its next command starts it again")
    return 0
