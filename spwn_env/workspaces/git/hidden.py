"""Make the host's `git add -A` skip what the session's would, since spwn commits on the host.

The session's ignore rules and nested repositories become `core.excludesFile` of this one worktree,
through guard.py. The files that it has marked skip-worktree or assume-unchanged become
assume-unchanged.
"""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from spwn_env.model import git_state
from spwn_env.model.repo import GUARD, Repo
from spwn_env.util import files
from spwn_env.util.git import split
from spwn_env.workspaces.git import guard
from spwn_env.workspaces.git.history import History
from spwn_env.workspaces.git.settings import pattern

_KINDS = ("rule ", "marked ", "nested ")  # how the rows of hidden.sh start
_EXCLUDES, _APPLIED = "spwn-env-exclude", "spwn-env-hidden"  # in the worktree's git folder


def users_rules(repo: Repo, config: Mapping[str, str]) -> tuple[str, str]:
    """Read the user's own `core.excludesFile` and `info/exclude`."""
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    personal = Path(repo.worktree, os.path.expanduser(config.get("core.excludesfile", usual)))
    return _read(personal), _read(Path(repo.common_dir, "info/exclude"))


def sessions_rules(repo: Repo) -> str:
    """Read the session's own ignore rules, as they were last applied."""
    rows = _lines(_read(Path(repo.git_dir, _APPLIED)))
    return "".join(f"{rule}\n" for rule in _values(rows, "rule "))


def notes(repo: Repo) -> list[Path]:
    """List our files in the git folders of those of a repo's worktrees that have no session."""
    git_dirs = Path(repo.common_dir), *Path(repo.common_dir).glob("worktrees/*")
    unguarded = (each for each in git_dirs if not (each / GUARD).exists())
    return [path for each in unguarded for n in (_EXCLUDES, _APPLIED) for path in each.glob(n)]


class Hidden:
    """What the host's git skips for the session, as rows of hidden.sh."""

    def __init__(self, repo: Repo, history: History, report: Callable[[str], None]) -> None:
        self._repo, self._history, self._report = repo, history, report
        self._personal, shared = users_rules(repo, history.config)
        self._users = set(_lines(f"{self._personal}\n{shared}"))
        self._rows = _lines(_read(Path(repo.git_dir, _APPLIED)))

    def differs(self, rows: Iterable[str]) -> bool:
        return self._new(rows) != self._rows and os.path.isdir(self._repo.worktree)

    def add(self, rows: Iterable[str]) -> None:
        """Hide further rows before their files arrive, and keep the old ones for now."""
        if new := [row for row in self._new(rows) if row not in self._rows]:
            self.replace([*self._rows, *new])

    def replace(self, rows: Iterable[str]) -> None:
        before, now = self._rows, self._new(rows)
        if not (before or now):
            return
        self._exclude(_patterns(now))
        self._mark(_paths(before, "marked "), _paths(now, "marked "))
        if now != before:
            files.write_atomically(Path(self._repo.git_dir, _APPLIED), "\n".join(now))
        self._rows = now
        for path in sorted(_paths(now, "nested ") - _paths(before, "nested ")):
            self._report(
                f"{path} is a repository of its own, so commits leave its files out. "
                f"To include them, remove {path}.git in the session."
            )

    def _new(self, rows: Iterable[str]) -> list[str]:
        """Drop what says nothing new: the session starts with a copy of the user's rules."""
        known = {f"rule {rule}" for rule in self._users} | {"rule "}
        rows = (row.replace("rule \ufeff", "rule ", 1).removesuffix("\r") for row in rows)
        return [r for r in rows if r.startswith(_KINDS) and r not in known and r[:6] != "rule #"]

    def _exclude(self, patterns: list[str]) -> None:
        path = Path(self._repo.git_dir, _EXCLUDES)
        existed = path.exists()
        # The last match decides, so no `!` of the session's exposes a file that the user ignores.
        if not patterns:
            path.unlink(missing_ok=True)
        elif (text := "\n".join([*patterns, self._personal])) != _read(path):
            files.write_atomically(path, text)
        if existed != bool(patterns):
            guard.refresh(self._repo)

    def _mark(self, before: set[str], now: set[str]) -> None:
        """Set assume-unchanged by what the index has, since a replaced entry loses its mark."""
        rows = split(self._history.git("ls-files", "-v", "-z")) if before or now else []
        for flag, tag, paths in (("--no-", "h", before - now), ("--", "H", now)):
            if listed := [row[2:] for row in rows if row[0] == tag and row[2:] in paths]:
                mark(self._history, f"{flag}assume-unchanged", listed)


def mark(history: History, flag: str, paths: Iterable[str]) -> None:
    """Give an option of `git update-index` to files of the host's index."""
    listed = os.fsencode("".join(f"{path}\0" for path in paths))
    script = f"""hold_index {len(listed)}
        in_repo update-index {flag} -z --stdin
        finish_index "$(in_repo rev-parse -q --verify HEAD)"
    """
    history.host.run(script, listed)


def _patterns(rows: list[str]) -> list[str]:
    nested = (pattern(path).replace("\n", "?") for path in sorted(_paths(rows, "nested ")))
    return [*_values(rows, "rule "), *nested]


def _values(rows: list[str], kind: str) -> list[str]:
    return [row.removeprefix(kind) for row in rows if row.startswith(kind)]


def _paths(rows: list[str], kind: str) -> set[str]:
    return set(map(git_state.unquoted, _values(rows, kind)))


def _lines(text: str) -> list[str]:
    return [line.removesuffix("\r") for line in text.split("\n") if line]


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    return ""
