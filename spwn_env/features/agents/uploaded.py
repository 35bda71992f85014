"""Setting up a bare machine over a shell: our scripts, and the agents with their settings."""

import io
import os
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from spwn_env import scripts
from spwn_env.config import variables
from spwn_env.entry import launcher
from spwn_env.errors import UsageError
from spwn_env.features import secrets
from spwn_env.features.agents import CLAUDE, Agent, agents_in_use, claude, programs
from spwn_env.model.session import Session
from spwn_env.model.system import parse
from spwn_env.providers.synced.site import RemotePaths, token_prefix
from spwn_env.scripts import assignments
from spwn_env.transports import Transport
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import files, output, process

_OLDEST_GIT = (2, 25)
_SAY_IF_MISSING = '[ -x "$target" ] && [ ! -h "$target" ] || { mkdir -p "$cache"; echo missing; }'
# Agents are large and change daily. A link frees the space, and an old session still finds one.
_RETIRE_OLD_COPIES = """for old in "${target%-*}"-*; do
    [ -z "$(find "$old" -mtime +7)" ] || ln -sf "$target" "$old"
done"""


class Facts(NamedTuple):
    home: str
    shell: str
    platform: programs.Platform
    programs: dict[str, str]
    plain_env: dict[str, str]  # of a command that the transport starts
    login_env: dict[str, str]  # what a login shell adds to that


def git_version(shell: Shell) -> str:
    """Raises for a machine that cannot hold a copy."""
    place = shell.transport.name
    system, *git = shell.run("uname -s; git --version 2>&1 || :").decode(errors="replace").split()
    if system != "Linux":
        raise UsageError(f"{place} runs {system}.", "A synced environment needs Linux.")
    version = re.match(r"git version (\d+)\.(\d+)", " ".join(git))
    if not version or tuple(map(int, version.groups())) < _OLDEST_GIT:
        raise UsageError(
            f"The sync needs git 2.25 or later on {place}, which says: {' '.join(git)}",
            "Install git there.",
        )
    return git[2]


def _require_git_here() -> None:
    """An older one ignores the variables with which the sync turns off hooks and filters."""
    printed = process.run([process.require("git", "Install git."), "--version"], timeout=10).stdout
    if [int(number) for number in re.findall(rb"\d+", printed)[:2]] < [2, 32]:
        raise UsageError("The sync needs git 2.32 or later on this machine.", "Upgrade git.")


def probe(session: Session, shell: Shell) -> Facts:
    _require_git_here()
    git_version(shell)
    # Tagged, so that `down` also ends whatever the user's rc files start.
    tagged = ["env", f"SPWN_ENV_PANE={token_prefix(session)}probe"]
    printed = shell.run(join([*tagged, "sh", "-c", scripts.source("inside/probe.sh")]) + " || :")
    found = parse(printed)
    home = found.plain_env.get("HOME", "/")
    login_env = found.login_env | {"PATH": f"{found.login_env['PATH']}:{home}/.local/bin"}
    platform = programs.Platform(found.machine, found.libc)
    return Facts(home, found.shell, platform, found.programs, found.plain_env, login_env)


def send_programs(
    shell: Shell,
    cache: str,
    platform: programs.Platform,
    installed: Collection[str],
    writer: Transport | None = None,
) -> dict[str, str]:
    """Copy there, once for each version, the agents that it lacks. Returns their paths by name."""
    sent = {}
    for agent in agents_in_use():
        source = None if agent.name in installed else programs.binary_for(agent, platform)
        if source is None:
            continue
        status = source.stat()
        version = files.digest(str(source), str(status.st_size), str(status.st_mtime_ns))
        target = sent[agent.name] = f"{cache}/{agent.name}-{'-'.join(platform)}-{version}"
        if shell.run(assignments(cache=cache, target=target) + _SAY_IF_MISSING):
            output.say(
                f"copying {agent.name} to {shell.transport.name} ({status.st_size >> 20} MB)"
            )
            (writer or shell.transport).install(source, target)
            with suppress(ScriptFailed), Shell(writer or shell.transport) as writing:
                writing.run(assignments(target=target) + _RETIRE_OLD_COPIES)
    return sent


def write_scripts(
    session: Session, shell: Shell, site: RemotePaths, facts: Facts, env: Mapping[str, str]
) -> None:
    """`env` is the provider's own. With env.sh there, the environment counts as made."""
    spec = session.spec
    env = {**facts.login_env, **env, "GEMINI_CLI_HOME": f"{site.root}/home"}
    env |= {
        a.folder_variable: site.agent_folder(a.name) for a in agents_in_use() if a.folder_variable
    }
    there = {**facts.plain_env, **env}
    # The rest may be secrets of the remote's own, and the record holds none.
    used = " ".join(text for text in spec.late_env.values() if variables.host_names(text))
    session.record.place["container_env"] = {
        name: value for name, value in {**there, **spec.env}.items() if f":{name}" in used
    }
    texts = launcher.inside_scripts(
        session,
        {**env, **secrets.literal(spec, there)},
        worktree=site.work,
        run_dir=f"{site.root}/run",
        path_suffix=f"{site.root}/bin",
        memory_limit=str(spec.limits.memory or ""),
    )
    texts |= {
        name: scripts.source(f"inside/{name}".replace("vigil", "watchdog"))
        for name in ("enter.sh", "vigil.sh", "watch.pl")
    }
    ordered = sorted(texts, key=lambda name: name == "env.sh")
    shell.run(
        f"umask 077; {assignments(root=site.root)}"
        'mkdir -p "$root/scripts" "$root/run"; cd "$root/scripts"\n'
        + "".join(f"printf %s {quote(texts[name])} >new; mv -f new {name}\n" for name in ordered)
    )


def seed_agents(
    session: Session, shell: Shell, site: RemotePaths, programs: Mapping[str, str]
) -> None:
    """Give each agent a private folder with the user's settings, and link `programs` onto PATH."""
    bin = f"{site.root}/bin"
    script = [f"umask 077; mkdir -p {quote(bin)}"]
    script += [join(["ln", "-sf", path, f"{bin}/{name}"]) for name, path in programs.items()]
    script.append(join(["mkdir", "-p", *(site.agent_folder(a.name) for a in agents_in_use())]))
    shell.run("\n".join(script))
    state = claude.state_file(session.repo.main, [site.work], secrets.resolve(session))
    shell.write(f"{site.agent_folder(CLAUDE.name)}/.claude.json", state)
    for agent in agents_in_use():
        folder = site.agent_folder(agent.name)
        if settings := list(_settings(agent, folder)):
            _unpack(shell, folder, settings)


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
