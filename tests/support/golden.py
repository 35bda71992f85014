"""Golden files: expected text, kept in tests/golden/. `tests/golden/update.sh` rewrites them."""

import difflib
import os
import re
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "golden"
UPDATE = bool(os.environ.get("UPDATE_GOLDEN"))


def normalise(text, names):
    """Put @NAME@ in place of each value that differs between machines or runs."""
    for name, value in sorted(names.items(), key=lambda item: -len(str(item[1]))):
        text = re.sub(rf"(?<!\w){re.escape(str(value))}(?![^\W_])", f"@{name}@", text)
    text = re.sub(r"projects/-[\w-]+", "projects/@PROJECT@", text)  # Claude's name for a path
    return re.sub(r"\b[0-9a-f]{12,}\b", "@HASH@", text)


def check(name, text):
    path = FOLDER / f"{name}.txt"
    if UPDATE:
        path.write_text(text)
    lines = path.read_text().splitlines(), text.splitlines()
    changes = "\n".join(difflib.unified_diff(*lines, path.name, "now", lineterm=""))
    assert not changes, f"{changes}\nIf you meant this, run tests/golden/update.sh."
