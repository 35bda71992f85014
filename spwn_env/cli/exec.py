"""Run a command inside, in the current folder, bringing the environment up if need be."""

import argparse
import os
import signal
from typing import NoReturn

from spwn_env import lifecycle
from spwn_env.cli import common, root
from spwn_env.entry import launcher
from spwn_env.errors import COULD_NOT_ENTER, SetupFailed, SpwnEnvError, UsageError
from spwn_env.integrations import spwn
from spwn_env.model.record import Request
from spwn_env.model.repo import find_repo
from spwn_env.model.session import Session
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--id", help=f"{common.ID_HELP} (default: this worktree's)")
    parser.add_argument("--root", action="store_true", help=root.HELP)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("No command was given.", "Usage: spwn-env exec [--id ID] -- COMMAND…")
    if args.id is None and spwn.is_verifying():
        return _verify(command)
    session, tries = open_session(args.id)
    enter(session, command, tty=os.isatty(0) and os.isatty(1), tries=tries, as_root=args.root)


def open_session(id: str | None) -> tuple[Session, int]:
    """A session that has a config, and how often its setup has just failed.

    One that has a config already is left as it is: others may be working in it.
    """
    session = common.find_session(id)
    if not (session.load() and session.record.spec and session.launcher.exists()):
        common.announce_if_new(session, id)
        request = session.record.request if session.load() else common.request_here()
        return session, _make(session, request)
    return session, 0


def enter(
    session: Session, command: list[str], *, tty: bool, tries: int, as_root: bool = False
) -> NoReturn:
    if as_root:
        folder, tty = _folder(session) or session.repo.worktree, tty and os.isatty(0)
        raise SystemExit(root.run(session, command, folder, tty=tty, tries=tries))
    argv = _argv(session, command, tty=tty, tries=tries)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(argv[0], argv)


def _verify(command: list[str]) -> int:
    """Run in an environment of the trial worktree's own. spwn fires no hook to remove that."""
    import subprocess

    merging = common.find_session(None)
    asked = merging.record.request if merging.load() else common.request_here()
    request = Request(find_repo(os.getcwd()).worktree, asked.project, asked.provider, asked.image)
    trial = Session.named(f"verify-{os.urandom(4).hex()}")
    for ending in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    try:
        tries = _make(trial, request)
        code = subprocess.call(_argv(trial, command, tty=False, tries=tries))
    finally:
        lifecycle.down(trial)
    return code if code >= 0 else 128 - code


def _make(session: Session, request: Request) -> int:
    """Returns the launcher's `--tries`: after a failed setup, it must not try that again."""
    try:
        lifecycle.up(session, request, ask=common.asker())
    except SetupFailed as error:  # the launcher decides whether the command may run
        output.say(str(error))
        return 1
    except UsageError:
        raise
    except SpwnEnvError as error:
        output.say(str(error))
        raise SystemExit(COULD_NOT_ENTER) from None
    return 0


def _folder(session: Session) -> str:
    here, worktree = os.getcwd(), session.repo.worktree
    return here if os.path.commonpath([here, worktree]) == worktree else ""


def _argv(session: Session, command: list[str], *, tty: bool, tries: int) -> list[str]:
    folder = _folder(session)
    terminal = [f"{n}={os.environ[n]}" for n in ("TERM", "COLORTERM") if tty and n in os.environ]
    program, *mode = launcher.prefix(session, tty=tty)
    options = [*(["--tries", str(tries)] if tries else []), *mode, "--cwd", folder, "--"]
    return [program, *options, *(["env", *terminal] if terminal else []), *command]
