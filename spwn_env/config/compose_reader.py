"""Having Compose read a project, with no secret in the result.

We first see what Compose would read besides the files. It then runs twice, with no host variable
but those that the files name: with their values, and with a mark in place of each that is to be
withheld. The marks show where those values went.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from spwn_env.config import layers, reading, variables
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.errors import UsageError
from spwn_env.util import files, process

REMOTE = r"\w+://|[\w.-]+@[\w.-]+:|github\.com/"
_PROFILES = "COMPOSE_PROFILES"
_REFERENCE = r"\$\$|\$\{?([A-Za-z_][A-Za-z0-9_]*)"
_INNERMOST_REFERENCE = r"\$(\w+)|\$\{(\w+)(?:(:?)([-+?])([^${}]*))?\}"
# Where a secret may stand. Elsewhere a value decides what is mounted or run, and needs approval.
_FREE_TEXT = ("environment", "command", "entrypoint", "test", "args", "labels", "content")
_SHORTEST_SECRET = 6
_MARK = r"SPWNENVMARK(\d+)X"
_WORKTREE = "\0"  # which JSON never has
_INSTALL = "Install Docker Compose 2.20 or later: https://docs.docker.com/compose/install/"
_MOST_VALUES = 100_000
_MOST_CHARACTERS = 10_000_000

# Compose's parser is a port of libyaml, which takes more than PyYAML's own: tabs, for one.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Missing(UsageError):
    """A file or a program is not there, which is no fault of the Compose file."""


class Choice(NamedTuple):
    """Which of a project's services are wanted."""

    main: str | None = None  # the one that the session stands in for
    only: Sequence[str] | None = None
    profiles: Sequence[str] | None = None  # None: as COMPOSE_PROFILES says


class Reader:
    def __init__(
        self, builder: SpecBuilder, paths: Sequence[str], copies: tuple[str, ...], choice: Choice
    ) -> None:
        self.builder = builder
        self.paths = paths
        self.copies = copies
        self.choice = choice
        self.project = os.path.dirname(paths[0])
        self.dotenv = self._located(os.path.join(self.project, ".env"))
        self.texts: dict[str, str] = {}  # of every file that Compose will read
        self.scanned: set[tuple[str, str]] = set()  # a Compose file, and its paths' base
        self.names: set[str] = set()  # every variable that they name
        self.public: set[str] = set()  # those that are part of a path, a port or a name
        self.aliases: dict[str, dict[str, str]] = {}  # by env file and name
        self.defaults: dict[str, str] = {}  # a name in .env -> its alias
        self.included: dict[str, str] = {}  # the same, of included projects
        self.given: dict[str, None] = {}  # the aliases of what services get by `env_file`
        self.withheld: dict[str, str] = {}  # by a host variable's name, or by alias

    def model(self) -> Any:
        """Return Compose's JSON, with `$$` undone and ${localEnv:…} for each withheld value."""
        if os.path.isfile(self.dotenv):
            self.defaults = self._env_file(self.dotenv)
        for path in self.paths:
            self._scan(path, self.project)
        host = {name: os.environ[name] for name in sorted(self.names) if name in os.environ}
        host.pop("PWD", None)
        self.builder.read_host(host)
        self.withheld = {**variables.file_values(self.builder.env_files), **host}

        asked = (self.paths, self.choice, self.profiles(), self.builder.env_files)
        worktree = self.builder.repo.worktree
        inputs, spelled = json.dumps([asked, self.texts, self.withheld]), json.dumps(worktree)[1:-1]
        # One reading serves the worktrees of a folder, unless a file could lead back into this one.
        is_named = any(os.path.basename(worktree) in text for text in self.texts.values())
        common = inputs if is_named else inputs.replace(spelled, _WORKTREE)
        key = files.digest(os.path.dirname(worktree), common)
        cached = files.cache_dir() / "compose" / f"{key}.json"
        with suppress(OSError, ValueError):
            return json.loads(cached.read_text().replace(_WORKTREE, spelled))
        try:
            model = self._read(host, ["*"], [])
        except Missing:  # perhaps for a service that is not wanted
            main, only, _ = self.choice
            names = [] if only is None else [*filter(None, [main]), *only]
            model = self._read(host, self.profiles(), names)
        if not self.builder.preview:  # starting Compose takes longer than all the rest of an `up`
            _forget_old(files.private_dir(cached.parent))
            files.write_atomically(cached, json.dumps(model).replace(spelled, _WORKTREE))
        return model

    def profiles(self) -> list[str]:
        if self.choice.profiles is not None:
            return list(self.choice.profiles)
        said = self._interpolated(self._value(_PROFILES) or "")
        return [each.strip() for each in said.split(",") if each.strip()]

    def _read(self, host: dict[str, str], profiles: Sequence[str], names: Sequence[str]) -> Any:
        sources = self.included | self.defaults | {name: name for name in host}
        secret = {
            name: source
            for name, source in sources.items()
            if name in self.names - self.public and self._is_secret(source)
        }
        # Compose works out a value that refers to others, and so passes on their marks.
        marked = [name for name in secret if name in host or "$" not in self.withheld[secret[name]]]
        marks = {name: f"SPWNENVMARK{index}X" for index, name in enumerate(marked)}
        with ThreadPoolExecutor() as pool:
            second = marks and pool.submit(self._ask_compose, host | marks, profiles, names)
            traced = real = self._ask_compose(host, profiles, names)
            with suppress(UsageError):
                traced = second.result() if second else real
        origins = [secret[name] for name in marked]
        return self._withhold(real, traced if not marks or traced is not real else None, origins)

    def _is_secret(self, source: str) -> bool:
        """Tell whether to withhold a value. A change of an env file's switch should take effect."""
        value = self.withheld.get(source, "")
        is_setting = variables.is_alias(source) and not variables.names_a_secret(source)
        return len(value) >= (_SHORTEST_SECRET if is_setting else 1)

    def _withhold(
        self, real: Any, traced: Any, origins: list[str], keys: tuple[str, ...] = ()
    ) -> Any:
        """Replace the secrets in `real`. `traced` has mark n where `origins[n]` went."""
        if isinstance(real, dict):
            other = traced if isinstance(traced, dict) else {}
            return {
                k: self._withhold(v, other.get(k), origins, (*keys, k)) for k, v in real.items()
            }
        if isinstance(real, list):
            is_alike = isinstance(traced, list) and len(traced) == len(real)
            pairs = zip(real, traced if is_alike else [None] * len(real), strict=True)
            return [self._withhold(each, other, origins, keys) for each, other in pairs]
        if not isinstance(real, str):
            return real
        text = real.replace("$$", "$")
        if variables.is_late(text):  # it would be filled in after its approval
            raise UsageError(
                f"{'.'.join(keys)} holds a devcontainer variable, which Compose files cannot use.",
                "Write ${NAME} in its place.",
            )
        if not _is_free(keys):
            return text
        given = self._given_as([keys[-1]])
        for source in filter(self._is_secret, reversed(given)):
            if self.withheld[source] == text:
                return _late(source)
        if isinstance(traced, str):
            found = re.sub(_MARK, lambda m: _late(origins[int(m[1])]), traced.replace("$$", "$"))
            if variables.expand_host(found, self.withheld) == text:
                # An env file's line may also refer to the lines above it.
                used = {name for each in given for name in _references(self.withheld.get(each, ""))}
                return self._aliased(found, self._given_as(used))
        return self._aliased(text, origins)  # such as a value that was split into words

    def _given_as(self, names: Iterable[str]) -> list[str]:
        aliases = (each.get(name) for name in names for each in self.aliases.values())
        return [each for each in aliases if each and each in self.given]

    def _aliased(self, text: str, sources: Iterable[str]) -> str:
        values = ((self.withheld.get(each, ""), each) for each in sources)
        names = {value: each for value, each in values if len(value) >= _SHORTEST_SECRET}
        if not names:
            return text
        known = [r"\$\{localEnv:\w+\}", *map(re.escape, sorted(names, key=len, reverse=True))]
        return re.sub(
            "|".join(known), lambda m: _late(names[m[0]]) if m[0] in names else m[0], text
        )

    def _ask_compose(
        self, given: Mapping[str, str], profiles: Sequence[str], names: Sequence[str]
    ) -> Any:
        if not (docker := process.find("docker")):
            raise Missing("`docker` is not on PATH, so Compose files cannot be read.", _INSTALL)
        dotenv = self.dotenv if os.path.isfile(self.dotenv) else os.devnull
        argv = [docker, "compose", "--project-name=spwn-env", f"--env-file={dotenv}"]
        argv += [f"--profile={each}" for each in profiles or [""]]
        argv += [*(f"--file={path}" for path in self.paths), "config", "--format=json", *names]
        kept = {name: os.environ[name] for name in ("HOME", "DOCKER_CONFIG") if name in os.environ}
        env = {**given, **kept, "PWD": self.project}
        answer = process.run(argv, env=env, cwd="/", timeout=60)
        if answer.returncode == 0:
            return json.loads(answer.stdout)
        if process.run([docker, "compose", "version"], timeout=30).returncode:
            raise Missing("`docker compose` is not installed.", _INSTALL)
        said = answer.stderr.decode(errors="replace").splitlines()
        cause = self._aliased(" ".join(e for e in said if "level=warning" not in e), self.withheld)
        error = reading.malformed(self.paths[-1], None, cause[-1000:])
        is_missing = re.search("no such file|env file .* not found", cause)
        raise Missing(error.cause, "Add that file.") if is_missing else error

    def _scan(self, path: str, base: str) -> None:
        if (path, base) in self.scanned:
            return
        self.scanned.add((path, base))
        if not os.path.exists(path):
            raise Missing(f"The Compose file {path} is missing.", "Add it, or correct its path.")
        self.builder.ask_to_read(path)
        self.builder.sources.append(path)
        self.texts[path] = reading.read_text(Path(path))
        documents = _documents(path, self.texts[path])
        for keys, node in (each for top in documents for each in _walk(top)):
            key = keys[-1] if keys else ""
            if isinstance(node, yaml.ScalarNode):
                self.names.update(named := _references(node.value))
                if not (_is_free(keys) or any(each.startswith("x-") for each in keys[:3])):
                    self.public.update(named)
            if key in ("environment", "args"):
                self.names.update(_bare_names(node))
            elif key in ("env_file", "label_file"):
                for each in self._paths(path, base, node, "path"):
                    self.given |= dict.fromkeys(self._env_file(each).values())
            elif key == "extends" and isinstance(node, yaml.MappingNode):
                for each in self._paths(path, base, node, "file"):
                    self._scan(each, os.path.dirname(each))
            if keys == ("include",):  # further down, as under develop.watch, it names no file
                self._include(path, base, node)
            elif keys[2:] == ("profiles",) and self.choice.profiles is None:
                self.names.add(_PROFILES)

    def _include(self, path: str, base: str, node: yaml.Node) -> None:
        for entry in node.value if isinstance(node, yaml.SequenceNode) else ():
            included = list(self._paths(path, base, entry, "path"))
            folders = [os.path.dirname(each) for each in included]
            named: list[str] = []
            if isinstance(entry, yaml.MappingNode):
                folders[:0] = self._paths(path, base, entry, "project_directory")
                named += self._paths(path, base, entry, "env_file")
            for each in included:
                for env_file in named or [os.path.join(folders[0], ".env")]:
                    self.included |= self._env_file(env_file)
                self._scan(each, folders[0])

    def _paths(self, path: str, base: str, node: yaml.Node, key: str) -> Iterator[str]:
        """Yield the paths of a string, of a list, or of a mapping's `key`."""
        for each in _texts(node, key):
            written, line = self._interpolated(each.value), each.start_mark.line + 1
            # Included projects may each have a value of their own.
            unsure = {name for name in _references(each.value) if self._value(name) is None}
            if "$" in written or (path not in self.paths and unsure & self.included.keys()):
                cause = f"spwn-env cannot tell which file {each.value} is."
                raise reading.malformed(path, line, cause, "Write its path.")
            if re.match(REMOTE, written):
                cause = f"{each.value} is remote, so spwn-env cannot see what it asks for."
                raise reading.malformed(path, line, cause, "Put a copy of it in the repo.")
            yield layers.absolute(written, base)

    def _interpolated(self, text: str) -> str:
        def fill(match: re.Match[str]) -> str:
            value = self._value(match[1] or match[2])
            if value and "$" in value and (match[1] or match[2]) in os.environ:
                return match[0]  # it is not to be filled in again
            is_set = bool(value) if match[3] else value is not None
            if match[4] == "+":
                return match[5] if is_set else ""
            return match[5] if match[4] == "-" and not is_set else value or ""

        for _ in range(8):  # defaults nest, and a line of .env may refer to another
            if "$" in text and "$$" not in text and len(text) < 4096:
                text = re.sub(_INNERMOST_REFERENCE, fill, text)
        return text

    def _value(self, name: str) -> str | None:
        value = self.project if name == "PWD" else os.environ.get(name)
        if value is None and name in self.defaults:
            return variables.read_file(self.dotenv)[name]
        return value

    def _located(self, path: str) -> str:
        """Find a file, running `copy` first, which would otherwise come too late for Compose."""
        repo = self.builder.repo
        if not self.builder.preview and layers.located(repo, path) != path:
            from spwn_env.model.copies import copy_from_main

            copy_from_main(repo, self.copies)
        return layers.located(repo, path)

    def _env_file(self, path: str) -> dict[str, str]:
        """Note an env file, and return the aliases of its names."""
        if self._located(path) != path:
            relative = os.path.relpath(path, self.builder.repo.worktree)
            remedy = f'Add copy = ["{relative}"] to .spwn/env.toml.'
            raise Missing(f"The env file {relative} is only in the main checkout.", remedy)
        if not os.path.exists(path):
            return {}  # Compose knows whether it is required
        if path in self.aliases:
            return self.aliases[path]
        index = self.builder.add_env_file(path)
        self.texts[path] = reading.read_text(Path(path))
        found = variables.read_file(path)
        self.names.update(name for name, value in found.items() if value is None)
        self.names.update(_references(" ".join(filter(None, found.values()))))
        self.aliases[path] = {name: variables.alias(index, name) for name in found}
        return self.aliases[path]


def _references(text: str) -> list[str]:
    return list(filter(None, re.findall(_REFERENCE, text)))


def _is_free(keys: Sequence[str]) -> bool:
    return any(key in _FREE_TEXT for key in keys[2:4])


def _late(source: str) -> str:
    return f"${{localEnv:{source}}}"


def _forget_old(cache: Path) -> None:
    """Remove old entries of the cache, which has one for each state of the files."""
    for path in cache.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - 7 * 86400:
                path.unlink()


def _bare_names(node: yaml.Node) -> Iterator[str]:
    """Yield the variables that are listed with no value, which Compose takes from the host."""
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
    return (name for name in names if isinstance(name, str) and name.isidentifier())


def _documents(path: str, text: str) -> list[yaml.Node]:
    """Parse YAML into untyped nodes, of bounded depth and size once aliases are written out."""
    try:
        try:
            return _graph(path, text)
        except yaml.scanner.ScannerError:  # Compose also takes tabs on a line with no value
            return _graph(path, re.sub(r"(?m)^[ \t]+(?=#|$)", lambda m: " " * len(m[0]), text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        if "depth" in (error.problem or ""):  # libyaml reads ahead, and may find it first
            raise reading.too_deep(path, line) from None
        raise reading.malformed(path, line, f"{error.problem}.") from None
    except yaml.YAMLError as error:
        raise reading.malformed(path, None, str(error).splitlines()[0]) from None


def _graph(path: str, text: str) -> list[yaml.Node]:
    """Build the nodes. PyYAML's composer recurses, counts nothing, and refuses a reused anchor."""
    found: list[yaml.Node] = []
    anchors: dict[str, yaml.Node] = {}
    sizes: dict[int, tuple[int, int, int]] = {}  # of a finished node: values, characters, depth
    opened: list[tuple[yaml.Node, int, int]] = []  # with the two counts before it
    values = characters = 0
    event: Any
    for event in yaml.parse(text, _LOADER):
        node: yaml.Node
        mark, anchor = event.start_mark, getattr(event, "anchor", None) or ""
        line = mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            is_map = isinstance(event, yaml.MappingStartEvent)
            node = (yaml.MappingNode if is_map else yaml.SequenceNode)("", [], mark)
            opened.append((node, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            node, values_before, characters_before = opened.pop()
            depth = 1 + max((sizes[id(each)][2] for each in node.value), default=0)
            sizes[id(node)] = values - values_before, characters - characters_before, depth
            if isinstance(node, yaml.MappingNode):
                node.value = list(zip(node.value[::2], node.value[1::2], strict=True))
        elif isinstance(event, yaml.ScalarEvent):
            node = yaml.ScalarNode("", event.value, mark, style=event.style)
            sizes[id(node)] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if id(anchors.get(anchor)) not in sizes:
                cause = f"*{anchor} names no anchor that ends before it."
                raise reading.malformed(path, line, cause)
            node = anchors[anchor]
        else:
            continue
        more_values, more_characters, depth = sizes.get(id(node), (0, 0, 0))
        if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            values, characters = values + more_values, characters + more_characters
        if len(opened) + depth > reading.DEEPEST:
            raise reading.too_deep(path, line)
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            cause = f"with its aliases written out, it has over {_MOST_VALUES:,} values or 10 MB."
            raise reading.malformed(path, line, cause, "Use fewer aliases within aliases.")
        if anchor:
            anchors[anchor] = node
        if id(node) in sizes:
            (opened[-1][0].value if opened else found).append(node)
    return found


def _walk(
    node: yaml.Node, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], yaml.Node]]:
    """Yield every node, with the keys that lead to it. A list's entries have the key ""."""
    yield keys, node
    entries = [("", each) for each in node.value] if isinstance(node, yaml.SequenceNode) else []
    for key, value in (*entries, *_members(node)):
        yield from _walk(value, (*keys, key))


def _members(node: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """Yield a mapping's keys and values, with those that `<<` merges into it."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.value == "<<":
            for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                yield from _members(each)
        else:
            yield key.value if isinstance(key, yaml.ScalarNode) else "", value


def _texts(node: yaml.Node, key: str) -> Iterator[yaml.Node]:
    """Yield the strings in `node`, following only `key` in a mapping."""
    if isinstance(node, yaml.SequenceNode):
        for each in node.value:
            yield from _texts(each, key)
    elif isinstance(node, yaml.MappingNode):
        for each in (value for name, value in _members(node) if name == key):
            yield from _texts(each, key)
    elif node.value:
        yield node
