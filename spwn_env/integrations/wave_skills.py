"""Wave runs a skill's inline commands, !`like this`, with the host's /bin/sh. Find such skills."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from spwn_env.errors import SpwnEnvError

_INLINE_COMMAND = re.compile(r"!`[^`]+`|```!")
_CAUSE = "Wave would run them on the user's machine, so the skill was not loaded."


def refuse_inline_commands(name: str, arguments: str, folders: Iterable[Path]) -> None:
    """`folders` are those in which Wave may have been started."""
    if _INLINE_COMMAND.search(arguments):  # Wave puts them into the skill's text first
        raise SpwnEnvError(
            f"The arguments hold inline shell commands. {_CAUSE}",
            "Run those with the Bash tool, and pass plain text.",
        )
    own_name = name.rpartition(":")[2]
    named = re.compile(rf"""^\s*name\s*:\s*["']?{re.escape(own_name)}["']?\s*$""", re.MULTILINE)
    for path in filter(os.path.isfile, _skill_files(folders, of_plugins=":" in name)):
        with suppress(OSError):
            text = path.read_text("utf-8", "replace")
            if (path.parent.name == own_name or named.search(text)) and _INLINE_COMMAND.search(
                text
            ):
                raise SpwnEnvError(
                    f"The skill {name} has inline shell commands. {_CAUSE}",
                    f"Read {path}, run the commands that you need with the Bash tool, "
                    "and follow the rest of it.",
                )


def _skill_files(folders: Iterable[Path], *, of_plugins: bool) -> Iterator[Path]:
    builtin = Path(os.environ.get("TMPDIR") or "/tmp", "wave-builtin")
    for root in (*dict.fromkeys(folders), Path.home()):
        for agent in (".wave", ".claude", ".agents"):
            with suppress(OSError):
                yield from (skill / "SKILL.md" for skill in (root / agent / "skills").iterdir())
    plugins = (Path.home() / ".wave/plugins").rglob("SKILL.md") if of_plugins else ()
    yield from chain(plugins, builtin.rglob("SKILL.md"))
