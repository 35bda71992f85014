"""Finding an agent's program, and the Node that it may need, for a given Linux."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.features.agents import CLAUDE, claude, download
from spwn_env.features.agents.description import Agent, Build, read_table
from spwn_env.model.system import System
from spwn_env.util import files, process

_ELF_MACHINES = {b"\x3e\x00": "x64", b"\xb7\x00": "arm64"}
_ARCHES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_NODE_VERSION = "22.20.0"
_SMALLEST_WHOLE_NODE = 50 << 20  # a distribution's is a stub that needs its shared libraries


class Program(NamedTuple):
    source: Path  # a file, or a package's folder
    entry: str = ""  # the file to run in that folder


def on_host(agent: Agent) -> Path | None:
    usual = (Path.home() / ".local/bin" / agent.name, agent.host_folder / "local" / agent.name)
    found = process.find(agent.name) or next(filter(os.path.isfile, usual), None)
    if not found:
        return None
    # A version manager's shim (volta, mise) is one program for all tools, told apart by its link.
    real = Path(found).resolve()
    is_shim = real.name in ("mise", "volta-shim", "proto-shim", "aqua-proxy", "snap")
    return Path(found) if is_shim else real


def lacking(agent: Agent, system: System, can_mount: Callable[[Path], bool]) -> dict[str, Program]:
    """What to give an environment for this agent, by name. Raises if it cannot be had.

    The host's own program is best. Else it is the same version's build for that system."""
    host = on_host(agent)
    if agent.name in system.programs or not (host or (agent is CLAUDE and claude.is_used())):
        return {}
    arch, platform = _platform(system)
    package = _package_of(agent, host) if host else None
    if found := host and _installed(agent, host, package, system):
        if found.entry or not can_mount(found.source):
            found = found._replace(source=download.kept(agent.name, platform, found.source))
    elif not arch or (system.libc == "none" and agent.build("", arch, "").is_one_file):
        raise SpwnEnvError(
            f"There is no build of {agent.name} for this image.", "Use one with glibc or musl."
        )
    else:
        version = _version_of(agent, host, package, platform) if host else "latest"
        path = download.fetched(
            agent.name, platform, version, lambda each: agent.build(each, arch, system.libc)
        )
        found = _in(path, agent.build(version, arch, system.libc)) or Program(path)
    node = _node(system, agent.needs_node, can_mount) if agent.needs_node else None
    return {agent.name: found} | ({"node": Program(node)} if node else {})


def wrapper(agent: Agent, entry: str, node: str, *, isolates: bool) -> str:
    """The script that goes first on PATH under the agent's name. The paths are those inside."""
    values = scripts.assignments(
        spwn_name=agent.name,
        spwn_entry=entry,
        spwn_node=node,
        spwn_oldest_node=str(agent.needs_node or ""),
        spwn_isolated="yes" if isolates else "",
    )
    return f"#!/bin/sh\n{values}{agent.start}{scripts.source('inside/agent.sh')}"


def _platform(system: System) -> tuple[str, str]:
    arch = _ARCHES.get(system.machine or os.uname().machine, "")
    return arch, f"linux-{arch}{'-musl' if system.libc == 'musl' else ''}"


def _package_of(agent: Agent, program: Path) -> Path | None:
    folders = program.parents[:3]
    return next((f for f in folders if _about(f).get("name") == agent.package), None)


def _about(package: Path) -> dict[str, str]:
    return read_table(package / "package.json")


def _installed(agent: Agent, host: Path, package: Path | None, system: System) -> Program | None:
    if not host.is_symlink() and _runs(host, system):
        whole = host.parents[min(1, len(host.parents) - 1)]
        if (whole / f"{agent.name}-package.json").exists():  # as its maker's installer lays it out
            return Program(whole, str(host.relative_to(whole)))
        return Program(host)
    if package is None:  # a script of the user's own may do on their own system
        return None if system.machine else Program(host)
    build = agent.build("", _platform(system)[0], system.libc)
    name = build.installed_as or build.package
    # As Node looks for it. What the package depends on must be within it.
    for folder in (package, *package.parents):
        found = _in(folder / "node_modules" / name, build)
        if found and not agent.needs_node and _runs(found.source / found.entry, system):
            return found
    is_whole = not _about(package).get("dependencies") or (package / "node_modules").is_dir()
    return (
        Program(package, str(host.relative_to(package))) if agent.needs_node and is_whole else None
    )


def _in(package: Path, build: Build) -> Program | None:
    entry = next(filter(Path.is_file, package.glob(build.entry)), None)
    if entry is None or build.is_one_file:
        return Program(entry.resolve()) if entry else None
    return Program(package.resolve(), str(entry.relative_to(package)))


def _node(system: System, oldest: int, can_mount: Callable[[Path], bool]) -> Path | None:
    """None where the image must have its own: Node has no official build for musl."""
    arch, platform = _platform(system)
    own = Path(process.find("node") or "/").resolve()
    is_whole = own.is_file() and (own.stat().st_size > _SMALLEST_WHOLE_NODE or not system.machine)
    if is_whole and _runs(own, system):
        major = _printed_version(own, download.folder_for("node", platform)).partition(".")[0]
        if major.isdigit() and int(major) >= oldest:
            return own if can_mount(own) else download.kept("node", platform, own)
    if system.libc not in ("glibc", ""):
        return None
    build = Build(f"node-linux-{arch}", _NODE_VERSION, "bin/node", is_one_file=True)
    return download.fetched("node", platform, _NODE_VERSION, lambda _: build)


def _version_of(agent: Agent, host: Path, package: Path | None, platform: str) -> str:
    stated = str(_about(package).get("version")) if package else ""
    if re.fullmatch(r"\d[\w.+-]*", stated):
        return stated
    return _printed_version(host, download.folder_for(agent.name, platform))


def _printed_version(program: Path, folder: Path) -> str:
    note = folder / f"version-{files.digest(str(program), str(program.stat().st_mtime_ns))}"
    if not note.exists():
        printed = b""
        with suppress(OSError, subprocess.TimeoutExpired):
            printed = process.run([str(program), "--version"], timeout=20, cwd="/").stdout
        found = re.search(rb"\d+\.\d+\.\d+", printed)
        files.private_dir(folder)
        files.write_atomically(note, found[0] if found else "latest")
    return note.read_text()


def _runs(program: Path, system: System) -> bool:
    """Whether it is a Linux program for that processor and C library."""
    with open(program, "rb") as file:
        head = file.read(4096)  # the loader's path follows the headers
    if not head.startswith(b"\x7fELF") or not system.machine:
        return head.startswith(b"\x7fELF")
    libc = "musl" if b"/ld-musl-" in head else "glibc" if b"/ld-linux-" in head else system.libc
    is_nix = b"/nix/store/" in head
    return (_ELF_MACHINES.get(head[18:20]), libc) == (
        _platform(system)[0],
        system.libc,
    ) and not is_nix
