"""A devcontainer's features, built onto its image by the reference `devcontainer` CLI.

The CLI gets a config of our own making, which holds the features and nothing that runs on the host.
"""

import os
import shlex
from pathlib import Path

import msgspec

from spwn_env.features import secrets
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers.docker import build, build_inputs, progress
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import files, process

_WHAT = "the image with the devcontainer's features"


def added_to(engine: Engine, session: Session, spec: Spec, image: str) -> str:
    assert spec.features and spec.devcontainer
    described = Path(spec.devcontainer)
    config = {
        "image": image,
        "features": spec.features.options,
        **({"overrideFeatureInstallOrder": spec.features.order} if spec.features.order else {}),
        **({"remoteUser": spec.user} if spec.user else {}),
    }
    local = {name: described.parent / name for name in spec.features.options if name[:1] == "."}
    lock = described.with_name(described.name.replace(".json", "-lock.json"))
    pins = lock.read_bytes() if lock.is_file() and not lock.is_symlink() else b""
    contents = (
        build_inputs.digest(str(folder), ".", "", session.folder / f"inputs-feature-{index}.json")
        for index, folder in enumerate(local.values())
    )
    content = files.digest(pins, *contents)
    build.hold_to_record(session, spec, _WHAT, content)
    known, text = secrets.known(session, spec), msgspec.json.encode(config)
    host = {
        name: known[name] for name in spec.host_names if name in known and name.encode() in text
    }
    key = files.digest(build.present(engine, image)["Id"], text, content, repr(host))

    def make(tag: str) -> None:
        workspace = session.features_dir
        files.remove_tree(workspace)
        try:
            path = _lay_out(workspace, text, pins, local)
            _run_cli(engine, session, workspace, path, tag, host)
        finally:
            files.remove_tree(workspace)

    return build.once(engine, session, "features", key, make)


def _lay_out(workspace: Path, config: bytes, pins: bytes, local: dict[str, Path]) -> Path:
    import shutil

    # Deep enough that a feature at ../name is still in .devcontainer, where the CLI wants it.
    depth = max((Path(name).parts.count("..") for name in local), default=0)
    here = files.private_dir(workspace.joinpath(".devcontainer", *["config"] * depth))
    for name, folder in local.items():
        shutil.copytree(folder, os.path.normpath(here / name), symlinks=True, dirs_exist_ok=True)
    files.write_atomically(here / "devcontainer.json", config)
    if pins:
        files.write_atomically(here / "devcontainer-lock.json", pins)
    return here / "devcontainer.json"


def _run_cli(
    engine: Engine, session: Session, workspace: Path, config: Path, tag: str, host: dict[str, str]
) -> None:
    remedy = "This repo's devcontainer features need it: `npm install -g @devcontainers/cli`."
    program, docker = process.require("devcontainer", remedy), workspace / "docker"
    files.write_atomically(docker, f'#!/bin/sh\nexec {shlex.join(engine.argv())} "$@"\n', 0o700)
    argv = [program, "build", f"--workspace-folder={workspace}", f"--config={config}"]
    argv += [
        f"--image-name={tag}",
        f"--docker-path={docker}",
        *build.labels(session, "features", _WHAT),
    ]
    own = {"DOCKER_CONFIG": engine.endpoint.config_dir, "TMPDIR": str(workspace)}
    if not build.has_buildkit(engine):
        argv.append("--buildkit=never")
        own["DOCKER_BUILDKIT"] = "0"
    env = engine.environment({**host, **own, "BUILDKIT_PROGRESS": "plain"})
    with progress.of_build(_WHAT) as on_line:
        outcome = process.stream(
            argv, session.log, on_line=on_line, on_silence=engine.ping, env=env, cwd=workspace
        )
    if outcome.code:
        engine.ping()
        # The CLI ends with a stack trace of its own, which pushes the cause out of the tail.
        lines = session.log.read_text(errors="replace").splitlines()[-200:]
        said = [line[:300] for line in lines if line.strip() and not line.startswith("    at ")]
        raise build.failure(_WHAT, outcome._replace(tail="\n".join(said[-20:])[-2000:]))
