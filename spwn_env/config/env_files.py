"""Files of NAME=value lines. They hold secrets, so a Spec refers to their values by an alias."""

import os
import re
from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from spwn_env.config import reading

_ALIAS = "SPWN_ENV_FILE"


def alias(index: int, name: str) -> str:
    """The host variable that stands for `name` in the Spec's env file number `index`."""
    return f"{_ALIAS}{index + 1}_{name}"


def is_alias(name: str) -> bool:
    return bool(re.match(rf"{_ALIAS}\d+_", name))


def unaliased(name: str) -> str:
    return re.sub(rf"^{_ALIAS}\d+_", "", name)


def values(paths: Sequence[str]) -> dict[str, str]:
    """The values by alias. A file that has gone, or has become a link, gives none."""
    return {
        alias(index, name): value
        for index, path in enumerate(paths)
        if os.path.isfile(path) and os.path.realpath(path) == path
        for name, value in read(path).items()
        if value is not None
    }


def read(path: str, *, strict: bool = False) -> dict[str, str | None]:
    """A name with no value is one that the file wants from the host."""
    from dotenv.parser import parse_stream

    found = {}
    for binding in parse_stream(StringIO(reading.read_text(Path(path)))):
        # Docker takes a name such as log.level, which is then ignored with a warning.
        pattern = r"[\w.-]+" if strict and binding.value is not None else r"[A-Za-z_][A-Za-z0-9_]*"
        if binding.key and re.fullmatch(pattern, binding.key):
            found[binding.key] = binding.value
        elif strict and (binding.error or binding.key):
            said = binding.original.string
            line = binding.original.line + said.count("\n", 0, len(said) - len(said.lstrip()))
            raise reading.malformed(path, line, "this is not NAME=value.")
    return found
