"""Globs over a checkout. They follow no link: packages that link to each other would never end."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase


def is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", pattern))


def matches(
    root: str,
    pattern: str,
    *,
    hidden: bool = True,
    enter: Callable[[str], bool] = lambda name: True,
) -> Iterator[str]:
    """The files, folders and links that match, relative to `root`. A folder comes before what is
    in it, and each is read once. With `hidden`, wildcards match names that start with a dot.
    `enter` is asked about each folder, after that folder was yielded."""
    parts = pattern.split("/")

    def with_skips(places: set[int]) -> set[int]:
        """`**` also stands for no folder at all."""
        for place in range(len(parts)):
            if place in places and parts[place] == "**":
                places.add(place + 1)
        return places

    def advance(places: set[int], name: str, is_folder: bool) -> set[int]:
        reached = set()
        for place in places:
            part = parts[place]
            if name.startswith(".") and not (hidden or part.startswith(".")):
                continue
            if part == "**":
                reached |= {place} if is_folder or place == len(parts) - 1 else set()
            elif fnmatchcase(name, part) and (is_folder or place == len(parts) - 1):
                reached.add(place + 1)
        return with_skips(reached)

    pending = [("", with_skips({0}) - {len(parts)})]
    while pending:
        folder, places = pending.pop()
        for entry in _entries(os.path.join(root, folder)):
            name, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
            reached = advance(places, entry.name, is_folder)
            if not reached or entry.name == ".git" or (is_folder and _is_worktree(entry.path)):
                continue
            if len(parts) in reached:
                yield name
            if is_folder and (rest := reached - {len(parts)}) and enter(name):
                pending.append((f"{name}/", rest))


def is_plain(root: str, name: str) -> bool:
    """Whether no link leads `name` elsewhere."""
    path = os.path.normpath(os.path.join(root, name))
    return os.path.realpath(path) == path


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _is_worktree(folder: str) -> bool:
    """Agents keep other worktrees inside a checkout. A submodule is part of it."""
    if os.path.isfile(pointer := os.path.join(folder, ".git")):
        with suppress(OSError), open(pointer, "rb") as file:
            return bool(re.search(rb"/worktrees/[^/]+$", file.read(4096).strip()))
    return False
