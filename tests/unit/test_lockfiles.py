import tomllib

import pytest

from spwn_env.cli.setup_detect import proposal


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
