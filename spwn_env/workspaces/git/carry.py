"""Carrying one repository's history both ways: commits, refs, HEAD, the index and an open merge.

Each end is compared with what it held the last time, so either may have changed. The session
decides over its own refs and the branches that it checks out, and the host over all others.

No commit becomes unreachable by our doing: whatever we take off a ref or off HEAD, unless the
other end's git did just that, is first kept under a ref of the host's.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from shlex import quote
from tempfile import TemporaryDirectory, TemporaryFile

from spwn_env.errors import SpwnEnvError
from spwn_env.model import git_state
from spwn_env.model.git_state import DETACHED, Carried, Entries, Look, StandIn, View
from spwn_env.model.repo import Repo
from spwn_env.util import files
from spwn_env.util.git import GITLINK, Git, GitFailed, revisions
from spwn_env.workspaces.git.repository import Repository, failures
from spwn_env.workspaces.merge import Review, trunks
from spwn_env.workspaces.worktree import Worktree

_HEADS, _TAGS = "refs/heads/", "refs/tags/"
# history.sh gives these names to stashes and to what else has no place on the host.
_ONLY_KEPT = ("refs/stash-", "refs/left/")
_LARGE_PACK = 32 << 20  # bytes


class Carry:
    def __init__(
        self,
        git: Git,
        ends: tuple[Repository, Repository],
        looks: tuple[Look, Look],
        known: Carried,
        *,
        repo: Repo,
        base: str,
        name: str,
        worktree: Worktree,
        review: Review | None,
        report: Callable[[str], None],
    ) -> None:
        """`ends` and `looks` are the host's and the session's. `name` goes into kept refs."""
        self._git, self._name, self._worktree = git, name, worktree
        self._repo, self._base = repo, base
        self._ends, self._looks, self._known = ends, looks, known
        self._review, self._report = review, report
        self._host, self._session = (look.view for look in looks)
        # What each end is to hold, and the refs that are left as they are for now.
        self.host, self.session = self._host.copy(), self._session.copy()
        self._waiting: set[str] = set()
        self._kept: dict[str, str] = {}  # by name, below the session's refs/remotes/
        self._notices: list[str] = []  # which wait until what they name is kept
        self._reported, self._detached = dict(known.reported), known.detached
        self._objected: dict[str, list[str]] = {}  # a ref -> the protected paths that it changes
        self._resumed: StandIn | None = None  # the branch to go on with, if nothing is known
        self._precedes = cache(git.precedes)
        self._is_main_checkout = not (git.git_dir / "commondir").exists()

    def decide(self, refs_to_send: Callable[[str], bool]) -> None:
        known, host, session = self._known, self._host, self._session
        known.start = known.start or known.host.tip or host.tip
        self._follow_the_user()
        moved = {
            ref: session.refs.get(ref, "")
            for ref in sorted(session.refs.keys() | known.session.refs.keys())
            if session.refs.get(ref) != known.session.refs.get(ref)
            and ref.startswith((_HEADS, _TAGS, *_ONLY_KEPT))
        }
        self._fetch(moved)
        self._undo_mixed_commit()
        self._take_refs(moved)
        self._take_head()
        self._keep_detached()
        for ref in filter(refs_to_send, self.host.refs.keys() | known.host.refs.keys()):
            self._give_ref(ref)
        if self._is_aligned:
            self._join_indexes()

    def update_host(self, marks: str) -> None:
        """Move the host's repository as decided. `marks` is a script to run on its new index."""
        self._write_kept()
        self._write_stand_in()
        index, reason = self._index_changes(0, self.host), git_state.FROM_SESSION
        failed = self._ends[0].move(self._host, self.host, index, reason, last=marks)
        for ref in failed:
            self._set_aside(ref, self.host.refs.get(ref, ""), "git here could not write that ref")
            self._wait(ref)
        self._write_kept()

    def update_session(self, seed: str) -> None:
        """Move the session's repository as decided. `seed` is an index with the files' times."""
        old, new = self._session, self.session
        first = f"sparsely seed_index {new.tip} {quote(seed)}" if new.tip and not old.tip else ""
        index = dict(new.staged) if first else self._index_changes(1, new)
        failed = self._ends[1].move(old, new, index, "spwn-env: from the host", first=first)
        self._waiting |= failed
        links = self._looks[0].links.items() - self._looks[1].links.items()
        for link, ref in links:
            if ref in new.refs and link.startswith("refs/remotes/"):
                self._ends[1].run(f"in_repo symbolic-ref {quote(link)} {quote(ref)}")

    def objects_for_session(self) -> tuple[set[str], set[str]]:
        """Return the objects that the session needs, and some that it has."""
        old, new = self._session, self.session
        wanted = {oid for _, oid in new.refs.items() - old.refs.items()}
        wanted |= _blobs(new, old) | set(self._looks[0].merging if new.files else ())
        return wanted, set(old.refs.values())

    def record(self) -> None:
        """Record that both ends are as decided. A ref that waits will look changed next time."""
        known = self._known
        if resumed := self._resumed:
            known.host.refs[resumed.branch] = resumed.base
            known.session.refs[resumed.branch] = self.session.tip
        for new, old in ((self.host, known.host), (self.session, known.session)):
            for ref in self._waiting:
                _set(new, ref, old.refs.get(ref))
            if DETACHED in self._waiting or not self._is_aligned:
                new.staged, new.files = old.staged, old.files
        if DETACHED in self._waiting:
            self.session.head = known.session.head
        known.host, known.session = self.host, self.session

    def _follow_the_user(self) -> None:
        """Lend the session the branch that the user has checked out, until they leave it."""
        known, head = self._known, self._host.head
        # If the session is there already, we switched the host ourselves, in a carry that failed.
        has_switched = head not in (known.host.head, self._session.head)
        if has_switched and (self._is_main_checkout or known.host.head in self._trunks):
            known.own.discard(known.host.head)
        if known.lent not in ("", head) and (has_switched or known.lent in self._trunks):
            known.own.discard(known.lent)
            known.lent = ""
        if head not in known.own and (has_switched or not known.own):
            known.lent = head if known.own else ""
            known.own.add(head)

    def _fetch(self, moved: dict[str, str]) -> None:
        session, known = self._session, self._known.session
        needed = {session.tip, *self._looks[1].merging, *_blobs(session, known)} - {""}

        def unpack(refs: Sequence[str]) -> None:
            self._unpack({*needed, *(moved[ref] for ref in refs)} - {""})

        with suppress(GitFailed):
            return unpack(list(moved))
        unpack([])
        for ref, error in failures(unpack, list(moved), GitFailed).items():
            self._wait(ref)
            remedy = "If it is from a shallow fetch there, deepen it or delete it."
            said = f"The commits of {ref} cannot come here. {error.cause} {remedy}"
            self._tell(ref, moved.pop(ref), said)

    def _unpack(self, oids: Iterable[str]) -> None:
        host, session = self._ends
        if not (wanted := host.lacks(set(oids) - set(self._host.refs.values()))):
            return
        shared = set(self._host.refs.values()) & set(self._known.session.refs.values())
        with TemporaryFile(dir=self._git.git_dir) as pack:
            have = {*shared, self._known.host.tip} - {""}
            session.pack([*wanted, *(f"^{oid}" for oid in have)], pack)
            # Compressing would take as long as the commit did, and `git gc` does it anyway.
            level = f"core.looseCompression={0 if pack.tell() > _LARGE_PACK else 1}"
            self._git("-c", level, "unpack-objects", "-q", "--strict", input=pack)

    def _undo_mixed_commit(self) -> None:
        """Take a commit off the host's branch if it was made from the files of a switch or a
        conflict that had not been carried yet, or under a rebase of that branch."""
        host, session, known = self._host, self._session, self._known
        base, has_switched = known.host.tip, session.head != known.session.head
        if not (base and session.tip and host.head == known.host.head) or host.tip == base:
            return
        news = dict(session.staged.items() - known.session.staged.items())
        conflicts = {git_state.unquoted(p) for p, each in news.items() if _is_conflict(each)}
        if not (has_switched or conflicts) or not self._precedes(base, host.tip):
            return
        if self._precedes(host.tip, session.tip):
            return
        committed = set(self._git.changes(base, host.tip))
        switched = self._git.changes(base, session.tip) if has_switched else []
        if (
            self._looks[1].rebasing == host.head
            or any(change.path in conflicts for change in committed)
            or (committed.intersection(switched) and not self._precedes(base, session.tip))
        ):
            self._set_aside(host.head, host.tip, "the session's git was changing the files")
            self.host.refs[host.head] = base

    def _take_refs(self, moved: dict[str, str]) -> None:
        known, host = self._known, self._host
        allowed, refused = dict[str, str](), dict[str, str]()
        for ref, new in moved.items():
            if ref.startswith(_ONLY_KEPT):
                name = ref.removeprefix("refs/").replace("/", "-", 1)
                self._kept[name] = new
                if new and name.startswith("left-"):
                    self._tell(ref, new, f"What the session left is kept as {self._name}/{name}.")
                continue
            if ref not in host.refs and ref not in known.host.refs and self._is_free(ref):
                known.own.add(ref)
            if new != self.host.refs.get(ref, ""):
                (allowed if self._may_move(ref, new) else refused)[ref] = new
        self._review_refs(allowed)
        for ref, new in allowed.items():
            self._take_ref(ref, new)
        # The session's own branch does not count, as spwn deletes that with the session.
        strays = self._unreachable(refused.values(), self._users_tips)
        for ref, new in refused.items():
            if new in strays:
                self._set_aside(ref, new, "it is not the session's own")
            elif ref in known.session.refs or new:
                self._tell(ref, new, f"{_short(ref)} is not the session's own, and stays as it is.")

    def _take_ref(self, ref: str, new: str) -> None:
        ours, base = self.host.refs.get(ref, ""), self._known.host.refs.get(ref, "")
        if not new:
            _set(self.host, ref, ours if ours != base or ref == self._session.head else None)
        elif target := self._reconcile(ref, base, ours, new):
            if ref not in self._known.own and ours == base and not self._precedes(ours, target):
                said = f"The session has rewritten {_short(ref)}. What it held is kept as"
                self._notices.append(f"{said} {self._keep(ours)}.")
            self.host.refs[ref] = self.session.refs[ref] = target
        else:
            self._wait(ref)

    def _take_head(self) -> None:
        host, session, known = self._host, self._session, self._known
        found = None if known.host.head else StandIn.find(self._git, host)
        if found and (not session.tip or session.head == found.branch):
            self._resumed = found
        if self._resumed and not session.tip:
            self.session.head = self._resumed.branch
            self.session.refs[self._resumed.branch] = host.tip
        elif not session.head or (host.head != known.host.head and not self._resumed):
            self.session.head = host.head
        elif session.head in self._waiting:
            self._waiting.add(DETACHED)
        elif session.head != DETACHED and self._can_share(session.head):
            self.host.head = session.head
        elif session.tip:
            # The files are the session's now, so the host's HEAD must not stay on a branch.
            ours = self.host.tip if host.head == DETACHED else ""
            base = known.host.tip if ours else ""
            is_news = session.tip != known.session.tip or not ours
            self._review_refs({DETACHED: session.tip} if is_news else {})
            target = self._reconcile(DETACHED, base, ours, session.tip) if is_news else ours
            if target and session.head != DETACHED and target != session.tip:
                self._set_aside(session.head, target, "it is not the session's own")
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

    def _keep_detached(self) -> None:
        """Keep a commit that one end's git made on no branch, if we now take HEAD off it."""
        known, tips = self._known, list(self._known.detached)
        olds, news = (self._host, self._session), (self.host, self.session)
        if known.host.head == DETACHED != known.session.head:  # it stands in for a branch
            tips[0] = tips[0] or known.host.tip
        for end, was in enumerate((known.host, known.session)):
            old = olds[end]
            if old.tip not in (was.tip, olds[1 - end].tip):
                tips[end] = old.tip if old.head == DETACHED else ""
            if not tips[end] or (old.head, old.tip) == (news[end].head, news[end].tip):
                continue
            if self._unreachable([tips[end]], [*self.host.refs.values(), *self._kept.values()]):
                said = "HEAD has left a commit that is on no branch. It is kept as"
                self._notices.append(f"{said} {self._keep(tips[end])}.")
                tips[end] = ""
            elif self.host.head != DETACHED:
                tips[end] = ""
        self._detached = tips[0], tips[1]

    def _give_ref(self, ref: str) -> None:
        ours = self.host.refs.get(ref)
        is_news = ours != self._known.host.refs.get(ref)
        is_in_use = ref == self.session.head != self.host.head
        is_in_use |= ref in self._looks[1].in_other_worktrees or ref == self._looks[1].rebasing
        if ref == DETACHED or ref in self._waiting or ref.startswith(_ONLY_KEPT):
            return
        if is_in_use:  # its files would not follow, or its rebase would fail
            if is_news and ours != self.session.refs.get(ref):
                self._waiting.add(ref)
        elif is_news or ref.startswith((_HEADS, _TAGS)):  # a fetch inside may be ahead of ours
            _set(self.session, ref, ours)

    def _reconcile(self, ref: str, base: str, ours: str, new: str) -> str | None:
        """Choose where a ref goes that the session has moved to `new`. None while it must wait."""
        git, precedes = self._git, self._precedes
        if paths := self._objected.get(ref):
            why = f"it changes {', '.join(paths[:3])}, which this machine runs"
            self._set_aside(ref, new, why, self._review.remedy if self._review else "")
            return None
        if ours in ("", base, new) or precedes(ours, new):
            return new
        was = self._known.session.refs.get(ref) or base
        if precedes(new, ours) and not (was and precedes(new, was)):
            return ours
        base = base or git.merge_base(ours, new)
        if ref == self._host.head and base and precedes(base, ours):
            if ref == self._session.head and (ref != DETACHED or precedes(base, new)):
                self._keep(ours, "replayed")
                return _replay(git, self._worktree, base, ours, new)
            if ref == DETACHED:  # the files are those of `new`; `_keep_detached` sees to ours
                return new
        self._set_aside(ref, new, "the host has rewritten that branch meanwhile")
        return ours

    def _join_indexes(self) -> None:
        """Stage each path as the end that changed it has; if both did, as the session has."""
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
        if is_news and self._review.objections(self._looks[1].merging, host.tip, self._users_tips):
            self.host.files = host.files

    def _review_refs(self, refs: dict[str, str]) -> None:
        """Note which of these moves must wait for `accept`. Nobody expects to review what is on a
        branch of their own, so there every protected path counts."""
        if not self._review:
            return
        for is_own in (True, False):
            chosen = {r: oid for r, oid in refs.items() if oid and self._is_own(r) == is_own}
            about = (chosen.values(), self._host.tip, self._users_tips)
            found = self._review.objections(*about, only_hooks=is_own)
            self._objected |= {ref: found[oid] for ref, oid in chosen.items() if oid in found}

    def _is_own(self, ref: str) -> bool:
        return ref == DETACHED or ref in self._known.own

    @property
    def _users_tips(self) -> set[str]:
        return {oid for ref, oid in self._host.refs.items() if not self._is_own(ref)}

    def _unreachable(self, oids: Iterable[str], tips: Iterable[str]) -> set[str]:
        """Find those of `oids`, commits or tags, to which none of `tips` leads."""
        if not (asked := set(oids) - {""}):
            return set()
        listing = ["rev-list", "--ignore-missing", "--stdin"]
        listing += ["--objects", "--no-object-names", "--filter=tree:0"]
        return asked & set(self._git(*listing, input=revisions(asked, set(tips) - {""})).split())

    def _index_changes(self, end: int, new: View) -> dict[str, Entries]:
        look = self._looks[end]
        old = look.view
        if old.tip == new.tip and old.staged == new.staged:
            return {}
        trees = (tip or self._git.empty_tree for tip in (old.tip, new.tip))
        between = git_state.parse(self._git.diff_tree(*trees).encode())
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
        """Tell whether a new ref's name is unused, even on a disk that takes Main for main."""
        return ref.casefold() not in self._taken or not self._host.refs

    @cached_property
    def _taken(self) -> set[str]:
        return {name.casefold() for name in (*self._host.refs, f"{_HEADS}main", f"{_HEADS}master")}

    @cached_property
    def _trunks(self) -> set[str]:
        default = self._looks[0].links.get("refs/remotes/origin/HEAD", "")
        return {*trunks(self._repo, self._base), default.replace("refs/remotes/origin/", _HEADS)}

    @cached_property
    def _rebased_elsewhere(self) -> set[str]:
        """Name the branches that a worktree is rebasing, which git does not list as checked out."""
        common, found = Path(self._repo.common_dir), set()
        for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
            for path in common.glob(pattern):
                with suppress(OSError):
                    found.add(os.fsdecode(path.read_bytes()).strip())
        return found

    @cached_property
    def _checked_out(self) -> set[str]:
        """Name the branches that the session has had checked out, if only between two carries."""
        look = self._looks[1]
        return {look.view.head, *look.in_other_worktrees, *self._ends[1].run("checked_out").split()}

    def _may_borrow(self, ref: str) -> bool:
        """Tell whether the session may work on this branch of the user's."""
        is_branch = ref.startswith(_HEADS) and ref in self._host.refs
        return is_branch and ref not in self._trunks and ref not in self._rebased_elsewhere

    def _may_move(self, ref: str, new: str) -> bool:
        if ref in self._looks[0].in_other_worktrees:
            return False
        if ref in self._known.own or (new and self._may_borrow(ref) and ref in self._checked_out):
            return True
        # On a main checkout the session works for the user, on whichever branch is checked out.
        is_checked_out = self._is_main_checkout and ref == self._session.head
        ours = self._host.refs.get(ref)
        return bool(is_checked_out and ours and new and self._precedes(ours, new))

    def _can_share(self, branch: str) -> bool:
        is_allowed = branch in self._known.own or self._is_main_checkout or self._may_borrow(branch)
        is_level = self.host.refs.get(branch) == self.session.refs.get(branch) or (
            self._session.refs.get(branch) == self._known.session.refs.get(branch)
            and branch == self._host.head
        )
        return is_allowed and is_level and branch not in self._looks[0].in_other_worktrees

    def _wait(self, ref: str) -> None:
        self._waiting.add(ref)
        _set(self.host, ref, self._host.refs.get(ref))

    def _set_aside(self, ref: str, oid: str, why: str, remedy: str = "") -> None:
        if oid and self._reported.get(ref) != oid:
            said = f"Held back a commit on {_short(ref)}: {why}. It is kept as {self._keep(oid)}."
            self._tell(ref, oid, f"{said} {remedy}".strip())

    def _keep(self, oid: str, kind: str = "kept") -> str:
        """Have `update_host` give the commit a ref, before it moves any. Returns the ref's name."""
        self._kept[f"{kind}-{oid[:8]}"] = oid
        return f"{self._name}/{kind}-{oid[:8]}"

    def _tell(self, ref: str, oid: str, text: str) -> None:
        if self._reported.get(ref) != oid:
            self._reported[ref] = oid
            self._notices.append(text)

    def _write_stand_in(self) -> None:
        path, branch = StandIn.path(self._git), self.session.head
        if self.host.head != DETACHED or branch == DETACHED:
            path.unlink(missing_ok=True)
        elif base := self._known.host.refs.get(branch):
            files.write_atomically(path, files.encoded(StandIn(branch, base, self.host.tip)))

    def _write_kept(self) -> None:
        """Write the refs of kept commits, and only then report them."""
        refs = {f"refs/remotes/{self._name}/{name}": oid for name, oid in self._kept.items()}
        failed = self._ends[0].set_refs(refs, git_state.FROM_SESSION)
        if lost := sorted(ref for ref in failed if refs[ref]):
            remedy = "Remove its .lock file, or the ref that is in its way. Nothing is lost."
            raise SpwnEnvError(f"git here cannot write {lost[0]}.", remedy)
        for text in self._notices:
            self._report(text)
        self._kept, self._notices = {}, []
        self._known.reported, self._known.detached = dict(self._reported), self._detached


def _replay(git: Git, worktree: Worktree, base: str, ours: str, onto: str) -> str:
    """Make the commits from `base` to `ours` again on `onto`, less those that add nothing.

    Both ends committed the same files, so nothing is in conflict. Where both changed one, the
    version that is in the worktree is the later.
    """
    theirs = {change.path for change in git.changes(base, onto)}
    with TemporaryDirectory(dir=git.git_dir) as folder:
        scratch = git.with_index(f"{folder}/index")
        scratch("read-tree", onto)
        tree = git("rev-parse", f"{onto}^{{tree}}")
        listed = git("rev-list", "--reverse", "--first-parent", "--parents", f"{base}..{ours}")
        for row in listed.splitlines():
            commit, parent, *merged = row.split()
            changes = git.changes(parent, commit)
            kept = [c for c in changes if c.path not in theirs or worktree.entry(c.path) == c.new]
            scratch.stage(((change.path, change.new) for change in kept), "0" * len(commit))
            merged = [each for each in merged if not git.precedes(each, onto)]
            before, tree = tree, scratch("write-tree")
            if tree != before or merged or not changes:
                onto = _recommit(git, commit, tree, [onto, *merged])
    return onto


def _recommit(git: Git, commit: str, tree: str, parents: list[str]) -> str:
    headers, _, message = git("cat-file", "commit", commit).partition("\n\n")
    kept = re.findall(r"(?m)^(?:author|committer|encoding) .*", headers)  # not its signature
    lines = [f"tree {tree}", *(f"parent {parent}" for parent in parents), *kept, "", message, ""]
    return git("hash-object", "-t", "commit", "-w", "--stdin", input="\n".join(lines))


def _is_conflict(entries: Entries) -> bool:
    return any(not entry.endswith(" 0") for entry in entries)


def _set(view: View, ref: str, oid: str | None) -> None:
    if oid:
        view.refs[ref] = oid
    else:
        view.refs.pop(ref, None)


def _blobs(new: View, old: View) -> set[str]:
    """Return the blobs of staged files and of an open merge that `new` has and `old` lacks."""
    staged = (entry for _, entries in new.staged.items() - old.staged.items() for entry in entries)
    found = {entry.split()[1] for entry in staged if not entry.startswith(GITLINK)}
    return found | (set(new.files.values()) - set(old.files.values()))


def _short(ref: str) -> str:
    return re.sub("^refs/(heads|tags)/", "", ref)
