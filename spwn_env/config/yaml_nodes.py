"""YAML as a graph of untyped nodes, of bounded depth and size once its aliases are written out."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from spwn_env.config import reading

MOST_VALUES = 100_000
MOST_CHARACTERS = 10_000_000

# Compose's parser is a port of libyaml, which takes more than PyYAML's own: tabs, for one.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def documents(path: str, text: str) -> list[yaml.Node]:
    try:
        try:
            return _compose(path, text)
        except yaml.scanner.ScannerError:  # Compose also takes tabs on a line with no value
            return _compose(path, re.sub(r"(?m)^[ \t]+(?=#|$)", lambda m: " " * len(m[0]), text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        if "depth" in (error.problem or ""):  # libyaml reads ahead, and may find it first
            raise reading.too_deep(path, line) from None
        raise reading.malformed(path, line, f"{error.problem}.") from None
    except yaml.YAMLError as error:
        raise reading.malformed(path, None, str(error).splitlines()[0]) from None


def _compose(path: str, text: str) -> list[yaml.Node]:
    """PyYAML's own composer recurses, counts nothing, and refuses an anchor's second use."""
    found: list[yaml.Node] = []
    anchors: dict[str, yaml.Node] = {}
    sizes: dict[int, tuple[int, int, int]] = {}  # of a finished node: values, characters, depth
    opened: list[tuple[yaml.Node, int, int]] = []  # with the two counts before it
    values = characters = 0
    event: Any
    for event in yaml.parse(text, _LOADER):
        node: yaml.Node
        mark, anchor = event.start_mark, getattr(event, "anchor", None) or ""
        line = mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            is_map = isinstance(event, yaml.MappingStartEvent)
            node = (yaml.MappingNode if is_map else yaml.SequenceNode)("", [], mark)
            opened.append((node, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            node, values_before, characters_before = opened.pop()
            depth = 1 + max((sizes[id(each)][2] for each in node.value), default=0)
            sizes[id(node)] = values - values_before, characters - characters_before, depth
            if isinstance(node, yaml.MappingNode):
                node.value = list(zip(node.value[::2], node.value[1::2], strict=True))
        elif isinstance(event, yaml.ScalarEvent):
            node = yaml.ScalarNode("", event.value, mark, style=event.style)
            sizes[id(node)] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if id(anchors.get(anchor)) not in sizes:
                cause = f"*{anchor} names no anchor that ends before it."
                raise reading.malformed(path, line, cause)
            node = anchors[anchor]
        else:
            continue
        more_values, more_characters, depth = sizes.get(id(node), (0, 0, 0))
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            values, characters = values + more_values, characters + more_characters
        if len(opened) + depth > reading.DEEPEST:
            raise reading.too_deep(path, line)
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            cause = f"with its aliases written out, it has over {MOST_VALUES:,} values or 10 MB."
            raise reading.malformed(path, line, cause, "Use fewer aliases within aliases.")
        if anchor:
            anchors[anchor] = node
        if id(node) in sizes:
            (opened[-1][0].value if opened else found).append(node)
    return found


def walk(
    node: yaml.Node, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], yaml.Node]]:
    """Every node, with the keys that lead to it. A list's entries have the key ""."""
    yield keys, node
    entries = [("", each) for each in node.value] if isinstance(node, yaml.SequenceNode) else []
    for key, value in (*entries, *members(node)):
        yield from walk(value, (*keys, key))


def members(node: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """A mapping's keys and values, with those that `<<` merges into it."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.value == "<<":
            for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                yield from members(each)
        else:
            yield key.value if isinstance(key, yaml.ScalarNode) else "", value


def texts(node: yaml.Node, key: str) -> Iterator[yaml.Node]:
    """The strings in `node`, following only `key` in a mapping."""
    if isinstance(node, yaml.SequenceNode):
        for each in node.value:
            yield from texts(each, key)
    elif isinstance(node, yaml.MappingNode):
        for each in (value for name, value in members(node) if name == key):
            yield from texts(each, key)
    elif node.value:
        yield node
