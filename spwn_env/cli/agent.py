"""Called by a launcher: renew or share a login, or bring in a conversation to be resumed."""

import argparse
from pathlib import Path

from spwn_env.features.agents import CLAUDE, login, renewal, transcripts
from spwn_env.model.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("login", "renew", "resume", "fork"))
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("conversation", nargs="?")


def run(args: argparse.Namespace) -> int:
    if args.action == "login":
        login.share_all()
    elif not (session := Session(args.folder)).load() or not session.record.spec:
        pass
    elif args.action == "renew":
        if renewal.is_due() and not _has_a_key(session):
            renewal.wait_for_turn()
    else:
        transcripts.bring_in(session, args.conversation, as_copy=args.action == "fork")
    return 0


def _has_a_key(session: Session) -> bool:
    from spwn_env.features import secrets

    switches = (name for cloud in CLAUDE.clouds for name in cloud.switches)
    return bool({*CLAUDE.keys, *switches} & {*secrets.resolve(session), *session.spec.env})
