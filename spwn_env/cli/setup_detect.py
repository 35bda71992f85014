"""The [setup] block that a repo's lockfiles call for."""

import json
import re
from pathlib import Path
from typing import NamedTuple


class Recipe(NamedTuple):
    lockfile: str
    run: str
    manifests: tuple[str, ...]
    outputs: tuple[str, ...] = ()  # none: the tool keeps what it fetches in the home folder


_NODE = ("package.json", ".npmrc", "pnpm-workspace.yaml", ".yarnrc.yml")
_PIP = "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt"
# Left to itself, pnpm in a session would want a store of its own, in the worktree.
_PNPM = "pnpm config set --global store-dir ~/.pnpm-store && pnpm install --frozen-lockfile"
_POETRY = "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install"
# Of each language, the first that is found.
_LANGUAGES = (
    (
        Recipe("pnpm-lock.yaml", _PNPM, _NODE, ("node_modules",)),
        Recipe("yarn.lock", "yarn install --frozen-lockfile", _NODE, ("node_modules",)),
        Recipe("package-lock.json", "npm ci", _NODE, ("node_modules",)),
    ),
    (
        Recipe("uv.lock", "uv sync --frozen", ("pyproject.toml",), (".venv",)),
        Recipe("poetry.lock", _POETRY, ("pyproject.toml",), (".venv",)),
        Recipe("requirements.txt", _PIP, (), (".venv",)),
    ),
    (Recipe("Cargo.lock", "cargo fetch --locked", ("Cargo.toml",)),),
    (Recipe("go.sum", "go mod download", ("go.mod",)),),
)


def proposal(root: Path) -> list[str]:
    """Lines for the user, who decides; none if there is a setup already, or no lockfile."""
    config = root / ".spwn" / "env.toml"
    if config.is_file() and re.search(rb"^\s*\[?\s*setup\b", config.read_bytes(), re.MULTILINE):
        return []
    found = ([r for r in recipes if (root / r.lockfile).is_file()] for recipes in _LANGUAGES)
    recipes = [candidates[0] for candidates in found if candidates]
    if not recipes:
        return []
    inputs = [
        name for r in recipes for name in (r.lockfile, *r.manifests) if (root / name).exists()
    ]
    outputs = [name for recipe in recipes for name in recipe.outputs]
    return [
        "",
        "To install dependencies once per lockfile, add this to .spwn/env.toml,",
        "with an `image` that has the tools:",
        "",
        "[setup]",
        f"run = {json.dumps(' && '.join(recipe.run for recipe in recipes))}",
        f"inputs = {json.dumps(inputs)}",
        *([f"outputs = {json.dumps(outputs)}"] if outputs else []),
    ]
