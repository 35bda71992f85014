"""Editing the user's settings files as text, so that all that is not ours keeps its bytes."""

import os
from pathlib import Path

from spwn_env.errors import UsageError
from spwn_env.util import files

_BOM = "\ufeff"


class SettingsFile:
    """A file as it was read. `text` has no byte order mark, and is empty for a missing file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.target = Path(os.path.realpath(path))  # dotfile managers leave links here
        self.exists = self.target.exists()
        try:
            content = self.target.read_bytes().decode() if self.exists else ""
        except UnicodeDecodeError:
            raise self.refusal("it is not UTF-8 text") from None
        self._bom = _BOM if content.startswith(_BOM) else ""
        self.text = content.removeprefix(_BOM)

    def refusal(self, reason: str, remedy: str = "Fix it, then run this again.") -> UsageError:
        return UsageError(f"{self.path} was left alone: {reason}.", remedy)

    def write(self, text: str) -> None:
        if self.exists and not os.access(self.target, os.W_OK):
            raise self.refusal("it is read-only")
        mode = self.target.stat().st_mode & 0o777 if self.exists else 0o644
        self.target.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self.target, (self._bom + text).encode(), mode)


def newline_of(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
