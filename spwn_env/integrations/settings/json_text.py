"""Adding items to valid JSON text, and taking them out, in the style of what is around them."""

import json
import re
from typing import Any, NamedTuple

from spwn_env.integrations.settings import newline_of

Keys = tuple[str | int, ...]  # the way from the root to a value

_decoder = json.JSONDecoder()
_SEPARATORS = re.compile(r"[\s,:]*")


class Item(NamedTuple):
    key: str | int
    start: int  # of a member's name, or of an array's element
    value: int
    end: int


def append(text: str, keys: Keys, name: str | None, value: Any) -> str:
    """Add a last member to the object at `keys` or, with no name, a last element to the array."""
    container = _find(text, keys)
    items = _items(text, container)
    unit = _indent_unit(text)
    rendered = json.dumps(value, indent=unit)
    rendered = rendered if name is None else f"{json.dumps(name)}: {rendered}"
    outer = "" if unit is None else newline_of(text) + _indent_at(text, container.start)
    if not items:
        inner = outer + (unit or "")
        return set_blank(text, keys, inner + rendered.replace("\n", inner) + outer)
    last = items[-1]
    gap = text[len(text[: last.start].rstrip()) : last.start]
    if "\n" in gap:
        rendered = rendered.replace("\n", newline_of(text) + _indent_at(text, last.start))
    else:
        rendered, gap = re.sub(r"\n\s*", " ", rendered), " "
    return f"{text[: last.end]},{gap}{rendered}{text[last.end :]}"


def remove(text: str, keys: Keys) -> str:
    """Undo `append`, except that a container that is left empty has nothing between its ends."""
    items = _items(text, _find(text, keys[:-1]))
    index = items.index(_find(text, keys))
    if index:
        return text[: items[index - 1].end] + text[items[index].end :]
    if items[1:]:
        return text[: items[0].start] + text[items[1].start :]
    return set_blank(text, keys[:-1], "")


def blank(text: str, keys: Keys) -> str | None:
    """The white space in an empty container. None when it has items."""
    container = _find(text, keys)
    inside = text[container.value + 1 : container.end - 1]
    return None if inside.strip() else inside


def set_blank(text: str, keys: Keys, inside: str) -> str:
    container = _find(text, keys)
    return text[: container.value + 1] + inside + text[container.end - 1 :]


def _find(text: str, keys: Keys) -> Item:
    start = _skip(text, 0)
    found = Item("", start, start, len(text.rstrip()))
    for key in keys:
        # Of two members with one name, the hosts read the last.
        found = [item for item in _items(text, found) if item.key == key][-1]
    return found


def _items(text: str, container: Item) -> list[Item]:
    items: list[Item] = []
    end = container.value + 1
    while (start := _skip(text, end)) < container.end - 1:
        key, value = len(items), start
        if text[container.value] == "{":
            key, after = _decoder.raw_decode(text, start)
            value = _skip(text, after)
        end = _decoder.raw_decode(text, value)[1]
        items.append(Item(key, start, value, end))
    return items


def _skip(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]


def _indent_unit(text: str) -> str | None:
    """One level of indentation. None for a file that has all its content on one line."""
    if indented := re.search(r"\n([ \t]+)\S", text):
        return indented[1]
    return None if '"' in text and "\n" not in text.strip() else "  "
