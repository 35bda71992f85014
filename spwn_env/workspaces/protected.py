"""The paths of a worktree that the host later runs or trusts, which a session may not change."""

import os
from collections.abc import Mapping
from pathlib import Path

from spwn_env.model.repo import Repo

# Protected whether or not they exist yet.
FOLDERS = (".spwn", ".claude", ".wave", ".codex", ".gemini")
FILES = (".mcp.json", "project.yaml")


def paths(repo: Repo, git_config: Mapping[str, str] | None = None) -> list[str]:
    """Files and folders, relative to the worktree."""
    config = repo.git_config() if git_config is None else git_config
    return [*FOLDERS, *FILES, *hook_folders(repo, config), *included_files(repo, config)]


def hook_folders(repo: Repo, git_config: Mapping[str, str]) -> list[str]:
    folder = os.path.expanduser(git_config.get("core.hookspath", ""))
    # Husky's hooks in .husky/_ run the scripts of the folder above.
    return _within(repo, [Path(repo.worktree, folder.removesuffix("/_"))]) if folder else []


def included_files(repo: Repo, git_config: Mapping[str, str]) -> list[str]:
    includes = (
        Path(repo.common_dir, os.path.expanduser(value))
        for key, value in git_config.items()
        if key.startswith(("include.", "includeif.")) and key.endswith(".path")
    )
    return _within(repo, list(includes))


def _within(repo: Repo, candidates: list[Path]) -> list[str]:
    relative = (os.path.relpath(path, repo.worktree) for path in candidates)
    return [path for path in relative if path.split("/")[0] not in (".", "..", ".git")]
