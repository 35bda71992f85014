"""Where settings come from, and which of them wins."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from spwn_env.config import env_toml
from spwn_env.config.values import Invalid
from spwn_env.errors import UsageError
from spwn_env.model.repo import Repo
from spwn_env.util import files, process


class Layer:
    """Settings from the user's own hand, which need no approval."""

    def __init__(self, origin: str, settings: dict[str, Any], base: str) -> None:
        self.origin = origin
        self.settings = settings
        self.base = base  # what its relative paths start from

    @cached_property
    def is_users(self) -> bool:
        return True


class Override(Layer):
    """A flag or a variable."""


class RepoLayer(Layer):
    @cached_property
    def is_users(self) -> bool:
        return False


class LocalLayer(Layer):
    """env.local.toml, which is the user's own unless it came with the repo."""

    @cached_property
    def is_users(self) -> bool:
        folder = Path(self.origin).parent
        if folder.is_symlink() or (folder / ".git").exists():
            return False
        git = process.require("git", "Install git.")
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        argv = [git, "-c", "core.fsmonitor=", "ls-files", "--", ":(icase).spwn/env.local.toml"]
        tracked = process.run(argv, cwd=folder.parent, env=env, timeout=10)
        return tracked.returncode == 0 and not tracked.stdout


class Settings:
    """Layers, strongest first. A table merges key by key; any other value is taken whole."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = list(layers)

    def layer_of(self, *keys: str) -> Layer | None:
        return next((each for each in self.layers if any(k in each.settings for k in keys)), None)

    def get(self, key: str, default: Any = None) -> Any:
        layer = self.layer_of(key)
        return layer.settings[key] if layer else default

    def table(self, name: str) -> dict[str, Any]:
        prefix = f"{name}."
        keys = (key for key in self.origins() if key.startswith(prefix))
        return {key.removeprefix(prefix): self.get(key) for key in keys}

    def path(self, key: str) -> str | None:
        layer = self.layer_of(key)
        return absolute(layer.settings[key], layer.base) if layer else None

    def origins(self) -> dict[str, str]:
        return {key: layer.origin for layer in reversed(self.layers) for key in layer.settings}

    def from_repo(self, *keys: str) -> bool:
        layer = self.layer_of(*keys)
        return layer is not None and not layer.is_users


def absolute(path: str, base: str | Path) -> str:
    return os.path.normpath(os.path.join(base, os.path.expanduser(path)))


def chosen(repo: Repo, provider: str | None, image: str | None) -> list[Layer]:
    """The layers above what a repo's Dockerfile or devcontainer.json says."""
    overrides = (
        ("--provider", "provider", provider),
        ("--image", "image", image),
        ("SPWN_ENV_PROVIDER", "provider", os.environ.get("SPWN_ENV_PROVIDER")),
        ("SPWN_ENV_IMAGE", "image", os.environ.get("SPWN_ENV_IMAGE")),
    )
    layers: list[Layer] = []
    for origin, key, value in overrides:
        try:
            if value and value.strip():
                layers.append(Override(origin, {key: env_toml.KEYS[key](value)}, repo.worktree))
        except Invalid as error:
            raise UsageError(f"{origin} {error}.", "Correct it, then try again.") from None
    if os.path.lexists(local := Path(repo.main, ".spwn/env.local.toml")):
        layers.append(LocalLayer(str(local), env_toml.read(local), repo.worktree))
    if shared := in_checkouts(repo, ".spwn/env.toml"):
        layers.append(RepoLayer(str(shared), env_toml.read(shared), repo.worktree))
    return layers


def users_defaults() -> list[Layer]:
    path = files.xdg_dir("XDG_CONFIG_HOME", ".config") / "config.toml"
    return [Layer(str(path), env_toml.read(path), str(path.parent))] if path.exists() else []


def in_checkouts(repo: Repo, relative: str) -> Path | None:
    """A file of the worktree, else of the main checkout, where it may not be committed yet."""
    candidates = (Path(root, relative) for root in (repo.worktree, repo.main))
    return next(filter(os.path.lexists, candidates), None)


def devcontainers(repo: Repo) -> list[str]:
    """The repo's devcontainer.json files, in the order of the specification."""
    for root in map(Path, (repo.worktree, repo.main)):
        folder = root / ".devcontainer"
        nested = (
            [each / "devcontainer.json" for each in folder.iterdir()] if folder.is_dir() else []
        )
        candidates = (folder / "devcontainer.json", root / ".devcontainer.json", *sorted(nested))
        if found := [str(path) for path in candidates if os.path.exists(path)]:
            return found
    return []


def located(repo: Repo, path: str) -> str:
    """`path`, or the main checkout's file when it is one that the worktree lacks."""
    if not Path(path).is_relative_to(repo.worktree):
        return path
    return str(in_checkouts(repo, os.path.relpath(path, repo.worktree)) or path)
