"""Installing spwn-env as a user does: outside the checkout, with no development tools."""

import os
import sys

from tests.support import lab
from tests.support.user import run

SOURCES = ["README.md", "pyproject.toml", "images", "spwn_env"]


def pip(*args, python=None):
    """The lab reaches no index, so pip takes everything from its folder of wheels."""
    env = {
        "PATH": os.environ["PATH"],
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_FIND_LINKS": lab.value("wheels", "LAB_WHEELS"),
    }
    chosen = ["--python", python] if python else []
    return run([os.environ["LAB_PIP"], "--quiet", *chosen, *args], env=env, cwd="/")


def build_wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, lab.CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(requirement, venv, *options):
    """Returns the `spwn-env` program of a new virtualenv."""
    run([sys.executable, "-m", "venv", "--without-pip", venv], env={}, cwd="/")
    pip("install", *options, requirement, python=venv / "bin/python")
    return venv / "bin/spwn-env"
