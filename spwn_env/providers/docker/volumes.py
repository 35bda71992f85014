"""Volumes that belong to one session: kept across a rebuild, and removed by `down`."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from spwn_env.model.record import Image, RemotePaths
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker.container import WORKSPACE_LABEL, ContainerSpec, mount_flag
from spwn_env.providers.docker.engine import Engine
from spwn_env.transports.docker import VolumeTransport
from spwn_env.util import files

# The engine makes a new volume root's, and the session is not root.
_ADOPT = """for folder; do
    [ -n "$(ls -A "$folder")" ] || chown "$(stat -c %u:%g "$HOME")" "$folder" || :
done"""
_OWN = 'find /sync /work ! -user "$0" -exec chown -h "$(id -u "$0"):$(id -g "$0")" {} +'
_ROLES = ("sync", "work")


def attach(engine: Engine, session: Session, new: ContainerSpec) -> None:
    """Give the config's private volumes their names. Those that no service uses are the user's."""
    spec, named, unshared = session.spec, {}, []
    for mount in (each for each in spec.mounts if each.private):
        name = ensure(engine, session, mount.source or mount.target)
        named[mount.target] = replace(mount, source=name)
        if not (spec.services and mount.source in spec.services.model["volumes"]):
            unshared.append(replace(mount, source=name, read_only=False))
    new.mounts = [*(mount for mount in new.mounts if mount.target not in named), *named.values()]
    if unshared:
        args = ["--rm", "--user=0", "--network=none", f"--env=HOME={new.env['HOME']}"]
        args += [f"--label={key}={value}" for key, value in session.labels.items()]
        script = ["-c", _ADOPT, "sh", *(mount.target for mount in unshared)]
        engine.run(
            "run", *args, *map(mount_flag, unshared), "--entrypoint=/bin/sh", new.image, *script
        )


def ensure(
    engine: Engine, session: Session, key: str, options: Mapping[str, Any] | None = None
) -> str:
    """The name of the session's volume for `key`, which is a name or any text."""
    is_name = re.fullmatch(r"[\w.-]{1,100}", key, re.ASCII)
    name = f"{session.name}_{key if is_name else files.digest(key)[:12]}"
    wanted = {"Name": name, "Labels": session.labels}
    given = {
        "Driver": (options or {}).get("driver"),
        "DriverOpts": (options or {}).get("driver_opts"),
    }
    engine.api("POST", "/volumes/create", wanted | {k: v for k, v in given.items() if v})
    return name


def of_copy(engine: Engine, session: Session, paths: RemotePaths) -> list[Mount]:
    """The volumes of a synced worktree, which outlive the container."""
    mounts = []
    for role, target in (("sync", paths.root), ("work", paths.work)):
        name, labels = f"{session.name}-{role}", {**session.labels, WORKSPACE_LABEL: role}
        engine.api("POST", "/volumes/create", {"Name": name, "Labels": labels})
        mounts.append(Mount(name, target, kind="volume"))
    return mounts


def own_copy(engine: Engine, session: Session, image: Image) -> None:
    """The engine makes a volume root's, and the session's own root may have no privileges."""
    mounts = [Mount(f"{session.name}-{role}", f"/{role}", kind="volume") for role in _ROLES]
    helper = VolumeTransport([], image.tag, *map(mount_flag, mounts))
    engine.run(*helper.argv(["/bin/sh", "-c", _OWN, image.system.user]))


def remove_copy(engine: Engine, session: Session) -> None:
    for role in _ROLES:
        engine.api("DELETE", f"/volumes/{session.name}-{role}")
