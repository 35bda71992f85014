"""devcontainer.json; see https://containers.dev/implementors/json_reference/."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from spwn_env import reading, variables
from spwn_env.config import asks, jsonc, layers, properties, run_args, values
from spwn_env.config.draft import Draft
from spwn_env.config.properties import Document
from spwn_env.config.values import Invalid, many
from spwn_env.spec import Build, Features

_EDITORS = "it is for an editor"
_WHY_IGNORED = {
    **dict.fromkeys(("customizations", "extensions", "settings", "devPort"), _EDITORS),
    **dict.fromkeys(("portsAttributes", "otherPortsAttributes", "secrets"), _EDITORS),
    "name": "a session is named by its id",
    "shutdownAction": "an environment lasts until `down`",
    "waitFor": "`up` waits for every command but postAttachCommand",
    "userEnvProbe": "the login shell's environment is always used",
    "updateRemoteUserUID": "the user always gets your uid",
    "hostRequirements": "the machine is not checked, and no GPU is asked for",
}


def read_env_only(draft: Draft, path: str, provider: str) -> None:
    """For a provider with no container, where the file's commands would change a real machine."""
    document = _open(draft, path)
    document.fill(properties.folder_variables("container", draft.repo.worktree))
    properties.read_env(draft, document)
    for key in document.content:
        if key not in document.used:
            why = f"the {provider} provider has no container"
            draft.ignore(key, why, warn=key not in _WHY_IGNORED)


def read(draft: Draft, path: str, copies: tuple[str, ...]) -> None:
    document, here = _open(draft, path), os.path.dirname(path)
    folder = document.take("workspaceFolder", partial(_folder_inside, draft))
    is_compose = bool(document.content.get("dockerComposeFile"))
    default = "/" if is_compose else f"/workspaces/{os.path.basename(draft.repo.worktree)}"
    document.fill(properties.folder_variables("container", folder or default))

    document.take("initializeCommand", partial(properties.initialize, draft))
    if is_compose:
        _compose(draft, document, here, copies)
    else:
        _image(draft, document, here)
        document.take(
            "workspaceMount", lambda m: run_args.add_mount(draft, run_args.mount_fields(m))
        )
        document.take("runArgs", lambda words: run_args.read(draft, many(values.text)(words)))
    document.take(
        "appPort", many(lambda port: run_args.publish(draft, draft.now(values.word(port))))
    )
    _find_workspace(draft, folder, default)
    properties.read(draft, document, folder if folder != "/" else None)
    _features(draft, document, here)
    for key in document.content:
        if key not in document.used and key != "$schema":
            why = _WHY_IGNORED.get(key, "it has no meaning here")
            draft.ignore(key, why, warn=key not in _WHY_IGNORED)


def _open(draft: Draft, path: str) -> Document:
    draft.asks.extend(asks.read(draft.repo, path))
    draft.path, draft.text = path, reading.read_text(Path(path))
    document = Document(jsonc.parse(draft.text, path), path, draft.text)
    document.fill(properties.local_variables(draft))
    return document


def _folder_inside(draft: Draft, value: object) -> str:
    if not (folder := draft.now(values.word(value))).startswith("/"):
        raise values.expected("an absolute path", value)
    return os.path.normpath(folder)


def _path(draft: Draft, here: str, value: object) -> str:
    path = layers.absolute(draft.now(values.word(value)).replace("\\", "/"), here)
    repo = draft.repo
    # A file that only the main checkout has still describes this worktree.
    if not asks.within(path, repo.worktree) and asks.within(path, repo.main):
        return layers.located(
            repo, layers.absolute(os.path.relpath(path, repo.main), repo.worktree)
        )
    return path


def _image(draft: Draft, document: Document, here: str) -> None:
    table = document.take("build", values.table) or {}
    build = Document(table, document.origin, document.text)
    path = partial(_path, draft, here)
    found = [
        each.take(key, path) for each in (build, document) for key in ("dockerfile", "dockerFile")
    ]
    if not (dockerfile := next(filter(None, found), None)):
        if image := document.take("image", partial(_name, draft)):
            draft.settings["image"] = image
        else:
            draft.warnings.append(f"{document.origin} names no image, Dockerfile or Compose file.")
        return
    args = build.take("args", _text_table) or {}
    context = build.take("context", path) or document.take("context", path)
    draft.build = Build(
        dockerfile,
        context or os.path.dirname(dockerfile),
        args,
        build.take("target", partial(_name, draft)) or None,
        tuple(map(draft.now, build.take("options", many(values.text)) or ())),
        tuple(filter(None, build.take("cacheFrom", many(partial(_name, draft))) or ())),
    )
    draft.read_host(name for text in args.values() for name in variables.host_names(text))
    for key in build.content.keys() - build.used:
        draft.ignore(f"build.{key}", "it has no meaning here", warn=True)


def _name(draft: Draft, value: object) -> str:
    """Empty when it is a host variable that is not set."""
    written = draft.now(values.text(value)).strip()
    return written and values.name(written)


def _text_table(value: object) -> dict[str, str]:
    return {key: values.text(each) for key, each in values.table(value).items() if each is not None}


def _compose(draft: Draft, document: Document, here: str, copies: tuple[str, ...]) -> None:
    from spwn_env.config import compose

    paths = document.take("dockerComposeFile", many(partial(_path, draft, here)))
    only = document.take("runServices", many(values.name))
    draft.override_command = False
    with document.blaming("service"):
        if not (main := document.take("service", values.name)):
            raise Invalid("must name the Compose service that the session runs in")
        compose.read(draft, paths, copies, main, only)


def _find_workspace(draft: Draft, folder: str | None, default: str) -> None:
    """The mount of the worktree, or of the folder around it, becomes a second path to it."""
    repo = draft.repo
    name = os.path.basename(repo.worktree)
    around = (os.path.dirname(repo.worktree), os.path.dirname(repo.main))
    binds = [mount for mount in draft.mounts.values() if mount.kind == "bind"]
    # A Compose override often adds a view to the project's. The nearest to workspaceFolder counts.
    binds.sort(key=lambda each: -len(each.target) if asks.within(folder or "", each.target) else 0)
    for mount in binds:
        target = mount.target
        if mount.source in (repo.worktree, repo.main) and not draft.workspace_folder:
            draft.workspace_folder = target
        elif mount.source in around and folder and asks.within(folder, target):
            below = Path(folder).relative_to(target).parts
            link = os.path.join(target, below[0] if below else name)
            draft.workspace_folder = draft.workspace_folder or link
            draft.ignore(f"the mount at {target}", "of that folder, only the worktree is shown")
        elif mount.source in around and target == "/workspaces":
            draft.ignore(f"the mount at {target}", "it would show other sessions' worktrees")
        else:
            continue
        del draft.mounts[target]
    folder = folder or default
    mounted = any(asks.within(folder, target) for target in draft.mounts)
    if not (
        draft.workspace_folder or mounted or folder == "/" or asks.within(folder, repo.worktree)
    ):
        top = Path(*Path(folder).parts[:3])
        draft.workspace_folder = str(top) if top.parent == Path("/workspaces") else folder


def _features(draft: Draft, document: Document, here: str) -> None:
    options: dict[str, Any] = {}
    for name, chosen in (document.take("features", values.table) or {}).items():
        if chosen is not False:
            options[name] = chosen
            said = chosen.values() if isinstance(chosen, dict) else [chosen]
            draft.read_host(each for text in said for each in variables.host_names(str(text)))
        if name.startswith("."):
            draft.asks.extend(asks.read(draft.repo, os.path.join(here, name)))
    order = document.take("overrideFeatureInstallOrder", many(values.word))
    draft.features = Features(options, order or ()) if options else None
