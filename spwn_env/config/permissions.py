"""What a repo's config asks of the host, a line each.

Consent is stored as these lines, so each holds all that matters, reads the same in every worktree,
and must not be reworded: users would be asked again.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from spwn_env.config.layers import Settings
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Build, Command, Mount, Spec, WorkspaceKind
from spwn_env.providers import support

BIND = 'write your worktree, and so run commands on this machine (workspace = "bind")'
BIND_OVER_SYNC = 'mount the worktree, in place of your workspace = "sync"'
VARIABLE = "read the host variable {}"
CONTAINER_OPTION = "start the container with {}"
_NEAR_THE_HOST = "be root in a container that has access to this machine (sudo = true)"
_OVER_YOURS = "use sudo, in place of your sudo = false"
# These need approval, yet give root no more of the host than they give the user.
_FOR_DEBUGGERS = r"(?i)--cap-add=(CAP_)?SYS_PTRACE|--security-opt=seccomp[=:]unconfined"
_FORBIDDING = r"(?i)--security-opt=no-new-privileges([=:]true)?|--cap-drop=ALL|--read-only"
_ACCESS = {
    "git fetch": 'fetch from this repo\'s remotes as you (access.git = "fetch")',
    "git push": 'fetch, push its own branches and sign commits as you (access.git = "push")',
    "gh": "use GitHub as you, for this repo (access.gh)",
    "ports": "reach port {} of this machine (access.ports)",
    "mcp": "use your MCP server {}, which runs on this machine (access.mcp)",
    "browser": "open web pages in your browser (access.browser)",
    "api_keys": 'reach the agents\' APIs through this machine (access.api_keys = "proxy")',
}


def of_settings(
    repo: Repo, settings: Settings, spec: Spec, default: WorkspaceKind
) -> Iterator[str]:
    """Yield what env.toml asks. `default` is the workspace where no config chooses one."""
    provider = support.of(spec)
    if provider.permission and settings.from_repo("provider"):
        yield f'{provider.permission} (provider = "{spec.provider}")'
    for key, (providers, verb) in support.DESTINATIONS.items():
        if spec.provider in providers and settings.from_repo(key):
            yield f"{verb} {settings.get(key)}"
    for key, value in spec.kubernetes.annotations.items() if spec.provider == "kubernetes" else ():
        if settings.from_repo(f"kubernetes.annotations.{key}"):  # some grant a cloud role
            yield f"annotate the pod with {key}={value}"
    if spec.ssh and spec.ssh.config and settings.from_repo("ssh.config"):
        yield f"use the SSH config {shown(repo, spec.ssh.config)}, which can run commands here"
    for key in ("setup.run", "shell", "agent_bin") if not provider.isolates else ():
        if settings.get(key) and settings.from_repo(key):
            yield f"run outside a container: {settings.get(key)}"
    if spec.git == "shared" and settings.from_repo("git"):
        yield 'write your own git folder, and so run commands on this machine (git = "shared")'
    if spec.pass_env and settings.from_repo("pass_env"):
        yield from map(VARIABLE.format, spec.pass_env)
    if spec.mounts and settings.from_repo("mounts"):
        yield from (line for each in spec.mounts for line in mount(repo, each, spec.workspace))
    builds = list(build(repo, spec.build)) if spec.build else []
    if builds and (settings.from_repo("dockerfile") or settings.from_repo("context")):
        yield from builds
    for key, value in spec.access.granted().items() if support.uses(spec, "access") else ():
        if settings.from_repo(f"access.{key}"):
            for each in value if isinstance(value, tuple) else [value]:
                yield _ACCESS[f"git {each}" if key == "git" else key].format(each)
    if spec.access.agent_secrets and settings.from_repo("access.agent_secrets"):
        yield "read the secrets in your agents' settings (access.agent_secrets)"
    if spec.open_loopback and settings.from_repo("network.open_loopback"):
        yield "reach this machine's loopback, and so run commands on it (network.open_loopback)"
    yield from _loosened(settings, spec, default)


def could_sync(spec: Spec) -> bool:
    """Tell whether `spec` mounts the worktree, though it would also work with a copy."""
    provider = support.of(spec)
    return provider.has_container and provider.workspace == "bind" and spec.git == "private"


def host_command(repo: Repo, command: Command) -> str:
    words = [word.replace(repo.worktree, "${localWorkspaceFolder}") for word in command]
    is_line = words[:2] == ["/bin/sh", "-c"] and len(words) == 3
    return f"run on this machine: {words[2] if is_line else shlex.join(words)}"


def mount(repo: Repo, asked: Mount, workspace: WorkspaceKind) -> Iterator[str]:
    mode = "read-only" if asked.read_only else "writable"
    if asked.kind == "volume" and asked.source and not asked.private:
        yield f"mount the engine's volume {asked.source} ({mode})"
    elif asked.kind == "bind" and asked.source.endswith(("/docker.sock", "/podman.sock")):
        yield f"mount the engine's socket {asked.source}, which gives full control of the machine"
    elif asked.kind == "bind":
        source = os.path.realpath(asked.source)
        # Any further folder that the session can write could get a .git that the host's git obeys.
        is_writable = workspace == "bind" and within(source, repo.worktree)
        is_harmless = asked.read_only or (is_writable and _unguarded(repo, source))
        if not (within(source, repo.worktree) and is_harmless):
            yield f"mount {shown(repo, asked.source)} ({mode})"


def build(repo: Repo, asked: Build) -> Iterator[str]:
    yield from read(repo, asked.dockerfile)
    if not in_repo(repo, asked.context):
        yield f"build with the files of {shown(repo, asked.context)}"
    if asked.options:
        yield f"build with the options {shlex.join(asked.options)}"
    for path in asked.secrets.values():
        yield from read(repo, path)
    for source in asked.contexts.values():
        if isinstance(source, Build):
            yield from build(repo, source)
        elif not os.path.isabs(source):
            yield from () if source.startswith("docker-image://") else [f"build with {source}"]
        elif not in_repo(repo, source):
            yield f"build with the files of {shown(repo, source)}"


def read(repo: Repo, path: str) -> Iterator[str]:
    if not in_repo(repo, path):
        yield f"read {shown(repo, path)}"


def within(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def in_repo(repo: Repo, path: str) -> bool:
    real = os.path.realpath(path)
    inside = within(real, repo.worktree) or within(real, repo.main)
    return inside and not within(real, repo.common_dir)


def shown(repo: Repo, path: str) -> str:
    """Show where `path` really leads."""
    real = os.path.realpath(path)
    return "." + real.removeprefix(repo.worktree) if within(real, repo.worktree) else real


def _unguarded(repo: Repo, source: str) -> bool:
    """Tell whether a second, writable view of `source` would expose no protected path."""
    from spwn_env.model import protected

    # Lower case, as macOS finds .spwn under .SPWN too.
    relative = os.path.relpath(source, repo.worktree).lower()
    guarded = (path.lower() for path in (".git", *protected.paths(repo)))
    return not any(within(relative, path) or within(path, relative) for path in guarded)


def _loosened(settings: Settings, spec: Spec, default: WorkspaceKind) -> Iterator[str]:
    """Name where the repo overrides a restriction: the user's own, or the synced workspace."""
    provider, overridden = support.of(spec), settings.overridden
    if not (provider.isolates or provider.is_remote) and overridden("local.sandbox"):
        yield "turn off your sandbox"
    if spec.workspace == "bind" and overridden("workspace") == "sync":
        yield BIND_OVER_SYNC
    elif could_sync(spec) and default == "sync" and settings.from_repo("workspace"):
        yield BIND
    if spec.access.api_keys == "pass" and overridden("access.api_keys") == "proxy":
        yield 'read your API keys, in place of your access.api_keys = "proxy"'
    users = overridden("provider")
    if not provider.permission and users and support.TABLE[users].is_remote:
        yield f'run the session in Docker, in place of your provider = "{users}"'
    for name in ("memory", "cpus", "pids", "shm"):
        if (limit := overridden(f"limits.{name}")) and getattr(spec.limits, name) > limit:
            yield f"raise your limit on {name} to {getattr(spec.limits, name)}"
    if (allowed := overridden("network.allow")) is not None:
        added = (host for host in spec.allow or () if not _covers(allowed, host))
        yield from (f"reach {host}, which your allow-list lacks" for host in added)


def _covers(allowed: Iterable[str], host: str) -> bool:
    return any(host == each or (each[0] == "*" and host.endswith(each[1:])) for each in allowed)


def decide_sudo(spec: Spec, settings: Settings, previous: Spec | None) -> Spec:
    """Give sudo by default where root gains nothing on the host, or add the approval that the
    repo's `sudo = true` needs. The default gives no sudo to a live session that has none, because
    that would take a new container."""
    if "sudo" in support.of(spec).ignored:
        return spec
    is_safe = not _reaches_the_host(spec)
    if not settings.layer_of("sudo"):
        is_forbidden = any(re.fullmatch(_FORBIDDING, arg) for arg in spec.run_args)
        did_without = previous and not (previous.sudo or _reaches_the_host(previous))
        return replace(spec, sudo=is_safe and not (is_forbidden or did_without))
    asks = list(spec.asks)
    if spec.sudo and settings.from_repo("sudo"):
        asks += [] if is_safe else [_NEAR_THE_HOST]
        asks += [_OVER_YOURS] if settings.overridden("sudo") is False else []
    return replace(spec, asks=tuple(dict.fromkeys(asks)))


def _reaches_the_host(spec: Spec) -> bool:
    options = (arg for arg in spec.run_args if not re.fullmatch(_FOR_DEBUGGERS, arg))
    lines = tuple(map(CONTAINER_OPTION.format, options))
    return (
        support.of(spec).workspace == "bind"
        or any(_is_writable_on_host(spec, mount) for mount in spec.mounts)
        or any(ask.endswith(lines) for ask in spec.asks)  # such as --privileged
    )


def _is_writable_on_host(spec: Spec, mount: Mount) -> bool:
    volumes = spec.services.model.get("volumes", {}) if spec.services else {}
    has_device = mount.kind == "volume" and (volumes.get(mount.source) or {}).get("driver_opts")
    return not mount.read_only and bool(mount.kind == "bind" or has_device)
