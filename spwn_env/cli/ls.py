"""List the sessions."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spwn_env.cli import common
from spwn_env.cli.status import SessionStatus, all_statuses
from spwn_env.environment import Environment
from spwn_env.util import output

_HEADINGS = ("ID", "PROVIDER", "STATUS", "BRANCH", "AGE", "CPU", "MEMORY", "URLS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(args: argparse.Namespace) -> int:
    statuses = all_statuses()
    with ThreadPoolExecutor(min(len(statuses), 200) or 1) as pool:
        entries = list(pool.map(_entry, statuses))
    if args.json:
        common.print_json(entries)
    elif entries:
        _print_table([_row(entry) for entry in entries])
    else:
        print("No sessions.")
    return 0


def _entry(seen: SessionStatus) -> dict[str, Any]:
    used = Environment(seen.session).provider.usage() if seen.status == "running" else None
    record = seen.session.record if seen.has_record else None
    return {
        "id": seen.session.id,
        "provider": record and record.spec and record.spec.provider,
        "status": seen.status,
        "why": seen.why or None,
        "worktree": record and record.request.folder,
        "branch": record and record.repo and record.repo.branch,
        "created": record and record.created,
        "cpu_percent": used and used.cpu_percent,
        "memory_bytes": used and used.memory_bytes,
        "ports": record.ports if record else {},
    }


def _row(entry: dict[str, Any]) -> list[str]:
    why = entry["why"] or ""
    note = " (out of memory)" if "memory" in why else ""
    if "its service" in why:
        note = f" ({why})"
    cells = [
        entry["id"],
        entry["provider"],
        entry["status"] + note,
        entry["branch"],
        entry["created"] and _age(time.time() - entry["created"]),
        None if entry["cpu_percent"] is None else f"{entry['cpu_percent']:.0f}%",
        None if entry["memory_bytes"] is None else output.size(entry["memory_bytes"]),
        " ".join(f"{port}={url}" for port, url in entry["ports"].items()),
    ]
    return [output.harmless(cell or "-").replace("\n", " ") for cell in cells]


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _print_table(rows: list[list[str]]) -> None:
    """Never cut or wrapped: ids and URLs are there to be copied."""
    table = [list(_HEADINGS), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
