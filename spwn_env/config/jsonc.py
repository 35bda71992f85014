"""JSON with comments and trailing commas. They become spaces, so errors keep their line."""

import json
import re
from pathlib import Path
from typing import Any

from spwn_env.config import reading

# Strings and comments match even when they never end, which keeps the scan linear.
_TOKEN = r'(?s)"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)|[^\S\n]+|[^"\s/,\[\]{}]+|.'


def parse(text: str, origin: Path | str) -> Any:
    pieces: list[str] = []
    depth, comma, previous = 0, None, ""
    for match in re.finditer(_TOKEN, text):
        token = match[0]
        if token.startswith("/*") and not token[2:].endswith("*/"):
            line = reading.line_at(text, match.start())
            raise reading.malformed(origin, line, "this comment never ends.")
        if token.isspace() or token.startswith(("//", "/*")):
            pieces.append(" " + "\n" * token.count("\n"))
            continue
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if depth > reading.DEEPEST:
            raise reading.too_deep(origin, reading.line_at(text, match.start()))
        if comma is not None and token in ("]", "}"):
            pieces[comma] = " "
        comma = len(pieces) if token == "," and previous not in ("[", "{") else None
        previous = token
        pieces.append(token)
    plain = "".join(pieces)
    try:
        return json.loads(plain.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        cause = "the file ends too soon" if error.pos >= len(plain.rstrip()) else cause
        raise reading.malformed(origin, error.lineno, f"{cause}.") from None
    except ValueError:
        raise reading.malformed(origin, None, "a number is too long.") from None
