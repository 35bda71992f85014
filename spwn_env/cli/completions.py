"""Print a completion script, as in: eval "$(spwn-env completions)"."""

import argparse

from spwn_env.errors import UsageError

SHELLS = ("bash", "zsh", "fish", "tcsh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=SHELLS, help="default: the one that you are in")


def run(args: argparse.Namespace) -> int:
    import shtab

    from spwn_env.cli import COMMANDS, build_parser
    from spwn_env.cli.shell import users_shell

    shell = args.shell or users_shell()
    if shell not in shtab.SUPPORTED_SHELLS:
        raise UsageError(
            f"There are no completions for {shell or 'this shell'}.",
            f"Name one of: {', '.join(shtab.SUPPORTED_SHELLS)}.",
        )
    print(shtab.complete(build_parser(list(COMMANDS)), shell))
    return 0
