"""devcontainer.json; see https://containers.dev/implementors/json_reference/."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from spwn_env.config import (
    jsonc,
    layers,
    permissions,
    properties,
    reading,
    run_args,
    values,
    variables,
)
from spwn_env.config.properties import Document
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.config.values import Invalid, many
from spwn_env.model.spec import Build, Features

_EDITORS = "it is for an editor"
_WHY_IGNORED = {
    **dict.fromkeys(("customizations", "extensions", "settings", "devPort"), _EDITORS),
    **dict.fromkeys(("portsAttributes", "otherPortsAttributes", "secrets"), _EDITORS),
    "name": "a session is named by its id",
    "shutdownAction": "an environment lasts until `down`",
    "waitFor": "`up` waits for every command but postAttachCommand",
    "userEnvProbe": "the login shell's environment is always used",
    "updateRemoteUserUID": "the user needs your uid to write to the worktree, and keeps its files",
    "hostRequirements": "the machine is not checked, and no GPU is asked for",
}


def read_env_only(builder: SpecBuilder, path: str, provider: str) -> None:
    """For a provider with no container, where the file's commands would change a real machine."""
    document = _open(builder, path)
    document.fill(properties.folder_variables("container", builder.repo.worktree))
    properties.read_env(builder, document)
    for key in document.content:
        if key not in document.used:
            why = f"the {provider} provider has no container"
            builder.ignore(key, why, warn=key not in _WHY_IGNORED)


def read(
    builder: SpecBuilder,
    path: str,
    copies: tuple[str, ...],
    only: Sequence[str] | None,
    profiles: Sequence[str] | None,
) -> None:
    """`only` and `profiles` are env.toml's choice of services."""
    document, here = _open(builder, path), os.path.dirname(path)
    folder = document.take("workspaceFolder", partial(_folder_inside, builder))
    is_compose = bool(document.content.get("dockerComposeFile"))
    default = "/" if is_compose else f"/workspaces/{os.path.basename(builder.repo.worktree)}"
    document.fill(properties.folder_variables("container", folder or default))

    document.take("initializeCommand", partial(properties.initialize, builder))
    if is_compose:
        _compose(builder, document, here, copies, only, profiles)
    else:
        _image(builder, document, here)
        document.take(
            "workspaceMount", lambda m: run_args.add_mount(builder, run_args.mount_fields(m))
        )
        document.take("runArgs", lambda words: run_args.read(builder, many(values.text)(words)))
    document.take(
        "appPort", many(lambda port: run_args.publish(builder, builder.now(values.word(port))))
    )
    _find_workspace(builder, folder, default)
    folder = folder or (None if is_compose else builder.workspace_folder)
    properties.read(builder, document, folder if folder != "/" else None)
    _features(builder, document, here)
    for key in document.content:
        if key not in document.used and key != "$schema":
            why = _WHY_IGNORED.get(key, "it has no meaning here")
            is_refused = key == "updateRemoteUserUID" and document.content[key] is False
            builder.ignore(key, why, warn=is_refused or key not in _WHY_IGNORED)


def _open(builder: SpecBuilder, path: str) -> Document:
    builder.permissions.extend(permissions.read(builder.repo, path))
    builder.path, builder.text = path, reading.read_text(Path(path))
    document = Document(jsonc.parse(builder.text, path), path, builder.text)
    document.fill(properties.local_variables(builder))
    return document


def _folder_inside(builder: SpecBuilder, value: object) -> str:
    if not (folder := builder.now(values.word(value))).startswith("/"):
        raise values.expected("an absolute path", value)
    return os.path.normpath(folder)


def _path(builder: SpecBuilder, here: str, value: object) -> str:
    path = layers.absolute(builder.now(values.word(value)).replace("\\", "/"), here)
    repo = builder.repo
    # A file that only the main checkout has still describes this worktree.
    if not permissions.within(path, repo.worktree) and permissions.within(path, repo.main):
        return layers.located(
            repo, layers.absolute(os.path.relpath(path, repo.main), repo.worktree)
        )
    return path


def _image(builder: SpecBuilder, document: Document, here: str) -> None:
    table = document.take("build", values.table) or {}
    build = Document(table, document.origin, document.text)
    path = partial(_path, builder, here)
    found = [
        each.take(key, path) for each in (build, document) for key in ("dockerfile", "dockerFile")
    ]
    if not (dockerfile := next(filter(None, found), None)):
        if image := document.take("image", partial(_name, builder)):
            builder.settings["image"] = image
        else:
            builder.warnings.append(
                f"{document.origin} names no image, Dockerfile or Compose file."
            )
        return
    args = build.take("args", _text_table) or {}
    context = build.take("context", path) or document.take("context", path)
    builder.build = Build(
        dockerfile,
        context or os.path.dirname(dockerfile),
        args,
        build.take("target", partial(_name, builder)) or None,
        tuple(map(builder.now, build.take("options", many(values.text)) or ())),
        tuple(filter(None, build.take("cacheFrom", many(partial(_name, builder))) or ())),
    )
    builder.read_host(name for text in args.values() for name in variables.host_names(text))
    for key in build.content.keys() - build.used:
        builder.ignore(f"build.{key}", "it has no meaning here", warn=True)


def _name(builder: SpecBuilder, value: object) -> str:
    """Empty when it is a host variable that is not set."""
    written = builder.now(values.text(value)).strip()
    return written and values.name(written)


def _text_table(value: object) -> dict[str, str]:
    return {key: values.text(each) for key, each in values.table(value).items() if each is not None}


def _compose(
    builder: SpecBuilder,
    document: Document,
    here: str,
    copies: tuple[str, ...],
    only: Sequence[str] | None,
    profiles: Sequence[str] | None,
) -> None:
    from spwn_env.config import compose
    from spwn_env.config.compose_reader import Choice

    paths = document.take("dockerComposeFile", many(partial(_path, builder, here)))
    listed = document.take("runServices", many(values.name))
    builder.override_command = False
    with document.blaming("service"):
        if not (main := document.take("service", values.name)):
            raise Invalid("must name the Compose service that the session runs in")
        compose.read(
            builder, paths, copies, Choice(main, listed if only is None else only, profiles)
        )


def _find_workspace(builder: SpecBuilder, folder: str | None, default: str) -> None:
    """The mount of the worktree, or of the folder around it, becomes a second path to it."""
    repo = builder.repo
    name = os.path.basename(repo.worktree)
    around = (os.path.dirname(repo.worktree), os.path.dirname(repo.main))
    binds = [mount for mount in builder.mounts.values() if mount.kind == "bind"]
    # A Compose override often adds a view to the project's. The nearest to workspaceFolder counts.
    binds.sort(
        key=lambda each: -len(each.target) if permissions.within(folder or "", each.target) else 0
    )
    for mount in binds:
        target = mount.target
        if mount.source in (repo.worktree, repo.main) and not builder.workspace_folder:
            builder.workspace_folder = target
        elif mount.source in (repo.worktree, repo.main) and not mount.read_only:
            builder.other_folders.append(target)
        elif mount.source in around and folder and permissions.within(folder, target):
            below = Path(folder).relative_to(target).parts
            link = os.path.join(target, below[0] if below else name)
            builder.other_folders.append(link)
            builder.workspace_folder = builder.workspace_folder or link
            builder.ignore(f"the mount at {target}", "of that folder, only the worktree is shown")
        elif mount.source in around and target == "/workspaces":
            builder.ignore(f"the mount at {target}", "it would show other sessions' worktrees")
        else:
            continue
        del builder.mounts[target]
    folder = folder or default
    mounted = any(permissions.within(folder, target) for target in builder.mounts)
    if not (
        builder.workspace_folder
        or mounted
        or folder == "/"
        or permissions.within(folder, repo.worktree)
    ):
        top = Path(*Path(folder).parts[:3])
        builder.workspace_folder = str(top) if top.parent == Path("/workspaces") else folder
    shown = [*filter(None, [builder.workspace_folder]), *builder.other_folders]
    shown += [twin for each in shown for twin in _twins(builder, each, folder)]
    builder.other_folders = [each for each in dict.fromkeys(shown) if each != shown[0]]


def _twins(builder: SpecBuilder, path: str, folder: str) -> Iterator[str]:
    """`path` under the repo's name and the worktree's, which are one in a plain checkout."""
    names = [os.path.basename(each) for each in (builder.repo.worktree, builder.repo.main)]
    parent, name = os.path.split(path)
    for twin in (os.path.join(parent, each) for each in names if name in names):
        # Elsewhere a name such as `lib` could cover a folder of the system's.
        is_named = any(permissions.within(each, twin) for each in (folder, *builder.mounts))
        if twin not in builder.mounts and (parent == "/workspaces" or is_named):
            yield twin


def _features(builder: SpecBuilder, document: Document, here: str) -> None:
    options: dict[str, Any] = {}
    for name, chosen in (document.take("features", values.table) or {}).items():
        if chosen is not False:
            options[name] = chosen
            said = chosen.values() if isinstance(chosen, dict) else [chosen]
            builder.read_host(each for text in said for each in variables.host_names(str(text)))
        if name.startswith("."):
            builder.permissions.extend(permissions.read(builder.repo, os.path.join(here, name)))
    order = document.take("overrideFeatureInstallOrder", many(values.word))
    builder.features = Features(options, order or ()) if options else None
