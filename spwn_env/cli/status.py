"""The commands that show the state and the output of sessions. They change nothing."""

import os
import subprocess
import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from spwn_env import changes
from spwn_env.cli import common
from spwn_env.cli.commands import Group, argument, flag
from spwn_env.entry import supervisor_client
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, SpwnEnvError, explain
from spwn_env.features.access.ports import urls_of
from spwn_env.model.plan import port_address
from spwn_env.model.session import Session, all_sessions
from spwn_env.providers import registry
from spwn_env.providers.base import Status
from spwn_env.util import output

commands = Group()

_HEADINGS = ("ID", "REPO", "PROVIDER", "STATUS", "BRANCH", "AGE", "CPU", "MEMORY")
_WIDTH, _NARROWEST = 100, 10


class SessionStatus(NamedTuple):
    session: Session
    has_record: bool
    status: Status
    why: str


def all_statuses() -> list[SessionStatus]:
    """Inspect all sessions, each in a thread, so that a silent engine costs only one wait."""
    sessions = all_sessions()
    with ThreadPoolExecutor(min(len(sessions), 200) or 1) as pool:
        return list(pool.map(_look_at, sessions))


def _look_at(session: Session) -> SessionStatus:
    """Inspect a session. A failure says nothing about what is there, so it is never "missing"."""
    has_record = False
    try:
        if not (has_record := load(session)):
            return SessionStatus(session, False, "missing", "has no record")
        if session.record.stage != "created":
            return SessionStatus(session, True, "missing", "has not been made yet")
        return SessionStatus(session, True, *Environment(session).inspect()[:2])
    except FAILURES as error:
        return SessionStatus(session, has_record, "unreachable", explain(error).cause)


def outdated(seen: SessionStatus) -> list[str]:
    """Name the keys in which a session is behind its config. A faulty config has none."""
    with suppress(*FAILURES):
        if (
            seen.has_record
            and seen.session.record.stage == "created"
            and seen.status != "unreachable"
        ):
            return changes.outdated(seen.session)
    return []


def load(session: Session) -> bool:
    """Read the record, or a provider's copy of it, and save nothing."""
    return session.load() or registry.recover(session)


@commands.add("ls", flag("--json", help="print the list as JSON"))
def ls(args: Namespace) -> None:
    """List each session's repo, status, branch, age and URLs and, on Docker, its CPU and memory."""
    statuses = all_statuses()
    with ThreadPoolExecutor(min(len(statuses), 200) or 1) as pool:
        entries = list(pool.map(_entry, statuses))
    if args.json:
        common.print_json(entries)
    elif entries:
        _print_table(entries)
    else:
        print("No sessions.")


def _entry(seen: SessionStatus) -> dict[str, Any]:
    control = registry.provider_of(seen.session).control if seen.status == "running" else None
    used = control.usage() if control else None
    record = seen.session.record if seen.has_record else None
    return {
        "id": seen.session.id,
        "provider": record and record.spec and record.spec.provider,
        "status": seen.status,
        "why": seen.why or None,
        "repo": record and record.repo and record.repo.main,
        "worktree": record and record.request.folder,
        "branch": record and record.repo and record.repo.branch,
        "created": record and record.created,
        "cpu_percent": used and used.cpu_percent,
        "memory_bytes": used and used.memory_bytes,
        "ports": record.ports if record else {},
        "outdated": outdated(seen),
        "urls": _urls(seen.session) if record else {},
    }


def _urls(session: Session) -> dict[str, str]:
    is_supervised = session.found_ports.exists() and supervisor_client.is_running(session)
    return urls_of(session, is_supervised=is_supervised)


def _row(entry: dict[str, Any]) -> list[str]:
    cells = [
        Session.named(entry["id"]).short_id,
        entry["repo"] and os.path.basename(entry["repo"]),
        entry["provider"],
        entry["status"],
        entry["branch"],
        entry["created"] and _age(time.time() - entry["created"]),
        None if entry["cpu_percent"] is None else f"{entry['cpu_percent']:.0f}%",
        None if entry["memory_bytes"] is None else output.size(entry["memory_bytes"]),
    ]
    return [output.harmless(cell or "-").replace("\n", " ") for cell in cells]


def _details(entry: dict[str, Any]) -> list[str]:
    """Return the lines that go under a session's row."""
    why = entry["why"] or ""
    trouble = [why] if "its service" in why else ["out of memory"] if "memory" in why else []
    if keys := entry["outdated"]:
        trouble.append(f"behind its config ({', '.join(keys)}); run `spwn-env apply`")
    addresses = entry["urls"] | entry["ports"]
    return [*trouble, *(f"{port}={port_address(port, url)}" for port, url in addresses.items())]


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _print_table(entries: list[dict[str, Any]]) -> None:
    """Print the rows. Only repos and branches are cut: ids and URLs are there to be copied."""
    table = [list(_HEADINGS), *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - _WIDTH):
        widest = max(map(_HEADINGS.index, ("REPO", "BRANCH")), key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST
    for row, details in zip(table, [[], *map(_details, entries)], strict=True):
        print("  ".join(map(_fit, row, widths)).rstrip())
        for line in details:
            print(f"  {output.harmless(line)}")


def _fit(text: str, width: int) -> str:
    return text.ljust(width) if len(text) <= width else f"{text[: width - 1]}…"


@commands.add(
    "logs",
    argument("id", nargs="?", help=common.DEFAULT_ID_HELP),
    flag("-f", "--follow", help="keep printing new output until the session is removed"),
)
def show_logs(args: Namespace) -> None:
    """Show the output of a session's last build and setup and of its services, each use that it
    made of [access], and the host names that its allow-list refused."""
    session = common.existing_session(args.id)
    shown: dict[Path, tuple[int, int]] = {}
    printed = _print_new_lines(session, shown)
    logs = session.load() and session.record.spec and registry.provider_of(session).logs
    if logs and (beside := logs.text()):
        print(output.harmless(beside))
    elif not printed:
        output.say(f"nothing has been built or set up for {session.short_id}")
    if args.follow:
        _follow(session, shown)


def _print_new_lines(session: Session, shown: dict[Path, tuple[int, int]]) -> bool:
    """Print what the logs have gained. `shown` has each one's inode, and the offset reached."""
    printed = False
    for log in sorted(session.folder.glob("*log")):
        with suppress(FileNotFoundError), open(log, "rb") as lines:
            status = log.stat()
            inode, offset = shown.get(log, (0, 0))
            lines.seek(offset if inode == status.st_ino and offset <= status.st_size else 0)
            for line in lines:
                print(output.harmless(line), end="")
                printed = True
            shown[log] = status.st_ino, lines.tell()
    return printed


def _follow(session: Session, shown: dict[Path, tuple[int, int]]) -> None:
    followers: dict[str, subprocess.Popen[bytes]] = {}
    try:
        while session.folder.is_dir():
            with suppress(SpwnEnvError):  # it may be between two environments
                is_made = session.load() and session.record.stage == "created"
                logs = is_made and registry.provider_of(session).logs
                for name, argv in logs.followers().items() if logs else ():
                    if name not in followers or followers[name].poll() is not None:
                        followers[name] = _start_follower(name, argv)
            _print_new_lines(session, shown)
            sys.stdout.flush()
            time.sleep(0.5)
    finally:
        for follower in followers.values():
            follower.terminate()


def _start_follower(name: str, argv: list[str]) -> subprocess.Popen[bytes]:
    def relay() -> None:
        with suppress(BrokenPipeError):
            for line in follower.stdout or ():
                print(f"{name} | {output.harmless(line)}", end="", flush=True)

    follower = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    threading.Thread(target=relay, daemon=True).start()
    return follower
