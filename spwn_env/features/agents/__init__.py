"""What each coding agent keeps in its folder, and what a session gets of it.

A session has a private copy of the folder. Sharing the user's would let sessions collide, and let
an agent write settings and hooks that the host's agent runs.
"""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

_path = cache(Path)  # asked for some sixty times in one `up`


class Agent(NamedTuple):
    name: str
    folder_variable: str | None  # moves its folder, which is otherwise ~/.<name>
    variables: tuple[str, ...]  # passed from the host when set
    login: str  # the file whose token rotates, so that all must share one copy
    copied: tuple[str, ...]  # files that the session starts with, and may change for itself
    read_only: tuple[str, ...]  # folders that it can read
    state: tuple[str, ...] = ()  # folders that it shares with the host, where spwn watches
    programs_in_state: tuple[str, ...] = ()  # the host's agent runs what is in these

    @property
    def host_folder(self) -> Path:
        moved = os.environ.get(self.folder_variable or "")
        return _path(os.path.abspath(moved or os.path.expanduser(f"~/.{self.name}")))


CLAUDE = Agent(
    "claude",
    "CLAUDE_CONFIG_DIR",
    variables=(
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        *("ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"),
    ),
    login=".credentials.json",
    copied=("CLAUDE.md", "keybindings.json", "settings.json"),
    read_only=("agents", "commands", "hooks", "output-styles", "plugins", "rules", "skills"),
)
CODEX = Agent(
    "codex",
    "CODEX_HOME",
    variables=("CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
    login="auth.json",
    copied=("AGENTS.md", "config.toml"),
    read_only=("prompts", "rules", "skills"),
    state=("sessions",),
)
GEMINI = Agent(
    "gemini",
    None,
    variables=("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_CLOUD_PROJECT"),
    login="oauth_creds.json",
    copied=("GEMINI.md", "google_accounts.json", "projects.json", "settings.json"),
    read_only=("commands", "extensions", "skills"),
    state=("tmp",),
    programs_in_state=("tmp/bin",),
)


def agents_in_use() -> list[Agent]:
    """Claude, and each other agent that has been run on this machine."""
    return [CLAUDE, *(agent for agent in (CODEX, GEMINI) if agent.host_folder.is_dir())]
