"""The command line: the parser, and the one place where a failure becomes a message."""

import argparse
import atexit
import sys
from collections.abc import Sequence
from functools import partial
from gc import disable as disable_collector
from gc import freeze as skip_collection

from spwn_env import __version__
from spwn_env.cli.commands import Command, argument
from spwn_env.errors import FAILURES, UsageError, explain
from spwn_env.util import output

COMMANDS = {
    "init": "install or remove the hooks for spwn or another host",
    "up": "create or start a session's environment",
    "apply": "bring a changed config to running sessions",
    "stop": "stop an environment, to free its memory",
    "down": "remove an environment",
    "exec": "run a command inside a session",
    "shell": "open a shell inside a session",
    "cp": "copy a file or folder out of a session, or into it",
    "run": "run an agent here, with its shell commands inside a session",
    "ls": "list the sessions",
    "config": "show the settings, and where each came from",
    "approve": "consent to what this repo's config asks of your machine",
    "accept": "review and apply a session's changes to protected files",
    "logs": "show the output of a session's build, setup and services",
    "doctor": "find problems, and say how to fix them",
    "gc": "remove what no session needs any more",
    "uninstall": "save all work, then remove all that spwn-env has made",
    "completions": "print a shell completion script",
}
INTERNAL_COMMANDS = ("revive", "agent", "hook", "remote", "values")

_SHELLS = ("bash", "zsh", "fish", "tcsh")
_VERBOSE = "show each program that is run, and how long it took"
_FORMATTER = partial(argparse.HelpFormatter, width=80)  # asking the terminal imports shutil


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    chosen = next((word for word in words if not word.startswith("-")), None)
    # Building the other commands' parsers would cost every `up` a few milliseconds.
    known = chosen in COMMANDS or chosen in INTERNAL_COMMANDS
    # These are over before their garbage matters, and collecting takes a tenth of their time.
    if chosen in ("up", "down", "revive", "remote") and "--all" not in words:
        disable_collector()
        atexit.register(skip_collection)
        _import_msgspec()
    parser = build_parser([chosen] if chosen and known else list(COMMANDS))
    try:
        args = parser.parse_args(words)
    except SystemExit as ending:
        if chosen == "up" and ending.code:
            from spwn_env.integrations import spwn

            spwn.report_refusal()
        raise
    output.verbose |= getattr(args, "verbose", False)
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except FAILURES as error:
        failure = explain(error)
        output.say(str(failure))
        return failure.exit_code


def _import_msgspec() -> None:
    """Keep msgspec from its optional import of typing_extensions, which takes a tenth of `up`."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        import msgspec  # noqa: F401

        del sys.modules["typing_extensions"]


def build_parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spwn-env",
        description="Give each coding-agent session its own environment.",
        formatter_class=_FORMATTER,
    )
    parser.add_argument("--version", action="version", version=f"spwn-env {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help=_VERBOSE)
    parsers = parser.add_subparsers(metavar="COMMAND", required=True, prog="spwn-env")
    for name in names:
        run, arguments = _find_command(name)
        command = parsers.add_parser(
            name, help=COMMANDS.get(name), description=run.__doc__, formatter_class=_FORMATTER
        )
        command.add_argument(
            "-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help=_VERBOSE
        )
        for add_to in arguments:
            add_to(command)
        command.set_defaults(run=run)
    return parser


def _find_command(name: str) -> Command:
    """Import only the command's own module: imports are much of the time that a command takes."""
    match name:
        case "up" | "apply" | "stop" | "down":
            from spwn_env.cli.sessions import commands
        case "exec" | "shell" | "run":
            from spwn_env.cli.exec import commands
        case "cp" | "accept":
            from spwn_env.cli.files import commands
        case "ls" | "logs":
            from spwn_env.cli.status import commands
        case "init" | "config" | "approve":
            from spwn_env.cli.project import commands
        case "doctor":
            from spwn_env.cli.doctor import commands
        case "gc" | "uninstall":
            from spwn_env.cli.cleanup import commands
        case "completions":
            help = "the shell (default: the one that you are in)"
            return Command(_completions, [argument("shell", nargs="?", choices=_SHELLS, help=help)])
        case _:
            from spwn_env.cli.internal import commands
    return commands[name]


def _completions(args: argparse.Namespace) -> None:
    """Print a completion script, as in: eval "$(spwn-env completions)"."""
    import shtab

    from spwn_env.cli.exec import users_shell

    shell = args.shell or users_shell()
    if shell not in shtab.SUPPORTED_SHELLS:
        raise UsageError(
            f"There are no completions for {shell or 'this shell'}.",
            f"Name one of: {', '.join(shtab.SUPPORTED_SHELLS)}.",
        )
    print(shtab.complete(build_parser(list(COMMANDS)), shell))
