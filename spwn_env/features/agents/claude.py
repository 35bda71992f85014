"""What Claude Code needs to reach its prompt, with no dialog, in a home that it has never seen."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from spwn_env.features.agents import CLAUDE, login

_HOST_ONLY = ("projects", "installMethod", "githubRepoPaths")
_TOKENS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_LONGEST_SLUG = 200


def slug(folder: str) -> str:
    """The name in projects/ of the folder that holds the transcripts of a working directory."""
    encoded = folder.encode("utf-16-be", "replace")  # Claude counts as JavaScript does
    units = [int.from_bytes(encoded[i : i + 2]) for i in range(0, len(encoded), 2)]
    name = re.sub("[^a-zA-Z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _LONGEST_SLUG:
        return name
    total = 0
    for unit in units:
        total = (total * 31 + unit) % 2**32
    total, suffix = min(total, 2**32 - total), ""
    while total:
        total, digit = divmod(total, 36)
        suffix = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + suffix
    return f"{name[:_LONGEST_SLUG]}-{suffix or 0}"


def state_file(main: str, trusted: list[str], values: Mapping[str, str]) -> bytes:
    """A session's .claude.json: the user's own, onboarded, and knowing only this repo."""
    host = _host_state()
    state = {"theme": "dark", **{k: v for k, v in host.items() if k not in _HOST_ONLY}}
    state["hasCompletedOnboarding"] = True
    project = {**_table(_table(host, "projects"), main), "hasTrustDialogAccepted": True}
    state["projects"] = dict.fromkeys([main, *trusted], project)
    key = values.get("ANTHROPIC_API_KEY")
    if key and not login.exists(CLAUDE) and "CLAUDE_CODE_OAUTH_TOKEN" not in values:
        state["customApiKeyResponses"] = {"approved": [key[-20:]], "rejected": []}
    return msgspec.json.encode(state)


def login_problem(values: Mapping[str, str]) -> str | None:
    """Why Claude will be logged out inside, with the remedy."""
    settings = _read_table(CLAUDE.host_folder / "settings.json")
    given = {*values, *_table(settings, "env")}
    if given & {*_TOKENS, "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"}:
        return None
    if login.exists(CLAUDE) or "apiKeyHelper" in settings or "primaryApiKey" in _host_state():
        return None
    if sys.platform == "darwin":
        return (
            "Claude will be logged out inside: macOS keeps its login in the keychain.\n"
            "Run `claude setup-token`, export the token as CLAUDE_CODE_OAUTH_TOKEN where spwn "
            "starts, and run `spwn-env up --rebuild`."
        )
    return (
        "Claude will be logged out inside: it has no login on this machine.\n"
        "Log in with `claude`, or set CLAUDE_CODE_OAUTH_TOKEN or ANTHROPIC_API_KEY."
    )


def hooks_left_behind() -> list[str]:
    """Programs in the home folder that the user's hooks run, and that a session cannot see.
    Claude carries on when a hook is missing, so a guard among them would stop guarding."""
    hooks = _read_table(CLAUDE.host_folder / "settings.json").get("hooks")
    home = str(Path.home())
    text = re.sub(r"~(?=/)|\$\{?HOME\}?", lambda _: home, msgspec.json.encode(hooks).decode())
    carried = tuple(f"{CLAUDE.host_folder / name}/" for name in CLAUDE.read_only)
    paths = re.findall(re.escape(home) + r"/[^\s\"'\\;|&]+", text)
    return sorted({p for p in paths if os.path.isfile(p) and not p.startswith(carried)})


def is_used() -> bool:
    return _host_state_path().exists()


def _host_state_path() -> Path:
    moved = os.environ.get("CLAUDE_CONFIG_DIR")
    return (Path(moved) if moved else Path.home()) / ".claude.json"


def _host_state() -> dict[str, Any]:
    return _read_table(_host_state_path())


def _read_table(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError, msgspec.MsgspecError):
        return {}


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
