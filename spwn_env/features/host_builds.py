"""Dependencies that were installed on a Mac, which spwn copies into each new worktree.

They cannot run in a container, and installing over them would break them for the Mac. So the
session gets an empty folder of its own in their place.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from spwn_env.features.base import Feature
from spwn_env.model.plan import Facts, Plan
from spwn_env.model.spec import Mount
from spwn_env.util import files, output

_REMEDIES = {"node_modules": "npm ci", ".venv": "uv sync", "venv": "python3 -m venv venv"}
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_OF_A_MAC = r"/(Users|Library|Applications|System|opt/homebrew|opt/local|usr/local/(Cellar|opt))/"


class HostBuilds(Feature):
    def prepare(self) -> None:
        worktree = Path(self.session.repo.worktree)
        for name in _REMEDIES:
            folder = worktree / name
            if folder.is_dir() and not folder.is_symlink() and _is_of_a_mac(folder):
                files.private_dir(self.session.stand_ins_dir / name)

    def gather(self, facts: Facts) -> None:
        for name in self._hidden(facts.outputs):
            target = os.path.join(self.session.repo.worktree, name)
            facts.mounts.append(Mount(str(self.session.stand_ins_dir / name), target))

    def started(self, plan: Plan) -> None:
        for name in () if self.spec.steps else self._hidden(plan.outputs):
            output.warn(
                f"{name} was installed for macOS and cannot run inside, so the session has its "
                f"own, which starts empty.\nInstall there, as with `{_REMEDIES[name]}`, or add "
                "that command to `[setup]` in .spwn/env.toml."
            )

    def _hidden(self, outputs: list[str]) -> list[str]:
        """A cached setup's folders hide the host's already."""
        cached = self.spec.cache.outputs if self.spec.cache else ()
        names = (name for name in _REMEDIES if name not in (*outputs, *cached))
        return [name for name in names if (self.session.stand_ins_dir / name).is_dir()]


def _is_of_a_mac(folder: Path) -> bool:
    python = folder / "bin/python"
    real = os.path.realpath(python)
    if python.is_symlink() and re.match(_OF_A_MAC, real) and not Path(real).is_relative_to(folder):
        return True
    with suppress(OSError):
        settings = (folder / "pyvenv.cfg").read_text(errors="replace")
        if re.search(rf"(?m)^home *= *{_OF_A_MAC}", settings) or _is_mach_o(str(python)):
            return True
    return any(
        _is_mach_o(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith((".node", ".dylib", ".so")) or "." not in name
    )


def _is_mach_o(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(4) in _MACH_O
    return False
