"""The agents' programs and folders, copied to an environment that cannot mount them."""

import io
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import join, quote

from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, programs
from spwn_env.model.system import System
from spwn_env.providers.base import SyncProvider
from spwn_env.scripts import assignments
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import files, output

_SAY_IF_MISSING = '[ -x "$target" ] && [ ! -h "$target" ] || { mkdir -p "$cache"; echo missing; }'
# Agents are large and change daily. A link frees the space, and an old session still finds one.
_RETIRE_OLD_COPIES = """for old in "${target%-*}"-*; do
    [ -z "$(find "$old" -mtime +7)" ] || ln -sf "$target" "$old"
done"""
# For what looks there, whatever CLAUDE_CONFIG_DIR and the like say.
_LINK_HOME = '[ -e "$HOME/${folder##*/}" ] || ln -s "$folder" "$HOME/" 2>/dev/null || :'


def provision(
    provider: SyncProvider, system: System, values: Mapping[str, str], *, links_home: bool
) -> None:
    session, paths = provider.session, provider.session.paths
    with Shell(provider.transport) as shell:
        shell.run(f"umask 077; mkdir -p {quote(paths.root)}/bin")
        for name, source in (
            {} if provider.machine.can_mount else programs.lacking(system)
        ).items():
            target = _send_program(
                provider, shell, f"{name}-{system.machine}-{system.libc}", source
            )
            shell.run(join(["ln", "-sf", target, f"{paths.root}/bin/{name}"]))
        for agent in agents_in_use():
            folder = paths.agent_folder(agent.name)
            make = assignments(folder=folder) + 'umask 077; mkdir -p "$folder"\n'
            shell.run(make + _LINK_HOME * links_home)
            if settings := list(_settings(agent, folder)):
                _unpack(shell, folder, settings)
        state = claude.state_file(session.repo.main, [paths.work], values)
        shell.write(f"{paths.agent_folder(CLAUDE.name)}/.claude.json", state)


def _send_program(provider: SyncProvider, shell: Shell, name: str, source: Path) -> str:
    """Copy it there, once for each version. Returns its path."""
    status, cache = source.stat(), provider.session.paths.cache
    version = files.digest(str(source), str(status.st_size), str(status.st_mtime_ns))
    target = f"{cache}/{name}-{version}"
    if shell.run(assignments(cache=cache, target=target) + _SAY_IF_MISSING):
        agent = name.partition("-")[0]
        output.say(f"copying {agent} to {shell.transport.name} ({status.st_size >> 20} MB)")
        provider.cache_transport.install(source, target)
        with suppress(ScriptFailed), Shell(provider.cache_transport) as writing:
            writing.run(assignments(target=target) + _RETIRE_OLD_COPIES)
    return target


def _settings(agent: Agent, folder: str) -> Iterator[tuple[str, bytes, int]]:
    """The name, content and mode of each file. Those that name the agent's folder are pointed at
    the new one, as a guard hook that is not found silently stops guarding."""
    paths = [agent.host_folder / name for name in agent.copied]
    for name in agent.read_only:
        for parent, folders, names in os.walk(agent.host_folder / name, followlinks=True):
            folders[:] = [inner for inner in folders if inner != ".git"]
            paths += (Path(parent, inner) for inner in names)
    homes = rf"(~|\$HOME|\$\{{HOME\}})/\.{agent.name}|{re.escape(str(agent.host_folder))}"
    old = re.compile(os.fsencode(rf"({homes})(?=/)"))
    for path in filter(Path.is_file, paths):
        with suppress(OSError):
            content = path.read_bytes()
            if path.suffix in (".json", ".toml"):
                content = old.sub(lambda _: os.fsencode(folder), content)
            yield str(path.relative_to(agent.host_folder)), content, path.stat().st_mode & 0o700


def _unpack(shell: Shell, folder: str, settings: list[tuple[str, bytes, int]]) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content, mode in settings:
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), mode | 0o600
            tar.addfile(member, io.BytesIO(content))
    try:
        shell.run(f"cd {quote(folder)}; tar -xmof -", archive)
    except ScriptFailed as error:
        if error.code != 127:  # there is no tar, so take a round trip for each file
            raise
        for name, content, mode in settings:
            shell.write(f"{folder}/{name}", content)
            shell.start(join(["chmod", f"{mode | 0o600:o}", f"{folder}/{name}"]))
