import tomllib

import pytest

from spwn_env.cli.setup_detect import proposal
from tests.support.user import write


def proposed(folder, *names):
    for name in names:
        (folder / name).touch()
    lines = proposal(folder)
    return tomllib.loads("\n".join(lines[lines.index("[setup]") :]))["setup"]


@pytest.mark.parametrize(
    ("lockfile", "tool", "outputs"),
    [
        ("package-lock.json", "npm ci", ["node_modules"]),
        ("pnpm-lock.yaml", "pnpm install", ["node_modules"]),
        ("yarn.lock", "yarn install", ["node_modules"]),
        ("uv.lock", "uv sync", [".venv"]),
        ("poetry.lock", "poetry install", [".venv"]),
        ("requirements.txt", "pip install", [".venv"]),
        ("Cargo.lock", "cargo fetch", None),
        ("go.sum", "go mod download", None),
    ],
)
def test_each_lockfile(tmp_path, lockfile, tool, outputs):
    setup = proposed(tmp_path, lockfile)
    assert tool in setup["run"]
    assert (setup["inputs"], setup.get("outputs")) == ([lockfile], outputs)


def test_one_tool_for_each_language(tmp_path):
    assert proposed(
        tmp_path, "package-lock.json", "package.json", "uv.lock", "requirements.txt"
    ) == {
        "run": "npm ci && uv sync --frozen",
        "inputs": ["package-lock.json", "package.json", "uv.lock"],
        "outputs": ["node_modules", ".venv"],
    }


def test_nothing_without_a_lockfile_or_beside_a_setup(tmp_path):
    assert proposal(tmp_path) == []
    (tmp_path / "go.sum").touch()
    (tmp_path / ".spwn").mkdir()
    (tmp_path / ".spwn/env.toml").write_text('[setup]\nrun = "make"\n')
    assert proposal(tmp_path) == []


MEMBERS = {"apps/web/package.json": "{}", "docs/package.json": "{}", "libs/a/pyproject.toml": ""}
LISTED = '["./apps/*/", "docs", "gone", "!apps/old"]'
BERRY = {"yarn.lock": "#\n__metadata:\n", "package.json": f'{{"workspaces": {LISTED}}}'}


@pytest.mark.parametrize(
    "contents",
    [
        {"package-lock.json": "", "package.json": f'{{"workspaces": {LISTED}}}'},
        {"yarn.lock": "", "package.json": f'{{"workspaces": {{"packages": {LISTED}}}}}'},
        {"pnpm-lock.yaml": "", "pnpm-workspace.yaml": f"packages: {LISTED}"},
        BERRY | {".yarnrc.yml": "nodeLinker: node-modules"},
    ],
)
def test_each_package_of_a_workspace_is_covered(tmp_path, contents):
    write(tmp_path, MEMBERS | contents)
    setup = proposed(tmp_path)
    assert setup["inputs"][-2:] == ["apps/*/package.json", "docs/package.json"]
    assert setup["outputs"][:3] == ["node_modules", "apps/*/node_modules", "docs/node_modules"]


def test_yarns_plug_and_play_is_not_cached(tmp_path):
    write(tmp_path, BERRY)
    assert proposed(tmp_path) == {"run": "yarn install --immutable"}


def test_a_uv_workspace(tmp_path):
    write(tmp_path, MEMBERS | {"pyproject.toml": 'tool.uv.workspace.members = ["libs/*"]'})
    setup = proposed(tmp_path, "uv.lock")
    assert setup["run"] == "uv sync --frozen --all-packages"
    assert setup["inputs"] == ["uv.lock", "pyproject.toml", "libs/*/pyproject.toml"]
