"""Carrying one repository's history both ways: commits, refs, HEAD, the index and an open merge.

Each end is compared with what it held the last time, so either may have changed. The session
decides over its own refs, and the host over all others.
"""

import re
from collections.abc import Callable, Iterable
from shlex import quote
from tempfile import TemporaryFile

from spwn_env.model import git_state
from spwn_env.model.git_state import DETACHED, Carried, Entries, Look, View
from spwn_env.util.git import GITLINK, Git, GitFailed
from spwn_env.workspaces.git.replay import replay
from spwn_env.workspaces.git.repository import Repository
from spwn_env.workspaces.review import Review
from spwn_env.workspaces.worktree import Worktree

_HEADS, _TAGS, _STASH = "refs/heads/", "refs/tags/", "refs/stash-"


class Carry:
    def __init__(
        self,
        git: Git,
        ends: tuple[Repository, Repository],
        looks: tuple[Look, Look],
        known: Carried,
        *,
        name: str,
        worktree: Worktree,
        review: Review | None,
        report: Callable[[str], None],
    ) -> None:
        """`ends` and `looks` are the host's and the session's. `name` goes into kept refs."""
        self._git, self._name, self._worktree = git, name, worktree
        self._ends, self._looks, self._known = ends, looks, known
        self._review, self._report = review, report
        self._host, self._session = (look.view for look in looks)
        # What each end is to hold, and the refs that are left as they are for now.
        self.host, self.session = self._host.copy(), self._session.copy()
        self._waiting: set[str] = set()
        self._kept: dict[str, str] = {}
        self._is_main_checkout = not (git.git_dir / "commondir").exists()

    def decide(self, refs_to_send: Callable[[str], bool]) -> None:
        known, host, session = self._known, self._host, self._session
        known.start = known.start or known.host.tip or host.tip
        if host.head != known.host.head:  # a branch that the user has left is theirs again
            known.own.discard(known.host.head)
        if host.head != known.host.head or not known.own:
            known.own.add(host.head)
        moved = [
            ref
            for ref in sorted(session.refs.keys() | known.session.refs.keys())
            if session.refs.get(ref) != known.session.refs.get(ref)
            and ref.startswith((_HEADS, _TAGS, _STASH))
        ]
        self._fetch(moved)
        for ref in moved:
            self._take_ref(ref)
        self._take_head()
        for ref in filter(refs_to_send, self.host.refs.keys() | known.host.refs.keys()):
            self._give_ref(ref)
        if self._is_aligned:
            self._join_indexes()

    def update_host(self, shield: str, *, aliases: bool) -> None:
        """`shield` is a script for the new index. With `aliases`, the session's branches are also
        where the first release put them."""
        moved = self.host.refs.items() ^ self._host.refs.items()
        for ref, _ in moved if aliases else ():
            if ref.startswith(_HEADS) and ref != self._host.head:
                self._kept[_short(ref)] = self.host.refs.get(ref, "")
        for name, oid in self._kept.items():
            kept = f"refs/remotes/{self._name}/{name}"
            self._git.attempt("update-ref", *([kept, oid] if oid else ["-d", kept]))
        index, reason = self._index_changes(0, self.host), git_state.FROM_SESSION
        failed = self._ends[0].move(self._host, self.host, index, reason, last=shield)
        for ref in failed:
            self._set_aside(ref, self.host.refs.get(ref, ""), "git here could not write that ref")
            self._wait(ref)

    def update_session(self, seed: str) -> None:
        """`seed` is an index there that knows the files' times."""
        old, new = self._session, self.session
        first = f"sparsely seed_index {new.tip} {quote(seed)}" if new.tip and not old.tip else ""
        index = dict(new.staged) if first else self._index_changes(1, new)
        failed = self._ends[1].move(old, new, index, "spwn-env: from the host", first=first)
        for ref in failed:
            self._waiting.add(ref)
        links = self._looks[0].links.items() - self._looks[1].links.items()
        for link, ref in links:
            if ref in new.refs and link.startswith("refs/remotes/"):
                self._ends[1].run(f"in_repo symbolic-ref {quote(link)} {quote(ref)}")

    def objects_for_session(self) -> tuple[set[str], set[str]]:
        """Those that it needs, and some that it has."""
        old, new = self._session, self.session
        wanted = {oid for _, oid in new.refs.items() - old.refs.items()}
        wanted |= _blobs(new, old) | set(self._looks[0].merging if new.files else ())
        return wanted, set(old.refs.values())

    def note(self) -> None:
        """Both ends are as decided. What waits is to look changed the next time too."""
        known = self._known
        for new, old in ((self.host, known.host), (self.session, known.session)):
            for ref in self._waiting:
                _set(new, ref, old.refs.get(ref))
            if DETACHED in self._waiting or not self._is_aligned:
                new.staged, new.files = old.staged, old.files
        if DETACHED in self._waiting:
            self.session.head = known.session.head
        known.host, known.session = self.host, self.session

    def _fetch(self, moved: list[str]) -> None:
        session, known = self._session, self._known.session
        needed = {session.tip, *self._looks[1].merging, *_blobs(session, known)} - {""}
        others = {ref: session.refs[ref] for ref in moved if ref in session.refs}
        try:
            self._unpack({*needed, *others.values()})
        except GitFailed:  # one ref that cannot come must not keep the others out
            self._unpack(needed)
            for ref, oid in others.items():
                try:
                    self._unpack([oid])
                except GitFailed as error:
                    moved.remove(ref)
                    self._wait(ref)
                    remedy = "If it is from a shallow fetch there, deepen it or delete it."
                    said = f"The commits of {ref} cannot come here. {error.cause} {remedy}"
                    self._tell(ref, oid, said)

    def _unpack(self, oids: Iterable[str]) -> None:
        host, session = self._ends
        if not (wanted := host.lacks(set(oids) - set(self._host.refs.values()))):
            return
        shared = set(self._host.refs.values()) & set(self._known.session.refs.values())
        with TemporaryFile(dir=self._git.git_dir) as pack:
            have = {*shared, self._known.host.tip} - {""}
            session.pack([*wanted, *(f"^{oid}" for oid in have)], pack)
            self._git("unpack-objects", "-q", "--strict", input=pack)

    def _take_ref(self, ref: str) -> None:
        new, ours = self._session.refs.get(ref, ""), self._host.refs.get(ref, "")
        if ref.startswith(_STASH):
            self._kept[ref.removeprefix("refs/")] = new
            return
        if not ours and ref not in self._known.host.refs and self._is_free(ref):
            self._known.own.add(ref)
        if new == ours:
            return
        if not self._may_move(ref, new):
            if new and not (ours and self._git.precedes(new, ours)):
                self._set_aside(ref, new, "it is not the session's own")
            elif ref in self._known.session.refs:
                self._tell(ref, new, f"{_short(ref)} is not the session's own, and stays as it is.")
        elif not new:
            is_kept = ours != self._known.host.refs.get(ref) or ref == self._session.head
            _set(self.host, ref, ours if is_kept else None)
        elif target := self._reconcile(ref, self._known.host.refs.get(ref, ""), ours, new):
            self.host.refs[ref] = self.session.refs[ref] = target
        else:
            self._wait(ref)

    def _take_head(self) -> None:
        host, session, known = self._host, self._session, self._known
        if not session.head or host.head != known.host.head:
            self.session.head = host.head
        elif session.head in self._waiting:
            self._waiting.add(DETACHED)
        elif session.head != DETACHED and self._can_share(session.head):
            self.host.head = session.head
        elif session.tip:
            # The files are the session's now, so the host's HEAD must not stay on a branch.
            ours = host.tip if host.head == DETACHED else ""
            base = known.host.tip if ours else ""
            is_news = session.tip != known.session.tip or not ours
            target = self._reconcile(DETACHED, base, ours, session.tip) if is_news else ours
            if target:
                self.host.head = DETACHED
                self.host.refs[DETACHED] = self.session.refs[session.head] = target
            else:
                self._waiting.add(DETACHED)
        if self.session.head == DETACHED and self.host.head == DETACHED:
            self.session.refs[DETACHED] = self.host.tip
        for view, look in ((self.host, host), (self.session, session)):
            if view.head != DETACHED:
                view.refs.pop(DETACHED, None)
            if look.tip and view.head == look.head and not view.tip:  # it cannot be deleted yet
                view.refs[view.head] = look.tip

    def _give_ref(self, ref: str) -> None:
        ours = self.host.refs.get(ref)
        is_news = ours != self._known.host.refs.get(ref)
        is_in_use = ref == self.session.head != self.host.head
        if ref == DETACHED or ref in self._waiting:
            return
        if is_in_use or ref in self._looks[1].in_other_worktrees:  # its files would not follow
            if is_news and ours != self.session.refs.get(ref):
                self._waiting.add(ref)
        elif is_news or ref.startswith((_HEADS, _TAGS)):  # a fetch inside may be ahead of ours
            _set(self.session, ref, ours)

    def _reconcile(self, ref: str, base: str, ours: str, new: str) -> str | None:
        """Where a ref that the session has moved to `new` is to go. None while it must wait."""
        git = self._git
        if paths := self._objections(new):
            why = f"it changes {', '.join(paths[:3])}, which this machine runs"
            self._set_aside(ref, new, why, self._review.remedy if self._review else "")
            return None
        if ours in ("", base, new) or git.precedes(ours, new):
            return new
        was = self._known.session.refs.get(ref) or base
        if git.precedes(new, ours) and not (was and git.precedes(new, was)):
            return ours
        base = base or git.merge_base(ours, new)
        if ref == self._host.head == self._session.head and base and git.precedes(base, ours):
            return replay(git, self._worktree, base, ours, new)
        self._set_aside(ref, new, "the host has rewritten that branch meanwhile")
        return ours

    def _join_indexes(self) -> None:
        """For each path, the end that has changed what is staged is right; if both, the session."""
        host, session, known = self._host, self._session, self._known
        staged = {}
        for path in host.staged.keys() | session.staged.keys():
            is_news = session.staged.get(path) != known.session.staged.get(path)
            if (chosen := (session if is_news else host).staged.get(path)) is not None:
                staged[path] = chosen
        self.host.staged, self.session.staged = dict(staged), staged
        is_news = session.files != known.session.files
        self.host.files = self.session.files = (session if is_news else host).files
        if not self._review:
            return
        for path, entries in session.staged.items():
            if entries != host.staged.get(path) and self._review.holds(
                git_state.unquoted(path), entries
            ):
                self.session.staged[path] = entries
                self.host.staged.pop(path, None)
                self.host.staged |= {path: host.staged[path]} if path in host.staged else {}
        for commit in self._looks[1].merging if is_news else ():
            if self._objections(commit):
                self.host.files = host.files

    def _objections(self, commit: str) -> list[str]:
        own = {*self._known.own, DETACHED}
        known = {oid for ref, oid in self._host.refs.items() if ref not in own}
        return self._review.objections(commit, self._host.tip, known) if self._review else []

    def _index_changes(self, end: int, new: View) -> dict[str, Entries]:
        look = self._looks[end]
        old = look.view
        if old.tip == new.tip and old.staged == new.staged:
            return {}
        trees = (tip or self._git.empty_tree for tip in (old.tip, new.tip))
        between = git_state.parse(
            self._git("-c", "core.quotePath=true", "diff-tree", "-r", *trees).encode()
        )
        before = between.committed | look.committed | old.staged
        committed = look.committed | between.view.staged
        after = committed | new.staged
        # What is staged only because HEAD has it already is not, once HEAD is there.
        for path in [
            path for path, entries in new.staged.items() if committed.get(path) == entries
        ]:
            del new.staged[path]
        return {path: entries for path, entries in after.items() if before.get(path) != entries}

    @property
    def _is_aligned(self) -> bool:
        return self.host.tip == self.session.tip and DETACHED not in self._waiting

    def _is_free(self, ref: str) -> bool:
        """A disk that ignores case would take Main for main, and we trust a branch of that name."""
        taken = {name.casefold() for name in self._host.refs}
        return ref.casefold() not in {*taken, f"{_HEADS}main", f"{_HEADS}master"} or not taken

    def _may_move(self, ref: str, new: str) -> bool:
        if ref in self._looks[0].in_other_worktrees:
            return False
        if ref in self._known.own:
            return True
        # On a main checkout the session works for the user, on whichever branch is checked out.
        is_checked_out = self._is_main_checkout and ref == self._session.head
        return (
            is_checked_out
            and ref in self._host.refs
            and self._git.precedes(self._host.refs[ref], new)
        )

    def _can_share(self, branch: str) -> bool:
        is_allowed = branch in self._known.own or self._is_main_checkout
        is_level = self.host.refs.get(branch) == self.session.refs.get(branch) or (
            self._session.refs.get(branch) == self._known.session.refs.get(branch)
            and branch == self._host.head
        )
        return is_allowed and is_level and branch not in self._looks[0].in_other_worktrees

    def _wait(self, ref: str) -> None:
        self._waiting.add(ref)
        _set(self.host, ref, self._host.refs.get(ref))

    def _set_aside(self, ref: str, oid: str, why: str, remedy: str = "") -> None:
        if oid and self._known.reported.get(ref) != oid:
            kept = f"{self._name}/kept-{oid[:8]}"
            self._git("update-ref", f"refs/remotes/{kept}", oid)
            said = f"Held back a commit on {_short(ref)}: {why}. It is kept as {kept}. {remedy}"
            self._tell(ref, oid, said.strip())

    def _tell(self, ref: str, oid: str, text: str) -> None:
        if self._known.reported.get(ref) != oid:
            self._known.reported[ref] = oid
            self._report(text)


def _set(view: View, ref: str, oid: str | None) -> None:
    if oid:
        view.refs[ref] = oid
    else:
        view.refs.pop(ref, None)


def _blobs(new: View, old: View) -> set[str]:
    """Those that `new` has staged, or keeps a merge's files in, and `old` does not."""
    staged = (entry for _, entries in new.staged.items() - old.staged.items() for entry in entries)
    found = {entry.split()[1] for entry in staged if not entry.startswith(GITLINK)}
    return found | (set(new.files.values()) - set(old.files.values()))


def _short(ref: str) -> str:
    return re.sub("^refs/(heads|tags)/", "", ref)
