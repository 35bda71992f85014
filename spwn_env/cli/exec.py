"""Run a command inside, in the current folder, bringing the environment up if need be."""

import argparse
import os
import signal
from typing import NoReturn

from spwn_env import launcher, lifecycle, output
from spwn_env.cli import common
from spwn_env.errors import COULD_NOT_ENTER, SpwnEnvError, UsageError
from spwn_env.state import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--id", help="the session (default: this worktree's)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("No command was given.", "Usage: spwn-env exec [--id ID] -- COMMAND…")
    enter(open_session(args.id), command)


def open_session(id: str | None) -> Session:
    """A session that has a config. One that has is left as it is: others may be working in it."""
    session = common.find_session(id)
    if not (session.load() and session.record.spec and session.launcher.exists()):
        request = session.record.request if session.load() else common.request_here()
        try:
            lifecycle.up(session, request, ask=common.asker())
        except UsageError:
            raise
        except SpwnEnvError as error:
            output.say(str(error))
            raise SystemExit(COULD_NOT_ENTER) from None
    return session


def enter(session: Session, command: list[str]) -> NoReturn:
    here, worktree = os.getcwd(), session.repo.worktree
    folder = here if os.path.commonpath([here, worktree]) == worktree else ""
    tty = os.isatty(0) and os.isatty(1)
    terminal = [f"{n}={os.environ[n]}" for n in ("TERM", "COLORTERM") if tty and n in os.environ]
    argv = [*launcher.prefix(session, tty=tty), "--cwd", folder, "--"]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(argv[0], [*argv, *(["env", *terminal] if terminal else []), *command])
