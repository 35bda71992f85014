"""Keeping a session's repositories in step with the host's: the worktree's, and its submodules'."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from shlex import join, quote
from tempfile import TemporaryFile
from typing import NamedTuple

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.model import git_state
from spwn_env.model.git_state import DETACHED, Carried, HistoryState, Look, View
from spwn_env.model.protected import is_in_worktree
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.transports import LocalTransport
from spwn_env.transports.shell import Shell
from spwn_env.util import files, output
from spwn_env.util.git import SYMLINK, Change, Git, config_text, safe_environment
from spwn_env.workspaces.git import guard, hooks, lfs, settings, submodules
from spwn_env.workspaces.git.carry import Carry
from spwn_env.workspaces.git.repository import Repository
from spwn_env.workspaces.merge import Review
from spwn_env.workspaces.worktree import Worktree

# On a held file. A sparse checkout drops the first from every file that is there.
_MARKS = ("skip-worktree", "assume-unchanged")


class Inside(NamedTuple):
    """Where the session has the worktree."""

    shell: Shell
    worktree: str
    store: str = ""  # of the file sync; empty if the files are the host's own


class _Pair(NamedTuple):
    repo: Repo
    git: Git
    host: Repository
    session: Repository


class History:
    """Under a lock: `look_there`, `look_here`, whatever brings the files into step, then `carry`.

    In that order no commit overtakes its files, which the host's next commit would revert.
    """

    def __init__(
        self,
        repo: Repo,
        inside: Inside,
        *,
        name: str,
        path: Path,
        base: str,
        remedy: str,
        report: Callable[[str], None],
    ) -> None:
        """`path` is for our state. `remedy` tells the user how to accept what is held."""
        self._repo, self._inside, self._name, self.path = repo, inside, name, path
        self._base, self._remedy, self._report = base, remedy, report
        self._pairs: dict[str, _Pair] = {}
        self._there: dict[str, Callable[[], Look]] = {}
        self._here: dict[str, Look] = {}
        self._links: list[str] | None = None  # of the host's index, since the last look at it
        self.state = HistoryState()
        self.host_store = ""  # of the file sync, whose watcher spares us most looks
        # `down` still asks for news when the worktree is gone.
        self.config = repo.git_config() if os.path.isdir(repo.worktree) else {}
        inside.shell.define(scripts.source("inside/history.sh"))

    @classmethod
    def of(cls, session: Session, inside: Inside) -> "History":
        return cls(
            session.repo,
            inside,
            name=session.name,
            path=session.history_file,
            base=session.record.request.base or "",
            remedy=f"To review it: spwn-env accept {quote(session.short_id)}",
            report=session.post_notice,
        )

    def close(self) -> None:
        if "_host_shell" in vars(self):
            self._host_shell.close()

    @property
    def git(self) -> Git:
        return self._pair(".").git

    @property
    def host(self) -> Repository:
        return self._pair(".").host

    @property
    def tracking(self) -> list[str]:
        """A value that changes with the set of files that the host's git tracks. With no
        submodule, it is HEAD's commit and then the quoted paths that the index adds."""
        looks = self._here.values()
        added = (path for look in looks for path, was in look.committed.items() if not was)
        return [*(look.view.tip for look in looks), *added, *list(self._here)[1:]]

    def worktree(self, root: str = "") -> Worktree:
        return Worktree(root or self._repo.worktree, self.path.parent, self.config)

    def review(self) -> Review:
        def links() -> list[str]:
            if self._links is None:
                listing = "\0" + self.git("ls-files", "--stage", "-z")
                self._links = re.findall(f"\0{SYMLINK} [^\t]*\t([^\0]*)", listing)
            return self._links

        def tip() -> str:
            return self._there["."]().view.tip if self._there else ""

        known = self.state.repos.get(".", Carried())
        about = (self._repo, self.git, self.config, self.worktree())
        return Review(
            *about, links=links, base=self._base, known=known, tip=tip, remedy=self._remedy
        )

    def look_there(self, folders: Sequence[str]) -> None:
        """Start reading the session's repository, and the submodules in `folders`."""
        self.state = git_state.load(self.path) or HistoryState()
        named = sorted({*folders, *self.state.repos} - {"."})
        folders = [".", *filter(self._is_ours, named)]
        self._there = {folder: self._pair(folder).session.start_look() for folder in folders}

    def has_news(self) -> bool:
        known = self.state.repos
        return any(
            look().view != known.get(folder, Carried()).session
            for folder, look in self._there.items()
        ) or bool(self._new_submodules())

    def look_here(self) -> bool:
        """Read the host's repositories, and return whether they have changed."""
        self._links = None
        self._here = {folder: self._pair(folder).host.start_look()() for folder in self._there}
        return self.host_differs

    @property
    def host_differs(self) -> bool:
        """Whether the last look at the host's repositories is not what the last carry left."""
        known = self.state.repos
        return any(look.view != known.get(f, Carried()).host for f, look in self._here.items())

    @property
    def is_unsent(self) -> bool:
        """True for a new copy, if the host has a commit to send."""
        return not self._there["."]().is_ours and bool(self._here["."].view.tip)

    def send_first_commits(self, pack_and_index: Sequence[Path]) -> list[str]:
        """Set up a new copy and send it HEAD, which the pack may hold. Return HEAD's tree."""
        tip, known = self._here["."].view.tip, self.state.repos.get(".", Carried())
        self.state.repos["."] = Carried(own=known.own)
        if self.path.exists():  # or after a kill, the last copy's refs would look deleted
            files.write_atomically(self.path, files.encoded(self.state))
        self._pair(".").session.receive_indexed(pack_and_index)
        self._set_up(".")
        ours = replace(self._there["."](), is_ours=True)
        self._there["."] = lambda: ours
        self._send(".", {tip}, set())
        return [f"{tip}^{{tree}}"]

    def carry(self, held: Sequence[Change], *, send: bool = True) -> bool:
        """Carry history both ways, and return whether anything moved.

        `held` are the session's changes to files that wait for `accept`.
        """
        before = files.encoded(self.state)
        try:
            self._adopt_submodules()
            for folder in reversed(self._there):  # a submodule's commits before what names them
                self._carry(folder, held, send)
            self._follow_sparse(send)
        finally:
            if (after := files.encoded(self.state)) != before or not self.path.exists():
                files.write_atomically(self.path, after)
        return after != before

    def save_other_worktrees(self) -> None:
        """Give refs to what only the session holds: the work in its other worktrees, and refs of
        kinds that are not carried. The next `carry` brings them."""
        known = git_state.load(self.path) or HistoryState()
        for folder in [".", *filter(self._is_ours, sorted(known.repos.keys() - {"."}))]:
            for line in self._pair(folder).session.run_if_there("save_the_rest").splitlines():
                what, _, name = line.partition(" ")
                self._report(
                    f"The session left work in another worktree. It is on branch {name}."
                    if what == "saved"
                    else f"The session's worktree {name} is gone, or cannot all be read. "
                    "What was committed or staged there is kept."
                )

    def _carry(self, folder: str, held: Sequence[Change], send: bool) -> None:
        pair, here, there = self._pair(folder), self._here[folder], self._there[folder]()
        known = self.state.repos.setdefault(folder, Carried())
        if known.settings_stamp and not there.is_ours and there.view.head:
            known = self.state.repos[folder] = Carried(own=known.own)  # it was made anew
        elif not there.view.head:
            if not send or (folder != "." and known.session.head and self._inside.store):
                return
            known = self.state.repos[folder] = Carried(own=known.own)
        elif folder != "." and not (known.host.head or there.is_ours):
            known.host = here.view  # the session has checked it out, and so has chosen its HEAD
        if send and known.settings_stamp != settings.stamp(pair.repo):
            self._set_up(folder)
            there = there if there.view.head else pair.session.start_look()()
        is_main = folder == "."
        is_level = (here.view, there.view) == (known.host, known.session)
        if is_level and not (is_main and list(held) != self.state.held):
            return
        if not self._inside.store:  # there, the main checkout is an empty folder
            others = there.in_other_worktrees.items()
            there.in_other_worktrees = {r: path for r, path in others if path != pair.repo.main}
        self._carry_lfs_files(folder, send)
        carry = Carry(
            pair.git,
            (pair.host, pair.session),
            (here, there),
            known,
            repo=pair.repo,
            base=self._base if is_main else "",
            name=self._name,
            worktree=self.worktree(pair.repo.worktree),
            review=self.review() if is_main else None,
            report=self._report,
        )
        carry.decide(self._is_sent if self._is_partial else lambda ref: True)
        carry.update_host(self._hide_held(held, carry.host) if is_main else "")
        if is_main:
            self.state.held = list(held)
        elif carry.host.tip != here.view.tip:
            submodules.share(self._repo, folder, pair.repo, self._name)
        if send:
            self._send(folder, *carry.objects_for_session())
            store = self._inside.store
            carry.update_session(f"{store}/index" if store and is_main else "")
            carry.record()

    def _new_submodules(self) -> list[tuple[str, str, str]]:
        """List the submodules that only the session has, as (parent, path, name)."""
        found = []
        for above, look in self._there.items():
            look()
            for path, name in self._pair(above).session.extras.submodules.items():
                folder = os.path.normpath(f"{above}/{path}")
                is_known = folder in self._there or folder in self.state.repos
                if not is_known and is_in_worktree(path):
                    found.append((above, path, name))
        return found

    def _adopt_submodules(self) -> None:
        """Give the host a repository for each new submodule, or its git would fail."""
        tried: set[tuple[str, str, str]] = set()
        while new := set(self._new_submodules()) - tried:
            tried.add(each := min(new))
            above, path, name = each
            folder, repo = os.path.normpath(f"{above}/{path}"), self._pair(above).repo
            shell, worktree, store = self._inside
            source = Repository(shell, f"{worktree}/{folder}")
            submodules.make(repo, path, name, source, self.config, is_shared=not store)
            if self._is_ours(folder):
                self._there[folder] = self._pair(folder).session.start_look()
                self._here[folder] = self._pair(folder).host.start_look()()

    def _carry_lfs_files(self, folder: str, send: bool) -> None:
        """Carry LFS files, which must arrive before the commits that point to them."""
        pair, known = self._pair(folder), self.state.repos[folder]
        store, extras = lfs.store(pair.repo, self.config), pair.session.extras
        if extras.has_lfs_files and self._there[folder]().view != known.session:
            lfs.fetch(pair.session, store)
        if not send or extras.borrows_lfs_files or self._here[folder].view == known.host:
            return
        if not lfs.send(pair.session, store, pair.git) and "lfs" not in known.reported:
            known.reported["lfs"] = ""
            self._report(lfs.NOT_ALL_SENT)

    def _follow_sparse(self, send: bool) -> None:
        """Copy a change of sparse checkout, so that files left out do not look deleted."""
        pair, known = self._pair("."), self.state.repos.setdefault(".", Carried())
        now = (pair.host.extras.sparse, pair.session.extras.sparse)
        is_from_session = now[1] != known.sparse[1] and bool(self._there["."]().view.head)
        if now == known.sparse or not (send or is_from_session):
            return
        source, target = (pair.session, pair.host) if is_from_session else (pair.host, pair.session)
        patterns, _, left_out = source.run("show_sparse").partition("\0")
        # The host's index has the same mark on the files whose change is held.
        held = {change.path for change in self.state.held}
        paths = set(left_out.splitlines())
        paths = paths | held if is_from_session else paths - held
        target.run(join(["follow_sparse", patterns]), os.fsencode("\n".join([*paths, ""])))
        target.start_look()()
        known.sparse = (pair.host.extras.sparse, pair.session.extras.sparse)

    def _hide_held(self, held: Sequence[Change], host: View) -> str:
        """Keep `git add -A` from committing a held file, which is older than its commit.

        Returns a script that marks those files in the host's index.
        """
        if not (held or self.state.held):
            return ""
        staged = {git_state.unquoted(path): entries for path, entries in host.staged.items()}
        deleted = (change.path for change in held if change.new is None)
        untracked = [p for p in deleted if not staged.get(p, self.git.entry(host.tip, p))]
        exclude(self._repo, self._name, untracked)
        prefixes = {change.path: "--no-" for change in self.state.held}
        prefixes |= {change.path: "--" for change in held}
        marks = (
            join(["in_repo", "update-index", prefix + mark, "--", path])
            for path, prefix in prefixes.items()
            for mark in _MARKS
        )
        return "\n".join(f"{mark} 2>/dev/null || :" for mark in marks)

    def _send(self, folder: str, wanted: set[str], have: set[str]) -> None:
        pair = self._pair(folder)
        if not (lacking := pair.session.lacks(wanted - {""})):
            return
        # A partial clone would have to download all of its past in order to send it.
        starts = [oid for oid in lacking if self._is_partial and not have and folder == "."]
        starts = [oid for oid in starts if oid in self._here["."].view.refs.values()]
        if not (have or self._is_partial):  # it has no refs yet, but may have been sent a pack
            have = wanted - {"", *lacking}
        with TemporaryFile(dir=self.path.parent) as pack:
            limits = [*(f"--shallow {oid}" for oid in starts), *(f"^{oid}" for oid in have)]
            pair.host.pack([*lacking, *limits], pack)
            pair.session.add_shallow(starts)
            pair.session.receive(pack)

    def _set_up(self, folder: str) -> None:
        """Make the repository, or give it the settings that the host has changed since."""
        pair, known = self._pair(folder), self.state.repos.setdefault(folder, Carried())
        guard.refresh(self._repo)
        stamp, listed = settings.stamp(pair.repo), pair.repo.git_settings()
        if folder == ".":
            self.config = {key: value for _, key, value in listed}
        wanted = settings.of_repo(pair.repo, listed, is_remote=bool(self._inside.store))
        contents = settings.repo_files(pair.repo, {key: value for _, key, value in listed})
        digests = settings.digests(wanted, contents)
        changed = sorted({key for key, _ in digests.items() ^ known.settings.items()})
        script = [join(["make_repo", self.config.get("extensions.objectformat", "sha1")])]
        script += (join(["drop_file", key[1:]]) for key in changed if key.startswith("/"))
        values = {key: wanted.get(key, []) for key in changed if not key.startswith("/")}
        script.append(join(["configure", config_text(values), *values]))
        if self._inside.store and folder != ".":
            self._inside.shell.run(f"mkdir -p {quote(f'{self._inside.worktree}/{folder}')}")
        pair.session.run("\n".join(script))
        for name, (content, mode) in contents.items():
            if name == "shallow":
                pair.session.add_shallow(content.decode().split())
            elif not known.settings_stamp or f"/{name}" in changed:
                pair.session.run(join(["put_file", name, f"{mode:o}"]), content)
        # The first time, `up` sees to this, once setup has installed what it will.
        has_new_hooks = any(key.startswith(("/hooks/", "core.hookspath")) for key in changed)
        if folder == "." and known.settings_stamp and has_new_hooks:
            about = (pair.session, pair.repo, self.config)
            for warning in hooks.fit(*about, may_write=bool(self._inside.store)):
                self._report(warning)
        known.settings, known.settings_stamp = digests, stamp

    def _is_sent(self, ref: str) -> bool:
        names = (self._base, "main", "master")
        return ref == self._here["."].view.head or ref in (f"refs/heads/{name}" for name in names)

    @property
    def _is_partial(self) -> bool:
        return bool(self._inside.store) and any(key.endswith(".promisor") for key in self.config)

    def _is_ours(self, folder: str) -> bool:
        """Tell whether the host's git may enter a submodule, whose .git a mount exposes."""
        found = submodules.find(self._repo.worktree, folder)
        modules = f"{self._repo.git_dir}/modules/"
        return bool(found and (self._inside.store or found.git_dir.startswith(modules)))

    def _pair(self, folder: str) -> _Pair:
        if folder not in self._pairs:
            repo = self._repo if folder == "." else find_repo(Path(self._repo.worktree, folder))
            shell, worktree, store = self._inside
            git_dir, borrows = (".git", f"{store}/history") if store else (repo.git_dir, "")
            there = os.path.normpath(f"{worktree}/{folder}")
            self._pairs[folder] = _Pair(
                repo,
                Git.of_user(repo.git_dir, repo.worktree, self.config),
                Repository(self._host_shell, repo.worktree, repo.git_dir, store=self.host_store),
                Repository(shell, there, git_dir, borrows, store),
            )
        return self._pairs[folder]

    @cached_property
    def _host_shell(self) -> Shell:
        shell = Shell(LocalTransport(), safe_environment(self.config))
        shell.define(scripts.source("inside/watcher.sh") + scripts.source("inside/history.sh"))
        return shell


def exclude(repo: Repo, name: str, paths: Sequence[str]) -> None:
    """Have the host's git ignore these files, whose deletion is held, in place of the last ones."""
    path, mark = Path(repo.common_dir, "info/exclude"), f"# held for {name}\n"
    with files.locked(files.state_dir() / "exclude"):
        old = os.fsdecode(path.read_bytes()) if path.exists() else ""
        new = re.sub(f"{re.escape(mark)}.*\n", "", old)
        new += "\n" if paths and new and not new.endswith("\n") else ""
        new += "".join(f"{mark}{settings.pattern(each)}\n" for each in paths if "\n" not in each)
        if new != old:
            path.parent.mkdir(exist_ok=True)
            files.write_atomically(path, new, 0o644)


def _keep_detached_head(repo: Repo, name: str, known: Carried) -> None:
    """Give a ref to the worktree's HEAD if none leads to it, since git deletes it with the
    worktree. A turn may have committed there since history was last carried."""
    if not os.path.isdir(repo.common_dir):
        return
    git = Git.of_user(repo.common_dir, repo.common_dir, {})
    head = f"worktrees/{os.path.basename(repo.git_dir)}/HEAD"
    tip = head if os.path.isdir(repo.git_dir) else known.host.refs.get(DETACHED)
    # What was there before the session, such as a trial merge, is its maker's to drop.
    others = filter(None, ["--glob=refs/*", known.start or known.host.tip])
    if tip and (oid := git.attempt("rev-list", "-1", tip, "--not", *others).stdout.strip()):
        kept = f"{name}/kept-{oid[:8].decode()}"
        git("update-ref", f"refs/remotes/{kept}", oid.decode())
        output.warn(f"The worktree's last commit is on no branch. It is kept as {kept}.")


def release(repo: Repo, name: str, path: Path) -> None:
    """Keep the commits that would go with an ended session's worktree, and unhide its held files.

    A held file stays hidden if the host's git would otherwise revert a committed change to it.
    """
    known = git_state.load(path) or HistoryState()
    if repo.git_dir != repo.common_dir:
        if "." in known.repos:
            _keep_detached_head(repo, name, known.repos["."])
        for folder in known.repos:
            submodules.keep(repo, folder, name)
    if known.held and os.path.isdir(repo.git_dir):
        exclude(repo, name, [])
        git = Git.of_user(repo.git_dir, repo.worktree, repo.git_config())
        for change in known.held:
            if git.entry("HEAD", change.path) == change.old:
                for mark in _MARKS:
                    git.attempt("update-index", f"--no-{mark}", "--", change.path)
