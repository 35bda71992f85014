"""Claude Code's hook protocol, which Wave and Paddock share: commands, input and replies.

Installed commands get committed to repos, so all that they name must keep working for good.
"""

import json
import os
import select
import time
from typing import Any, NamedTuple

import msgspec

from spwn_env.errors import SpwnEnvError

GUARD = "PreToolUse"
REFUSE = 2  # the only exit code that stops a tool; every other failure lets it run

_LARGEST_INPUT = 10 << 20
_INPUT_SECONDS = 3
_INSIDE = '[ -n "$SPWN_ENV_SESSION" ]'
# A host takes a hook that left its input unread for a broken one, and runs the tool.
_DRAIN = "cat >/dev/null"
_NOT_INSTALLED = (
    "spwn-env is not on PATH, and shell commands here must run in its environment. "
    "Install it, then start a new session."
)


class Hook(NamedTuple):
    event: str
    command: str
    timeout: int  # seconds
    matcher: str | None = None


class Event(msgspec.Struct):
    """The part of a hook's input that we use."""

    hook_event_name: str
    session_id: str
    cwd: str
    prompt: str = ""
    tool_name: str = ""
    tool_input: Any = None

    def is_for(self, tools: tuple[str, ...]) -> bool:
        """A tool with no name could be any."""
        return not self.tool_name or self.tool_name in tools


def hook(host: str, event: str, timeout: int) -> Hook:
    return Hook(event, f"if {_INSIDE}; then {_DRAIN}; else {_call(host, event)}; fi", timeout)


def guard(host: str, tools: str, routed: str) -> Hook:
    """A hook that refuses `tools` unless the shell test `routed` holds, or spwn-env allows them.

    It runs before every command, so it starts Python only when that test fails.
    """
    command = (
        f"if {_INSIDE} || {routed}; then {_DRAIN}; "
        f"elif command -v spwn-env >/dev/null; then {_call(host, GUARD)} || exit {REFUSE}; "
        f"else {_DRAIN}; echo '{_NOT_INSTALLED}' >&2; exit {REFUSE}; fi"
    )
    return Hook(GUARD, command, 60, tools)


def read_event(name: str) -> Event:
    """The input of the hook that was installed for the event `name`."""
    raw = _read_stdin()
    if not raw.strip():
        raise _bad_input("is empty")
    try:
        # msgspec's own parser refuses the lone surrogate that JavaScript writes for half an emoji.
        event = msgspec.convert(json.loads(raw), Event)
    except msgspec.ValidationError as error:
        raise _bad_input(f"has an unknown shape ({error})") from None
    except (ValueError, RecursionError) as error:
        raise _bad_input(f"is not valid JSON ({error})") from None
    if event.hook_event_name != name:
        raise _bad_input(f"is for the event {event.hook_event_name[:40]!r}, not {name}")
    if not event.session_id or "\0" in event.session_id + event.cwd or event.cwd[:1] != "/":
        raise _bad_input("lacks a session id or an absolute working directory")
    return event


def add_context(text: str) -> None:
    """Answer SessionStart with something for the agent to know."""
    _reply({"hookSpecificOutput": {"hookEventName": "SessionStart", "additionalContext": text}})


def end_turn(reason: str) -> None:
    """Answer UserPromptSubmit so that the prompt never reaches the model."""
    _reply({"decision": "block", "reason": reason})


def _call(host: str, event: str) -> str:
    return f"spwn-env hook {host} {event}"


def _reply(message: object) -> None:
    print(json.dumps(message), flush=True)


def _read_stdin() -> bytes:
    raw = bytearray()
    deadline = time.monotonic() + _INPUT_SECONDS
    while (left := deadline - time.monotonic()) > 0 and select.select([0], [], [], left)[0]:
        if not (chunk := os.read(0, 1 << 20)):
            break
        if len(raw) <= _LARGEST_INPUT:  # the rest is read only to spare the host a broken pipe
            raw += chunk
    if len(raw) > _LARGEST_INPUT:
        raise _bad_input("is over 10 MB")
    return bytes(raw)


def _bad_input(what: str) -> SpwnEnvError:
    return SpwnEnvError(
        f"The hook's input {what}.",
        "Upgrade spwn-env and run `spwn-env init` again for this host, then start a new session.",
    )
