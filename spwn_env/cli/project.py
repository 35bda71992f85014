"""The commands that set a repo up: its hooks, its config, and the user's consent to that."""

import json
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spwn_env import config
from spwn_env.cli import common
from spwn_env.cli.commands import Group, argument, flag, one_of
from spwn_env.config import approval, reading, variables
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.integrations import claude, paddock, spwn, wave
from spwn_env.model.repo import Repo, find_repo, worktree_root
from spwn_env.model.spec import Command, Spec
from spwn_env.providers import registry, support
from spwn_env.util import output

commands = Group()

_HOSTS = {"spwn": spwn.init, "claude": claude.init, "wave": wave.init, "paddock": paddock.init}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_DATABASES = (
    "postgres|postgis|pgvector|timescale|mysql|mariadb|mssql|mongo|redis|valkey|memcached"
    "|cockroach|clickhouse|cassandra|elasticsearch|opensearch|rabbitmq"
)
_FRONT_ENDS = r"admin|express|exporter|insight|commander|dashboard|postgrest"
_LOGIN = (
    "macOS keeps Claude's login in the keychain, where a session cannot read it.\n"
    "Type /login once, in your first session. That login serves all later ones."
)


@commands.add(
    "init",
    argument("--host", choices=_HOSTS, default="spwn", help="whose hooks (default: spwn)"),
    argument("--global", dest="everywhere", action="store_true", help="for all your repos"),
    flag("--remove", help="remove the hooks instead"),
)
def init(args: Namespace) -> None:
    """Install the hooks through which a host, the program that starts your agents, gives each
    session its environment. It is safe to run this again."""
    if args.host == "spwn" and not (args.everywhere or args.remove or worktree_root(".")):
        raise UsageError(
            f"{os.getcwd()} is not in a git repository. {spwn.NO_HOOK_RULE}",
            "Run this in a repository, or run `git init` and make a commit.",
        )
    root = None if args.everywhere else Path(find_repo(os.getcwd()).worktree)
    lines = _HOSTS[args.host](root, remove=args.remove)
    if worktree_root(".") and not args.remove:
        with suppress(UsageError, OSError):  # --global also works in a repo that is broken
            find_repo(".").ignore_private_config()
    if root and not args.remove:
        lines += _advice(root)
    if sys.platform == "darwin" and args.host == "spwn" and not args.remove:
        lines += ["", _LOGIN]
    print(output.harmless("\n".join(lines)))


def _advice(root: Path) -> Iterator[str]:
    with suppress(SpwnEnvError):  # a bad config is for `up` and `doctor` to report
        repo = find_repo(root)
        loaded = config.load(repo, preview=True)
        spec = loaded.spec
        if loaded.found:
            yield from ("", "Sessions get what was found in this repo:")
            yield from (f"  {approval.visible(line)}" for line in loaded.found)
            yield "`tools` and `[setup]` in .spwn/env.toml replace these; tools = [] turns it off."
        if not (spec.services or spec.devcontainer) and support.of(spec).has_container:
            yield from database_advice(root)
        with suppress(SpwnEnvError):
            for finding in registry.advise(spec):
                if finding.status != "ok":
                    yield from ("", finding.message, finding.remedy or "")
        if approval.pending(repo, spec):  # spwn does not always show a session's question
            yield "The config needs approval: run `spwn-env approve` before the first session."


def database_advice(root: Path) -> list[str]:
    """Return the lines of config that give each session its own databases, if there are any."""
    path = next(filter(Path.is_file, (root / name for name in _COMPOSE_FILES)), None)
    if not (path and (names := _databases(path))):
        return []
    return [
        "",
        f"{path.name} has {', '.join(names)}. To give each session its own, "
        "add this to .spwn/env.toml:",
        "",
        "[services]",
        f'compose = "{path.name}"',
        f"only = {json.dumps(names)}",
    ]


def _databases(path: Path) -> list[str]:
    # Read only each service's `image`, as written: Compose's own tags and variables may be about.
    with suppress(UsageError, yaml.YAMLError, RecursionError, KeyError, TypeError, AttributeError):
        services = yaml.load(reading.read_text(path), yaml.BaseLoader)["services"]
        images = {name: each.get("image") for name, each in services.items() if each}
        return [
            name
            for name, image in images.items()
            if isinstance(image, str)
            if re.search(_DATABASES, image) and not re.search(_FRONT_ENDS, image)
        ]
    return []


@commands.add(
    "config",
    argument("--provider", help="show the config that `up --provider` would use"),
    argument("--image", help="show the config that `up --image` would use"),
    flag("--json", help="print one JSON object"),
)
def show_config(args: Namespace) -> None:
    """Show this worktree's settings and their origins. This needs no Docker and changes nothing."""
    repo = find_repo(os.getcwd())
    loaded = config.load(repo, provider=args.provider, image=args.image, preview=True)
    settings = _settings(loaded.spec, loaded.setup)
    refusals = support.refusals(loaded.spec)
    notes = {
        "needs_approval": approval.pending(repo, loaded.spec),
        "ignored": [*loaded.ignored, *support.warnings(loaded.spec)],
        "warnings": [*loaded.warnings, *(f"{e.cause} {e.remedy}" for e in refusals)],
    }
    if args.json:
        print(json.dumps({**settings, **notes, "origins": loaded.origins}, indent=2))
        return
    rows = [
        (key, value.removeprefix(f"{repo.worktree}/"), _origin(repo, loaded, key))
        for key, value in _rows(settings)
        if key != "idle_timeout" or loaded.spec.stops_when_idle  # spwn's sessions have no default
    ]
    keys, values = (min(max(len(row[column]) for row in rows), 44) for column in (0, 1))
    lines = [f"{key:{keys}}  {value:{values}}  {origin}".rstrip() for key, value, origin in rows]
    titles = ("Waiting for `spwn-env approve`", "Ignored", "Warnings")
    for title, entries in zip(titles, notes.values(), strict=True):
        lines += ["", f"{title}:", *(f"  - {entry}" for entry in entries)] if entries else []
    print(output.harmless("\n".join(map(approval.visible, lines))))


def _settings(spec: Spec, setup: str) -> dict[str, Any]:
    """Return the Spec's values, by env.toml's names where it has one."""
    plain = msgspec.to_builtins
    return {
        "provider": spec.provider,
        "image": spec.image,
        "dockerfile": spec.build and spec.build.dockerfile,
        "context": spec.build and spec.build.context,
        "devcontainer": spec.devcontainer,
        "features": list(spec.features.options) if spec.features else [],
        "compose": spec.services and list(spec.services.files),
        "services": list(spec.services.model.get("services", ())) if spec.services else [],
        "tools": list(spec.tools),
        "packages": list(spec.packages),
        "sudo": spec.sudo,
        "user": spec.user,
        "shell": spec.shell,
        "agent_bin": spec.agent_bin,
        "ports": list(spec.ports),
        "mounts": [msgspec.structs.asdict(mount) for mount in spec.mounts],
        "pass_env": list(spec.pass_env),
        "copy": list(spec.copy),
        "workspace": support.of(spec).workspace,
        "git": spec.git,
        "fork": spec.fork,
        "workspace_folder": spec.workspace_folder,
        "idle_timeout": spec.idle_timeout,
        "run_args": list(spec.run_args),
        "env": spec.env | {name: _unless_secret(text) for name, text in spec.late_env.items()},
        "limits": plain(spec.limits),
        "setup": ({"run": setup} if setup else {}) | (plain(spec.cache) or {}),
        "lifecycle": {
            step.name: [_line(command) for command in step.commands]
            for step in spec.steps
            if step.name != "setup" and not step.is_guessed
        },
        "network": {} if spec.allow is None else {"allow": list(spec.allow)},
        "access": plain(spec.access),
        "local": {"sandbox": True} if spec.sandbox else {},
        "ssh": plain(spec.ssh) or {},
        "kubernetes": plain(spec.kubernetes),
    }


def _line(command: Command) -> str:
    return command[-1] if command[:-1] == ("/bin/sh", "-c") else shlex.join(command)


def _unless_secret(text: str) -> str:
    """Show a variable's default, but never a value from the host or from an env file."""
    is_set = any(
        name in os.environ or variables.is_alias(name) for name in variables.host_names(text)
    )
    return text if is_set else variables.expand_host(text, {})


def _rows(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if key == "mounts":
            for mount in value:
                mode = ":ro" if mount["read_only"] else ""
                yield key, f"{mount['source'] or mount['kind']}:{mount['target']}{mode}"
        elif key in ("features", "run_args"):
            yield from ((key, each) for each in value)
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", _text(each)) for name, each in value.items())
        elif value not in (None, []):
            yield key, f"{value:g}s" if key == "idle_timeout" else _text(value)
        elif key == "image" and not (settings["dockerfile"] or settings["compose"]):
            yield key, "(spwn-env's own)"


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "(none)"
    return value if isinstance(value, str) else json.dumps(value)


def _origin(repo: Repo, loaded: config.Config, key: str) -> str:
    related = {
        "context": "dockerfile",
        "compose": "services.compose",
        "services": "services.compose",
    }
    origins = loaded.origins
    origin = origins.get(key.removeprefix("lifecycle.")) or origins.get(related.get(key, ""))
    return (origin or ("" if key == "devcontainer" else "default")).replace(f"{repo.worktree}/", "")


@commands.add(
    "approve",
    one_of(
        flag("-y", "--yes", help="approve without asking"),
        flag("--revoke", help="forget all consent for this repo"),
    ),
)
def approve(args: Namespace) -> None:
    """Show what this repo's config asks of your machine, and record your consent for the repo and
    all of its worktrees."""
    repo = find_repo(os.getcwd())
    if args.revoke:
        approval.revoke(repo)
        print("Consent is withdrawn. Running environments keep what they have until `down`.")
        return
    loaded = config.load(repo, preview=True)
    for warning in loaded.warnings:
        output.warn(warning)
    permissions = approval.outstanding(repo, loaded.spec)
    if not permissions:
        print("Nothing is waiting for approval.")
        return
    print(output.harmless(approval.describe(repo, permissions)), flush=True)
    common.confirm("Allow this?", yes=args.yes, refusal="Nothing was approved.")
    approval.grant(repo, permissions)
    print("Approved for this repo and all of its worktrees.")
