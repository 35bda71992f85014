"""Collecting the user's set-up of each agent, and what they should know about it."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.config import reading
from spwn_env.errors import UsageError
from spwn_env.features.agents import (
    CLAUDE,
    PROXIES,
    chosen_clouds,
    claude,
    is_loopback,
    login,
    references,
    withheld,
)
from spwn_env.features.agents.description import Agent, AgentFiles, Note
from spwn_env.features.settings_files import entries, parse, read_table, texts_of
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import support

_LOCAL_CONFIG = ".spwn/env.local.toml"
# Below the folder of all installed ones: marketplace/plugin/version/, or extension/.
_IN_PLUGINS = ("*/*/*/.mcp.json", "*/*/*/.*-plugin/plugin.json", "*/gemini-extension.json")
_URL = re.compile(r"(?:^|[\s=\"'])((?:https?|wss?|grpc)://[^\s\"']+)")
# Settings whose URLs are not called: rules, text, and where the agent itself listens.
_NOT_CALLED = re.compile(
    r"(?i)allow|den(y|ied)|ask|cors|redirect|callback|prompt|instructions|description|template"
)


def collect(
    agent: Agent,
    repo: Repo,
    spec: Spec,
    values: Mapping[str, str],
    *,
    home: str,
    work: str,
    has_main: bool = False,
    rewrite: Callable[[AgentFiles], None] | None = None,
    session: Session | None = None,
) -> AgentFiles:
    """Read an agent's set-up. Inside, `home` holds the agents' folders and `work` the worktree."""
    folder = os.path.join(home, f".{agent.name}")
    files = AgentFiles(
        agent,
        folder,
        repo,
        work,
        {**spec.env, **values},
        isolates=support.of(spec).isolates,
        has_login=login.exists(agent),
        has_main=has_main,
        mounted=[mount.source for mount in spec.mounts if mount.source == mount.target],
        instructions=f"{folder}/{agent.instructions}",
        moved={str(agent.host_folder): folder, str(agent.host_policy): agent.policy[0]},
        env={agent.folder_variable: home if agent.variable_names_home else folder},
    )
    files.mounted += [work] if work == repo.worktree else []
    files.moved[repo.worktree] = work
    for target, path in _matches(files, agent.settings):
        if path.is_file():
            files.settings[target] = _read(files, path)
    files.writable = dict(_matches(files, agent.writable))
    for target, path in _matches(files, agent.read_only):
        if path.is_dir() and target not in files.writable and any(path.iterdir()):
            files.read_only[target] = path.resolve()
    for path in filter(Path.is_file, agent.host_policy.rglob("*")):
        name = path.relative_to(agent.host_policy)
        files.policy[f"{agent.policy[0]}/{name}"] = _read(files, path)
    agent.adapt(files)
    if rewrite:
        rewrite(files)
    if spec.access.mcp:
        from spwn_env.features.access import mcp

        mcp.replace_in(files, spec.access.mcp, session)
    if spec.access.agent_secrets:
        references.follow(files)
    else:
        withheld.take_out(files, spec)
        references.follow(files)
        withheld.take_out_of_folders(files, spec)
    files.notes += _absences(files, spec)
    files.notes += (*_about_cloud_keys(files), *withheld.notes(files, spec))
    if files.policy and spec.provider not in ("docker", "local"):  # a sandbox sees the host's /etc
        files.note(
            f"{agent.title}'s managed policy in {agent.host_policy} does not apply in the "
            "session, where only root could install it.",
            f"Put it in {agent.policy[0]} of the image or of that machine.",
        )
    return files


def login_problem(files: AgentFiles, spec: Spec) -> Note | None:
    """Say why the agent will be logged out inside, if it will."""
    agent, env = files.agent, files.variables()
    for cloud in chosen_clouds(agent, env):
        if any(name in env for name in cloud.keys):
            return None
        named = "GOOGLE_APPLICATION_CREDENTIALS"
        path = env.get(named, cloud.folder) if named in cloud.variables else cloud.folder
        sources = [mount.source for mount in spec.mounts]
        if any(Path(path).expanduser().is_relative_to(source) for source in sources):
            return None
        return Note(
            f"{agent.title} uses {cloud.name}, and your login to that, {path}, stays on this "
            "machine.",
            f'To let sessions read it, add `mounts = ["{path}:ro"]` to your config.',
        )
    if files.has_login or any(name in env for name in agent.keys):
        return None
    is_in_keychain = agent is CLAUDE and sys.platform == "darwin"
    why = "macOS keeps its login in the keychain" if is_in_keychain else "it has no login file here"
    return Note(f"{agent.title} will be logged out inside: {why}.", agent.how_to_log_in)


def is_used(agent: Agent) -> bool:
    """Say whether to tell the user of an agent. Claude gets a folder even if it is never used."""
    return agent is not CLAUDE or claude.is_used()


def _matches(files: AgentFiles, patterns: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    for pattern in patterns:
        here, there = files.agent.host_folder, files.folder
        if pattern.startswith("~/"):
            here, there, pattern = Path.home(), os.path.dirname(there), pattern[2:]
        for path in sorted(here.glob(pattern)) if "*" in pattern else [here / pattern]:
            if os.path.exists(path):
                yield os.path.join(there, path.relative_to(here)), path


def _read(files: AgentFiles, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        message = f"{path} cannot be read ({error.strerror}), so it does not apply in the session."
        files.note(message, "Change its mode.")
        return b""


def _about_cloud_keys(files: AgentFiles) -> Iterator[Note]:
    """Warn of a cloud's keys, which are the agent's login but may open more than a model."""
    of_clouds = (key for cloud in files.agent.clouds for key in cloud.keys if "_SKIP_" not in key)
    if held := [key for key in of_clouds if key in files.values and key not in files.agent.keys]:
        yield Note(
            f"The session can read {files.agent.title}'s login to its cloud: {', '.join(held)}.",
            "Use keys that allow no more than calling the model.",
        )


def _absences(files: AgentFiles, spec: Spec) -> Iterator[Note]:
    """Name what an agent reads on the host and lacks in a session, with the line that brings it."""
    yield from _absent_files(files, spec)
    yield from _absent_variables(files, spec)
    if spec.provider != "local":
        yield from _absent_servers(files, spec)


def _absent_files(files: AgentFiles, spec: Spec) -> Iterator[Note]:
    agent, worktree = files.agent, Path(files.repo.worktree)
    named = dict(files.absent)
    for folder in worktree.parents:
        for name in agent.above:
            is_checked_out = str(folder) == files.repo.main and os.path.exists(worktree / name)
            if not (is_checked_out or (folder / name).is_relative_to(agent.host_folder)):
                named[str(folder / name)] = f"{agent.title} reads it from above the worktree"
    for name, _ in agent.left_out:
        named[_on_host(files, name)] = f"{agent.title} reads it"
    remedies = {_on_host(files, name): remedy for name, remedy in agent.left_out}
    for path, why in named.items():
        here = Path(os.path.expanduser(path))
        if os.path.exists(here) and not any(here.is_relative_to(m.source) for m in spec.mounts):
            remedy = remedies.get(path) or _how_to_bring(path, spec)
            yield Note(f"{path} is not in the session, but {why}.", remedy)


def _absent_variables(files: AgentFiles, spec: Spec) -> Iterator[Note]:
    inside = files.variables() | files.env
    for name in files.agent.left_out_variables:
        if (value := os.environ.get(name)) and name not in inside:
            remedy = f'Add `pass_env = ["{name}"]` to {_LOCAL_CONFIG}.'
            if os.path.isabs(value) and os.path.exists(value):
                remedy += f" {_how_to_bring(value, spec)}"
            yield Note(f"{name} is not passed, but {files.agent.title} reads it.", remedy)


def _absent_servers(files: AgentFiles, spec: Spec) -> Iterator[Note]:
    agent, env = files.agent, files.variables()
    names = (*agent.variables, *(name for cloud in agent.clouds for name in cloud.variables))
    addresses = {env[name]: name for name in names if name.endswith("_URL") and name in env}
    tables = {}
    for name in agent.in_repo:
        with suppress(UsageError):  # it is missing, or of a size or depth that no real one has
            text = reading.read_text(Path(files.repo.worktree, name))
            table = {} if reading.deep_key(text) else parse(name, text.encode())
            reading.check_depth(name, table)
            tables[name] = table
    for target, content in (files.settings | files.policy).items():
        tables[target.removeprefix(f"{files.folder}/")] = parse(target, content)
    for target, folder in files.read_only.items():
        if target.startswith((f"{files.folder}/plugins/cache", f"{files.folder}/extensions")):
            tables |= {
                str(path): read_table(path) for each in _IN_PLUGINS for path in folder.glob(each)
            }
    for name, table in tables.items():
        for keys, value in entries(table):
            for text in () if _NOT_CALLED.match(keys[-1]) else texts_of(value):
                for url in _URL.findall(text):
                    addresses.setdefault(url, f"`{'.'.join(keys[-3:])}` in {name}")
    served = {*spec.access.ports, *spec.ports}  # the session runs the latter by itself
    for address, setting in addresses.items():
        stated = re.search(r":(\d{1,5})([/?]|$)", address)
        port = int(stated[1]) if stated else 443 if address.startswith("https") else 80
        if address not in files.proxied and is_loopback(address) and port not in served:
            yield Note(
                f"{agent.title}'s {setting} is on your loopback, which the session cannot reach.",
                f"Add `ports = {[*spec.access.ports, port]}` under [access] in {_LOCAL_CONFIG}.",
            )
    proxy = next((name for name in PROXIES if os.environ.get(name)), None)
    if proxy and is_loopback(os.environ[proxy]) and not set(PROXIES) & set(env):
        yield Note(
            f"{proxy} is on your loopback, which the session cannot reach, so it is not passed.",
            f"If agents need it, set {proxy} in `[env]` to an address that containers can reach.",
        )


def _on_host(files: AgentFiles, name: str) -> str:
    return name if name.startswith("~") else str(files.agent.host_folder / name)


def _how_to_bring(path: str, spec: Spec) -> str:
    if spec.ssh or support.of(spec).is_remote:
        return "Another machine cannot mount it: copy it there, or move it into the repo."
    mount = msgspec.json.encode(f"{path}:ro").decode()
    return f"If the session may read it, add `mounts = [{mount}]` to {_LOCAL_CONFIG}."
