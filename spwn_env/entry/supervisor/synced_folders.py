"""The folders of the host's worktree in which a change may need syncing."""

import os
from collections.abc import Iterator
from pathlib import Path

from spwn_env.entry.supervisor.host_watcher import subfolders
from spwn_env.util.git import Git, split


def synced_folders(store: Path, worktree: str) -> Iterator[str]:
    """All but those that git ignores, and nested repositories, unless a file in them is synced."""
    git, root = Git.of_store(store, worktree), os.path.realpath(worktree)
    with_files = {""}
    for path in split(git("ls-files", "-z")):
        while (path := os.path.dirname(path)) not in with_files:
            with_files.add(path)
    level = [root]
    while level:
        yield from level
        below = {path[len(root) + 1 :] for folder in level for path in subfolders(folder)}
        others = {
            path
            for path in below - with_files
            if os.path.basename(path) != ".git" and not os.path.lexists(f"{root}/{path}/.git")
        }
        others -= set(git.ignored(others, even_tracked=True))
        level = [f"{root}/{path}" for path in (below & with_files) | others]
