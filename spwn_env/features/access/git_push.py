"""Serving a push, as git's receive-pack would; see gitprotocol-pack(5).

The session's git makes its usual checks against the remote's refs and sends a pack. The host's git
then pushes the session's own branches, each only if the remote still has it where we said.
"""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access import git_lfs
from spwn_env.features.access.calls import Command
from spwn_env.features.access.git_host import (
    FLUSH,
    REMOTE,
    HostGit,
    Refs,
    packet,
    read_packets,
    said,
)
from spwn_env.model import git_state
from spwn_env.model.git_state import FROM_SESSION
from spwn_env.model.session import Session
from spwn_env.util import files
from spwn_env.util.git import OID

_HEADS = "refs/heads/"
_LARGEST_PACK = 2 << 30
_MOST_REFS = 100


class _Update(NamedTuple):
    old: str  # both are empty where there is no such ref
    new: str


def serve(command: Command, git: HostGit, refs: Refs, session: Session) -> None:
    offered = f"report-status delete-refs atomic ofs-delta no-thin object-format={git.format}"
    shown = {r: oid for r, oid in refs.oids.items() if r.startswith((_HEADS, "refs/tags/"))}
    lines = [f"{oid} {ref}" for ref, oid in shown.items() if not ref.endswith("^{}")]
    first, *rest = lines or [f"{'0' * (64 if git.format == 'sha256' else 40)} capabilities^{{}}"]
    command.write(b"".join(map(packet, [f"{first}\0{offered}", *rest])) + FLUSH)

    request = [line for line in read_packets(command.stdin) if not line.startswith("shallow ")]
    if not request:
        return
    updates = dict(_parse(line, refs) for line in request)
    is_atomic = "atomic" in request[0].partition("\0")[2].split()
    if len(updates) > _MOST_REFS:
        raise SpwnEnvError(f"That push has over {_MOST_REFS} refs.", "Push your own branches only.")
    if any(update.new for update in updates.values()):
        _receive(command, git)

    branches = _OwnBranches(session, git, refs)
    failures = {ref: why for ref in updates if (why := branches.objection(ref))}
    for ref, why in failures.items():
        command.log(f"refused: a push of {ref} to {git.address}: {why}")
    if failures and is_atomic:
        failures = dict.fromkeys(updates, "atomic push failed") | failures
    if allowed := {ref: update for ref, update in updates.items() if ref not in failures}:
        _complete(git, allowed, shown)
        git_lfs.upload_missing(git, [update.new for update in allowed.values() if update.new])
        failures |= _push(command, git, allowed, is_atomic)
    for ref, (old, new) in allowed.items():
        done = "failed to push" if ref in failures else "pushed" if new else "deleted"
        command.log(f"{done} {ref} at {(new or old)[:12]}, on {git.address}")
        if ref not in failures:
            branches.note(ref, exists=bool(new))
    results = (f"ng {ref} {failures[ref]}" if ref in failures else f"ok {ref}" for ref in updates)
    command.write(b"".join(map(packet, ["unpack ok", *results])) + FLUSH)


class _OwnBranches:
    """A local name proves nothing: `git switch theirs` makes a branch that the session owns here.

    One that the remote has is the session's only if it made it there, or the user handed it over.
    """

    def __init__(self, session: Session, git: HostGit, refs: Refs) -> None:
        self._session, self._git = session, git
        base = session.record.request.base
        trunks = {"main", "master", "HEAD", refs.links.get("HEAD", "").removeprefix(_HEADS)}
        self._trunks = {f"{_HEADS}{name}".casefold() for name in trunks}
        self._base = f"{_HEADS}{base}"
        self._taken = {ref.casefold() for ref in refs.oids}

    def objection(self, ref: str) -> str:
        if not ref.startswith(_HEADS) or self._git.attempt("check-ref-format", ref).returncode:
            return "spwn-env: a session can push only branches"
        if ref.casefold() in self._trunks:
            return "spwn-env: a session never pushes to the trunk; push a branch of your own"
        if self._mark(ref).exists() or (ref != self._base and self._is_own(ref)):
            return ""
        return "spwn-env: not this session's branch; push to a new name"

    def note(self, ref: str, *, exists: bool) -> None:
        if exists:
            files.private_dir(self._session.pushed_dir)
            self._mark(ref).touch()
        else:
            self._mark(ref).unlink(missing_ok=True)

    def _is_own(self, ref: str) -> bool:
        git = self._git
        if ref.casefold() in self._taken:
            upstream = git.attempt("config", f"branch.{ref.removeprefix(_HEADS)}.merge").stdout
            is_tracked = upstream.strip() == os.fsencode(ref)
            is_from_user = is_tracked or self._origin(ref) not in (None, FROM_SESSION)
            return is_from_user and ref in self._own()
        if git.attempt("show-ref", "--verify", "-q", ref).returncode:
            return True  # nobody has that name, or it has not been carried yet
        for _ in range(20):  # a carry writes the ref, and then notes whose it is
            if (is_own := ref in self._own()) or self._origin(ref) != FROM_SESSION:
                break
            time.sleep(0.1)
        return is_own

    def _own(self) -> set[str]:
        folder = self._git.remote.folder
        history = git_state.load(self._session.history_file)
        if history and (carried := history.repos.get(folder)) and carried.own:
            return carried.own
        # Nothing is carried yet, or `git = "shared"`.
        return {f"{_HEADS}{self._session.repo.branch}"} if folder == "." else set()

    def _origin(self, ref: str) -> str | None:
        """The reason in the first entry of the host's reflog, if it has one."""
        listing = self._git.attempt("log", "-g", "--no-show-signature", "--format=%gs", ref, "--")
        return os.fsdecode(listing.stdout.splitlines()[-1]) if listing.stdout else None

    def _mark(self, ref: str) -> Path:
        return self._session.pushed_dir / files.digest(self._git.address, os.fsencode(ref))


def _parse(line: str, refs: Refs) -> tuple[str, _Update]:
    if not (found := re.fullmatch(rf"{OID} ({OID}) (refs/\S+)", line.partition("\0")[0])):
        raise SpwnEnvError(f"{line[:80]!r} is not part of a push.", "Use `git push`.")
    return found[2], _Update(refs.oids.get(found[2], ""), found[1] if int(found[1], 16) else "")


def _receive(command: Command, git: HostGit) -> None:
    """Git leaves the stream open after a pack, and only git can tell where one ends."""
    index = f'"$0" index-pack --stdin --max-input-size={_LARGEST_PACK} >/dev/null'
    if command.run(["sh", "-c", index, git.program], git.env, git.folder):
        raise SpwnEnvError("The pushed commits could not be read.", "Push under 2 GiB at a time.")


def _complete(git: HostGit, updates: Mapping[str, _Update], shown: Mapping[str, str]) -> None:
    """The pack leaves out what the remote has, which the user may not have fetched."""
    tips = [update.new for update in updates.values() if update.new]
    if tips and git.attempt("rev-list", "--objects", "--quiet", *tips, "--not", "--all").returncode:
        git.fetch({oid for ref, oid in shown.items() if not ref.endswith("^{}")})


def _push(
    command: Command, git: HostGit, updates: Mapping[str, _Update], is_atomic: bool
) -> dict[str, str]:
    """Returns why each one that failed did."""
    done = git.attempt(
        *("-c", "push.pushOption=", "push", "--porcelain", "--no-verify", "--no-follow-tags"),
        *("--recurse-submodules=no", *(["--atomic"] if is_atomic else [])),
        *(f"--force-with-lease={ref}:{update.old}" for ref, update in updates.items()),
        REMOTE,
        *(f"{update.new}:{ref}" for ref, update in updates.items()),
    )
    if text := said(done):  # such as a link to open a pull request
        command.write_error(os.fsencode(f"{text}\n"))
    failures = dict.fromkeys(updates, "git failed on the user's machine")
    for flag, ref, summary in re.findall(r"(?m)^(.)\t\S*:(\S+)\t(.*)$", os.fsdecode(done.stdout)):
        if flag != "!":
            failures.pop(ref, None)
        else:
            failures[ref] = summary.partition("(")[2].removesuffix(")") or summary
    return failures
