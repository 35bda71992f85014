"""Volumes that belong to one session: kept across a rebuild, and removed by `down`."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from spwn_env.model.plan import Plan
from spwn_env.model.record import Image, Paths
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers import mounts
from spwn_env.providers.docker import container
from spwn_env.providers.docker.container import NAME_LABEL, WORKSPACE_LABEL
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files

# The engine makes a new volume root's, or fills it with what the image has there.
# $0 is the worktree, all of which is the user's.
_ADOPT = """owner=$(stat -c %u:%g "$HOME")
for folder; do
    [ "$(stat -c %u:%g "$folder")" != "$owner" ] || continue
    if [ -z "$(ls -A "$folder")" ] || [ "${folder#"$0"/}" != "$folder" ]; then
        chown -Rh "$owner" "$folder"
    elif [ -n "$FORMER" ]; then
        find "$folder" -user "$FORMER" -exec chown -h "$owner" {} +
    fi || :
done"""
_OWN = """owner=$(id -u "$0"):$(id -g "$0")
chown "$owner" /beside && find /sync /work ! -user "$0" -exec chown -h "$owner" {} +"""
# On an engine that cannot mount the host's files, all sessions read one copy of each agent.
AGENTS = Mount("spwn-env-agents", "/run/spwn-env/agents", read_only=True, kind="volume")
# A static busybox, with which a container in a VM starts; see loopback.py.
GATE = Mount("spwn-env-gate", "/.spwn-env-gate", read_only=True, kind="volume")
_ROLES = ("sync", "work", "beside")
# A volume there would keep an old image's files.
_OF_THE_IMAGE = ("/usr/", "/opt/", "/etc/", "/var/lib/")


def mounts_for(engine: Engine, session: Session, plan: Plan, image: Any) -> list[Mount]:
    """Make the private volumes of a Plan. Return all of its mounts, at each of the worktree's
    paths. `image` is the one that the user named, as inspected."""
    worktree, paths = session.repo.worktree, mounts.second_paths(plan.second_paths, session.repo)
    of_services = plan.compose.model["volumes"] if plan.compose else {}
    by_target, to_adopt = {mount.target: mount for mount in plan.mounts}, []
    for mount in plan.mounts:
        if mount.private:
            name = ensure(engine, session, mount.source or mount.target)
            by_target[mount.target] = named = replace(mount, source=name)
            to_adopt += [] if mount.source in of_services else [named]
        elif paths and mount.kind == "tmpfs" and mount.target.startswith(f"{worktree}/"):
            # A plain tmpfs would be a different folder at each path.
            flags = ",".join(["noexec,nosuid,nodev,mode=1777", *mount.options])
            options = {"type": "tmpfs", "device": "tmpfs", "o": flags}
            name = ensure(engine, session, f"{mount.target} {flags}", options)
            by_target[mount.target] = _no_copy(Mount(name, mount.target, mount.read_only, "volume"))
    # So would an image's own VOLUME.
    for declared in map(os.path.normpath, image["Config"].get("Volumes") or ()):
        for target in (
            worktree + declared[len(p) :] for p in paths if declared.startswith(f"{p}/")
        ):
            if target not in by_target:
                name = ensure(engine, session, f"{target} {image['Id']}")
                to_adopt.append(Mount(name, target, kind="volume"))
    if to_adopt:
        command = ["/bin/sh", "-c", _ADOPT, worktree, *(mount.target for mount in to_adopt)]
        env = {"HOME": plan.system.home, "FORMER": plan.system.former_uid or ""}
        writable = [replace(mount, read_only=False) for mount in to_adopt]
        helper = ContainerSpec(plan.image, command, env=env)
        helper.mounts = mounts.repeated(writable, worktree, paths)
        container.run_helper(engine, session, helper)
        by_target |= {mount.target: _no_copy(mount) for mount in to_adopt}
    repeated = mounts.repeated(list(by_target.values()), worktree, paths)
    return mounts.repeated(repeated, worktree, mounts.free_paths(plan.former_worktrees, repeated))


def _no_copy(mount: Mount) -> Mount:
    """Keep the engine from giving an empty volume back to the owner of the image's folder."""
    return replace(mount, options=tuple(dict.fromkeys([*mount.options, mounts.NO_COPY])))


def create(
    engine: Engine,
    name: str,
    labels: Mapping[str, str],
    options: Mapping[str, str] | None = None,
    driver: str | None = None,
) -> str:
    """Make a volume, unless the engine has it. Return its name."""
    wanted = {"Name": name, "Labels": labels, "Driver": driver, "DriverOpts": options}
    engine.api("POST", "/volumes/create", {key: value for key, value in wanted.items() if value})
    return name


def ensure(
    engine: Engine,
    session: Session,
    key: str,
    options: Mapping[str, str] | None = None,
    driver: str | None = None,
) -> str:
    """Return the name of the session's volume for `key`, which is a name or any text."""
    is_name = re.fullmatch(r"[\w.-]{1,100}", key, re.ASCII)
    name = f"{session.name}_{key if is_name else files.digest(key)[:12]}"
    return create(engine, name, session.labels, options, driver)


def of_data(engine: Engine, session: Session) -> dict[str, str]:
    """Return the volumes that `ensure` made and that hold files of their own, by key."""
    found = engine.labelled("volumes", f"{NAME_LABEL}={session.name}")
    plain = (
        each["Name"] for each in found if each["Driver"] == "local" and not each.get("Options")
    )
    start = f"{session.name}_"
    return {name.removeprefix(start): name for name in plain if name.startswith(start)}


def of_copy(
    engine: Engine, session: Session, paths: Paths, others: Iterable[Mount] = ()
) -> list[Mount]:
    """Make the volumes of a synced worktree, which outlive the container. The one for the folder
    above it is where `git worktree add ../x` writes."""
    made, above, image = [], os.path.dirname(paths.work), session.state.engine.image
    is_needed = image and f"{image.system.home}/".startswith(f"{above}/")
    is_taken = any(f"{above}/".startswith(f"{mount.target}/") for mount in others)
    is_free = not (is_needed or is_taken or above.count("/") < 2 or above.startswith(_OF_THE_IMAGE))
    for role, target in zip(_ROLES, (paths.root, paths.work, above), strict=True):
        name = create(engine, f"{session.name}-{role}", {**session.labels, WORKSPACE_LABEL: role})
        made += [Mount(name, target, kind="volume")] if is_free or target != above else []
    return made


def own_copy(engine: Engine, session: Session, image: Image, empty: Sequence[Mount] = ()) -> None:
    """Give the user the copy's volumes. The session's own root may lack the privileges to.
    If their mounts are known to be `empty`, no helper has to start."""
    with suppress(EngineError):  # such as with --read-only
        if empty:
            path = f"/containers/{session.name}/archive?path=/&copyUIDGID=false"
            engine.api("PUT", path, _owned_folders(image, empty))
            return
    helper = ContainerSpec(image.tag, ["/bin/sh", "-c", _OWN, image.system.user])
    helper.mounts = [Mount(f"{session.name}-{role}", f"/{role}", kind="volume") for role in _ROLES]
    container.run_helper(engine, session, helper)


def _owned_folders(image: Image, empty: Sequence[Mount]) -> bytes:
    """Return an archive in which the mounts' folders are the user's."""
    import tarfile

    archive = b""
    for mount in empty:
        folder = tarfile.TarInfo(mount.target.lstrip("/"))
        folder.type, folder.mode, folder.mtime = tarfile.DIRTYPE, 0o755, int(time.time())
        if not image.system.rootless:
            folder.uid, folder.gid = os.getuid(), os.getgid()
        archive += folder.tobuf()
    # Only the end mark follows: Podman leaves any padding unread, which resets the connection.
    return archive + bytes(2 * tarfile.BLOCKSIZE)


def remove_unused(engine: Engine, session: Session) -> None:
    """Remove the outputs and policies that were made for a container that is gone."""
    mounted = repr([each["Mounts"] for each in container.of_session(engine, session)])
    ours = (f"{session.name}-output-", f"{session.name}-policy-")
    for volume in engine.labelled("volumes", f"{NAME_LABEL}={session.name}"):
        if volume["Name"].startswith(ours) and repr(volume["Name"]) not in mounted:
            container.remove_volume(engine, volume["Name"])
    for folder in session.outputs_dir.glob("*/"):
        if folder.is_dir() and folder.name not in mounted:
            with suppress(OSError):  # files of root's wait for `down`
                files.remove_tree(folder)


def has_copy(engine: Engine, session: Session) -> bool:
    return bool(engine.api("GET", f"/volumes/{session.name}-work"))


def remove_copy(engine: Engine, session: Session) -> None:
    for role in _ROLES:
        container.remove_volume(engine, f"{session.name}-{role}")
