"""Our hooks in a settings.json of Claude Code's format, which Wave shares."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from spwn_env.integrations.protocol import Hook
from spwn_env.integrations.settings import SettingsFile, json_text
from spwn_env.integrations.settings.json_text import Keys
from spwn_env.util import files

_NEW_FILE = "{}\n"


class Before(msgspec.Struct):
    """The empty things that were there before our hooks, which the file no longer shows.

    A stored format. It is no copy of the file, because settings can hold secrets.
    """

    version: int = 1
    folder: bool = False
    file: bool = False
    blank_file: str | None = None
    containers: dict[str, str] = {}  # such as "hooks/SessionEnd" -> the white space in it


def install(path: Path, host: str, hooks: Sequence[Hook]) -> list[str]:
    """Make `hooks` the hooks of ours that `host` has in this file. None at all removes them."""
    file = SettingsFile(path)
    original = file.text if file.text.strip() else _NEW_FILE
    settings = _parse(file, original)
    note = files.state_dir() / "settings" / files.digest(str(file.target))
    before = Before(folder=path.parent.is_dir(), file=file.exists)
    if any(_ours(original, "")):
        before = _recall(note)
    elif file.exists and not file.text.strip():
        before.blank_file = file.text

    text = original
    wanted = {(hook.event, hook.command) for hook in hooks}
    while outdated := [keys for keys, found in _ours(text, host) if found not in wanted]:
        text = _take_out(text, outdated[0], before)
    present = {found for _, found in _ours(text, host)}
    for hook in hooks:
        if (hook.event, hook.command) not in present:
            text = _put_in(text, hook, before)

    if text == original:
        lines = [f"{path} already has the hooks." if hooks else f"{path} has no hooks to remove."]
    elif hooks:
        files.private_dir(note.parent)
        files.write_atomically(note, msgspec.json.encode(before))
        file.write(text)
        lines = [f"Added the hooks to {path}."]
    else:
        _restore(file, text, before)
        if not any(_ours(text, "")):
            note.unlink(missing_ok=True)
        lines = [f"Removed the hooks from {path}."]
    if hooks and settings.get("disableAllHooks"):
        lines.append("Warning: that file sets disableAllHooks, so commands still run on the host.")
    return lines


def _parse(file: SettingsFile, text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise file.refusal(f"it is not valid JSON ({error})") from None
    if not isinstance(settings, dict):
        raise file.refusal("it does not hold a JSON object")
    events = settings.get("hooks", {})
    if not isinstance(events, dict) or not all(isinstance(v, list) for v in events.values()):
        raise file.refusal('"hooks" must be an object with a list for each event')
    return settings


def _recall(note: Path) -> Before:
    try:
        return msgspec.json.decode(note.read_bytes(), type=Before)
    except (FileNotFoundError, msgspec.MsgspecError):
        return Before()  # the hooks were installed on another machine


def _ours(text: str, host: str) -> Iterator[tuple[Keys, tuple[str, str]]]:
    """The keys, event and command of each hook of ours for `host`; for any host if it is empty."""
    for event, groups in json.loads(text).get("hooks", {}).items():
        for position, group in enumerate(groups):
            entries = group.get("hooks") if isinstance(group, dict) else None
            for index, entry in enumerate(entries if isinstance(entries, list) else []):
                command = entry.get("command") if isinstance(entry, dict) else None
                if isinstance(command, str) and f"spwn-env hook {host}" in command:
                    yield ("hooks", event, position, "hooks", index), (event, command)


def _put_in(text: str, hook: Hook, before: Before) -> str:
    entry = {"type": "command", "command": hook.command, "timeout": hook.timeout}
    group = {**({"matcher": hook.matcher} if hook.matcher else {}), "hooks": [entry]}
    settings = json.loads(text)
    keys: Keys
    value: object
    if "hooks" not in settings:
        keys, name, value = (), "hooks", {hook.event: [group]}
    elif hook.event not in settings["hooks"]:
        keys, name, value = ("hooks",), hook.event, [group]
    else:
        keys, name, value = ("hooks", hook.event), None, group
    if (inside := json_text.blank(text, keys)) is not None:
        before.containers[_label(keys)] = inside
    return json_text.append(text, keys, name, value)


def _take_out(text: str, entry: Keys, before: Before) -> str:
    """Remove a hook, and each container around it that was only there to hold it."""
    text = json_text.remove(text, entry)
    if json_text.blank(text, entry[:-1]) is None:
        return text  # the user has put a hook of their own into our group
    keys = entry[:3]
    while keys:
        text, keys = json_text.remove(text, keys), keys[:-1]
        if json_text.blank(text, keys) is None:
            break
        if _label(keys) in before.containers:
            return json_text.set_blank(text, keys, before.containers[_label(keys)])
    return text


def _restore(file: SettingsFile, text: str, before: Before) -> None:
    if json.loads(text):
        file.write(text)
    elif before.file or file.path.is_symlink():
        file.write(text if before.blank_file is None else before.blank_file)
    else:
        file.path.unlink()
        if not before.folder:
            with suppress(OSError):
                file.path.parent.rmdir()


def _label(keys: Keys) -> str:
    return "/".join(map(str, keys))
