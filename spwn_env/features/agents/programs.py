"""Finding an agent's program that runs on a given Linux."""

import os
from pathlib import Path

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude
from spwn_env.model.system import System
from spwn_env.util import process

_ELF_MACHINES = {b"\x3e\x00": "x64", b"\xb7\x00": "arm64"}
_ARCHES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}


def lacking(system: System) -> dict[str, Path]:
    """The programs to give an environment, by name: those of the agents that it does not have."""
    agents = (agent for agent in agents_in_use() if agent.name not in system.programs)
    found = ((a.name, binary_for(a, system) if system.machine else on_host(a)) for a in agents)
    return {name: path for name, path in found if path}


def on_host(agent: Agent) -> Path | None:
    usual = (Path.home() / ".local/bin" / agent.name, agent.host_folder / "local" / agent.name)
    found = process.find(agent.name) or next(filter(os.path.isfile, usual), None)
    if not found:
        return None
    # A version manager's shim (volta, mise) is one program for all tools, told apart by its link.
    real = Path(found).resolve()
    is_shim = real.name in ("mise", "volta-shim", "proto-shim", "aqua-proxy", "snap")
    return Path(found) if is_shim else real


def binary_for(agent: Agent, system: System) -> Path | None:
    """The host's own program if it runs there. Else, for a Claude user, the build that does."""
    arch = _ARCHES.get(system.machine)
    host = on_host(agent)
    if host and not host.is_symlink() and _needs(host) in ((arch, system.libc), (arch, "none")):
        return host
    if agent is CLAUDE and arch and system.libc != "none" and (host or claude.is_used()):
        from spwn_env.features.agents.download import claude_build

        return claude_build(f"linux-{arch}{'-musl' if system.libc == 'musl' else ''}", host)
    return None


def _needs(program: Path) -> tuple[str, str] | None:
    """The processor and the C library of a Linux program."""
    with open(program, "rb") as file:
        head = file.read(4096)  # the loader's path follows the headers
    if not head.startswith(b"\x7fELF"):
        return None
    libc = "musl" if b"/ld-musl-" in head else "glibc" if b"/ld-linux-" in head else "none"
    return _ELF_MACHINES.get(head[18:20], "other"), "nix" if b"/nix/store/" in head else libc
