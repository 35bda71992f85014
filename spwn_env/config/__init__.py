"""Every source of config, resolved into one Spec."""

import os

from msgspec.structs import replace

from spwn_env.config import env_toml, layers, permissions
from spwn_env.config.approval import mount_source
from spwn_env.config.env_toml import IMAGE_SOURCES
from spwn_env.config.layers import Layer, Settings
from spwn_env.errors import UsageError
from spwn_env.model import spec as model
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.spec import Build, Cache, Detected, Frozen, Mount, Spec, Step, WorkspaceKind
from spwn_env.providers import support

# The keys whose value goes, as it was read, into the Spec's field of the same name.
_SPEC_FIELDS = (
    *("provider", "platform", "user", "shell", "agent_bin"),
    *("ports", "fork", "git", "idle_timeout", "pass_env", "tools", "packages", "sudo"),
)


class Config(Frozen, frozen=True):
    spec: Spec
    origins: dict[str, str]  # a dotted key -> the flag, variable or file that set it
    ignored: tuple[str, ...] = ()  # what the repo's files say that has no effect
    warnings: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # with a devcontainer or Compose, the files that were read
    first_asks: tuple[str, ...] = ()  # those of the Spec's that the initializeCommand needs
    is_whole: bool = True  # False: the rest cannot be read until the initializeCommand has run
    setup: str = ""  # `setup.run`, or the detected steps as one line
    found: tuple[str, ...] = ()  # what was detected and is used, a line for each file


def load(
    repo: Repo,
    *,
    provider: str | None = None,
    image: str | None = None,
    default_workspace: WorkspaceKind = "sync",
    preview: bool = False,
    uninitialized: bool = False,
    previous: Spec | None = None,
) -> Config:
    """Resolve the config. A `preview` changes no file, and only warns of one that `up` would miss.

    While `uninitialized`, a fault is let pass if an initializeCommand may yet mend it. The caller
    runs that, and loads again. `default_workspace` applies where the config chooses none.
    A live session's Spec is `previous`: it keeps what was detected for it, so that neither an
    upgrade nor its own edit of a manifest changes its config.
    """
    chosen, defaults = layers.chosen(repo, provider, image), layers.users_defaults()
    settings = Settings([*chosen, *defaults])
    hints = tuple(env_toml.hints(settings.table("env")))
    path, notes = _choose_devcontainer(repo, chosen, settings)
    detected = Detected() if path else _detect(repo, settings, previous)
    defaults += layers.of_detected(repo, detected, settings)
    settings = Settings([*chosen, *defaults])
    setup = settings.get("setup.run", "")
    choices = [key for key in ("services.only", "services.profiles") if settings.from_repo(key)]
    compose_layer = settings.get("services.compose") and settings.layer_of("services.compose")
    if not (path or compose_layer):
        if choices:
            raise UsageError(
                f"{settings.origins()[choices[0]]}: `{choices[0]}` needs a Compose file.",
                'Name it under [services], as in compose = "compose.yaml".',
            )
        spec = permissions.decide_sudo(
            _spec(repo, settings, default_workspace, detected), settings, previous
        )
        return Config(spec, settings.origins(), notes, hints, setup=setup, found=_found(spec))

    from spwn_env.config.spec_builder import SpecBuilder

    builder = SpecBuilder(repo, _workspace(settings, default_workspace), preview, uninitialized)
    if path:
        from spwn_env.config import devcontainer

        devcontainer.read(builder, path, settings)
        for each in chosen:
            if each.kind != "override":  # a weaker file may have chosen another image
                each.settings.pop("image", None)
                each.settings.pop("dockerfile", None)
    if compose_layer:
        from spwn_env.config import compose

        compose.read_setting(builder, settings, compose_layer)
    for key in () if builder.services else choices:
        builder.ignore(key, "there is no Compose file", warn=True)
    layer = Layer("repo", path or "", builder.settings, repo.worktree)
    settings = Settings([*chosen, layer, *defaults])
    spec = builder.merge_config(_spec(repo, settings, default_workspace, detected), settings, layer)
    spec = permissions.decide_sudo(spec, settings, previous)
    origins = builder.origins() | settings.origins()
    sources = (*(each.origin for each in settings.layers), *builder.sources, *builder.env_files)
    ignored, warnings = (*notes, *builder.ignored), (*hints, *builder.warnings)
    first_asks, is_whole, found = builder.first_asks, builder.is_whole, _found(spec)
    return Config(spec, origins, ignored, warnings, sources, first_asks, is_whole, setup, found)


def with_image_metadata(spec: Spec, repo: Repo, label: str) -> Spec:
    """Return `spec` on top of what an image's `devcontainer.metadata` label says."""
    from spwn_env.config import devcontainer
    from spwn_env.config.spec_builder import SpecBuilder

    if not label.strip():
        return spec
    builder = SpecBuilder(repo, spec.workspace)
    settings = Settings([*layers.chosen(repo, None, None), *layers.users_defaults()])
    return permissions.decide_sudo(devcontainer.merge_label(spec, builder, label), settings, spec)


def can_route(worktree: str, recorded: Spec | None) -> bool:
    """Tell whether commands inside would see the files that an agent edits on this machine.

    A local container that got a copy by default counts: it syncs around each command.
    """
    if recorded and support.of(recorded).workspace == "bind":
        return True
    is_remote = recorded and (recorded.ssh or support.of(recorded).is_remote)
    asked = load(find_repo(worktree), default_workspace="bind").spec
    return not is_remote and support.of(asked).workspace == "bind"


def _choose_devcontainer(
    repo: Repo, chosen: list[Layer], settings: Settings
) -> tuple[str | None, tuple[str, ...]]:
    """Return the devcontainer.json to read, and a note on each that is passed over."""
    # A flag or a variable swaps the image alone, and keeps the rest of the repo's description.
    source = Settings(each for each in chosen if each.kind != "override").layer_of(*IMAGE_SOURCES)
    found = layers.devcontainers(repo)
    if source and "devcontainer" not in source.settings:
        return None, tuple(f"{path}: {source.origin} chooses the image" for path in found[:1])
    if found and not source:
        others = found[1:] if os.path.dirname(found[0]).count("/.devcontainer/") else []
        why = 'the first is used; choose with devcontainer = "…" in .spwn/env.toml'
        return found[0], tuple(f"{path}: {why}" for path in others)
    if not (named := settings.path("devcontainer")):
        return None, ()
    named = layers.located(repo, named)
    return (os.path.join(named, "devcontainer.json") if os.path.isdir(named) else named), ()


def _detect(repo: Repo, settings: Settings, previous: Spec | None) -> Detected:
    def installs(provider: str) -> bool:
        return "tools" not in support.TABLE[provider].ignored

    if settings.layer_of("image", "dockerfile") or not installs(settings.provider):
        return Detected()
    if settings.get("tools") == ():
        return Detected(is_off=True)
    if previous and installs(previous.provider):
        was_off = previous.detected.is_off or previous.image or previous.build
        if not (was_off or previous.devcontainer):
            return previous.detected
    from spwn_env.config.detect import detect

    return detect(repo.worktree)


def _found(spec: Spec) -> tuple[str, ...]:
    by_file: dict[str, list[str]] = {}
    for tool, file in spec.detected.tools.items() if spec.has_guessed_tools else ():
        by_file.setdefault(file, []).append(tool)
    for file, step in spec.detected.steps.items():
        if step in spec.steps:
            by_file.setdefault(file, []).append(f"`{step.commands[0][-1]}`")
    return tuple(f"{', '.join(found)} (from {file})" for file, found in by_file.items())


def _workspace(settings: Settings, default: WorkspaceKind) -> WorkspaceKind:
    provider = support.TABLE[settings.provider]
    needs_bind = "workspace" in provider.refused or settings.get("git") == "shared"
    chosen: WorkspaceKind = settings.get("workspace", "bind" if needs_bind else default)
    return chosen


def _spec(
    repo: Repo, settings: Settings, default_workspace: WorkspaceKind, detected: Detected
) -> Spec:
    source, tools = settings.layer_of("image", "dockerfile"), settings.layer_of("tools")
    spec = Spec(
        **{key: settings.get(key) for key in _SPEC_FIELDS if settings.layer_of(key)},
        image=source.settings.get("image") if source else None,
        build=_build(repo, settings) if source and "dockerfile" in source.settings else None,
        has_guessed_tools=bool(tools and tools.kind == "detected"),
        detected=detected,
        stops_when_idle=bool(settings.layer_of("idle_timeout")),
        mounts=_mounts(settings),
        copy=_copies(repo, settings),
        workspace=_workspace(settings, default_workspace),
        env=settings.table("env"),
        limits=model.Limits(**settings.table("limits")),
        steps=_setup(settings, detected),
        cache=_cache(settings),
        allow=settings.get("network.allow"),
        open_loopback=settings.get("network.open_loopback", False),
        access=model.Access(**settings.table("access")),
        sandbox=settings.get("local.sandbox", False),
        ssh=_ssh(settings),
        kubernetes=model.Kubernetes(
            **{key: value for key, value in settings.table("kubernetes").items() if "." not in key},
            node_selector=settings.table("kubernetes.node_selector"),
            annotations=settings.table("kubernetes.annotations"),
        ),
    )
    asks = permissions.of_settings(repo, settings, spec, default_workspace)
    return replace(spec, asks=tuple(dict.fromkeys(asks)))


def _build(repo: Repo, settings: Settings) -> Build:
    dockerfile = layers.located(repo, settings.path("dockerfile") or "")
    return Build(dockerfile, settings.path("context") or os.path.dirname(dockerfile))


def _mounts(settings: Settings) -> tuple[Mount, ...]:
    if not (layer := settings.layer_of("mounts")):
        return ()
    mounts = {}
    for written in layer.settings["mounts"]:
        source = layers.absolute(written.source, layer.base)
        in_home = written.source.startswith("~/")
        target = written.target or (os.path.normpath(written.source) if in_home else source)
        mounts[target] = Mount(mount_source(source), target, written.read_only)
    return tuple(mounts.values())


def _copies(repo: Repo, settings: Settings) -> tuple[str, ...]:
    entries: tuple[str, ...] = settings.get("copy", ())
    for entry in entries:
        real = os.path.realpath(os.path.join(repo.main, entry))
        if not permissions.within(real, repo.main) and settings.from_repo("copy"):
            raise UsageError(
                f"{settings.origins()['copy']}: `copy` names {entry}, a link out of the checkout.",
                "Name it in your own .spwn/env.local.toml, or use `mounts`.",
            )
    return entries


def _setup(settings: Settings, detected: Detected) -> tuple[Step, ...]:
    if (layer := settings.layer_of("setup.run")) and layer.kind == "detected":
        return tuple(detected.steps.values())
    if not (line := settings.get("setup.run")):
        return ()
    cached = settings.get("setup.inputs")
    return (
        Step("update_content" if cached else "post_create", "setup", (("/bin/sh", "-c", line),)),
    )


def _cache(settings: Settings) -> Cache | None:
    inputs, outputs = settings.get("setup.inputs"), settings.get("setup.outputs", ())
    if outputs and not inputs:
        raise UsageError(
            f"{settings.origins()['setup.outputs']}: `setup.outputs` needs `setup.inputs`.",
            'Name the files that decide the result, such as inputs = ["package-lock.json"].',
        )
    return Cache(inputs, outputs, settings.get("setup.mode", "mount")) if inputs else None


def _ssh(settings: Settings) -> model.Ssh | None:
    provider = settings.provider
    if (host := settings.get("ssh.host")) and support.TABLE[provider].ssh:
        return model.Ssh(host, settings.path("ssh.config"))
    if support.TABLE[provider].ssh == "needed":
        raise UsageError(
            f"{settings.origins()['provider']}: "
            f'the provider is "{provider}", but `ssh.host` is not set.',
            'Add an [ssh] table with host = "…" to .spwn/env.local.toml.',
        )
    return None
