"""Show the last build and setup output, the services' output, and names that were refused."""

import argparse

from spwn_env.cli import common
from spwn_env.environment import Environment
from spwn_env.errors import SpwnEnvError
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help=f"{common.ID_HELP} (default: this worktree's)")


def run(args: argparse.Namespace) -> int:
    session = common.find_session(args.id)
    if not session.folder.is_dir():
        raise SpwnEnvError(f"There is no session {session.id}.", "`spwn-env ls` lists them.")
    printed = False
    for log in sorted(session.folder.glob("*log")):
        with open(log, "rb") as lines:
            for line in lines:
                print(output.harmless(line), end="")
                printed = True
    if session.load() and session.record.spec and (beside := Environment(session).provider.logs()):
        print(output.harmless(beside))
    elif not printed:
        output.say(f"nothing has been built or set up for {session.id}")
    return 0
