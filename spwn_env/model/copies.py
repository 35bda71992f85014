"""`copy`: ignored files, such as .env, that a new worktree lacks."""

import os
import shutil
import tempfile
from collections.abc import Iterable

from spwn_env.model.repo import Repo
from spwn_env.util import globs, output, process


def copy_from_main(repo: Repo, entries: Iterable[str]) -> None:
    """Copy what is missing. A file that the worktree has is the session's, and stays."""
    if repo.main == repo.worktree:
        return
    for entry in entries:
        is_literal = os.path.lexists(os.path.join(repo.main, entry))
        matches = (n for n in globs.matches(repo.main, entry) if globs.is_plain(repo.main, n))
        names = [entry] if is_literal else list(matches)
        if not names:
            output.warn(f"`copy` names {entry}, which {repo.main} does not have.")
        for name in names:
            _copy(repo, os.path.normpath(name))


def _copy(repo: Repo, name: str) -> None:
    source, target = os.path.join(repo.main, name), os.path.join(repo.worktree, name)
    if os.path.lexists(target) or not globs.is_plain(repo.worktree, name):
        return
    asked = f"./{name}/" if os.path.isdir(source) else f"./{name}"
    git = [process.require("git", "Install git."), "-c", "core.fsmonitor=", "check-ignore", "-q"]
    if process.run([*git, "--no-index", asked], cwd=repo.worktree, timeout=10).returncode:
        output.warn(f"{name} was copied, but git does not ignore it. Add it to .gitignore.")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    # Half a copy would pass for the session's own. The draft is where git does not commit it.
    with tempfile.TemporaryDirectory(prefix="spwn-env-", dir=repo.git_dir) as drafts:
        draft = os.path.join(drafts, "copy")
        if os.path.isdir(source):
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft)
        shutil.move(draft, target)
