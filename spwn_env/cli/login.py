"""Called by a launcher when the host or a session has renewed an agent's login: share it again."""

import argparse

from spwn_env.agents import login


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    login.share_all()
    return 0
