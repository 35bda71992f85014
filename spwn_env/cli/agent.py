"""Called by a launcher: share a renewed login again, or bring in a conversation to be resumed."""

import argparse
from pathlib import Path

from spwn_env.features.agents import login, transcripts
from spwn_env.model.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("login", "resume", "fork"))
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("conversation", nargs="?")


def run(args: argparse.Namespace) -> int:
    if args.action == "login":
        login.share_all()
    elif (session := Session(args.folder)).load():
        transcripts.bring_in(session, args.conversation, as_copy=args.action == "fork")
    return 0
