"""Brings a session's changes into the host's worktree, a path at a time, losing neither side.

Protected paths have one rule, in Review: what the host already has arrives, and the rest waits.
"""

import errno
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from spwn_env.model import protected
from spwn_env.model.git_state import Carried
from spwn_env.model.protected import ProtectedPaths, is_in_worktree
from spwn_env.model.repo import Repo
from spwn_env.util import files
from spwn_env.util.git import (
    GITLINK,
    SYMLINK,
    Change,
    Content,
    Entry,
    Git,
    GitFailed,
    merge_texts,
    parse_changes,
    revisions,
    split,
)
from spwn_env.workspaces.worktree import Edited, Found, InTheWay, Worktree

_TRUNKS = ("heads/main", "heads/master", "remotes/origin/HEAD", "remotes/origin/main")
_PROTECTED = "this machine runs or trusts that path"
_LARGEST_TEXT = 16 << 20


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
        """Tell whether a protected file's new content is the trunk's, or the session's base's."""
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
        """Find the ignored paths, such as an agent's local settings, which are held silently."""
        found = set(self._git.ignored(paths))
        return found.difference(split(self._git("ls-files", "-z")) if found else ())

    def objections(
        self, oids: Iterable[str], tip: str, known: Iterable[str], *, only_hooks: bool = True
    ) -> dict[str, list[str]]:
        """Find the hooks that each of `oids` has changed by itself, which a fork would run.

        `tip` is the host's HEAD, and `known` the commits of refs that are not the session's.
        Without `only_hooks`, every protected path counts.
        """
        git = self._git
        if not (asked := list(set(oids))):
            return {}

        def suspects(changes: Iterable[Change]) -> list[Change]:
            # Either set is built only for a change, which takes 50 ms in a large repo.
            found = (
                change
                for change in changes
                if (self._hooks if only_hooks else self._protected).protects(change.path)
            )
            return [c for c in found if self._worktree.entry(c.path) != c.new]

        def changed_by(commit: str) -> list[str]:
            if not (suspect := suspects(git.changes(tip or git.empty_tree, commit))):
                return []
            listed = git("rev-list", "--boundary", "--stdin", input=revisions([commit], known))
            starts = [oid[1:] for oid in listed.split() if oid[0] == "-"]
            starts = git("merge-base", "--independent", *starts).split() if starts else []
            return [c.path for c in suspect if all(git.entry(s, c.path) != c.new for s in starts)]

        # One pass over the new commits clears nearly every ref. A commit with no parent is not
        # cleared, since no diff shows the hooks that it lacks.
        known = list(known)
        rows = git("rev-list", "--parents", "--stdin", input=revisions(asked, known)).splitlines()
        new = {row.split()[0] for row in rows}
        diff = ("--stdin", "-m", "-z", "--no-commit-id")
        changes = set(parse_changes(git.diff_tree(*diff, input=revisions(new, ())) if new else ""))
        if all(" " in row for row in rows) and not suspects(changes):
            return {}
        peeling = "".join(f"{oid}^{{commit}}\n" for oid in asked)
        commits = git("cat-file", "--batch-check=%(objectname)", input=peeling).split("\n")
        found = {commit: changed_by(commit) for commit in new.intersection(commits)}
        return {oid: found[c] for oid, c in zip(asked, commits, strict=True) if found.get(c)}

    def holds(self, path: str, entries: tuple[str, ...]) -> bool:
        """Tell whether staged entries must stay out of the host's index, which spwn commits."""
        staged: list[Entry | None] = [Entry(*entry.split()[:2]) for entry in entries]
        return any(self._is_new_hook(path, entry) for entry in staged or [None])

    def _has_gone_back(self, change: Change, trunk: str) -> bool:
        """Tell whether the session's history has left the trunk before a change to this file, as
        after `git rebase --abort`, though no earlier than where the session began."""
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
        names = trunks(self._repo, self._base)
        listed = self._git("for-each-ref", "--format=%(refname) %(objectname)", "--", *names)
        rows = (row.partition(" ") for row in listed.splitlines())
        return {oid for ref, _, oid in rows if ref in names and ref not in self._own}


def trunks(repo: Repo, base: str) -> set[str]:
    """Name the refs whose content is trusted, which a session therefore must not move."""
    names = {f"refs/{name}" for name in (*_TRUNKS, "remotes/origin/master")}
    names |= {f"refs/heads/{base}"} if base else set()
    with suppress(OSError):
        names.add(os.fsdecode(repo.main_head).removeprefix("ref: ").strip())
    return names


def looks_emptied(before: Iterable[str], changes: list[Change]) -> bool:
    """Tell a wipe from an edit. `rm -rf *` spares dot files, and a move adds what it deletes."""
    deleted = {change.path for change in changes if change.new is None}
    added = sum(change.old is None for change in changes)
    left = set(before) - deleted
    if added * 2 >= len(deleted) or any(not path.startswith(".") for path in left):
        return False
    return not left or sum(not path.startswith(".") for path in deleted) > 1


class Merge:
    def __init__(
        self,
        read: Callable[[str], Content],
        worktree: Worktree,
        review: Review,
        kept: Path,
        report: Callable[[str], None],
        *,
        quiet: Collection[str] = (),
        refused: Mapping[str, str] | None = None,
    ) -> None:
        """`read` gives a blob's content. Nobody need hear that a path of `quiet` is held.
        The changes to `refused` paths wait for `accept` too, each for the reason given."""
        self._refused = refused or {}
        self._read, self._worktree, self._review = read, worktree, review
        self._kept, self._report, self._quiet = kept, report, quiet
        self.taken: list[Change] = []  # the changes that the host's files now account for
        self.present: dict[str, Entry] = {}  # files to sync from now on, even if ignored

    def take(self, changes: Iterable[Change]) -> None:
        # Deletions go first: they make room where a file becomes a folder, or changes its case.
        for change in sorted(changes, key=lambda change: change.new is not None):
            if any(entry and entry.mode == GITLINK for entry in change[1:]):
                change = Change(change.path, *map(_unless_gitlink, change[1:]))
            if change.old == change.new:
                continue
            if why := self._try(change):
                self._hold(change, why)
            else:
                self.taken.append(change)

    def _try(self, change: Change) -> str | None:
        """Apply a change, or return why it is held back."""
        if not is_in_worktree(change.path):
            return "it is not a path of the worktree"
        for _ in range(5):
            try:
                return self._merge(change)
            except Edited:
                continue
            except InTheWay as obstacle:
                if self._review.protects(change.path):
                    return _PROTECTED
                return self._keep_beside(change, obstacle.path)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                return error.strerror or str(error)
            except ValueError:
                return "it is not a valid symlink"
        return "it keeps changing on this machine"

    def _merge(self, change: Change) -> str | None:
        path, old, new = change
        found = self._worktree.read(path)
        ours = found.entry if found else None
        why = _PROTECTED if self._review.protects(path) else self._refused.get(path)
        if why and ours != new and (ours != old or not self._review.allows(change)):
            return why
        if new is None:
            if found and ours == old:
                self._worktree.delete(path, found)
            elif found:
                self._report(f"Conflict: {path} was edited here and deleted there. It is kept.")
            return None
        if found is None or ours == old:
            self._worktree.write(path, new.mode, self._read(new.oid), found)
            if ours != old:
                self._report(f"Conflict: {path} was deleted here and edited there. It is kept.")
        elif ours != new:
            merged = self._combine(path, old, found, new)
            if merged is None:
                self.present[path] = new
                return self._keep_beside(change, path)
            self._worktree.write(path, *merged, found)
        self.present[path] = new
        return None

    def _combine(
        self, path: str, old: Entry | None, ours: Found, new: Entry
    ) -> tuple[str, Content] | None:
        """Return a mode and content with both sides' edits, or None if those overlap."""
        if SYMLINK in (ours.entry.mode, new.mode, old and old.mode):
            return None
        mode = new.mode if old and old.mode == ours.entry.mode else ours.entry.mode
        if new.oid in (ours.entry.oid, old and old.oid):
            return mode, self._worktree.content(path, ours)
        if old is None:
            return None
        if ours.entry.oid == old.oid:
            return mode, self._read(new.oid)
        if ours.status.st_size > _LARGEST_TEXT:
            return None
        here = list(self._worktree.content(path, ours))
        try:
            merged = merge_texts(here, self._read(old.oid), self._read(new.oid))
        except (GitFailed, Edited):  # the old version is no longer to be had
            return None
        return None if merged is None else (mode, [merged])

    def _keep_beside(self, change: Change, obstacle: str) -> str | None:
        """Write the remote's version of a conflicting file under another name."""
        if change.new is None:
            return None
        tag = change.new.oid[:7] if obstacle == change.path else "folder"
        beside = f"{obstacle}.conflict-{tag}{change.path.removeprefix(obstacle)}"
        try:
            found = self._worktree.read(beside)
            if found is None:
                content = self._read(change.new.oid)
                self._worktree.write(beside, change.new.mode, content, None)
            elif found.entry.oid != change.new.oid:
                return self._keep_beside(change._replace(path=beside), beside)
        except (Edited, InTheWay, OSError, ValueError):
            return "it conflicts with a file on this machine"
        self.present[beside] = change.new
        self._report(f"Conflict: both sides changed {obstacle}. The remote's version is {beside}.")
        return None

    def _hold(self, change: Change, why: str) -> None:
        said = f"Held back the deletion of {change.path}: {why}."
        if change.new:
            copy = kept_copy(self._kept, change)
            if not copy.exists():
                files.private_dir(self._kept)
                files.write_atomically(copy, self._read(change.new.oid))
            said = f"Held back a change to {change.path}: {why}. The session's version is {copy}."
        if change.path not in self._quiet:
            can_accept = why in (_PROTECTED, self._refused.get(change.path))
            self._report(f"{said} {self._review.remedy}" if can_accept else said)


def kept_copy(folder: Path, change: Change) -> Path:
    """Return the path that keeps the content of a held change."""
    assert change.new
    readable = "".join(c if c.isascii() and c.isprintable() else "_" for c in change.path)
    return folder / f"{change.new.oid[:7]}-{readable.replace('/', '_')[-150:]}"


def _unless_gitlink(entry: Entry | None) -> Entry | None:
    return None if entry and entry.mode == GITLINK else entry
