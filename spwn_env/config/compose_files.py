"""Reading Compose files. Compose itself does that; we first see what it would read besides them.

It then runs with no host variable but those that the files name, and the values of those, and of
env files, are taken out of its answer again.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from spwn_env.config import env_files, layers, permissions, reading, variables
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.errors import UsageError
from spwn_env.util import files, process

_REFERENCE = r"\$\$|\$\{?([A-Za-z_][A-Za-z0-9_]*)"
_SIMPLE_REFERENCE = r"\$(\w+)|\$\{(\w+)(?:(:?)-([^${}]*))?\}"
# Where a secret may stand. Elsewhere a value decides what is mounted or run, and must be judged.
_FREE_TEXT = ("environment", "command", "entrypoint", "test", "args", "labels", "content")
_SHORTEST_SECRET = 6
_REMOTE = r"\w+://|[\w.-]+@[\w.-]+:|github\.com/"
_INSTALL = "Install Docker Compose 2.20 or later: https://docs.docker.com/compose/install/"


class Missing(UsageError):
    """A file or a program is not there, which is no fault of the Compose file."""


class Reader:
    def __init__(self, builder: SpecBuilder, paths: Sequence[str], copies: tuple[str, ...]) -> None:
        self.builder = builder
        self.paths = paths
        self.copies = copies
        self.project = os.path.dirname(paths[0])
        self.dotenv = self._located(os.path.join(self.project, ".env"))
        self.texts: dict[str, str] = {}  # of every file that Compose will read
        self.scanned: set[tuple[str, str]] = set()  # a Compose file, and its paths' base
        self.names: set[str] = set()  # every variable that they name
        self.defaults: dict[str, str] = {}  # a name in .env -> its alias

    def model(self) -> Any:
        """Compose's JSON with `$$` undone, and ${localEnv:…} in place of each withheld value."""
        if os.path.isfile(self.dotenv):
            self.defaults = self._env_file(self.dotenv)
        for path in self.paths:
            self._scan(path, self.project)
        host = {name: os.environ[name] for name in sorted(self.names) if name in os.environ}
        host.pop("PWD", None)
        self.builder.read_host(host)
        withheld = {**env_files.values(self.builder.env_files), **host}

        key = files.digest(repr((self.paths, self.texts, withheld, self.builder.env_files)))
        cached = files.cache_dir() / "compose" / f"{files.digest(*self.paths)}.json"
        with suppress(OSError, ValueError, KeyError):
            return json.loads(cached.read_bytes())[key]
        secrets = {name: v for name, v in withheld.items() if len(v) >= _SHORTEST_SECRET}
        model = _withhold(self._ask_compose(host, secrets), secrets)
        if not self.builder.preview:  # starting Compose takes longer than all the rest of an `up`
            _forget_old(files.private_dir(cached.parent))
            files.write_atomically(cached, json.dumps({key: model}))
        return model

    def _ask_compose(self, host: dict[str, str], secrets: dict[str, str]) -> Any:
        if not (docker := process.find("docker")):
            raise Missing("`docker` is not on PATH, so Compose files cannot be read.", _INSTALL)
        dotenv = self.dotenv if os.path.isfile(self.dotenv) else os.devnull
        argv = [docker, "compose", "--project-name=spwn-env", f"--env-file={dotenv}", "--profile=*"]
        argv += [*(f"--file={path}" for path in self.paths), "config", "--format=json"]
        own = {name: os.environ[name] for name in ("HOME", "DOCKER_CONFIG") if name in os.environ}
        env = {**own, **host, "PWD": self.project}
        answer = process.run(argv, env=env, cwd="/", timeout=60)
        if answer.returncode == 0:
            return json.loads(answer.stdout)
        if process.run([docker, "compose", "version"], timeout=30).returncode:
            raise Missing("`docker compose` is not installed.", _INSTALL)
        said = answer.stderr.decode(errors="replace").splitlines()
        cause = _aliased(" ".join(e for e in said if "level=warning" not in e), secrets)
        error = reading.malformed(self.paths[-1], None, cause[-1000:])
        is_missing = re.search("no such file|env file .* not found", cause)
        raise Missing(error.cause, "Add that file.") if is_missing else error

    def _scan(self, path: str, base: str) -> None:
        if (path, base) in self.scanned:
            return
        self.scanned.add((path, base))
        if not os.path.exists(path):
            raise Missing(f"The Compose file {path} is missing.", "Add it, or correct its path.")
        self.builder.asks.extend(permissions.read(self.builder.repo, path))
        self.texts[path] = reading.read_text(Path(path))
        documents = _documents(path, self.texts[path])
        for key, node in _entries(path, documents):
            if isinstance(node, yaml.ScalarNode):
                self.names.update(filter(None, re.findall(_REFERENCE, node.value)))
            if key in ("environment", "args"):
                self.names.update(_bare_names(node))
            elif key in ("env_file", "label_file"):
                for each in self._paths(path, base, node, "path"):
                    self._env_file(each)
            elif key == "extends" and isinstance(node, yaml.MappingNode):
                for each in self._paths(path, base, node, "file"):
                    self._scan(each, os.path.dirname(each))
        for key, node in (member for each in documents for member in _members(each)):
            if key == "include":  # further down, as under develop.watch, it names no Compose file
                self._include(path, base, node)

    def _include(self, path: str, base: str, node: yaml.Node) -> None:
        for entry in node.value if isinstance(node, yaml.SequenceNode) else ():
            included = list(self._paths(path, base, entry, "path"))
            folders = [os.path.dirname(each) for each in included]
            if isinstance(entry, yaml.MappingNode):
                folders[:0] = self._paths(path, base, entry, "project_directory")
            for each in included:
                self._env_file(os.path.join(folders[0], ".env"))
                self._scan(each, folders[0])

    def _paths(self, path: str, base: str, node: yaml.Node, key: str) -> Iterator[str]:
        """The paths of a string, of a list, or of a mapping's `key`."""
        for each in _texts(node, key):
            written, line = each.value, each.start_mark.line + 1
            if path in self.paths:  # another file's variables may come from elsewhere
                written = re.sub(_SIMPLE_REFERENCE, self._interpolate, written)
            if "$" in written:
                cause = f"spwn-env cannot tell which file {each.value} is."
                raise reading.malformed(path, line, cause, "Write its path.")
            if re.match(_REMOTE, written):
                cause = f"{each.value} is remote, so spwn-env cannot see what it asks for."
                raise reading.malformed(path, line, cause, "Put a copy of it in the repo.")
            yield layers.absolute(written, base)

    def _interpolate(self, match: re.Match[str]) -> str:
        name = match[1] or match[2]
        value = self.project if name == "PWD" else os.environ.get(name)
        if value is None and name in self.defaults:
            value = env_files.read(self.dotenv)[name]
        return (match[4] or "") if value is None or (match[3] and not value) else value

    def _located(self, path: str) -> str:
        """Where a file is, once `copy` has brought it: that would come too late for Compose."""
        repo = self.builder.repo
        if self.copies and not self.builder.preview and layers.located(repo, path) != path:
            from spwn_env.workspaces.copies import copy_from_main

            copy_from_main(repo, self.copies)
        return layers.located(repo, path)

    def _env_file(self, path: str) -> dict[str, str]:
        """Returns the aliases of its names."""
        if self._located(path) != path:
            relative = os.path.relpath(path, self.builder.repo.worktree)
            remedy = f'Add copy = ["{relative}"] to .spwn/env.toml.'
            raise Missing(f"The env file {relative} is only in the main checkout.", remedy)
        if not os.path.exists(path):
            return {}  # Compose knows whether it is required
        index = self.builder.add_env_file(path)
        self.texts[path] = reading.read_text(Path(path))
        found = env_files.read(path)
        self.names.update(name for name, value in found.items() if value is None)
        said = " ".join(filter(None, found.values()))
        self.names.update(filter(None, re.findall(_REFERENCE, said)))
        return {name: env_files.alias(index, name) for name in found}


def _forget_old(cache: Path) -> None:
    """There is an entry for each worktree, and worktrees come and go."""
    for path in cache.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - 7 * 86400:
                path.unlink()


def _documents(path: str, text: str) -> list[yaml.Node]:
    try:
        return list(yaml.compose_all(text, yaml.BaseLoader))
    except RecursionError:
        raise reading.too_deep(path) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise reading.malformed(path, line, f"{error.problem}.") from None
    except yaml.YAMLError as error:
        raise reading.malformed(path, None, str(error).splitlines()[0]) from None


def _entries(path: str, documents: list[yaml.Node]) -> Iterator[tuple[object, yaml.Node]]:
    """Every node, with the key that it is under. Anchors are read once, however often used."""
    level, seen = [(None, node) for node in documents], set()
    for _depth in range(reading.DEEPEST + 1):
        below: list[Any] = []
        for _, node in level:
            if id(node) not in seen and isinstance(node, yaml.CollectionNode):
                is_map = isinstance(node, yaml.MappingNode)
                below += [(e[0].value, e[1]) if is_map else (None, e) for e in node.value]
            seen.add(id(node))
        if not below:
            return
        yield from (level := below)
    raise reading.too_deep(path)


def _members(node: yaml.Node) -> Iterator[tuple[object, yaml.Node]]:
    """A mapping's keys and values, with those that `<<` merges into it."""
    nodes = [node] if isinstance(node, yaml.MappingNode) else []
    for each in nodes:  # which grows
        for key, value in each.value:
            if key.value != "<<":
                yield key.value, value
                continue
            merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
            nodes += [e for e in merged if isinstance(e, yaml.MappingNode) and e not in nodes]


def _texts(node: yaml.Node, key: str) -> Iterator[yaml.Node]:
    """The strings in `node`, following only `key` in a mapping. An anchor may hold itself."""
    left, seen = [node], set()
    while left:
        if id(each := left.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, yaml.SequenceNode):
            left += reversed(each.value)
        elif isinstance(each, yaml.MappingNode):
            left += reversed([value for name, value in _members(each) if name == key])
        elif each.value:
            yield each


def _bare_names(node: yaml.Node) -> Iterator[str]:
    """Variables that are listed with no value, which Compose then takes from the host."""
    if isinstance(node, yaml.MappingNode):
        names = [
            name
            for name, value in _members(node)
            if isinstance(value, yaml.ScalarNode)
            and not value.style  # in quotes, it is text
            and value.value.lower() in ("", "null", "~")
        ]
    else:
        names = [e.value for e in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
    return (str(name) for name in names if str(name).isidentifier())


def _withhold(value: Any, secrets: dict[str, str], keys: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _withhold(each, secrets, (*keys, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_withhold(each, secrets, keys) for each in value]
    if not isinstance(value, str):
        return value
    text = value.replace("$$", "$")
    if variables.is_late(text):  # it would be filled in after it had been judged
        raise UsageError(
            f"{'.'.join(keys)} holds a devcontainer variable, which Compose files cannot use.",
            "Write ${NAME} in its place.",
        )
    is_free = any(key in _FREE_TEXT for key in keys[2:4])
    return _aliased(text, secrets, keys[-1]) if is_free else text


def _aliased(text: str, secrets: dict[str, str], key: str = "") -> str:
    """Of several variables with one value, the one named `key` is meant: the others may change."""
    ranked = sorted(secrets, key=lambda name: env_files.unaliased(name) == key)
    names = {secrets[name]: name for name in ranked}
    any_secret = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.sub(any_secret, lambda match: f"${{localEnv:{names[match[0]]}}}", text)
