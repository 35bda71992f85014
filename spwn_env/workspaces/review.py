"""The one rule for protected paths: what the host already has arrives, and the rest waits."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from spwn_env.model import protected
from spwn_env.model.git_state import Carried
from spwn_env.model.protected import ProtectedPaths
from spwn_env.model.repo import Repo
from spwn_env.util.git import Change, Entry, Git
from spwn_env.workspaces.worktree import Worktree

_TRUNKS = ("heads/main", "heads/master", "remotes/origin/HEAD", "remotes/origin/main")


class Review:
    def __init__(
        self,
        repo: Repo,
        git: Git,
        config: Mapping[str, str],
        worktree: Worktree,
        *,
        links: Callable[[], Iterable[str]],
        base: str,
        known: Carried,
        tip: Callable[[], str],
        remedy: str,
    ) -> None:
        """`links` names the worktree's symlinks, and `tip` the session's HEAD."""
        self._repo, self._git, self._config, self._worktree = repo, git, config, worktree
        self._links, self._base, self._own = links, base, known.own
        self._start, self._tip = known.start or known.host.tip, tip
        self.remedy = remedy

    def protects(self, path: str) -> bool:
        return self._protected.protects(path)

    def allows(self, change: Change) -> bool:
        """Whether a protected file's new content is that of the trunk, or of the session's base."""
        path, old, new = change
        versions = {tip: self._git.entry(tip, path) for tip in self._trusted_tips}
        for tip in (tip for tip, entry in versions.items() if entry == new):
            # origin/main may lag behind main, and going back to it could drop a restriction.
            later = (other for other in versions if other != tip and versions[other] == old)
            was_there = new or self._git("rev-list", "-1", tip, "--", f":(literal){path}")
            if was_there and not any(self._git.precedes(tip, other) for other in later):
                return True
        return any(self._has_gone_back(change, tip) for tip in versions)

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Such as the settings that an agent notes for itself: they are held without a word."""
        return set(self._git.ignored(paths))

    def objections(self, commit: str, tip: str, known: Iterable[str]) -> list[str]:
        """The hooks that `commit` has changed by itself: a fork would check them out, and run them.

        `tip` is the host's HEAD, and `known` the commits of refs that the session cannot move.
        """
        git = self._git
        changes = git.changes(tip or git.empty_tree, commit)
        suspect = [c for c in changes if self._is_new_hook(c.path, c.new)]
        if not suspect:
            return []
        asked = "".join([f"{commit}\n", *(f"^{oid}\n" for oid in known)])
        listed = git("rev-list", "--boundary", "--stdin", input=asked).split()
        starts = [oid[1:] for oid in listed if oid[0] == "-"] if listed else [commit]
        starts = git("merge-base", "--independent", *starts).split() if starts else []
        return [c.path for c in suspect if all(git.entry(s, c.path) != c.new for s in starts)]

    def holds(self, path: str, entries: tuple[str, ...]) -> bool:
        """Whether what is staged must stay out of the host's index, which spwn commits."""
        staged: list[Entry | None] = [Entry(*entry.split()[:2]) for entry in entries]
        return any(self._is_new_hook(path, entry) for entry in staged or [None])

    def _has_gone_back(self, change: Change, trunk: str) -> bool:
        """As after `git rebase --abort`: the session's history has left the trunk before a change
        to this file, though no earlier than where the session began."""
        git, ends = self._git, (self._tip(), self._start)
        now, first = (git.merge_base(trunk, end) for end in ends)
        if not (now and first and git.entry(now, change.path) == change.new):
            return False
        since = git("rev-list", "-1", f"{now}..{trunk}", "--", f":(literal){change.path}")
        return bool(since) and git.precedes(first, now)

    def _is_new_hook(self, path: str, entry: Entry | None) -> bool:
        return self._hooks.protects(path) and self._worktree.entry(path) != entry

    @cached_property
    def _protected(self) -> ProtectedPaths:
        paths = protected.paths(self._repo, self._config)
        return ProtectedPaths(self._repo.worktree, paths, [*self._all_links, *paths])

    @cached_property
    def _hooks(self) -> ProtectedPaths:
        paths = protected.hooks(self._repo, self._config)
        return ProtectedPaths(self._repo.worktree, paths, [*self._all_links, *paths])

    @cached_property
    def _all_links(self) -> list[str]:
        return list(self._links())

    @cached_property
    def _trusted_tips(self) -> set[str]:
        names = {f"refs/{name}" for name in (*_TRUNKS, "remotes/origin/master")}
        names |= {f"refs/heads/{self._base}"} if self._base else set()
        with suppress(OSError):
            names.add(os.fsdecode(self._repo.main_head).removeprefix("ref: ").strip())
        listed = self._git("for-each-ref", "--format=%(refname) %(objectname)", "--", *names)
        rows = (row.partition(" ") for row in listed.splitlines())
        return {oid for ref, _, oid in rows if ref in names and ref not in self._own}
