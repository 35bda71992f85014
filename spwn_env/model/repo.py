"""Where a worktree and its git folders are. Read from git's own files: `up` is in a hurry."""

import os
from pathlib import Path
from typing import NamedTuple

from spwn_env.errors import UsageError
from spwn_env.model.spec import Frozen
from spwn_env.util import process


class Setting(NamedTuple):
    scope: str
    key: str
    value: str


class Repo(Frozen, frozen=True):
    worktree: str
    git_dir: str  # the worktree's own entry; the same as common_dir in a main checkout
    common_dir: str  # shared by all worktrees, so it identifies the repo
    main: str  # the main checkout

    @property
    def branch(self) -> str | None:
        try:
            head = os.fsdecode(_head(self.git_dir)).rstrip("\r\n")
        except OSError:
            return None
        return head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else head[:8]

    @property
    def main_head(self) -> bytes:
        return _head(self.common_dir)

    def git_settings(self) -> list[Setting]:
        """Those that git has in this worktree, on the host, the weakest first."""
        argv = [process.require("git", "Install git."), "config", "-z", "--show-scope", "--list"]
        fields = os.fsdecode(process.run(argv, cwd=self.worktree, timeout=10).stdout).split("\0")
        rows = zip(fields[::2], (entry.partition("\n") for entry in fields[1::2]), strict=False)
        return [Setting(scope, key, value if has else "true") for scope, (key, has, value) in rows]

    def git_config(self, *scopes: str) -> dict[str, str]:
        return {s.key: s.value for s in self.git_settings() if s.scope in (scopes or [s.scope])}


def find_repo(folder: str | Path, project: str | None = None) -> Repo:
    """The worktree around `folder`. A host may name the `project` folder that it was made from."""
    worktree = worktree_root(folder)
    if worktree is None:
        if not os.path.isdir(folder):
            raise UsageError(f"The folder {folder} does not exist.", "Restore it, then try again.")
        raise UsageError(
            f"{folder} is not in a git repository.", "Run this in a repository, or run `git init`."
        )
    git_dir = common_dir = (worktree / ".git").resolve()
    if git_dir.is_file():
        git_dir = common_dir = (worktree / _first_line(git_dir).removeprefix("gitdir: ")).resolve()
    if not (git_dir / "HEAD").is_file():
        raise UsageError(
            f"{worktree}/.git does not lead to a git folder.",
            "Run `git worktree repair` in the main checkout.",
        )
    if (git_dir / "commondir").is_file():
        common_dir = (git_dir / _first_line(git_dir / "commondir")).resolve()
    main = worktree_root(project) if project else None
    main = main or (common_dir.parent if common_dir.name == ".git" else worktree)
    return Repo(str(worktree), str(git_dir), str(common_dir), str(main))


def worktree_root(folder: str | Path) -> Path | None:
    start = Path(folder).resolve()
    if not start.is_dir():
        return None
    return next((path for path in (start, *start.parents) if (path / ".git").exists()), None)


def _head(git_dir: str) -> bytes:
    """HEAD's file, or what it would hold if the refs were not in a reftable."""
    head = Path(git_dir, "HEAD").read_bytes()
    if not head.startswith(b"ref: refs/heads/.invalid"):
        return head
    git = [process.require("git", "Install git."), f"--git-dir={git_dir}"]
    if branch := process.run([*git, "symbolic-ref", "-q", "HEAD"], timeout=10).stdout:
        return b"ref: " + branch
    return process.run([*git, "rev-parse", "HEAD"], timeout=10).stdout


def _first_line(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).rstrip("\r\n")
