"""A bound session's own copies of the protected folders, which are mounted over the host's.

So git inside can always write there, and the host's copy changes only by the rule of review.py.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from spwn_env.model import protected
from spwn_env.model.session import Session
from spwn_env.util import files
from spwn_env.util.git import Change, Content, Entry
from spwn_env.workspaces.worktree import Edited, InTheWay, Worktree

if TYPE_CHECKING:
    from spwn_env.workspaces.review import Review

VERSION = 1
# In each folder, at both ends. With it git removes neither: on the host that would end the mount.
KEEP = ".spwn-env"
_NOT_COPIED = (KEEP, "worktrees")


class Copied(msgspec.Struct):
    """Each end's files when they were last in step. A stored format."""

    version: int = VERSION
    host: dict[str, Entry] = {}
    session: dict[str, Entry] = {}
    exposed: dict[str, Entry | None] = {}


class PrivateFiles:
    def __init__(self, session: Session, config: Mapping[str, str]) -> None:
        self._session, self._config = session, config
        self._roots = (session.repo.worktree, str(session.private_files))
        self._host, self._copy = (Worktree.of(r, session.folder, config) for r in self._roots)
        self._path = session.private_files.with_suffix(".json")
        self._known = files.read_versioned(self._path, Copied, VERSION) or Copied()
        self._folders = session.state.bind.private_folders

    @property
    def held(self) -> list[Change]:
        host, copy = self._known.host, self._known.session
        changes = (Change(path, host.get(path), copy.get(path)) for path in sorted({*host, *copy}))
        return [change for change in changes if change.old != change.new]

    @property
    def exposed(self) -> list[str]:
        return [os.path.join(self._roots[0], name) for name in self._known.exposed]

    def run(self, review: "Callable[[], Review]", *, by_host: bool) -> bool:
        """Sync the copies, and return whether anything moved. `by_host`: no command has run."""
        known = self._known
        before = files.encoded(known)
        copies = self._scan(1)
        changes = [
            Change(path, known.host.get(path), copies.get(path)) for path in {*known.host, *copies}
        ]
        if changes := sorted(change for change in changes if change.old != change.new):
            self._take(changes, copies, review())
        host = self._scan(0)
        for path in sorted({*host, *known.host}, key=host.__contains__):  # deletions make room
            if host.get(path) not in (known.host.get(path), copies.get(path)):
                with suppress(Edited, InTheWay, OSError):  # then it counts as held
                    self._give(path, copies)
        known.host, known.session = host, copies
        self._check_exposed(review, by_host)
        if (after := files.encoded(known)) != before:
            files.write_atomically(self._path, after)
        return after != before

    def paths(self) -> Iterator[str]:
        """Yield the paths whose time changes when `run` has something to do."""
        for root in self._roots:
            for parent, names in self._walk(root):
                yield from (parent, *(os.path.join(parent, name) for name in names))
        yield from self.exposed

    def _take(self, changes: list[Change], copies: dict[str, Entry], review: "Review") -> None:
        from spwn_env.workspaces.merge import Merge

        session, known = self._session, self._known
        paths = {entry.oid: path for path, entry in copies.items()}

        def read(oid: str) -> Content:
            found = self._copy.read(paths[oid]) if oid in paths else None
            if not found or found.entry.oid != oid:
                raise Edited
            return self._copy.content(paths[oid], found)

        told = {c.path for c in changes if c.new == known.session.get(c.path)}
        told |= review.ignored([change.path for change in changes])
        merge = Merge(read, self._host, review, session.kept_dir, self._report, quiet=told)
        with suppress(Edited):  # the next run has its new content
            merge.take(changes)
        for path, _, new in merge.taken:
            known.host.pop(path, None)
            known.host |= {path: new} if new else {}

    def _give(self, path: str, copies: dict[str, Entry]) -> None:
        new, old = self._host.read(path), self._copy.read(path)
        if (old and old.entry) != copies.get(path):
            raise Edited
        if new:
            self._copy.write(path, new.entry.mode, self._host.content(path, new), old)
            copies[path] = new.entry
        elif old:
            self._copy.delete(path, old)
            del copies[path]

    def _check_exposed(self, review: "Callable[[], Review]", by_host: bool) -> None:
        """Report changes to protected single files: no mount can cover one that git replaces."""
        known, names = self._known, protected.paths(self._session.repo, self._config)
        exposed = {n: self._host.entry(n) for n in names if n not in self._folders}
        for name, entry in exposed.items():
            change = Change(name, known.exposed.get(name, entry), entry)
            if change.old != entry and not by_host and not review().allows(change):
                alert(self._session, f"{self._roots[0]}/{name} changed")
        known.exposed = exposed

    def _scan(self, end: int) -> dict[str, Entry]:
        root, worktree = self._roots[end], (self._host, self._copy)[end]
        paths = (f"{parent}/{name}" for parent, names in self._walk(root) for name in names)
        found = ((name := path[len(root) + 1 :], worktree.entry(name)) for path in paths)
        # What husky generates, and ignores, is each end's own.
        hooks = protected.hook_folders(self._session.repo, self._config)
        generated = tuple(f"{folder}/_/" for folder in hooks) if end else ()
        copies = {name: entry for name, entry in found if entry}
        return {
            n: e for n, e in copies.items() if n in self._known.host or not n.startswith(generated)
        }

    def _walk(self, root: str) -> Iterator[tuple[str, list[str]]]:
        for top in (os.path.join(root, name) for name in self._folders):
            for parent, folders, names in os.walk(top) if os.path.realpath(top) == top else ():
                links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
                skipped = {*links, ".git", *(_NOT_COPIED if parent == top else ())}
                folders[:] = [name for name in folders if name not in skipped]
                yield parent, [name for name in (*names, *links) if name != ".git"]

    def _report(self, text: str) -> None:
        self._session.post_notice(text)


def make_folder(session: Session, name: str) -> None:
    """Make both ends of a protected folder's mount."""
    keep = Path(session.repo.worktree, name, KEEP)
    if not (keep / ".gitignore").exists():
        keep.mkdir(parents=True, exist_ok=True)
        (keep / ".gitignore").write_text("*\n")
        files.backdate(keep.parent)
    if not os.path.lexists(copy := session.private_files / name):
        # `git clean -x` spares only another repository.
        for part in ("objects", "refs"):
            os.makedirs(copy / KEEP / ".git" / part)
        (copy / KEEP / ".git/HEAD").write_text("ref: refs/heads/none\n")


def remove_folder(session: Session, name: str) -> None:
    keep = Path(session.repo.worktree, name, KEEP)
    with suppress(OSError):
        if keep.resolve() == keep:
            (keep / ".gitignore").unlink()
            keep.rmdir()
            keep.parent.rmdir()


def alert(session: Session, what: str) -> None:
    with open(session.alerts, "a", errors="replace") as alerts:
        alerts.write(f"{what}\n")
    session.post_notice(
        f"{what}. It steers what runs on your machine, and the session can write it. "
        "If that was not you, undo it before you run git or an agent there.",
    )
