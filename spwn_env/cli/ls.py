"""List the sessions."""

import argparse
import time
from typing import Any

from spwn_env.cli import common
from spwn_env.cli.status import SessionStatus, survey
from spwn_env.providers import kind_of
from spwn_env.providers.docker import usage
from spwn_env.util import output

_HEADINGS = ("ID", "PROVIDER", "STATUS", "BRANCH", "AGE", "CPU", "MEMORY", "URLS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(args: argparse.Namespace) -> int:
    seen = survey()
    measured = [
        sighting.session
        for sighting in seen
        if sighting.status == "running" and kind_of(sighting.session.spec) == "docker"
    ]
    used = dict(zip(measured, usage.measure(measured), strict=True))
    entries = [_entry(sighting, used.get(sighting.session)) for sighting in seen]
    if args.json:
        common.print_json(entries)
    elif entries:
        _print_table([_row(entry) for entry in entries])
    else:
        print("No sessions.")
    return 0


def _entry(sighting: SessionStatus, used: usage.Usage | None) -> dict[str, Any]:
    record = sighting.session.record if sighting.has_record else None
    return {
        "id": sighting.session.id,
        "provider": record and record.spec and record.spec.provider,
        "status": sighting.status,
        "why": sighting.why or None,
        "worktree": record and record.request.folder,
        "branch": record and record.repo and record.repo.branch,
        "created": record and record.created,
        "cpu_percent": used and used.cpu_percent,
        "memory_bytes": used and used.memory_bytes,
        "ports": record.ports if record else {},
    }


def _row(entry: dict[str, Any]) -> list[str]:
    starved = " (out of memory)" if "memory" in (entry["why"] or "") else ""
    cells = [
        entry["id"],
        entry["provider"],
        entry["status"] + starved,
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
