"""Our trigger in Paddock's project.yaml."""

import re
from typing import Any

import yaml

from spwn_env.integrations.settings import SettingsFile, newline_of

NAME = "spwn-env-down"
TRIGGER = {
    "trigger": {"type": "event", "on": "onArchive"},
    # A hook ends this turn. The model sees it only where spwn-env is not installed.
    "run": {"prompt": "Reply that spwn-env is not installed here.", "maxTurns": 1},
    "enabled": True,
}
# Tells a `triggers` key that we added from an empty one of the user's.
_OUR_SECTION = "triggers:  # added by spwn-env"
_ONE_LINE = f"{NAME}: {yaml.safe_dump(TRIGGER, default_flow_style=True, width=999).strip()}"


def snippet() -> str:
    return yaml.safe_dump({"triggers": {NAME: TRIGGER}}, sort_keys=False).rstrip()


def edited(file: SettingsFile, *, remove: bool) -> str:
    """The file's text with our trigger in it, or out of it."""
    text = file.text
    try:
        rest, ours = _meaning(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise file.refusal(f"it is not a valid project ({' '.join(str(error).split())})") from None
    if (ours is None) == remove:
        return text
    # YAML has more layouts than these edits know, so the result is read back before it is used.
    try:
        text = _without(text) if remove else _with(text)
        if _meaning(text) == (rest, None if remove else TRIGGER):
            return text
    except (yaml.YAMLError, ValueError):
        pass
    raise file.refusal(
        "its layout cannot be edited safely",
        f"{'Remove' if remove else 'Add'} this trigger yourself, and run this again:\n{snippet()}",
    )


def _meaning(text: str) -> tuple[dict[str, Any], Any]:
    """All but our trigger, and our trigger."""
    project = yaml.safe_load(text)
    project = {} if project is None else project
    if not isinstance(project, dict) or not isinstance(project.get("triggers") or {}, dict):
        raise ValueError("the file and its `triggers` must be mappings")
    triggers = dict(project.get("triggers") or {})
    ours = triggers.pop(NAME, None)
    return {**project, "triggers": triggers}, ours


def _with(text: str) -> str:
    root = yaml.compose(text, yaml.SafeLoader)
    section = _member(root, "triggers")
    if section is None:
        indent = " " * root.start_mark.column if root else ""
        end = root.end_mark.index if root else len(text)
        lines = [indent + _OUR_SECTION, *_block(indent + "  ")]
        return _insert_lines(text, len(re.sub(r"\r?\n\Z", "", text[:end])), lines)
    key, triggers = section
    start, end = triggers.start_mark.index, triggers.end_mark.index
    if text[start:end].startswith("{"):
        return text[: start + 1] + _ONE_LINE + (", " if triggers.value else "") + text[start + 1 :]
    if isinstance(triggers, yaml.MappingNode):
        column = triggers.value[0][0].start_mark.column
    else:
        column = key.start_mark.column + 2
    return _insert_lines(text, _line_end(text, key.end_mark.index), _block(" " * column))


def _without(text: str) -> str:
    section = _member(yaml.compose(text, yaml.SafeLoader), "triggers")
    ours = section and _member(section[1], NAME)
    if not section or not ours:
        raise ValueError("the trigger comes from a merge key")
    start, end = ours[0].start_mark.index, _content_end(text, ours[1])
    if text[section[1].start_mark.index] == "{":
        return text[:start] + re.sub(r"\A, ?", "", text[end:])
    if len(section[1].value) == 1 and text.startswith(_OUR_SECTION, section[0].start_mark.index):
        start = section[0].start_mark.index
    return re.sub(r"(\r?\n)? *\Z", "", text[:start]) + text[_line_end(text, end) :]


def _member(mapping: Any, name: str) -> tuple[Any, Any] | None:
    members = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    return next((member for member in reversed(members) if member[0].value == name), None)


def _content_end(text: str, node: Any) -> int:
    """A block's own end mark lies past the comments and blank lines that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return len(text[: node.end_mark.index].rstrip())


def _block(indent: str) -> list[str]:
    return [indent + line.removeprefix("  ") for line in snippet().split("\n")[1:]]


def _insert_lines(text: str, line_end: int, lines: list[str]) -> str:
    return text[:line_end] + "".join(newline_of(text) + line for line in lines) + text[line_end:]


def _line_end(text: str, position: int) -> int:
    return position + len(re.split(r"\r?\n", text[position:], maxsplit=1)[0])
