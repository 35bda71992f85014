"""One end's repository: the functions of history.sh, over a shell."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from shlex import join, quote
from typing import IO, NamedTuple, TypeVar

from spwn_env import scripts
from spwn_env.model import git_state
from spwn_env.model.git_state import DETACHED, Entries, Look, View
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util.git import PACK

E = TypeVar("E", bound=Exception)


class Extras(NamedTuple):
    """What history.sh's `look_around` found."""

    has_lfs_files: bool = False
    borrows_lfs_files: bool = False
    sparse: str = ""  # names the patterns of a sparse checkout
    submodules: Mapping[str, str] = {}  # the folder of each that is checked out -> its name


def parse(printed: bytes) -> tuple[Look, Extras]:
    looked, _, around = printed.partition(b"\n+")
    text = f"+{os.fsdecode(around)}"
    lines, sparse = text.split("\n"), re.findall(r"^\+sparse ([0-9a-f]+)$", text, re.MULTILINE)
    named = re.findall(r"^\+submodule\.(.+?)\.path (.+)$", text, re.MULTILINE)
    submodules = {folder: name for name, folder in named}
    extras = Extras("+lfs" in lines, "+borrows-lfs" in lines, "".join(sparse), submodules)
    return git_state.parse(looked), extras


class Repository:
    def __init__(
        self, shell: Shell, worktree: str, git_dir: str = ".git", borrows: str = "", store: str = ""
    ) -> None:
        """`shell` must have history.sh. `borrows` is a folder for the objects that it is sent.
        With the `store` of a sync, it must have watcher.sh too."""
        self._shell, self._borrows, self._store = shell, borrows, store
        self._start = f"{scripts.assignments(gitdir=git_dir)}cd {quote(worktree)}"
        self._sum, self._version, self._seen = "", "", Look()
        self.extras = Extras()  # as of the last look

    def run(self, script: str, input: bytes | IO[bytes] = b"") -> str:
        return os.fsdecode(self._shell.run(f"{self._start}\n{script}", input))

    def run_if_there(self, script: str) -> str:
        return os.fsdecode(self._shell.run(f"{self._start} || exit 0\n{script}"))

    def save(self, script: str, sink: IO[bytes]) -> None:
        self._shell.start(f"{self._start}\n{script}", sink=sink).wait()

    def start_look(self) -> Callable[[], Look]:
        look = join(["look_again", self._sum, self._sum and self._version, self._store])
        reply = self._shell.start(f"{self._start} || exit 0\n{look}")

        @cache
        def wait() -> Look:
            version, _, rest = reply.wait().partition(b"\n")
            sum, _, printed = rest.partition(b"\n")
            if not sum.isalnum() or sum.decode() != self._sum:
                self._seen, self.extras = parse(printed)
                self._sum = sum.decode() * sum.isalnum()
            self._version = os.fsdecode(version).replace("\0", "")
            return self._seen

        return wait

    def lacks(self, oids: Iterable[str]) -> list[str]:
        asked = "".join(f"{oid}\n" for oid in set(oids))
        lacking = self.run("lacks", asked.encode()).split() if asked else []
        return [oid for oid in lacking if f"{oid}\n" in asked]

    def pack(self, revisions: Iterable[str], sink: IO[bytes]) -> None:
        """Write a pack of `revisions`, less those that start with ^ and that this end knows."""
        listed = list(revisions)
        lacking = {f"^{oid}" for oid in self.lacks(r[1:] for r in listed if r[0] == "^")}
        text = "".join(f"{each}\n" for each in listed if each not in lacking)
        self.save(f"printf %s {quote(text)} | in_repo_packing {join(PACK)}", sink)

    def receive(self, pack: IO[bytes]) -> None:
        self.run(join(["receive", self._borrows]), pack)

    def receive_indexed(self, pack_and_index: Iterable[Path]) -> None:
        for path in pack_and_index:
            size = str(path.stat().st_size)
            with path.open("rb") as file:
                self.run(join(["receive_file", self._borrows, path.name, size]), file)

    def add_shallow(self, commits: list[str]) -> None:
        if commits:
            self.run(join(["add_shallow", *commits]))

    def move(
        self,
        old: View,
        new: View,
        index: Mapping[str, Entries],
        reason: str,
        *,
        first: str = "",
        last: str = "",
    ) -> set[str]:
        """Go from `old` to `new`. HEAD and the `index` change together, or this raises. `first` and
        `last` are scripts for the index. Returns the other refs that could not be moved."""
        null = "0" * len(next(iter({**old.refs, **new.refs}.values()), "0" * 40))
        updates = {
            ref: f"update {ref} {new.refs.get(ref, null)} {old.refs.get(ref, null)}\n"
            for ref in old.refs.keys() | new.refs.keys()
            if old.refs.get(ref) != new.refs.get(ref) and ref != DETACHED
        }
        is_head_moved = (old.head, old.tip, old.files) != (new.head, new.tip, new.files)
        if index or first or last or is_head_moved:
            rows = [f"0 {null} 0\t{path}\n" for path in index]  # which also ends a conflict
            rows += [f"{entry}\t{path}\n" for path, each in index.items() for entry in each]
            listing = "".join(rows).encode()
            # Only a branch's update checks the old value, so only that is safe without the lock.
            is_branch_move = new.head in updates and (old.head, old.files) == (new.head, new.files)
            steps = [f"hold_index {len(listing)} {old.tip if is_branch_move else ''}"]
            steps += [f"expect_head {join([old.head, old.tip])}"]
            steps += [first] if first else []
            steps += ["sparsely in_repo update-index --index-info"] if index else []
            steps += [last] if last else []
            steps += ["make_submodule_folders"] * bool(self._borrows)
            steps.append(f"finish_index {quote(new.tip)}")
            if update := updates.pop(new.head, None):
                steps.append(join(["update_refs", reason, f"HEAD {new.head}", update]))
            if new.head == DETACHED:
                steps.append(join(["update_refs", reason, "HEAD", f"update HEAD {new.tip}\n"]))
            elif new.head != old.head:
                steps.append(f"locking HEAD symbolic-ref {join(['-m', reason, 'HEAD', new.head])}")
            steps += [f'rm -f "$own/{name}"' for name in old.files.keys() - new.files.keys()]
            changed = new.files.items() - old.files.items()
            steps += [f"write_file {name} {blob}" for name, blob in changed]
            self.run("\n".join(steps), listing)
        # Deletions first: they make room where the branch a gives way to a/b.
        gone = {ref: line for ref, line in updates.items() if ref not in new.refs}
        others = {ref: line for ref, line in updates.items() if ref in new.refs}
        return self._update(gone, reason, "packed-refs") | self._update(others, reason)

    def set_refs(self, refs: Mapping[str, str], reason: str) -> set[str]:
        """Write refs whatever they hold, and delete those with no id. Returns those that failed."""
        gone = {ref: f"delete {ref}\n" for ref, oid in refs.items() if not oid}
        others = {ref: f"update {ref} {oid}\n" for ref, oid in refs.items() if oid}
        return self._update(gone, reason, "packed-refs") | self._update(others, reason)

    def _update(self, updates: Mapping[str, str], reason: str, also_locked: str = "") -> set[str]:
        def attempt(refs: Sequence[str]) -> None:
            locked, lines = " ".join([*refs, also_locked]), "".join(updates[ref] for ref in refs)
            self.run(f"open_journal\n{join(['update_refs', reason, locked, lines])}")

        return set(failures(attempt, list(updates), ScriptFailed))


def failures(
    attempt: Callable[[Sequence[str]], None], refs: Sequence[str], kind: type[E]
) -> dict[str, E]:
    """Try all `refs` at once, and find by halving those that fail, so they hold up no others."""
    try:
        if refs:
            attempt(refs)
    except kind as error:
        if not (half := len(refs) // 2):
            return {refs[0]: error}
        return failures(attempt, refs[:half], kind) | failures(attempt, refs[half:], kind)
    return {}
