"""Open a shell inside, in the current folder: the kind that you typed this in, if it is there."""

import argparse
from contextlib import suppress

from spwn_env.cli import common, root
from spwn_env.cli.exec import enter, open_session

_FIRST_THAT_EXISTS = 'command -v "$1" >/dev/null && exec "$1"; exec "$2"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--id", help=f"{common.ID_HELP} (default: this worktree's)")
    parser.add_argument("--root", action="store_true", help=root.HELP)


def run(args: argparse.Namespace) -> int:
    session, tries = open_session(args.id)
    liked = session.spec.shell or users_shell() or session.record.shell
    command = ["/bin/sh", "-c", _FIRST_THAT_EXISTS, "sh", liked, session.record.shell]
    # Even on pipes: only the terminal's prefix opens after a failed setup.
    enter(session, command, tty=True, tries=tries, as_root=args.root)


def users_shell() -> str | None:
    import shellingham

    with suppress(shellingham.ShellDetectionFailure):
        name: str = shellingham.detect_shell()[0]
        return None if name in ("sh", "dash") else name
    return None
