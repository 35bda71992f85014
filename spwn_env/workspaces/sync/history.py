"""Commits, both ways, for the worktree's repository or a submodule.

The host's checked-out branch is shared. Whatever else the remote commits to appears on the host
under refs/remotes/<name>/, and so does a commit that the shared branch cannot take.
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from tempfile import TemporaryFile

from spwn_env.model.repo import Repo
from spwn_env.workspaces.sync.git import Entry, Git, GitFailed, parse_changes
from spwn_env.workspaces.sync.peer import Peer, RepoView
from spwn_env.workspaces.sync.sync_state import Refs

DETACHED = "HEAD"
_UNFINISHED = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_COPIED_SETTINGS = ("user.name", "user.email", "core.autocrlf", "remote.origin.fetch")


class History:
    def __init__(
        self, folder: str, repo: Repo, remote: Peer, name: str, report: Callable[[str], None]
    ) -> None:
        self.folder, self.repo = folder, repo
        self._remote, self._name, self._report = remote, name, report
        self._read_config()
        self.branch = DETACHED
        self.refs: dict[str, str] = {}  # the shared branch, and those that it is compared with

    @property
    def tip(self) -> str | None:
        return self.refs.get(self.branch)

    def look(self) -> None:
        """Read the host's refs."""
        listing = self.git(
            "for-each-ref",
            "--format=%(objectname) %(refname) %(HEAD)",
            "refs/heads",
            "refs/remotes/origin",
        )
        rows = [line.split(" ") for line in listing.split("\n") if line]
        refs = {ref: oid for oid, ref, *_ in rows}
        current = next((ref for _, ref, mark, *_ in rows if mark == "*"), None)
        if current is None:
            unborn = os.fsdecode(self.git.attempt("symbolic-ref", "-q", "HEAD").stdout).strip()
            current = unborn or DETACHED
            if not unborn:
                refs[DETACHED] = self.git("rev-parse", "HEAD")
        trunk = Path(self.repo.common_dir, "HEAD").read_text(errors="replace").strip()
        names = {"main", "master", trunk.removeprefix("ref: refs/heads/")}
        shared = {f"refs/{kind}/{name}" for name in names for kind in ("heads", "remotes/origin")}
        self.branch = current
        self.refs = {ref: oid for ref, oid in refs.items() if ref == current or ref in shared}

    def pull(
        self, view: RepoView, known: Refs, objections: Callable[["History", str], list[str]]
    ) -> None:
        """`objections` names the protected paths that a commit would change."""
        self._read_config()  # for filters that were added since
        moved = {ref: oid for ref, oid in view.refs.items() if known.remote.get(ref) != oid}
        if view.busy and DETACHED in moved:
            del moved[DETACHED]  # a step of a rebase
        if wanted := [oid for oid in moved.values() if oid not in self.refs.values()]:
            with TemporaryFile(dir=self.repo.git_dir) as pack:
                have = [*known.remote.values(), *known.host.values()]
                self._remote.fetch(["in_repo", self.folder], wanted, have, pack)
                try:
                    self.git("unpack-objects", "-q", "--strict", input=pack)
                except GitFailed as error:
                    raise GitFailed(
                        f"The commits of {', '.join(moved)} cannot come here. {error.cause}",
                        "If one is from a shallow fetch there, deepen it or delete its branch.",
                    ) from None
        for ref in known.remote.keys() - view.refs.keys():
            self.git.attempt("update-ref", "-d", f"refs/remotes/{self._alias(ref)}")
            del known.remote[ref]
        for ref, oid in moved.items():
            if oid == self.refs.get(ref):
                known.host[ref] = oid
            elif ref == self.branch:
                self._take(oid, known, objections)
            else:
                self.git("update-ref", f"refs/remotes/{self._alias(ref)}", oid)
                if ref not in known.remote and ref.startswith("refs/heads/"):
                    branch = ref.removeprefix("refs/heads/")
                    self._report(f"The remote's branch {branch} is {self._alias(ref)} here.")
            known.remote[ref] = oid

    def entries_brought_by(self, commit: str) -> set[tuple[str, Entry | None]]:
        """Every version of a file that taking `commit` would add to the branch, or end at."""
        new = self.git("rev-list", commit, *(f"^{oid}" for oid in self.refs.values()))
        diff = ("diff-tree", "-r", "-z", "-m", "--root", "--no-commit-id", "--stdin")
        changes = parse_changes(self.git(*diff, input=f"{new}\n")) if new else []
        changes += self.git.changes(self.tip, commit) if self.tip else []
        return {(change.path, change.new) for change in changes}

    def send_objects(self, known: Refs) -> dict[str, str]:
        """Returns the refs that `send_refs` can then set."""
        wanted = {ref: oid for ref, oid in self.refs.items() if known.host.get(ref) != oid}
        boundary = ""
        if not known.branch:
            boundary = self._make_repo(wanted)
        if wanted:
            have = "".join(f"{oid}\n" for oid in [*known.host.values(), *known.remote.values()])
            found = self.git("cat-file", "--batch-check=%(objectname)", input=have) if have else ""
            with TemporaryFile(dir=self.repo.git_dir) as pack:
                still_here = [line for line in found.split("\n") if line and " " not in line]
                limits = [f"--shallow {oid}" for oid in boundary.split()]
                self.git.pack([*limits, *wanted.values()], still_here, pack)
                self._remote.call("receive_history", self.folder, input=pack)
        return wanted

    def is_ahead(self, known: Refs) -> bool:
        moved = any(known.host.get(ref) != oid for ref, oid in self.refs.items())
        return moved or known.branch != self.branch

    def send_refs(self, wanted: Mapping[str, str], view: RepoView, known: Refs) -> None:
        git = f"in_repo {quote(self.folder)}"
        # A session that has gone to a branch of its own is left there.
        follows = view.current in (known.branch, self.branch, "") or not known.branch
        updates, moved = [], {}
        for ref, oid in wanted.items():
            theirs = view.refs.get(ref)
            if not ref.startswith("refs/heads/") and ref != DETACHED:
                updates.append(f"update {ref} {oid}\n")
            elif ref == self.branch or (ref != view.current and theirs == known.host.get(ref)):
                if ref != DETACHED:
                    updates.append(f"update {ref} {oid} {theirs or '0' * len(oid)}\n")
                moved[ref] = oid
        script = [f"{git} update-ref -m 'spwn-env: moved on the host' --stdin"]
        before = view.refs.get(view.current, "")
        if follows and self.branch != DETACHED:
            script.append(f"{git} symbolic-ref HEAD {quote(self.branch)}")
            known.remote.pop(DETACHED, None)
        elif follows and (DETACHED in moved or view.current != DETACHED):
            moved[DETACHED] = self.refs[DETACHED]
            script.append(f"{git} update-ref --no-deref HEAD {moved[DETACHED]} {before}")
        else:
            moved.pop(DETACHED, None)
        after = moved.get(self.branch) or view.refs.get(self.branch)
        if follows and after and after != before:
            script.append(join(["follow", self.folder, before, after]))
        self._remote.shell.run("\n".join(script), os.fsencode("".join(updates)))
        known.branch = self.branch
        known.host = dict(self.refs)
        known.remote |= moved

    def _read_config(self) -> None:
        self.config = self.repo.git_config()
        self.git = Git.of_user(self.repo.git_dir, self.repo.worktree, self.config)

    def _take(
        self, oid: str, known: Refs, objections: Callable[["History", str], list[str]]
    ) -> None:
        tip = self.tip
        if tip and known.remote.get(self.branch) != tip and not self._precedes(tip, oid):
            known.host.pop(self.branch, None)  # so the remote is moved to the host's commit
            if not self._precedes(oid, tip):
                self._set_aside(oid, "both sides made commits")
        elif any(Path(self.repo.git_dir, sign).exists() for sign in _UNFINISHED):
            self._set_aside(oid, "a merge or a rebase is under way here")
        elif paths := objections(self, oid):
            self._set_aside(oid, f"it changes {', '.join(paths[:3])}, which this machine trusts")
        else:
            if not (tip and self.git.succeeds("read-tree", "-m", "-i", tip, oid)):
                self.git("read-tree", "--reset", oid)
            reason = "spwn-env: committed in the session"
            self.git("update-ref", "--no-deref", "-m", reason, self.branch, oid, tip or "")
            self.refs[self.branch] = known.host[self.branch] = oid

    def _set_aside(self, oid: str, why: str) -> None:
        alias = f"{self._name}/kept-{oid[:8]}"
        self.git("update-ref", f"refs/remotes/{alias}", oid)
        where = "" if self.folder == "." else f" in {self.folder}"
        self._report(f"Held back a commit{where}: {why}. It is kept as {alias}.")

    def _precedes(self, first: str, second: str) -> bool:
        return self.git.succeeds("merge-base", "--is-ancestor", first, second)

    def _alias(self, ref: str) -> str:
        short = "detached" if ref == DETACHED else re.sub("^refs/(heads/)?", "", ref)
        return f"{self._name}/{short}"

    def _make_repo(self, wanted: dict[str, str]) -> str:
        """Adds the tags to `wanted`. Returns the commits whose parents the remote goes without."""
        boundary = ""
        with suppress(FileNotFoundError):
            boundary = Path(self.repo.common_dir, "shallow").read_text()
        if any(key.endswith(".promisor") for key in self.config):
            # A partial clone would have to download all of its past in order to send it.
            for ref in wanted.keys() - {self.branch}:
                del wanted[ref]
            boundary = f"{self.tip}\n"
        elif self.tip:
            tags = ("for-each-ref", "--format=%(refname) %(objectname)", "refs/tags")
            words = self.git(*tags).replace("\n", " ").split(" ")
            wanted.update(zip(words[::2], words[1::2], strict=False))
        settings = {key: self.config[key] for key in _COPIED_SETTINGS if key in self.config}
        if url := self.config.get("remote.origin.url"):
            settings["remote.origin.url"] = re.sub("^(https?://)[^/]*@", r"\1", url)
        object_format = self.config.get("extensions.objectformat", "sha1")
        script = [join(["make_repo", self.folder, object_format])]
        script += [join(["in_repo", self.folder, "config", *item]) for item in settings.items()]
        if boundary:
            script.append(f'cat >"$work"/{quote(self.folder)}/.git/shallow')
        self._remote.shell.run("\n".join(script), boundary.encode())
        return boundary
