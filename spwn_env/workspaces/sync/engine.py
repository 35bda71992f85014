"""The order of a sync: look at both peers, merge the remote's changes here, send back the rest.

Each half is recorded as it completes, so a link that is cut at any point costs a repeat at most.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import new as new_hash
from pathlib import Path
from tempfile import TemporaryFile

from spwn_env.errors import SpwnEnvError
from spwn_env.model.repo import Repo
from spwn_env.transports.local import LocalTransport
from spwn_env.transports.shell import Reply, ScriptFailed, Shell
from spwn_env.util import files
from spwn_env.workspaces import protected
from spwn_env.workspaces.protected import ProtectedPaths
from spwn_env.workspaces.sync import scope, sync_state
from spwn_env.workspaces.sync.git import SYMLINK, Change, Git, GitFailed, plain_environment, split
from spwn_env.workspaces.sync.history import History
from spwn_env.workspaces.sync.merge import Merge, looks_emptied
from spwn_env.workspaces.sync.peer import Peer, RepoView, View, parse_view
from spwn_env.workspaces.sync.sync_state import Refs, SyncState, Trees
from spwn_env.workspaces.sync.worktree import Worktree

_ROUNDS = 6
_SETTLE_SECONDS = 0.2
_TIDY_BYTES = 128 << 20


class Sync:
    """Safe to use from several processes. Raises Unreachable, after which make a new one."""

    _state: SyncState

    def __init__(
        self,
        repo: Repo,
        remote: Peer,
        *,
        name: str,
        folder: Path,
        kept: Path,
        extra: Sequence[str] = (),
        report: Callable[[str], None],
    ) -> None:
        """`folder` is for our state, and `kept` for the remote's versions of what is held back.
        `extra` names ignored files to sync anyway. `report` hears of each conflict and hold."""
        self._repo, self._remote, self._name = repo, remote, name
        self._folder, self._kept, self._extra, self._report = folder, kept, extra, report
        self._state_path = folder / "ledger.json"
        self._store = Git.of_store(folder / "store", repo.worktree)
        self._histories: dict[str, History] = {}
        self._host_peer: Peer | None = None
        self.has_files = False  # whether the last run, even if it failed, brought the files here

    def close(self) -> None:
        if self._host_peer:
            self._host_peer.shell.close()

    def run(self, *, send: bool = True, only_for_news: bool = False) -> bool:
        """Bring the two peers into step. Returns whether anything had changed.

        With `only_for_news`, the host is not looked at unless the remote has changed.
        """
        self.has_files = False
        with files.locked(self._folder):
            before = sync_state.load(self._state_path)
            news = self._news(before) if only_for_news else None
            if only_for_news and not news:
                return False
            for remaining in reversed(range(_ROUNDS)):
                try:
                    view, news = news, None
                    if self._round(send, view):
                        return self._state != before
                except (GitFailed, ScriptFailed):
                    # Most often a file or a ref changed under us, which a new look settles.
                    if remaining == _ROUNDS - 2:
                        self._start_over_if_damaged()
                    if not remaining:
                        raise
                    time.sleep(0.05 * (_ROUNDS - remaining))
        raise SpwnEnvError("The sync did not settle.", "Try again. Nothing is lost.")

    def save_other_worktrees(self) -> None:
        """Commit what only the remote's other worktrees hold. The next run brings it."""
        self._remote.call("save_other_worktrees")

    def unreadable(self) -> list[str]:
        """The remote's paths that the last run had to skip, if nothing there has changed since."""
        return self._remote.call("left_out").decode(errors="replace").splitlines()

    def _news(self, known: SyncState | None) -> View | None:
        folders = [".", *(known.submodules if known else [])]
        try:
            view = parse_view(self._remote.call("survey", *folders))
        except ScriptFailed:
            return View()
        if known is None or (view.identity, view.tree) != (known.identity, known.trees.remote):
            return view
        moved = any(
            repo.present and repo.refs != known.repos.get(folder, Refs()).remote
            for folder, repo in zip(folders, view.repos, strict=False)
        )
        return view if moved else None

    def _round(self, send: bool, view: View | None) -> bool:
        """Returns whether the peers are in step."""
        if not os.path.exists(os.path.join(self._repo.worktree, ".git")):
            raise SpwnEnvError(f"The worktree {self._repo.worktree} is gone.", "Restore it.")
        known = sync_state.load(self._state_path)
        if known is None or not (self._store.git_dir / "index").exists():
            known = self._start_over()
        self._state = known
        folders = [".", *known.submodules]
        unscanned = view is not None and view.identity == known.identity
        far = None if unscanned else self._remote.start("survey", *folders)
        near = self._host.start(":" if unscanned else "snapshot")
        histories = [history for folder in folders if (history := self._history(folder))]
        for history in histories:
            history.look()
        view = parse_view(far.wait()) if far else view
        assert view
        if view.identity != known.identity:
            near.wait()
            self._report("The remote copy was gone, so it is being made again.")
            self._start_over()
            return False
        repos = dict(zip(folders, view.repos, strict=False))
        if known.pending:
            receipt, trees = known.pending
            known.trees, known.pending = trees if view.applied == receipt else known.trees, None
            self._save()
        if view.tree != known.trees.remote:
            near.wait()
            self._pull_files(view, repos)
            unscanned = True
        self.has_files = True
        if unscanned:
            near = self._host.start("snapshot")
        for history in histories:
            repo, refs = repos[history.folder], known.repos.get(history.folder)
            if repo.present and repo.refs != (refs.remote if refs else {}):
                near.wait()
                refs = known.repos.setdefault(history.folder, Refs())
                try:
                    history.pull(repo, refs, self._objections)
                except (GitFailed, ScriptFailed):
                    if send:  # this may last, as with a stale index.lock, and files need not wait
                        self._push_files(parse_view(near.wait()).tree, [])
                    raise
                self._save()
        if self._update_scope(histories, near):
            return False
        if send:
            self._push(histories, repos, near)
        near.wait()
        return True

    def _pull_files(self, view: View, repos: dict[str, RepoView]) -> None:
        known = self._state
        tree, changes = self._settled_changes(view.tree)
        refill = []
        if any(change.new is None for change in changes) and looks_emptied(
            self._store.files(known.trees.remote), changes
        ):
            self._report("The remote copy was emptied. Nothing is deleted here; it is refilled.")
            refill = [change for change in changes if change.new is None]
            changes = [change for change in changes if change.new]
            for folder in [folder for folder, repo in repos.items() if not repo.present]:
                known.repos.pop(folder, None)
        config = self._main.config
        worktree = Worktree(
            self._repo.worktree, self._folder, self._format, config.get("core.ignorecase") == "true"
        )
        with self._store.blobs() as blobs:
            merge = Merge(
                self._store, blobs, worktree, self._protected_paths(), self._kept, self._report
            )
            merge.take(changes)
        if merge.present:
            self._store.stage(merge.present.items(), self._null)
        whole = known.trees.host == known.trees.remote and len(merge.taken) == len(changes)
        host = tree if whole else self._edited(known.trees.host, merge.taken + refill)
        known.trees = Trees(host, tree)
        self._save()

    def _settled_changes(self, tree: str) -> tuple[str, list[Change]]:
        """Half of an `rm -rf` cannot be told from an edit, so wait until the deleting stops."""
        changes, deleted, deadline = self._fetch(tree), 0, time.monotonic() + 60
        while (now := sum(change.new is None for change in changes)) > deleted:
            if time.monotonic() > deadline:
                break
            time.sleep(_SETTLE_SECONDS)
            later, deleted = parse_view(self._remote.call("survey")), now
            if later.identity != self._state.identity:
                raise ScriptFailed(self._remote.shell.transport.name, 1, "its copy went away")
            if later.tree != tree:
                tree, changes = later.tree, self._fetch(later.tree)
        return tree, changes

    def _fetch(self, tree: str) -> list[Change]:
        with TemporaryFile(dir=self._folder) as pack:
            self._remote.fetch(["snapshots"], [tree], [self._state.trees.remote], pack)
            self._state.untidy_bytes += pack.tell()
            many = pack.tell() > 1 << 20
            self._store(*(("index-pack", "--stdin") if many else ("unpack-objects",)), input=pack)
        return self._store.changes(self._state.trees.remote, tree)

    def _push(self, histories: list[History], repos: dict[str, RepoView], near: Reply) -> None:
        known = self._state
        ahead = []
        for history in histories:
            repo, refs = repos[history.folder], known.repos.get(history.folder, Refs())
            removed = refs.branch and not repo.present
            if history.is_ahead(refs) and not repo.busy and not removed:
                ahead.append((history, repo, refs, history.send_objects(refs)))
        # A new copy has just been sent most of its files, as commits.
        sent = [f"{h.tip}^{{tree}}" for h, _, refs, _ in ahead if h is self._main and h.tip]
        self._push_files(parse_view(near.wait()).tree, [] if known.repos else sent)
        for history, repo, refs, wanted in ahead:
            history.send_refs(wanted, repo, refs)
            known.repos[history.folder] = refs
            self._save()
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
            self._remote.call("snapshots", *unpack, input=pack)
        receipt, after = known.pending = os.urandom(8).hex(), Trees(tree, target)
        known.untidy_bytes += size
        self._save()
        self._remote.call("apply", remote, target, receipt)
        known.trees, known.pending = after, None
        self._save()

    def _update_scope(self, histories: list[History], near: Reply | None) -> bool:
        """Returns whether the peers must be looked at again."""
        known, worktree = self._state, self._repo.worktree
        extra = scope.matches(worktree, self._extra)
        rules = scope.ignore_rules(self._repo, self._main.config)
        modules = str(Path(self._repo.git_dir, "modules").exists())
        surveyed = files.digest(rules, modules, *(str(h.tip) for h in histories), *extra)
        if surveyed == known.surveyed:
            return False
        files.write_atomically(self._store.git_dir / "info/exclude", rules)
        tracked, submodules = scope.tracked(self._main.git)
        forced = {*scope.ignored_among(self._store, tracked), *scope.files_below(worktree, extra)}
        listing = os.fsencode("".join(f"{path}\0" for path in sorted(forced)))
        extras = files.digest(rules, listing, *submodules)
        changed = extras != known.extras
        if changed:
            if near:
                near.wait()
            files.write_atomically(self._store.git_dir / "forced", listing)
            self._remote.shell.write(f"{self._remote.store}/forced", listing)
            self._remote.shell.write(f"{self._remote.store}/info/exclude", rules)
            self._remote.start("share_ignore_rules")
        known.surveyed, known.extras, known.submodules = surveyed, extras, submodules
        self._save()
        return changed

    def _start_over(self) -> SyncState:
        """Forget the past. With none, nothing counts as deleted, and both peers' files are kept."""
        self._state_path.unlink(missing_ok=True)
        identity = os.urandom(8).hex()
        made = self._remote.start("make_copy", self._format, identity)
        ignores_case = self._main.config.get("core.ignorecase", "false")
        self._host.call(
            "make_store", self._format, ignores_case, f"{self._repo.common_dir}/objects"
        )
        made.wait()
        empty = new_hash(self._format, b"tree 0\0").hexdigest()
        self._state = SyncState(identity=identity, trees=Trees(empty, empty))
        self._main.look()
        self._update_scope([self._main], None)
        return self._state

    def _start_over_if_damaged(self) -> None:
        """The store borrows the repository's objects, and a `git gc` there may drop some."""
        if known := sync_state.load(self._state_path):
            trees = (known.trees.host, known.trees.remote)
            whole = self._store.succeeds("rev-list", "--quiet", "--objects", "--all", *trees)
            if not whole or not self._store.succeeds("ls-files", "--unmerged"):
                self._state_path.unlink()

    def _protected_paths(self) -> ProtectedPaths:
        rows = (row.partition("\t") for row in split(self._store("ls-files", "--stage", "-z")))
        links = [path for about, _, path in rows if about.startswith(SYMLINK)]
        paths = protected.paths(self._repo)
        return ProtectedPaths(self._repo.worktree, paths, [*links, *paths])

    def _objections(self, history: History, commit: str) -> list[str]:
        """A commit may carry only those versions of protected files that the host already has."""
        protected_paths, prefix = (
            self._protected_paths(),
            "" if history.folder == "." else f"{history.folder}/",
        )
        brought = history.entries_brought_by(commit)
        suspect = {
            (path, entry) for path, entry in brought if protected_paths.protects(prefix + path)
        }
        if suspect:
            in_worktree = self._store.files(parse_view(self._host.call("snapshot")).tree)
            suspect = {(p, entry) for p, entry in suspect if in_worktree.get(prefix + p) != entry}
            for oid in set(history.refs.values()):
                committed = history.git.files(oid)
                suspect = {(p, e) for p, e in suspect if e is None or committed.get(p) != e}
        return sorted({prefix + path for path, _ in suspect})

    def _edited(self, tree: str, changes: Sequence[Change]) -> str:
        index = self._folder / "scratch-index"
        with suppress(FileNotFoundError):
            os.unlink(f"{index}.lock")
        scratch = Git.of_store(self._store.git_dir, self._repo.worktree, GIT_INDEX_FILE=str(index))
        scratch("read-tree", tree)
        scratch.stage(((change.path, change.new) for change in changes), self._null)
        return scratch("write-tree")

    def _history(self, folder: str) -> History | None:
        repo = self._repo if folder == "." else scope.submodule(self._repo.worktree, folder)
        if repo and (folder not in self._histories or self._histories[folder].repo != repo):
            self._histories[folder] = History(folder, repo, self._remote, self._name, self._report)
        return self._histories[folder] if repo else None

    def _save(self) -> None:
        sync_state.save(self._state_path, self._state)

    @property
    def _main(self) -> History:
        main = self._history(".")
        assert main
        return main

    @property
    def _host(self) -> Peer:
        if self._host_peer is None or not self._host_peer.shell.alive:
            shell = Shell(LocalTransport(), plain_environment())
            self._host_peer = Peer(shell, str(self._store.git_dir), self._repo.worktree)
        return self._host_peer

    @property
    def _format(self) -> str:
        return self._main.config.get("extensions.objectformat", "sha1")

    @property
    def _null(self) -> str:
        return "0" * len(self._state.trees.host)
