"""Where a worktree and its git folders are. Read from git's own files: `up` is in a hurry."""

import os
from pathlib import Path
from typing import NamedTuple

from spwn_env.errors import UsageError
from spwn_env.model.spec import Frozen
from spwn_env.util import files, process

# The folder, in a worktree's git folder, of the config that workspaces/git/guard.py writes.
GUARD = "spwn-env-guard"
_IGNORE_RULE = b"**/.spwn/env.local.toml"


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
        """Return the user's settings in this worktree, the weakest first, without our guard's."""
        listing = ("config", "-z", "--show-scope", "--show-origin", "--list")
        fields = os.fsdecode(process.git(*listing, cwd=self.worktree).stdout).split("\0")
        ours = (f"{GUARD}/config", f"{GUARD}.config")
        entries = (entry.partition("\n") for entry in fields[2::3])
        rows = zip(fields[::3], fields[1::3], entries, strict=False)
        return [
            Setting(scope, key, value if has else "true")
            for scope, origin, (key, has, value) in rows
            if not (origin.endswith(ours) or value.endswith(ours))
        ]

    def git_config(self, *scopes: str) -> dict[str, str]:
        return {s.key: s.value for s in self.git_settings() if s.scope in (scopes or [s.scope])}

    def ignore_private_config(self) -> None:
        """Keep env.local.toml out of commits in this clone, even with no .spwn/.gitignore."""
        path, rule = Path(self.common_dir, "info/exclude"), _IGNORE_RULE
        old = path.read_bytes() if path.exists() else b""
        if rule not in old.splitlines():
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(b"\n" * (old[-1:] not in b"\n") + rule + b"\n")

    def has_needless_ignore_rule(self) -> bool:
        """Tell whether the rule of `ignore_private_config` is there, with no file to hide."""
        path = Path(self.common_dir, "info/exclude")
        is_there = path.exists() and _IGNORE_RULE in path.read_bytes().splitlines()
        return is_there and not Path(self.main, ".spwn/env.local.toml").exists()

    def drop_ignore_rule(self) -> None:
        if self.has_needless_ignore_rule():
            path = Path(self.common_dir, "info/exclude").resolve()
            rest = (n for n in path.read_bytes().splitlines(True) if n.rstrip() != _IGNORE_RULE)
            files.write_atomically(path, b"".join(rest), path.stat().st_mode & 0o777)


def note_project(folder: str | Path | None) -> None:
    """Note a folder that may have our hooks or git settings, for `uninstall`."""
    note = files.state_dir() / "settings/all-projects" / files.digest(str(folder))
    if folder and not note.exists():
        files.write_atomically(files.private_dir(note.parent) / note.name, str(folder))


def noted_projects() -> list[str]:
    """List the noted folders, with those that integrations/wave.py notes for itself."""
    notes = files.state_dir().glob("settings/*-projects/*")
    return [os.fsdecode(note.read_bytes()) for note in notes]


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
    if branch := process.git(f"--git-dir={git_dir}", "symbolic-ref", "-q", "HEAD").stdout:
        return b"ref: " + branch
    return process.git(f"--git-dir={git_dir}", "rev-parse", "HEAD").stdout


def _first_line(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).rstrip("\r\n")
