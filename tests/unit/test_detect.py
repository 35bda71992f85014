import json
import os
import subprocess
import tomllib

import pytest

from spwn_env.cli.project import database_advice
from spwn_env.config.detect import choose_version, detect
from tests.support.user import write

GRADLE = "distributionUrl=https\\://services.gradle.org/distributions/gradle-{}-bin.zip\n"
WRAPPER = "gradle/wrapper/gradle-wrapper.properties"
VENV = "uv venv --seed --allow-existing && uv pip install"

# A small project of each kind: its files, its tools, and its setup.
PROJECTS = {
    "npm": ({"package.json": "{}", "package-lock.json": "{}"}, "node@24", "npm ci"),
    "npm, no lockfile": (
        {"package.json": '{"engines": {"node": "20.x"}}'},
        "node@20",
        "npm install --no-package-lock",
    ),
    "pnpm": (
        {
            "package.json": '{"packageManager": "pnpm@10.28.0+sha512.ab"}',
            "pnpm-lock.yaml": "",
            "package-lock.json": "",
            ".nvmrc": "# ours\nlts/jod\n",
        },
        "pnpm@10.28.0 node@22",
        "pnpm install --frozen-lockfile",
    ),
    "old pnpm": (
        {"package.json": "{}", "pnpm-lock.yaml": "lockfileVersion: '6.0'\n", ".nvmrc": "v18.19.0"},
        "pnpm@8 node@18.19.0",
        "pnpm install --frozen-lockfile",
    ),
    "yarn": (
        {"package.json": "{}", "yarn.lock": "", ".nvmrc": "lts/*"},
        "yarn@1 node@24",
        "yarn install --frozen-lockfile",
    ),
    "yarn 4": (
        {"package.json": '{"packageManager": "yarn@4.9.1"}', "yarn.lock": "#\n__metadata:\n"},
        "yarn@4.9.1 node@24",
        "yarn install --immutable",
    ),
    "bun": (
        {
            "package.json": '{"packageManager": "bun@1.2.20"}',
            "bun.lock": "",
            ".tool-versions": "nodejs 24.7.0\nbun 1.2.19 # ours\ndeno 2.4.5\nruby system\n",
        },
        "bun@1.2.19 node@24.7.0 deno@2.4.5",
        "bun install --frozen-lockfile",
    ),
    "uv": (
        {
            "pyproject.toml": "[project]\nrequires-python = '>=3.8'\n[dependency-groups]\ntest=[]",
            "uv.lock": "",
            ".python-version": "3.10\n",
        },
        "python@3.10 uv@latest",
        "uv sync --frozen --all-packages --group=test",
    ),
    "poetry": (
        {"pyproject.toml": "[tool.poetry.dependencies]\npython = '~3.11'", "poetry.lock": ""},
        "python@3.11 poetry@2",
        "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install",
    ),
    "pip": (
        {"requirements.txt": "six", "requirements-dev.txt": "pytest"},
        "python@3.13 uv@latest",
        f"{VENV} -r requirements.txt -r requirements-dev.txt",
    ),
    "a Python package": (
        {
            "setup.py": "setup(python_requires='>=3.7,<3.12', extras_require={'test': []})",
            "tox.ini": "deps = pytest",
        },
        "python@3.11 uv@latest",
        f"{VENV} -e '.[test]' pytest",
    ),
    "go": ({"go.mod": "module m\n\ngo 1.18\n", "go.sum": ""}, "go@1.26", "go mod download"),
    "newer go": ({"go.mod": "go 1.99.2\n"}, "go@1.99", ""),
    "rust": (
        {"Cargo.toml": '[package]\nrust-version = "1.70"', "Cargo.lock": ""},
        "rust@1.96",
        "cargo fetch --locked",
    ),
    "pinned rust": (
        {"Cargo.toml": "", "rust-toolchain.toml": '[toolchain]\nchannel = "1.80.1"\n'},
        "rust@1.80.1",
        "",
    ),
    "ruby": ({"Gemfile": 'ruby "~> 3.2.1"\n', "Gemfile.lock": ""}, "ruby@3.2", "bundle install"),
    "maven": (
        {"pom.xml": "<maven.compiler.source>1.7</maven.compiler.source>"},
        "java@17 maven@3",
        "mvn --batch-mode --quiet dependency:go-offline",
    ),
    "gradle": (
        {"build.gradle": "", "gradlew": "", WRAPPER: GRADLE.format("7.6")},
        "java@17",
        "./gradlew --no-daemon --quiet dependencies",
    ),
    "php": (
        {"composer.json": '{"require": {"php": "^7.4|~8.1.0"}}', "composer.lock": ""},
        "php@8.1 composer@2",
        "composer install --no-interaction",
    ),
    "elixir": (
        {"mix.exs": 'elixir: "~> 1.15",', "mix.lock": ""},
        "erlang@latest elixir@1.19",
        "mix local.hex --force && mix local.rebar --force && mix deps.get",
    ),
    "dotnet": (
        {"A.sln": '"src\\A\\A.csproj"', "src/A/A.csproj": "<TargetFramework>net8.0<"},
        "dotnet@8",
        "dotnet restore ./A.sln",
    ),
    "dotnet, any later SDK": (
        {
            "A.csproj": "<TargetFramework>net9.0<",
            "global.json": '{"sdk": {"version": "8.0.100", "rollForward": "latestMajor"}}',
        },
        "dotnet@9",
        "dotnet restore ./A.csproj",
    ),
    "a broken pyproject.toml, for uv to report": (
        {"pyproject.toml": "[project]\nname = "},
        "python@3.13 uv@latest",
        f"{VENV} -r pyproject.toml",
    ),
    "mise alone": (
        {"mise.toml": '[tools]\nzig = "0.14"\n"npm:x" = {version = "2"}\npython = ["3.12", "3.9"]'},
        "zig@0.14 npm:x@2 python@3.12 python@3.9",
        "",
    ),
    "only a linter's settings": ({"pyproject.toml": "[tool.ruff]"}, "", ""),
}


def found(folder):
    detected = detect(str(folder))
    lines = (step.commands[0][-1] for step in detected.steps.values())
    return " ".join(detected.tools), "; ".join(lines)


@pytest.mark.parametrize("name", PROJECTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_project_however_it_was_saved(tmp_path, name, encoding):
    contents, tools, setup = PROJECTS[name]
    write(tmp_path, contents)
    for path, text in contents.items() if encoding != "utf-8" else ():
        (tmp_path / path).write_text(text, encoding, newline="\r\n")
    assert found(tmp_path) == (tools, setup)


@pytest.mark.parametrize(
    ("tool", "ranges", "version"),
    [
        ("node", ["^20.19.0 || >=22.12.0"], "24"),
        ("node", [">= 18 < 23"], "22"),
        ("node", ["16 - 20"], "20"),
        ("node", ["^18.12"], "18"),
        ("node", ["~22.11.0"], "22.11"),
        ("node", ["22.11.0"], "22.11.0"),
        ("node", [">=18", "<=22"], "22"),
        ("node", ["20", "22"], "20"),
        ("node", [">=99.1"], "99"),
        ("node", ["<18"], "16"),
        ("python", [">=2.7, !=3.13.*"], "3.14"),
        ("python", ["~=3.11.2"], "3.11"),
        ("python", ["==3.8.*"], "3.8"),
        ("python", ["^3.8"], "3.13"),
        ("ruby", ["'>= 2.7', '< 3.4'"], "3.3"),
        ("elixir", ["~> 1.14.0 or ~> 1.15.0"], "1.15"),
    ],
)
def test_a_range_gets_a_current_version_that_satisfies_it(tool, ranges, version):
    assert choose_version(tool, ranges) == version


def test_several_languages_and_a_front_end(tmp_path):
    contents = {
        "go.mod": "go 1.22",
        "go.sum": "",
        "package.json": "{}",
        "web/package.json": '{"engines": {"node": "22"}}',
        "web/pnpm-lock.yaml": "",
        "apps/api/requirements.txt": "",
        "member/package.json": "{}",
        "examples/Gemfile": "",
        "submodule/.git": "",
        "submodule/Cargo.toml": "",
    }
    write(tmp_path, contents)
    detected = detect(str(tmp_path))
    assert list(detected.steps) == [
        *("package.json", "web/pnpm-lock.yaml", "apps/api/requirements.txt", "go.sum")
    ]
    assert (detected.tools["node@22"], detected.tools["go@1.26"]) == ("web/package.json", "go.mod")
    assert {"web/node_modules", "apps/api/.venv"} < set(detected.cache.outputs)
    assert detected.path == ("apps/api/.venv/bin",)


def test_yarns_plug_and_play_is_not_cached(tmp_path):
    write(tmp_path, PROJECTS["yarn 4"][0])
    assert detect(str(tmp_path)).cache is None
    write(tmp_path, {".yarnrc.yml": "nodeLinker: node-modules"})
    assert ".yarnrc.yml" in detect(str(tmp_path)).cache.inputs


@pytest.mark.parametrize(
    "junk", [b"", b"\xff\0\xfe", b"[1]", b"[" * 10**5, b"a." * 10**6, b"9" * 10**4, b"\n " * 10**5]
)
def test_broken_and_huge_files_still_give_the_tools(tmp_path, junk):
    for contents, _, _ in PROJECTS.values():
        write(tmp_path, contents)
        for name in contents:
            (tmp_path / name).write_bytes(junk)
    tools = {name.partition("@")[0] for name in detect(str(tmp_path)).tools}
    assert tools >= {"node", "python", "go", "rust", "ruby", "java", "php", "elixir", "dotnet"}


def test_a_pipe_and_a_link_out_of_the_repo_are_not_read(tmp_path):
    write(tmp_path, {"token": "123456", "repo/package.json": "{}"})
    (tmp_path / "repo/.nvmrc").symlink_to("../token")
    os.mkfifo(tmp_path / "repo/.tool-versions")
    assert found(tmp_path / "repo")[0] == "node@24"


def test_names_that_cannot_be_paths_or_text_are_passed_over(tmp_path):
    write(tmp_path, {"app.sln": '"src/\0.csproj"', "src/a": "", "\n.sln": ""})
    assert found(tmp_path) == ("dotnet@10", "dotnet restore ./app.sln")


def test_the_repos_text_stays_text(tmp_path):
    name = "-it's $(touch x) [a]"
    contents = {
        f"{name}/package.json": json.dumps({"packageManager": "pnpm@$(touch x)"}),
        ".tool-versions": "$(x) 1\n--help 1\nzig `x`\n",
        "bin/pnpm": "#!/bin/sh\npwd",
    }
    write(tmp_path, contents)
    (tmp_path / "bin/pnpm").chmod(0o755)
    tools, setup = found(tmp_path)
    assert tools == "pnpm@10 node@24"
    env = {"PATH": f"{tmp_path}/bin"}
    said = subprocess.check_output(["/bin/sh", "-c", setup], cwd=tmp_path, env=env, text=True)
    assert said == f"{tmp_path / name}\n"


def test_the_databases_of_a_compose_file_are_pointed_out(tmp_path):
    services = """services:
      db: {image: "postgres:${V:-17}", ports: !override [5432]}
      cache: {image: valkey/valkey}
      ui: {image: mongo-express}
      app: {build: .}"""
    write(tmp_path, {"compose.yml": services})
    lines = database_advice(tmp_path)
    assert tomllib.loads("\n".join(lines[2:])) == {
        "services": {"compose": "compose.yml", "only": ["db", "cache"]}
    }
    for broken in ("", "[", "- a", "services: x", "services: {a: b}"):
        write(tmp_path, {"compose.yml": broken})
        assert database_advice(tmp_path) == []


NODE = {"package.json": '{"engines": {"node": "22"}}', "package-lock.json": "{}"}


def test_what_is_detected_is_config_that_needs_no_approval(checkout):
    loaded = checkout.write(NODE).load()
    assert (loaded.spec.tools, loaded.setup, checkout.pending) == (("node@22",), "npm ci", [])
    assert loaded.spec.cache.inputs == ("package-lock.json", "package.json")
    assert loaded.origins["tools"] == f"{checkout.worktree}/package.json"
    assert loaded.origins["setup.run"] == f"{checkout.worktree}/package-lock.json"
    assert loaded.found == ("node@22 (from package.json)", "`npm ci` (from package-lock.json)")


@pytest.mark.parametrize(
    ("contents", "tools", "setup"),
    [
        ({".spwn/env.toml": "tools = []"}, (), ""),
        ({".spwn/env.toml": 'image = "node"'}, (), ""),
        ({".spwn/env/Dockerfile": "FROM node"}, (), ""),
        ({".devcontainer.json": '{"image": "node"}'}, (), ""),
        ({".spwn/env.toml": 'provider = "local"'}, (), ""),
        ({".spwn/env.toml": 'provider = "kubernetes"'}, (), ""),
        ({".spwn/env.toml": 'tools = ["node@20"]'}, ("node@20",), "npm ci"),
        ({".spwn/env.toml": 'setup.run = "make"'}, ("node@22",), "make"),
        ({".spwn/env.toml": 'setup.run = ""'}, ("node@22",), ""),
    ],
)
def test_any_other_config_wins(checkout, contents, tools, setup):
    loaded = checkout.write(NODE | contents).load()
    assert (loaded.spec.tools, loaded.setup) == (tools, setup)
    assert [step.commands[0][-1] for step in loaded.spec.steps] == [setup] * bool(setup)
    assert bool(loaded.spec.cache) == (setup == "npm ci")


def test_a_live_session_keeps_what_was_detected_for_it(checkout):
    of_an_earlier_release = checkout.spec
    assert checkout.write(NODE).load(previous=of_an_earlier_release).spec == of_an_earlier_release
    made = checkout.spec
    assert checkout.write({".nvmrc": "20", "go.mod": ""}).load(previous=made).spec == made


@pytest.mark.parametrize("text", ["tools = []", 'image = "node"', 'provider = "local"'])
def test_detection_starts_when_what_turned_it_off_is_taken_out(checkout, text):
    made = checkout.write(NODE).env_toml(text).spec
    assert checkout.env_toml("").load(previous=made).spec.tools == ("node@22",)
