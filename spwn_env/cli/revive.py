"""Called by a launcher that could not enter: repair its environment."""

import argparse
import os
from pathlib import Path

from spwn_env import lifecycle
from spwn_env.errors import SetupFailed, SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.util import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)


def run(args: argparse.Namespace) -> int:
    if os.environ.get("SPWN_ENV_STEP"):  # our caller's caller holds the lock
        raise SpwnEnvError("The environment went away during setup.", "Try again.")
    try:
        lifecycle.revive(Session(args.folder))
    except SetupFailed as failure:  # the new launcher decides who may enter
        output.say(str(failure))
    return 0
