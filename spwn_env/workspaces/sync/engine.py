"""The order of a sync: look at both peers, merge the remote's changes here, send back the rest.

Each half is recorded as it completes, so a link that is cut at any point costs a repeat at most.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.model import migrations
from spwn_env.model.repo import Repo
from spwn_env.transports.shell import Reply, ScriptFailed
from spwn_env.util import files
from spwn_env.util.git import Change, Git, GitFailed
from spwn_env.workspaces.git.hidden import Hidden, mark
from spwn_env.workspaces.git.history import History
from spwn_env.workspaces.merge import Merge, looks_emptied
from spwn_env.workspaces.sync import first, scope
from spwn_env.workspaces.sync.peer import Peer, View, parse_view

VERSION = 1
_ROUNDS = 6
_SETTLE_SECONDS = 0.2
_MOST_ASKED = 200  # paths on one command line
_TIDY_BYTES = 128 << 20
_PER_PACK = 256 << 10  # many small ones slow git down too


class Trees(msgspec.Struct, frozen=True):
    """Each peer's files when they were last in step. They differ only where a change is held."""

    host: str
    remote: str


class Ledger(msgspec.Struct, kw_only=True):
    """What the two peers last agreed on. A stored format."""

    version: int = VERSION
    identity: str  # of the remote copy: any other copy shares no past with the host
    trees: Trees
    # What `trees` becomes if the remote shows this receipt: the link may drop before it can.
    pending: tuple[str, Trees] | None = None
    # The host's tree when it was last in step with a copy that has since lost its identity.
    former: str = ""
    submodules: list[str] = []
    surveyed: str = ""  # a digest of what the list of extra files was worked out from
    tracking: list[str] = []  # and `History.tracking` at the time
    extras: str = ""  # a digest of that list
    # See scope.py: paths whose change is held, and files here that only the session has tracked.
    refused: list[str] = []
    withheld: list[str] = []
    untidy_bytes: int = 0


def load_state(path: Path) -> Ledger | None:
    return files.read_versioned(path, Ledger, VERSION)


class Sync:
    """Syncs one worktree, safely beside other processes. After Unreachable, make a new one."""

    _state: Ledger

    def __init__(
        self,
        repo: Repo,
        remote: Peer,
        history: History,
        *,
        folder: Path,
        kept: Path,
        extra: Sequence[str] = (),
        report: Callable[[str], None],
        started: Peer | None = None,
    ) -> None:
        """`folder` is for our state, and `kept` for the remote's versions of what is held back.
        `extra` names ignored files and folders to sync anyway. `report` hears of each conflict
        and hold. `started` is the host's peer, if the caller has run `first.start_store`."""
        self._repo, self._remote, self.history = repo, remote, history
        self._folder, self._kept, self.extra, self._report = folder, kept, extra, report
        self._state_path = folder / "ledger.json"
        self._store = Git.of_store(folder / "store", repo.worktree)
        history.host_store = str(self._store.git_dir)
        self._has_carried = False
        self._host_peer, self._is_store_new = started, bool(started)
        self.has_files = False  # whether the last run, even if it failed, brought the files here

    def close(self) -> None:
        self.history.close()
        if self._host_peer:
            self._host_peer.shell.close()

    def run(self, *, send: bool = True, only_for_news: bool = False, scan: bool = False) -> bool:
        """Bring the two peers into step. Returns whether anything had changed.

        With `only_for_news`, the host is not looked at unless the remote has changed.
        With `scan`, all files are looked at, and not only those that a watcher names.
        """
        self.has_files = self._has_carried = False
        with files.locked(self._folder):
            migrations.split_ledger(self._state_path, self.history.path)
            before = load_state(self._state_path)
            if scan and before:
                self._doubt_watchers()
            news = self._news(before) if only_for_news else None
            if only_for_news and not news:
                return False
            for remaining in reversed(range(_ROUNDS)):
                try:
                    view, news = news, None
                    if self._round(send, view):
                        return self._state != before or self._has_carried
                except (GitFailed, ScriptFailed):
                    # Most often a file or a ref changed under us, which a new look settles.
                    if remaining == _ROUNDS - 2:
                        self._start_over_if_damaged()
                    if not remaining:
                        raise
                    time.sleep(0.05 * (_ROUNDS - remaining))
                    self._doubt_watchers()
        raise SpwnEnvError("The sync did not settle.", "Try again. Nothing is lost.")

    def unreadable(self) -> list[str]:
        """List the remote's paths that the last run had to skip, if nothing has changed since."""
        return self._remote.call("left_out").decode(errors="replace").splitlines()

    def _doubt_watchers(self) -> None:
        self._remote.doubt()
        self._host.doubt().wait()

    def _news(self, known: Ledger | None) -> View | None:
        try:
            view = parse_view(self._survey(known).wait())
            moved = self.history.has_news()
        except ScriptFailed:
            return View()
        is_same = known and (view.identity, view.tree) == (known.identity, known.trees.remote)
        return None if is_same and not (moved or self._hidden().differs(view.hidden)) else view

    def _hidden(self) -> Hidden:
        return Hidden(self._repo, self.history, self._report)

    def _survey(self, known: Ledger | None) -> Reply:
        self.history.look_there(known.submodules if known else [])
        return self._remote.start("survey")

    def _round(self, send: bool, view: View | None) -> bool:
        """Make one pass, and return whether the peers are then in step."""
        if not os.path.exists(os.path.join(self._repo.worktree, ".git")):
            raise SpwnEnvError(f"The worktree {self._repo.worktree} is gone.", "Restore it.")
        known = load_state(self._state_path)
        if known is None or not (self._store.git_dir / "index").exists():
            known = self._start_over()
        self._state = known
        unscanned = view is not None and view.identity == known.identity
        far = None if unscanned else self._survey(known)
        host_has_moved = self.history.look_here()
        self._write_rules()  # or a file that the user has just excluded would be sent
        near = self._host.start(":" if unscanned or not known.surveyed else "snapshot")
        view = parse_view(far.wait()) if far else view
        assert view
        if view.identity != known.identity:
            near.wait()
            self._report("The remote copy was gone, so it is being made again.")
            self._start_over()
            return False
        if not known.surveyed:  # a new copy, whose files were seen before it knew the scope
            self._hidden().add(view.hidden)
            self._update_scope(None)
            if view.tree != known.trees.remote or known.submodules:
                return False
            unscanned = True
        if known.pending:
            receipt, trees = known.pending
            known.trees, known.pending = trees if view.applied == receipt else known.trees, None
            self._save()
        # What is held may have reached the trunk since.
        is_waiting = self.history.state.held and (host_has_moved or self.history.has_news())
        may_pass = is_waiting or self._is_any_accepted()
        if view.tree != known.trees.remote or may_pass or known.former:
            near.wait()
            view = self._pull_files(view)
            unscanned = True
        self._hidden().replace(view.hidden)
        self.has_files = True
        if unscanned:
            near = self._host.start("snapshot")
        if self._update_scope(near):
            return False
        also_there = self._send_first_commits() if send else []
        tree = parse_view(near.wait()).tree
        if send:
            self._push_files(tree, also_there)
            self._tidy()
        has_moved = self.history.carry(self._held(), send=send)
        self._has_carried |= has_moved
        if has_moved:  # an entry of the index loses its mark when it is replaced
            self._hidden().replace(view.hidden)
        if send and not has_moved:
            return True
        if self.history.host_differs or not send:
            self.history.look_here()  # the session may have added an ignored file to git
        return not self._update_scope(None)

    def _send_first_commits(self) -> list[str]:
        """Give a new copy its history, and return the trees it then has: most of its files."""
        if not self.history.is_unsent:
            return []
        pack = first.pack_history(self._repo, self._store, self.history.config)
        try:
            return self.history.send_first_commits(pack)
        finally:
            files.remove_tree(self._store.git_dir / "first")

    def _pull_files(self, view: View) -> View:
        """Merge the remote's files here, and return the view pulled, which may be a later one."""
        known, review = self._state, self.history.review()
        view, changes = self._settled_changes(view)
        self._hidden().add(view.hidden)
        # The host's version of these stays, and the push then gives it to the remote.
        overruled = self._wiped(changes) | self._outdated(changes)
        changes = [change for change in changes if change not in overruled]
        # A protected file is judged against the host's version, however long it has been held.
        held = {change.path: change for change in self._held()}
        told = held.keys() - {change.path for change in changes}
        changes = [c._replace(old=held.pop(c.path).old) if c.path in held else c for c in changes]
        changes += held.values()
        if protected := [change.path for change in changes if review.protects(change.path)]:
            told |= review.ignored(protected)
        with self._store.blobs() as blobs:
            worktree = self.history.worktree()
            refused = scope.exposing_ignored(self._store, changes, blobs.read)
            about = (worktree, review, self._kept, self._report)
            merge = Merge(blobs.read, *about, quiet=told, refused=refused)
            merge.take(changes)
        known.refused = sorted(refused.keys() - {change.path for change in merge.taken})
        if merge.present:
            with open(self._store.git_dir / "changes", "ab") as listed:  # see sync.sh's `apply`
                listed.writelines(os.fsencode(f"{path}\n") for path in merge.present)
            # Writing the index takes long, and the snapshot finds an edit to any other file.
            edited = {change.path for change in changes if change.old}
            if merge.present.keys() - edited or self._store.ignored(edited):
                self._store.stage(merge.present.items(), self._null)
        whole = known.trees.host == known.trees.remote and len(merge.taken) == len(changes)
        accounted = [*merge.taken, *overruled]
        host = view.tree if whole else self._edited(known.trees.host, accounted)
        known.trees, known.former = Trees(host, view.tree), ""
        self._save()
        return view

    def _wiped(self, changes: list[Change]) -> set[Change]:
        """Find the deletions that emptied the copy, unless the session's git made them."""
        deleted = [change for change in changes if change.new is None]
        if not (deleted and looks_emptied(self._store.files(self._state.trees.remote), changes)):
            return set()
        if self._remote.call("deleted_by_git", *(c.path for c in deleted[:_MOST_ASKED])):
            return set()
        self._report("The remote copy was emptied. Nothing is deleted here; it is refilled.")
        return set(deleted)

    def _outdated(self, changes: list[Change]) -> set[Change]:
        """Find the files that only look new, because the copy has lost its identity."""
        with suppress(GitFailed):  # the store may have been lost too
            before = self._store.files(self._state.former) if self._state.former else {}
            return {c for c in changes if c.new and c.new == before.get(c.path)}
        return set()

    def _held(self) -> list[Change]:
        trees = self._state.trees
        if not (changes := self._store.changes(trees.host, trees.remote)):
            return []
        review = self.history.review()
        return [c for c in changes if review.protects(c.path) or c.path in self._state.refused]

    def _is_any_accepted(self) -> bool:
        """Tell whether a held change to an ignored file was accepted, which no snapshot shows."""
        held = (c for c in self.history.state.held if c.path in self._state.refused)
        return any(self.history.worktree().entry(c.path) == c.new for c in held)

    def _settled_changes(self, view: View) -> tuple[View, list[Change]]:
        """Fetch the changes once deleting has stopped: half an `rm -rf` looks like an edit."""
        changes, deleted, deadline = self._fetch(view.tree), 0, time.monotonic() + 60
        while (now := sum(change.new is None for change in changes)) > deleted:
            if time.monotonic() > deadline:
                break
            time.sleep(_SETTLE_SECONDS)
            later, deleted = parse_view(self._remote.call("survey")), now
            if later.identity != self._state.identity:
                raise ScriptFailed(self._remote.shell.transport.name, 1, "its copy went away")
            view, changes = later, changes if later.tree == view.tree else self._fetch(later.tree)
        return view, changes

    def _fetch(self, tree: str) -> list[Change]:
        with TemporaryFile(dir=self._folder) as pack:
            self._remote.fetch(tree, self._state.trees.remote, pack)
            self._state.untidy_bytes += pack.tell() + _PER_PACK
            many = pack.tell() > 1 << 20
            self._store(*(("index-pack", "--stdin") if many else ("unpack-objects",)), input=pack)
        return self._store.changes(self._state.trees.remote, tree)

    def _tidy(self) -> None:
        known = self._state
        if known.untidy_bytes > _TIDY_BYTES:
            self._store("update-ref", "refs/remote-tree", known.trees.remote)
            self._host.call("tidy")
            self._remote.call("tidy")
            known.untidy_bytes = 0
            self._save()

    def _push_files(self, tree: str, also_there: list[str]) -> None:
        known = self._state
        host, remote = known.trees.host, known.trees.remote
        if tree == host:
            return
        target = tree if host == remote else self._edited(remote, self._store.changes(host, tree))
        with TemporaryFile(dir=self._folder) as pack:
            self._store.pack([target], [remote, *also_there], pack)
            size = pack.seek(0, os.SEEK_END)
            unpack = ("index-pack", "--stdin") if size > 1 << 20 else ("unpack-objects", "-q")
            if any(os.pread(pack.fileno(), 4, 8)):  # its number of objects
                self._remote.call("snapshots", *unpack, input=pack)
        receipt, after = known.pending = os.urandom(8).hex(), Trees(tree, target)
        known.untidy_bytes += size + _PER_PACK
        self._save()
        self._remote.call("apply", remote, target, receipt)
        known.trees, known.pending = after, None
        self._save()

    def _update_scope(self, near: Reply | None) -> bool:
        """Tell both peers which ignored files to sync, and return whether that has changed."""
        known, worktree = self._state, self._repo.worktree
        extra = scope.matches(worktree, self.extra)
        rules = self._write_rules()
        modules = str(Path(self._repo.git_dir, "modules").exists())
        surveyed = files.digest(rules, modules, *extra, *self.extra)
        tracking = self.history.tracking
        if (surveyed, tracking) == (known.surveyed, known.tracking):
            return False
        about = (self._store, self.history.git, known.tracking, tracking)
        if surveyed == known.surveyed and not known.submodules and scope.is_unaffected(*about):
            known.tracking = tracking
            self._save()
            return False
        tracked, submodules = scope.tracked(self.history.git)
        forced = set(self._store.ignored(tracked))
        copied = set(scope.files_below(worktree, extra))
        self._withhold(forced - copied)
        forced |= copied
        listing, own = (
            os.fsencode("".join(f"{path}\0" for path in sorted(paths)))
            for paths in (forced, forced.difference(known.withheld))
        )
        named = scope.growing(worktree, {*extra, *self.extra})
        extras = files.digest(rules, listing, own, named, *submodules)
        changed = extras != known.extras
        if changed:
            if near:
                near.wait()
            files.write_atomically(self._store.git_dir / "forced", own)
            files.write_atomically(self._store.git_dir / "copied", named)
            for name, content in (("forced", listing), ("copied", named), ("info/exclude", rules)):
                if content or known.extras:  # a new copy has none
                    self._remote.shell.write(f"{self._remote.store}/{name}", content)
        known.surveyed, known.extras, known.submodules = surveyed, extras, submodules
        known.tracking = tracking
        self._save()
        return changed

    def _write_rules(self) -> bytes:
        return scope.write_rules(self._repo, self._store, self.history.config)

    def _withhold(self, tracked: set[str]) -> None:
        """Keep out of the sync those ignored files that only the session added to git."""
        known, git = self._state, self.history.git
        new = scope.unsynced(self._store, tracked)
        arrived = scope.never_added(git, new) if known.surveyed else []
        known.withheld = sorted({*arrived, *set(new).intersection(known.withheld)})
        if arrived:  # or the host's `git add -A` would commit them
            mark(self.history, "--skip-worktree", arrived)

    def _start_over(self) -> Ledger:
        """Start from empty trees, so that nothing counts as deleted there."""
        known = load_state(self._state_path)
        withheld, former = (known.withheld, known.former or known.trees.host) if known else ([], "")
        if known:  # no copy has this identity, so a start that is cut short is made again
            self._state, known.identity = known, "none"
            self._save()
        identity = os.urandom(8).hex()
        if not self._is_store_new:
            first.start_store(self._host, self._repo, self._store, self.history.config)
        self._is_store_new = False
        object_format = self.history.config.get("extensions.objectformat", "sha1")
        rules = os.fsdecode(self._write_rules())
        self._remote.call("make_copy", object_format, identity, rules)
        empty = self._store.empty_tree
        self._state = Ledger(
            identity=identity, trees=Trees(empty, empty), former=former, withheld=withheld
        )
        self._save()
        return self._state

    def _start_over_if_damaged(self) -> None:
        """Forget the past if `git gc` has dropped objects that the store borrows."""
        if known := load_state(self._state_path):
            trees = (known.trees.host, known.trees.remote)
            whole = self._store.succeeds("rev-list", "--quiet", "--objects", "--all", *trees)
            if not whole or not self._store.succeeds("ls-files", "--unmerged"):
                self._state_path.unlink()

    def _edited(self, tree: str, changes: Sequence[Change]) -> str:
        index = self._folder / "scratch-index"
        with suppress(FileNotFoundError):
            os.unlink(f"{index}.lock")
        scratch = self._store.with_index(str(index))
        scratch("read-tree", tree)
        scratch.stage(((change.path, change.new) for change in changes), self._null)
        return scratch("write-tree")

    def _save(self) -> None:
        files.write_atomically(self._state_path, files.encoded(self._state))

    @property
    def _host(self) -> Peer:
        if self._host_peer is None or not self._host_peer.shell.alive:
            self._host_peer = Peer.on_host(self._store, self._remote.compression)
        return self._host_peer

    @property
    def _null(self) -> str:
        return "0" * len(self._state.trees.host)
