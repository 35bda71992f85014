"""The host's ignored files, such as .env, stay out of the sync whatever the session does.

It could reach one by changing a .gitignore, by making a file of that name, or by `git add -f`.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from spwn_env.model.protected import is_in_worktree
from spwn_env.util.git import SYMLINK, Change, Content, Git, split

_RULES = ".gitignore"


def reached_by(
    store: Git, changes: Sequence[Change], read: Callable[[str], Content]
) -> dict[str, str]:
    """The changed paths that would bring such a file into the sync, each with the reason."""
    changes = [change for change in changes if is_in_worktree(change.path)]
    added = (change.path for change in changes if change.old is None)
    taken = [path for path in added if os.path.lexists(f"{store.worktree}/{path}")]
    taken = [path for path in taken if not os.path.isdir(f"{store.worktree}/{path}")]
    reasons = dict.fromkeys(
        store.ignored(unsynced(store, taken), even_tracked=True),
        "this machine has an ignored file of that name",
    )
    rules = [c for c in changes if os.path.basename(c.path).casefold() == _RULES]
    if rules and (exposed := _exposed(store, rules, read)):
        for change in rules:
            above = os.path.join(os.path.dirname(change.path), "").casefold()
            if below := [path for path in exposed if path.casefold().startswith(above)]:
                reasons[change.path] = f"this machine's {below[0]} would no longer be ignored"
    return reasons


def unsynced(store: Git, paths: Collection[str]) -> list[str]:
    synced = set(split(store("ls-files", "-z"))) if paths else set()
    return [path for path in paths if path not in synced]


def never_added(git: Git, paths: Collection[str]) -> list[str]:
    """Those whose entry in the index came with a session's history, and not from the file here."""
    listed = git("ls-files", "--debug", "-z") if paths else ""
    unread = set(re.findall(r"(?:\A|flags: \w+\n)([^\0]+)\0  ctime: 0:0\n", listed))
    return [p for p in paths if p in unread and os.path.lexists(f"{git.worktree}/{p}")]


def _exposed(store: Git, rules: list[Change], read: Callable[[str], Content]) -> list[str]:
    """Tried in a folder of rules alone: in the worktree, a `git add -A` could meet them."""
    rows = split(store("status", "--porcelain", "-z", "--no-renames", "--ignored=matching"))
    hidden = [row[3:] for row in rows if row.startswith("!! ")]
    with TemporaryDirectory(dir=store.git_dir) as trial:
        for folder in {parent for path in hidden for parent in PurePosixPath(path).parents}:
            Path(trial, folder).mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                ours = Path(store.worktree, folder, _RULES).read_bytes()
                Path(trial, folder, _RULES).write_bytes(ours)
        for path, _, new in rules:
            with suppress(OSError), open(Path(trial, path), "wb") as file:
                file.writelines(read(new.oid) if new and new.mode != SYMLINK else ())
        still = Git.of_store(store.git_dir, trial).ignored(hidden, even_tracked=True)
    return sorted(set(hidden) - set(still))
