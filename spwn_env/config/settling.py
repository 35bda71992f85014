"""Joins what a repo's devcontainer.json and Compose files describe to its other settings."""

import os
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from spwn_env.config import asks, layers
from spwn_env.config.draft import Draft, Template
from spwn_env.config.layers import Layer, Settings
from spwn_env.errors import UsageError
from spwn_env.repo import Repo
from spwn_env.spec import Mount, Spec


def read(
    repo: Repo, settings: Settings, path: str | None, preview: bool, uninitialized: bool
) -> Draft:
    draft = Draft(repo, preview=preview, uninitialized=uninitialized)
    provider, copies = settings.get("provider", "docker"), settings.get("copy", ())
    if path:
        from spwn_env.config import devcontainer

        if provider in ("local", "ssh"):
            devcontainer.read_env_only(draft, path, provider)
        else:
            devcontainer.read(draft, path, copies)
        if draft.build:
            draft.settings["dockerfile"] = draft.build.dockerfile
    layer = settings.layer_of("services.compose")
    if layer and (written := layer.settings["services.compose"]):
        from spwn_env.config import compose

        if draft.services:
            raise UsageError(
                f"{layer.origin} has `services.compose`, but {path} names Compose files too.",
                "Keep one of them.",
            )
        paths = [layers.located(repo, layers.absolute(each, layer.base)) for each in written]
        before = len(draft.asks)
        compose.read(draft, paths, copies)
        if not any(asks.in_repo(repo, each) for each in paths) and layer.is_users:
            del draft.asks[before:]
    return draft


def merge(spec: Spec, draft: Draft, settings: Settings, layer: Layer) -> Spec:
    """`spec` has what `layer`, the draft's settings, shares with env.toml. This adds the rest."""
    env, late_env = split_env(
        {
            name: text
            for name, text in spec.env.items()
            if name not in spec.pass_env or settings.layer_of(f"env.{name}") is not layer
        }
    )
    mounts, mount_asks = settle_mounts(draft, spec.mounts)
    source = settings.layer_of("image", "dockerfile")
    build = draft.build if source is layer else spec.build
    features = draft.features
    if features and isinstance(source, layers.Override):
        draft.ignore("features", f"{source.origin} gives the finished image", warn=True)
        features = None
    services = draft.services
    ports = [each for each in draft.service_ports if services]
    for each in draft.service_ports if not services else ():
        draft.ignore(f"port {each}", "there is no such service", warn=True)
    # A cached setup must give the same files at any path, so it runs at the worktree's own.
    steps = (
        replace(step, cwd=None) if spec.cache and step.cwd == draft.workspace_folder else step
        for step in draft.steps
    )
    build_asks = asks.build(draft.repo, build) if build and source is layer else ()
    return replace(
        spec,
        build=build,
        features=features,
        devcontainer=draft.path,
        ports=tuple(dict.fromkeys([*spec.ports, *draft.ports])),
        mounts=mounts,
        env=env,
        late_env=late_env,
        host_names=tuple(dict.fromkeys(draft.host_names)),
        env_files=tuple(draft.env_files),
        steps=(*steps, *spec.steps),
        services=services and replace(services, ports=tuple(dict.fromkeys(ports))),
        run_args=tuple(dict.fromkeys(draft.run_args)),
        workspace_folder=None
        if draft.workspace_folder == draft.repo.worktree
        else draft.workspace_folder,
        override_command=draft.override_command,
        entrypoint=draft.entrypoint,
        command=draft.command,
        asks=tuple(dict.fromkeys([*spec.asks, *draft.asks, *build_asks, *mount_asks])),
    )


def origins(draft: Draft) -> dict[str, str]:
    described = {
        "features": draft.features,
        "ports": draft.ports,
        "mounts": draft.mounts,
        "run_args": draft.run_args,
        "services.compose": draft.services,
        "workspace_folder": draft.workspace_folder,
        **{step.name: True for step in draft.steps},
    }
    return {key: draft.path for key, value in described.items() if value and draft.path}


def split_env(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The values that are final, and those that are filled in later."""
    late = {name: str(text) for name, text in env.items() if isinstance(text, Template)}
    return {name: text for name, text in env.items() if name not in late}, late


def settle_mounts(draft: Draft, stronger: Iterable[Mount]) -> tuple[tuple[Mount, ...], list[str]]:
    """All mounts, and the asks of the draft's. One in the workspace moves to the worktree."""
    alias, mounts = draft.workspace_folder, {}
    for target, mount in draft.mounts.items():
        if alias and target != alias and asks.within(target, alias):
            target = os.path.join(draft.repo.worktree, os.path.relpath(target, alias))
        mounts[target] = replace(mount, target=target)
    overriding = {mount.target: mount for mount in stronger}
    kept = (mount for target, mount in mounts.items() if target not in overriding)
    lines = [line for mount in kept for line in asks.mount(draft.repo, mount)]
    return tuple((mounts | overriding).values()), lines
