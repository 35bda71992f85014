"""Finds a repo's tools and setup in its manifests and lockfiles. It only reads files, and takes
nothing from them but versions and names. A broken file reads as empty: its tool will report it."""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from shlex import join, quote
from typing import Any, NamedTuple

from spwn_env.config import reading
from spwn_env.model.spec import Cache, Detected, Step

_MOST_ENTRIES, _MOST_FOLDERS, _MOST_PROJECTS = 5000, 100, 8
_GROUPING_FOLDERS = ("apps", "packages", "services", "src")
_SIDE_FOLDERS = (
    r"(?i)[._].*|(doc|example|sample|demo|test|fixture|template|script|tool|dep)s?|.*[_-]tests?"
    r"|testdata|fuzz|e2e|bench.*|website|third.?party|vendor|external|android|ios"
    r"|node_modules|build|dist|target|venv|env|tmp"
)
_TEST_GROUPS = ("dev", "test", "tests", "testing")
_NODE_RELEASES = {"gallium": "16", "hydrogen": "18", "iron": "20", "jod": "22", "krypton": "24"}
_ALIASES = {"nodejs": "node", "golang": "go", "dotnet-core": "dotnet"}
_MISE_FILES = ("mise.toml", ".mise.toml", ".config/mise.toml", ".config/mise/config.toml")
_FIRST_WORD = r"(?m)^[ \t]*(?:v|ruby-)?(\w[\w.-]*)"
# Files that name one version: the tool, the file, and where in it.
_PINS = (
    ("node", ".nvmrc", r"(?m)^[ \t]*(?:v|lts/)?(\d[\d.]*\b|" + "|".join(_NODE_RELEASES) + ")"),
    ("node", ".node-version", r"(?m)^[ \t]*v?(\d[\d.]*)"),
    ("bun", ".bun-version", _FIRST_WORD),
    ("python", ".python-version", r"(?m)^[ \t]*(?:cpython-)?((?:pypy)?\d[\w.-]*)"),
    ("go", ".go-version", _FIRST_WORD),
    ("go", "go.mod", r"(?m)^toolchain go(\d[\w.]*)"),
    ("rust", "rust-toolchain.toml", r"""(?m)^[ \t]*channel\s*=\s*["']([\w.-]+)"""),
    ("rust", "rust-toolchain", r"""(?m)^[ \t]*(?:channel\s*=\s*["'])?(\w[\w.-]*)["']?[ \t]*$"""),
    ("ruby", ".ruby-version", _FIRST_WORD),
    ("java", ".java-version", r"(?m)^[ \t]*(?:[a-z]+(?:64)?-)?(?:1\.)?(\d+)"),
    ("java", ".sdkmanrc", r"(?m)^java=(\d+)"),
    ("php", ".php-version", _FIRST_WORD),
    ("elixir", ".exenv-version", _FIRST_WORD),
)
# The release series that a range may get, best first. Each stands for its newest release.
_CURRENT = {
    "node": ("24", "22", "26", "20", "18", "16"),
    "pnpm": ("10",),
    "yarn": ("1",),
    "bun": ("1",),
    "python": ("3.13", "3.14", "3.12", "3.11", "3.10", "3.9", "3.8"),
    "poetry": ("2",),
    "go": ("1.26",),
    "rust": ("1.96",),
    "ruby": ("3.4", "4.0", "3.3", "3.2"),
    "java": ("21", "25", "17", "11", "8"),
    "maven": ("3",),
    "gradle": ("9",),
    "php": ("8.4", "8.5", "8.3", "8.2", "8.1", "7.4"),
    "composer": ("2",),
    "elixir": ("1.19",),
    "dotnet": ("10",),
}
_CLAUSE = r"(~>|~=|[<>!=]=|[<>=^~])?=?\s*v?(\d{1,6}(?:\.\d{1,6}){0,2})[\w.*+-]*"

Version = tuple[int, ...]


class _Folder:
    def __init__(self, root: str, name: str) -> None:
        self.root, self.name = root, name
        self.entries: dict[str, os.DirEntry[str]] = {}
        with suppress(OSError), os.scandir(os.path.join(root, name)) as entries:
            first = islice(entries, _MOST_ENTRIES)
            self.entries = {each.name: each for each in first if each.name.isprintable()}

    def path(self, name: str) -> str:
        return os.path.join(self.name, name)

    def present(self, *names: str) -> list[str]:
        """Keep the names that exist. One that starts with `*` stands for all with that ending."""
        endings = tuple(name[1:] for name in names if name.startswith("*"))
        matched = sorted(name for name in self.entries if name.endswith(endings))
        known = (name for name in names if name.partition("/")[0] in self.entries)
        return [name for name in (*known, *matched) if self._real(name)]

    def text(self, name: str) -> str:
        """Read the start of a file."""
        if self.present(name) and os.path.isfile(path := self._real(name)):
            with suppress(OSError), open(path, "rb") as file:
                return reading.decoded(file.read(reading.LARGEST), errors="replace")
        return ""

    def search(self, name: str, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.text(name))) else ""

    def document(self, name: str) -> Any:
        text = self.text(name)
        with suppress(ValueError, RecursionError):
            if name.endswith(".json"):
                return json.loads(text)
            return {} if reading.deep_key(text) else tomllib.loads(text)
        return {}

    def subfolders(self) -> Iterator["_Folder"]:
        for name, entry in sorted(self.entries.items()):
            if entry.is_dir(follow_symlinks=False) and not re.fullmatch(_SIDE_FOLDERS, name):
                folder = _Folder(self.root, self.path(name))
                if ".git" not in folder.entries:
                    yield folder

    def _real(self, name: str) -> str:
        """Resolve a name. A link out of the repo is not followed: it may lead to a secret."""
        path = os.path.join(self.root, self.name, name)
        real = os.path.realpath(path) if os.path.exists(path) else ""  # which raises for a NUL
        return real if real.startswith(f"{self.root}/") else ""


class _Need(NamedTuple):
    tool: str
    file: str
    range: object = ""  # as the manifest has it, so it may be no text


class _Project(NamedTuple):
    needs: list[_Need]
    run: str = ""
    inputs: tuple[str, ...] = ()  # besides its manifests and lockfiles
    outputs: tuple[str, ...] = ()  # none: the tool keeps what it fetches in the home folder
    is_cacheable: bool = True


def _node(folder: _Folder, manifest: str, lock: str) -> _Project:
    package = folder.document(manifest)
    named, _, version = str(_at(package, "packageManager")).partition("+")[0].partition("@")
    manager = next((name for name, locks in _NODE_LOCKS.items() if lock in locks), "npm")
    manager = named if named in _NODE_LOCKS else manager
    lock = next(iter(folder.present(*_NODE_LOCKS[manager])), "")
    needs = [_Need(manager, manifest, version if named == manager else "")] * (manager != "npm")
    for tool in dict.fromkeys(["node", manager if needs else "node"]):
        needs += [_Need(tool, manifest, _at(package, key, tool)) for key in ("volta", "engines")]
    if manager == "pnpm" and (written_by := folder.search(lock, r"\AlockfileVersion: '?([56])")):
        needs.append(_Need("pnpm", lock, {"5": "7", "6": "8"}[written_by]))
    run, is_cacheable = _NODE_INSTALLS[manager][bool(lock)], True
    if manager == "yarn" and (version[:1] > "1" or "\n__metadata:" in folder.text(lock)):
        needs.append(_Need("yarn", lock or manifest, ">=2 <=4"))
        run = "yarn install" + " --immutable" * bool(lock)
        # Without node_modules, Yarn 2 and later write paths that hold in one worktree alone.
        is_cacheable = bool(folder.search(".yarnrc.yml", r"nodeLinker:\W*(node-modules|pnpm)"))
    has_members = _at(package, "workspaces") or folder.present("pnpm-workspace.yaml")
    settings = folder.present(
        *(".npmrc", "patches", "pnpm-workspace.yaml", ".pnpmfile.cjs", "bunfig.toml"),
        *(".yarnrc", ".yarnrc.yml", ".yarn/patches"),
    )
    inputs = (*settings, *(["**/package.json"] if has_members and not lock else []))
    outputs = ("node_modules", *(["**/node_modules"] if has_members else []))
    return _Project(needs, run, inputs, outputs, is_cacheable)


_NODE_LOCKS = {
    "pnpm": ("pnpm-lock.yaml",),
    "bun": ("bun.lock", "bun.lockb"),
    "yarn": ("yarn.lock",),
    "npm": ("package-lock.json", "npm-shrinkwrap.json"),
}
# Without a lockfile, and with one. None is written: the next turn would commit it.
_NODE_INSTALLS = {
    "pnpm": ("pnpm install --no-lockfile", "pnpm install --frozen-lockfile"),
    "bun": ("bun install --no-save", "bun install --frozen-lockfile"),
    "yarn": ("yarn install --no-lockfile", "yarn install --frozen-lockfile"),
    "npm": ("npm install --no-package-lock", "npm ci"),
}


def _python(folder: _Folder, manifest: str, lock: str) -> _Project:
    project, setup = folder.document("pyproject.toml"), folder.present("setup.py", "setup.cfg")
    poetry = _at(project, "tool", "poetry")
    listed = folder.present(*_REQUIREMENTS)
    is_package = "setup.py" in setup or _at(project, "build-system")
    has_project = _at(project, "project") or folder.search(manifest, r"(?m)^(\[project\])")
    if not (lock or listed or is_package or has_project or poetry):
        return _Project([])  # only a linter's settings
    needs = [
        _Need("python", manifest, _at(project, "project", "requires-python")),
        _Need("python", manifest, _at(poetry, "dependencies", "python")),
        *(_Need("python", name, folder.search(name, _PYTHON_REQUIRES)) for name in setup),
    ]
    extras, groups = (
        [name for name in _TEST_GROUPS if _at(project, *keys, name) is not None]
        for keys in (("project", "optional-dependencies"), ("dependency-groups",))
    )
    extra_flags = [f"--extra={name}" for name in extras]
    group_flags = [f"--group={name}" for name in groups]
    if lock == "uv.lock":
        run = join(["uv", "sync", "--frozen", "--all-packages", *extra_flags, *group_flags])
    elif lock == "poetry.lock" or poetry:
        needs.append(_Need("poetry", lock or manifest))
        run = "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install" + " --all-extras" * bool(extras)
    else:
        words = [*(word for name in listed for word in ("-r", name)), *group_flags]
        if is_package:
            extras += [n for n in _TEST_GROUPS if folder.search("setup.py", rf"""(["']{n}["']):""")]
            words += ["-e", f".[{','.join(extras)}]" if extras else "."]
        elif has_project:
            words += ["-r", "pyproject.toml", *extra_flags]
        # A project that tests with tox often names pytest nowhere else.
        mentions = (folder.text(name) for name in ("pyproject.toml", "tox.ini", "setup.cfg"))
        if folder.present("tests", "test", "conftest.py") or any("pytest" in m for m in mentions):
            words.append("pytest")
        run = f"uv venv --seed --allow-existing && uv pip install {join(words)}"
    needs += [_Need("uv", lock or manifest)] * run.startswith("uv")
    inputs = folder.present("uv.toml", "poetry.toml", "setup.cfg", "tox.ini", "requirements")
    return _Project(needs, run, (*inputs, "*requirements*.txt"), (".venv", "**/*.egg-info"))


_PYTHON_REQUIRES = r"""python_requires\s*=\s*["']?([^"'\n]+)"""
_REQUIREMENTS = (
    *("requirements.txt", "tests/requirements.txt"),
    *(
        form.format(name)
        for form in ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt")
        for name in _TEST_GROUPS
    ),
    *(f"requirements/{name}.txt" for name in _TEST_GROUPS),
)


def _go(folder: _Folder, manifest: str, lock: str) -> _Project:
    least = folder.search(manifest, r"(?m)^go\s+(\d[\d.]*)")
    return _Project([_Need("go", manifest, f">={least}")], lock and "go mod download")


def _rust(folder: _Folder, manifest: str, lock: str) -> _Project:
    least = folder.search(manifest, r"""(?m)^[ \t]*rust-version\s*=\s*["']([\d.]+)""")
    return _Project([_Need("rust", manifest, f">={least}")], lock and "cargo fetch --locked")


def _ruby(folder: _Folder, manifest: str, lock: str) -> _Project:
    gems = folder.present("*.gemspec")[:_MOST_PROJECTS]
    needs = [
        _Need("ruby", manifest, folder.search(manifest, r"""(?m)^ruby[ (]+(["'][^\n#:]*)""")),
        *(_Need("ruby", n, folder.search(n, r"required_ruby_version\s*=([^\n#]*)")) for n in gems),
    ]
    return _Project(needs, "bundle install", tuple(gems))


def _maven(folder: _Folder, manifest: str, lock: str) -> _Project:
    pattern = r"<(?:maven\.compiler\.)?(?:release|source|java\.version)>(?:1\.)?(\d{1,2})<"
    level = int(folder.search(manifest, pattern) or 8)
    # Each JDK compiles for older ones, but only so far back.
    java = {5: "8", 6: "11", 7: "17"}.get(level, f">={level}")
    program = "./mvnw" if folder.present("mvnw") else "mvn"
    needs = [_Need("java", manifest, java), _Need("maven", manifest)]
    run = f"{program} --batch-mode --quiet dependency:go-offline"
    return _Project(needs, run, ("*/pom.xml", *folder.present(".mvn")))


def _gradle(folder: _Folder, manifest: str, lock: str) -> _Project:
    if folder.present("pom.xml"):
        return _Project([])  # one build of the two is enough
    wrapper = "gradle/wrapper/gradle-wrapper.properties"
    asked = folder.search(manifest, r"(?:JavaLanguageVersion\.of|jvmToolchain)\((\d+)\)")
    needs = [_Need("java", manifest, asked)]
    if found := re.search(r"gradle-(\d{1,3})\.(\d{1,3})", folder.text(wrapper)):
        version = int(found[1]), int(found[2])  # an old Gradle does not run on a new JDK
        newest = "8" if version < (5, 0) else "11" if version < (7, 3) else "17"
        needs.append(_Need("java", wrapper, f"<={newest}" if version < (8, 5) else ""))
    has_wrapper = bool(folder.present("gradlew"))
    needs += [_Need("gradle", manifest)] * (not has_wrapper)
    run = f"{'./gradlew' if has_wrapper else 'gradle'} --no-daemon --quiet dependencies"
    return _Project(needs, run, tuple(folder.present("gradle")), (".gradle",))


def _php(folder: _Folder, manifest: str, lock: str) -> _Project:
    wanted = _at(folder.document(manifest), "require", "php")
    needs = [_Need("php", manifest, str(wanted).replace("~", "~>")), _Need("composer", manifest)]
    return _Project(needs, "composer install --no-interaction", (), ("vendor",))


def _elixir(folder: _Folder, manifest: str, lock: str) -> _Project:
    wanted = folder.search(manifest, r'(?:\belixir:|@elixir_requirement)\s*"([^"]+)"')
    needs = [_Need("erlang", manifest), _Need("elixir", manifest, wanted)]
    run = "mix local.hex --force && mix local.rebar --force && mix deps.get"
    return _Project(needs, run, (), ("deps",))


def _dotnet(folder: _Folder, manifest: str, lock: str) -> _Project:
    listed = re.findall(r'"([^"\n]+\.[cf]sproj)"', folder.text(manifest).replace("\\", "/"))
    projects = folder.present("Directory.Build.props", manifest, *listed[:20])
    # Tests need the very runtime that they target, which comes with that SDK.
    targets = {
        int(number): name
        for name in projects
        for number in re.findall(r"[>;]net(\d{1,2})\.0", folder.text(name))
    }
    sdk = folder.search("global.json", r'"version"\s*:\s*"(\d+\.\d+\.\d+)')
    rolls = folder.search("global.json", r'(?i)"rollForward"\s*:\s*"\w*(feature|minor|major)')
    sign = ">=" if rolls.lower() == "major" else "^" * bool(rolls)
    needs = [
        _Need("dotnet", "global.json" if sdk else manifest, sign + sdk),
        *(_Need("dotnet", targets[each], str(each)) for each in sorted(targets, reverse=True)),
    ]
    inputs = (*projects, *folder.present("Directory.Packages.props"))
    return _Project(needs, f"dotnet restore {quote(f'./{manifest}')}", inputs)


# A reader, which gets the first manifest and lockfile found; the manifests; and the lockfiles.
_ECOSYSTEMS = (
    (_node, ("package.json",), sum(_NODE_LOCKS.values(), ())),
    (_python, ("pyproject.toml", "setup.py", *_REQUIREMENTS), ("uv.lock", "poetry.lock")),
    (_go, ("go.mod",), ("go.sum",)),
    (_rust, ("Cargo.toml",), ("Cargo.lock",)),
    (_ruby, ("Gemfile",), ("Gemfile.lock",)),
    (_maven, ("pom.xml",), ()),
    (_gradle, ("build.gradle.kts", "build.gradle", "settings.gradle.kts", "settings.gradle"), ()),
    (_php, ("composer.json",), ("composer.lock",)),
    (_elixir, ("mix.exs",), ("mix.lock",)),
    (_dotnet, ("*.sln", "*.slnx", "*.csproj", "*.fsproj"), ()),
)


def detect(worktree: str) -> Detected:
    root = _Folder(os.path.realpath(worktree), "")
    pins, needs = _mise_tools(root), list[tuple[str, str, str]]()
    steps: dict[str, Step] = {}
    inputs: list[str] = []
    outputs: list[str] = []
    for folder, sources, project in _projects(root):
        needs += [(n.tool, folder.path(n.file), _text(n.range)) for n in project.needs]
        pins = _pins(folder) | _mise_tools(folder) | _pins(root) | pins
        if project.run:
            source = folder.path(sources[0])
            line = (
                f"cd {quote(f'./{folder.name}')} && {project.run}" if folder.name else project.run
            )
            phase: Any = "update_content" if project.is_cacheable else "post_create"
            command = ("/bin/sh", "-c", line)
            steps[source] = Step(phase, f"the setup for {source}", (command,), is_guessed=True)
        if project.run and project.is_cacheable:
            inputs += map(folder.path, (*sources, *project.inputs))
            outputs += map(folder.path, project.outputs)
    pins = _pins(root) | pins
    tools: dict[str, str] = {}
    for tool in dict.fromkeys([*(need[0] for need in needs), *pins]):
        own = [(file, text) for name, file, text in needs if name == tool]
        stated = [(file, text) for file, text in own if re.search(r"\d", text)]
        tools |= pins.get(tool) or {
            f"{tool}@{choose_version(tool, [text for _, text in stated])}": (stated or own)[0][0]
        }
    cache = Cache(tuple(dict.fromkeys(inputs)), tuple(outputs)) if inputs else None
    venvs = (f"{name}/bin" for name in outputs if name.endswith(".venv") and ":" not in name)
    return Detected(tools, steps, cache, tuple(venvs))


def _projects(root: _Folder) -> Iterator[tuple[_Folder, list[str], _Project]]:
    """Yield each project, with its lockfiles and manifests. One in a subfolder counts if it has a
    lockfile, or if the root has none of its kind: else it is taken for part of a workspace."""
    near = list(islice(root.subfolders(), _MOST_FOLDERS))
    deeper = (each for up in near if up.name in _GROUPING_FOLDERS for each in up.subfolders())
    folders = [root, *near, *islice(deeper, _MOST_FOLDERS)]
    for read, manifests, lockfiles in _ECOSYSTEMS:
        found: list[_Folder] = []
        for folder in folders:
            named, locks = folder.present(*manifests), folder.present(*lockfiles)
            if named and (locks or root not in found) and len(found) < _MOST_PROJECTS:
                project = read(folder, named[0], locks[0] if locks else "")
                if project.needs:
                    found.append(folder)
                    yield folder, [*locks, *named], project


def _pins(folder: _Folder) -> dict[str, dict[str, str]]:
    """Read the version files. Return, by tool, its entry in `tools` and the file."""
    found = ((tool, name, folder.search(name, pattern)) for tool, name, pattern in reversed(_PINS))
    return {
        tool: {f"{tool}@{_NODE_RELEASES.get(version, version)}": folder.path(name)}
        for tool, name, version in found
        if 0 < len(version) < 60
    }


def _mise_tools(folder: _Folder) -> dict[str, dict[str, str]]:
    """Read mise's own files, as `_pins` reads the others."""
    lines = (line.partition("#")[0].split() for line in folder.text(".tool-versions").split("\n"))
    tables: dict[str, Any] = {".tool-versions": {words[0]: words[1:] for words in lines if words}}
    tables |= {name: _at(folder.document(name), "tools") for name in reversed(_MISE_FILES)}
    tools = {}
    for file, table in tables.items():
        for name, listed in islice(table.items(), 100) if isinstance(table, dict) else ():
            tool: str = _ALIASES.get(name) or name
            wanted = listed if isinstance(listed, list) else [listed]
            entries = (f"{tool}@{_text(_at(each, 'version') or each)}" for each in wanted[:10])
            usable = filter(
                re.compile(r"\w[\w:/@.-]{0,99}@(?!system)\w[\w.+-]*").fullmatch, entries
            )
            if found := dict.fromkeys(usable, folder.path(file)):
                tools[tool] = found
    return tools


def _at(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _text(value: object) -> str:
    return value[:200] if isinstance(value, str) else ""


def choose_version(tool: str, ranges: Sequence[str]) -> str:
    """Return a current series that satisfies all `ranges`, or else a version that they name.
    Where they contradict each other, the earlier ones win."""
    current = _CURRENT.get(tool, ())
    named = [_parsed(number) for text in ranges for _, number in re.findall(_CLAUSE, text)]
    shortest = len(_parsed(current[0])) if current else 1
    candidates = [
        *map(_parsed, current),
        *(each[:size] for size in range(shortest, 4) for each in sorted(named, reverse=True)),
    ]
    for text in ranges:
        candidates = [each for each in candidates if _satisfies(each, text)] or candidates
    return ".".join(map(str, candidates[0])) if candidates else "latest"


def _satisfies(series: Version, text: str) -> bool:
    """Read a range as npm, pip, Poetry, Bundler, Composer or Mix writes it."""
    options = re.split(r"\|+| or ", re.sub(r"([\w.*]+) - ", r">=\1 <=", text))
    return any(
        all(_holds(series, sign, _parsed(number)) for sign, number in re.findall(_CLAUSE, option))
        for option in options
    )


def _holds(series: Version, sign: str, bound: Version) -> bool:
    newest = (*series, math.inf)
    leading = newest[: len(bound)]
    # For these signs, how many of the bound's numbers must stay as they are.
    fixed = {"^": 1, "~": 2, "~>": len(bound) - 1, "~=": len(bound) - 1}
    if sign in fixed:
        kept = bound[: fixed[sign] or 1]
        return leading >= bound and newest[: len(kept)] == kept
    return {
        ">=": leading >= bound,
        ">": leading > bound,
        "<=": leading <= bound,
        "<": leading < bound,
        "!=": leading != bound,
    }.get(sign, leading == bound)


def _parsed(number: str) -> Version:
    return tuple(map(int, number.split(".")))
