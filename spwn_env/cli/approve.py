"""Show what this repo's config asks of your machine, and record your consent for the repo and all
of its worktrees."""

import argparse
import os
import sys

from spwn_env import config
from spwn_env.config import approval
from spwn_env.errors import SpwnEnvError
from spwn_env.model.repo import find_repo
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("-y", "--yes", action="store_true", help="approve without a question")
    choice.add_argument("--revoke", action="store_true", help="forget all consent for this repo")


def run(args: argparse.Namespace) -> int:
    repo = find_repo(os.getcwd())
    if args.revoke:
        approval.revoke(repo)
        print("Consent is withdrawn. Running environments keep what they have until `down`.")
        return 0
    loaded = config.load(repo, preview=True)
    for warning in loaded.warnings:
        output.warn(warning)
    permissions = approval.outstanding(repo, loaded.spec)
    if not permissions:
        print("Nothing is waiting for approval.")
        return 0
    print(output.harmless(approval.describe(repo, permissions)), flush=True)
    if not (args.yes or _user_agrees()):
        raise SpwnEnvError(
            "Nothing was approved.", "To allow it, answer yes on a terminal, or add --yes."
        )
    approval.grant(repo, permissions)
    print("Approved for this repo and all of its worktrees.")
    return 0


def _user_agrees() -> bool:
    if not sys.stdin.isatty():
        return False
    print("Allow this? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
