"""The user's git settings that an environment, with a home of its own, would lack."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_CARRIED = ("user.name", "user.email", "core.autocrlf", "init.defaultbranch", "pull.rebase")


def variables(git_config: Mapping[str, str], worktree: str, ignore_file: str) -> dict[str, str]:
    settings = {
        **{key: git_config[key] for key in _CARRIED if key in git_config},
        "commit.gpgsign": "false",  # the signing key and program stay on the host
        "tag.gpgsign": "false",
        "gc.auto": "0",  # the host does it: inside, the other worktrees are read-only
        "maintenance.auto": "false",
        "safe.directory": worktree,
        "core.excludesfile": ignore_file,
    }
    env = {"GIT_CONFIG_COUNT": str(len(settings))}
    for index, (key, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env


def ignore_rules(git_config: Mapping[str, str], mount_points: Iterable[str]) -> str:
    """The user's global ignore file, and our empty mount points: `git clean` and `git stash -u`
    would fail on trying to remove those."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    own = ""
    with suppress(OSError):
        path = Path(os.path.expanduser(git_config.get("core.excludesfile", default)))
        own = os.fsdecode(path.read_bytes()) if path.is_absolute() else ""
    escaped = (re.sub(r"([*?\[\\])", r"\\\1", name) for name in mount_points)
    return "\n".join([own, *(f"/{name}/" for name in escaped), ""])
