"""The first release, in place of a user's spwn-env."""

import shutil
import sys
from contextlib import contextmanager

from tests.support import lab
from tests.support.user import write


@contextmanager
def installed(user):
    """Yields its folder. Afterwards it is gone, as after an upgrade."""
    release, program = user.root / "release", user.bin / "spwn-env"
    shutil.copytree(lab.value("release", "LAB_RELEASE"), release)
    # An installation of its own: the release's package, with our dependencies.
    user.run(sys.executable, "-m", "venv", "--without-pip", release / "venv")
    (site,) = release.glob("venv/lib/*/site-packages")
    ours = [path for path in sys.path if path.endswith("site-packages")]
    write(site, {"release.pth": "\n".join([str(release), *ours])})
    write(release, {"start": f'#!/bin/sh\nexec {release}/venv/bin/python -I -m spwn_env "$@"\n'})
    current = program.readlink()
    program.unlink()
    program.symlink_to(release / "start")
    try:
        yield release
    finally:
        program.unlink()
        program.symlink_to(current)
        shutil.rmtree(release)
