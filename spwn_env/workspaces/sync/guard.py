"""Which paths from the remote the host may write."""

import os
import re
import unicodedata
from collections.abc import Iterable

# HFS+ ignores these in a name.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def fold(path: str) -> tuple[str, ...]:
    """The path's parts, equal for any two that some file system takes for the same."""
    folded = _INVISIBLE.sub("", unicodedata.normalize("NFKC", path).casefold())
    return tuple(part.rstrip(". ") for part in folded.split("/"))


def is_in_worktree(path: str) -> bool:
    """False for a path that would leave the worktree, or enter a git folder."""
    if any(part in ("", ".", "..") for part in path.split("/")):
        return False
    return not any(part in (".git", "git~1") for part in fold(path))


class Guard:
    def __init__(self, worktree: str, protected: Iterable[str], symlinks: Iterable[str]) -> None:
        """What a protected path leads to, through the worktree's `symlinks`, is protected too."""
        self._protected = {fold(path) for path in protected}
        links = set(symlinks)
        while reached := [link for link in links if self.protects(link)]:
            links.difference_update(reached)
            for link in reached:
                self._follow(worktree, link)

    def protects(self, path: str) -> bool:
        """A folder above a protected path counts, as a symlink in its place would redirect it."""
        parts = fold(path)
        return any(parts[: len(other)] == other[: len(parts)] for other in self._protected)

    def _follow(self, worktree: str, link: str) -> None:
        full = os.path.join(worktree, link)
        if not os.path.islink(full):
            return
        target = os.path.relpath(os.path.join(os.path.dirname(full), os.readlink(full)), worktree)
        parts = fold(link)
        below = {other[len(parts) :] for other in self._protected if other[: len(parts)] == parts}
        if target.split("/")[0] != "..":
            start = () if target == "." else fold(target)
            self._protected.update(start + rest for rest in below or {()} if start + rest)
