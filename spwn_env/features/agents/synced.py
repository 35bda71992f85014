"""The agents' files that both ends need: transcripts, Claude's memory, and logins.

spwn takes a transcript's last line for the end of a turn, and commits the worktree at once. So a
transcript is captured before the files are synced, and published after, in whole lines.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

import msgspec

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, login
from spwn_env.model.record import Paths
from spwn_env.model.session import Session
from spwn_env.scripts import assignments
from spwn_env.transports.shell import Reply, ScriptFailed, Shell
from spwn_env.util import files

_RECENT_TRANSCRIPTS = 3  # sent unasked, for `claude --continue`
_OVERLAP = 256  # bytes read again, to tell a transcript that grew from one that was rewritten
_STAT = "stat -c '%s %Y %i %y|%n'"
# The agent may have renewed its login since the listing, and that one must not be overwritten.
_REPLACE_LOGIN = f"""umask 077; mkdir -p "${{path%/*}}"; cat >"$path.part"
[ "$(wc -c <"$path.part")" -eq "$size" ]
if [ -h "$path" ] || [ -d "$path" ]; then rm -rf "$path"; fi
if [ -f "$path" ]; then now=$({_STAT} "$path"); else now="|$path"; fi
if [ "$now" != "$listed|$path" ]; then rm "$path.part"; exit 1; fi
if [ "$size" = 0 ]; then rm -f "$path" "$path.part"; else mv -f "$path.part" "$path"; fi"""
_LARGEST_LOGIN = 1 << 20
_LISTED = re.compile(r"^((\d+) (\d+) [^|\n]*)\|(/.*)$", re.MULTILINE)
_SESSION_ID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")


class Seen(msgspec.Struct):
    """A stored format: by remote path, both copies' versions when they were last the same."""

    version: int = 1
    files: dict[str, tuple[str, str]] = {}
    logins: dict[str, login.Agreed] = {}
    homes: dict[str, str] = {}  # a conversation that was resumed from another project -> that one


class Listed(NamedTuple):
    version: str
    size: int
    modified: int


class Capture(NamedTuple):
    path: str
    listed: Listed
    offset: int
    content: bytes


class AgentSync:
    """Call under a lock: `start_listing`, `capture`, the sync, `publish`, then `send_logins`."""

    def __init__(self, session: Session, paths: Paths, shell: Shell) -> None:
        self._session, self._shell = session, shell
        self._seen = Seen()
        self._listing: dict[str, Listed] = {}
        projects = (CLAUDE.host_folder / "projects").resolve()
        self._projects = f"{paths.agent_folder(CLAUDE.name)}/projects"
        self._far_project = f"{self._projects}/{claude.slug(paths.work)}"
        self._project = projects / claude.slug(session.repo.worktree)
        self._memory = projects / claude.slug(session.repo.main) / "memory"
        self._logins: dict[str, Agent] = {}
        self._outdated: dict[str, tuple[bytes | None, login.Agreed]] = {}
        self._states: dict[str, Path] = {}
        programs = []
        for agent in agents_in_use():
            folder = paths.agent_folder(agent.name)
            programs += [f"{folder}/{name}" for name in agent.programs_in_state]
            self._logins[f"{folder}/{agent.login}"] = agent
            self._states |= {
                f"{folder}/{name}": (agent.host_folder / name).resolve() for name in agent.state
            }
        self._programs = [files.fold(folder) for folder in programs]

    def start_listing(self) -> Reply:
        places = join([self._projects, *self._states, *self._logins])
        return self._shell.start(f"find {places} -type f -exec {_STAT} {{}} + 2>/dev/null || :")

    def forget_lost(self) -> None:
        """Forget the files that a new environment lacks, so that they are sent again."""
        self._look(self.start_listing())
        kept = self._listing.keys() - self._logins.keys()  # `agent_secrets` may have changed
        self._seen.files = {p: seen for p, seen in self._seen.files.items() if p in kept}
        self._seen.logins = {p: a for p, a in self._seen.logins.items() if p in self._listing}
        self._save()

    def capture(self, listing: Reply) -> list[Capture]:
        self._look(listing)
        asked = []
        for path, listed in self._listing.items():
            if listed.version != self._versions(path)[0] and (here := self._host_path(path)):
                known = _size(here) if path.endswith(".jsonl") and _size(here) < listed.size else 0
                offset = max(0, known - _OVERLAP)
                asked.append((path, listed, here, offset, self._read(path, offset)))
        captures = []
        for path, listed, here, offset, reply in asked:
            with suppress(ScriptFailed):  # it has gone since
                content = reply.wait()
                if offset and not content.startswith(_tail(here, offset)):
                    offset, content = 0, self._read(path, 0).wait()
                captures.append(Capture(path, listed, offset, content))
        return captures

    def publish(self, captures: Sequence[Capture]) -> None:
        self._outdated = {}
        for path, agent in self._logins.items():
            with suppress(ScriptFailed, OSError):  # the next sync tries again
                self._take_login(path, agent)
        for path, listed, offset, content in captures:
            here = self._host_path(path)
            assert here
            if here.resolve() != here:  # a session with a bind mount can make links there
                continue
            if self._conflicts(path, here, content):
                self._keep_beside(path, here, listed, content)
                continue
            with suppress(IsADirectoryError, NotADirectoryError, FileExistsError):
                files.private_dir(here.parent)
                if not offset and self._has_diverged(path, here, content):
                    self._add_new_lines(path, here, listed, content)
                    continue
                if path.endswith(".jsonl"):
                    _publish_lines(here, offset, content)
                else:
                    files.write_atomically(here, content)
            self._note(path, listed.version, _version(here))

    def send_logins(self) -> None:
        """Replace the copies that `publish` found outdated. The next sync checks the result."""
        for path, (content, agreed) in self._outdated.items():
            listed = self._listing[path].version if path in self._listing else ""
            values = assignments(path=path, listed=listed, size=str(len(content or b"")))
            with suppress(ScriptFailed):
                self._shell.run(values + _REPLACE_LOGIN, content or b"")
                self._seen.logins[path] = agreed
                self._note(path, "sent", "")

    def send_for(self, command: Sequence[str]) -> None:
        """Send what a command may read: the memory, and the transcripts that it may resume."""
        for path, here in self._wanted_by(command):
            far, near = self._versions(path)
            listed = self._listing.get(path)
            untouched_there = far == listed.version if listed else not far
            if (
                untouched_there
                and near != _version(here)
                and here.is_file()
                and here.resolve() == here
            ):
                self._send(path, _version(here), here.read_bytes())

    def _look(self, listing: Reply) -> None:
        with suppress(OSError, msgspec.MsgspecError):
            self._seen = msgspec.json.decode(self._session.agent_files.read_bytes(), type=Seen)
        rows = _LISTED.findall(listing.wait().decode(errors="replace"))
        self._listing = {path: Listed(whole, int(n), int(t)) for whole, n, t, path in rows}

    def _conflicts(self, path: str, here: Path, content: bytes) -> bool:
        """Say whether the host's memory file has changed too: all of a repo's sessions share it."""
        return (
            here.is_relative_to(self._memory)
            and here.suffix != ".jsonl"
            and here.is_file()
            and self._versions(path)[1] != _version(here)
            and here.read_bytes() != content
        )

    def _keep_beside(self, path: str, here: Path, listed: Listed, content: bytes) -> None:
        beside = here.with_name(f"{here.name}.conflict-{files.digest(content)[:7]}")
        files.write_atomically(beside, content)
        self._session.post_notice(
            f"Conflict: both sides changed {here}. The remote's version is {beside}."
        )
        self._note(path, listed.version, "")  # so the next command gets the host's

    def _has_diverged(self, path: str, here: Path, content: bytes) -> bool:
        """Say whether a conversation has also gone on elsewhere, as when two sessions resume it."""
        is_transcript = path.endswith(".jsonl") and here.is_file()
        has_changed = is_transcript and self._versions(path)[1] != _version(here)
        return has_changed and not content.startswith(here.read_bytes())

    def _add_new_lines(self, path: str, here: Path, listed: Listed, content: bytes) -> None:
        known = set(here.read_bytes().split(b"\n"))
        with here.open("ab") as file:
            file.writelines(line + b"\n" for line in content.split(b"\n")[:-1] if line not in known)
        self._note(path, listed.version, "")  # so the next command gets the host's

    def _wanted_by(self, command: Sequence[str]) -> Iterator[tuple[str, Path]]:
        for here in self._memory.rglob("*.md"):
            yield f"{self._far_project}/memory/{here.relative_to(self._memory)}", here
        recent = sorted(self._project.glob("*.jsonl"), key=os.path.getmtime)
        transcripts = recent[-_RECENT_TRANSCRIPTS:]
        for id in _session_ids(command):
            found = [
                *self._project.glob(f"{id}.jsonl"),
                *self._project.parent.glob(f"*/{id}.jsonl"),
            ]
            transcripts += found[:1]
            if found and _resumes(command, id):
                self._seen.homes[id] = found[0].parent.name
                self._save()
            for far, folder in self._states.items():
                for here in folder.rglob(f"*{id}*"):
                    yield f"{far}/{here.relative_to(folder)}", here
        for here in transcripts:
            yield f"{self._far_project}/{here.name}", here

    def _host_path(self, path: str) -> Path | None:
        """Map a remote path to the host's. The remote may name only paths in a few folders."""
        if any(part in ("", ".", "..") for part in path.split("/")[1:]) or "\0" in path:
            return None
        if any(files.fold(path)[: len(folder)] == folder for folder in self._programs):
            return None
        if path.startswith(f"{self._projects}/"):
            rest = path.removeprefix(f"{self._projects}/").partition("/")[2]
            if rest.startswith("memory/"):
                return self._memory / rest.removeprefix("memory/")
            home = self._seen.homes.get(rest.partition("/")[0].removesuffix(".jsonl"))
            return self._project.with_name(home or self._project.name) / rest if rest else None
        for far, folder in self._states.items():
            if path.startswith(f"{far}/"):
                return folder / path.removeprefix(f"{far}/")
        return None

    def _take_login(self, path: str, agent: Agent) -> None:
        listed, copy = self._listing.get(path), None
        versions = listed.version if listed else "", _version(login.current(agent))
        with_secrets = self._session.spec.access.agent_secrets
        if versions == self._versions(path) and (path in self._seen.logins or not any(versions)):
            return
        if listed:
            script = f"date +%s; head -c {_LARGEST_LOGIN} {quote(path)}"
            now, _, copy = self._shell.run(script).partition(b"\n")
            if not copy and now.isdigit() and int(now) - listed.modified < login.SECONDS_TO_WRITE:
                return
        with files.locked(login.our_folder(agent)):
            agreed = self._seen.logins.get(path)
            new, agreed = login.exchange(agent, copy, agreed, with_secrets=with_secrets)
        if new == copy:
            self._seen.logins[path] = agreed
            self._note(path, *versions)
        else:
            self._outdated[path] = new, agreed

    def _read(self, path: str, offset: int) -> Reply:
        return self._shell.start(f"tail -c +{offset + 1} {quote(path)}")

    def _send(self, path: str, version: str, content: bytes) -> None:
        self._shell.write(path, content)
        listed = self._shell.run(f"{_STAT} {quote(path)}").decode(errors="replace")
        self._note(path, listed.partition("|")[0], version)

    def _versions(self, path: str) -> tuple[str, str]:
        return self._seen.files.get(path, ("", ""))

    def _note(self, path: str, far: str, near: str) -> None:
        self._seen.files[path] = far, near
        self._save()

    def _save(self) -> None:
        files.write_atomically(self._session.agent_files, msgspec.json.encode(self._seen))


def _session_ids(command: Iterable[str]) -> list[str]:
    return [id for word in command if len(word) < 500 for id in _SESSION_ID.findall(word)]


def _resumes(command: Sequence[str], id: str) -> bool:
    is_named = {("--resume", id), ("-r", id)} & set(pairwise(command))
    return bool(is_named or f"--resume={id}" in command) and "--fork-session" not in command


def _publish_lines(here: Path, offset: int, content: bytes) -> None:
    lines, known = content[: content.rfind(b"\n") + 1], _tail(here, offset)
    if offset or (here.exists() and lines.startswith(known)):
        with here.open("ab") as file:
            file.write(lines[len(known) :])
    elif lines:
        files.write_atomically(here, lines)


def _tail(path: Path, offset: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read()
    return b""


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _version(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns}"
    return ""
