"""The container in which a session's commands run: its description, and its own command."""

import re
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from spwn_env.config import variables
from spwn_env.model.plan import MainCommand, Plan
from spwn_env.model.session import Session
from spwn_env.model.spec import DEFAULT_PIDS, DEFAULT_SHM, Mount
from spwn_env.providers.docker import container, images, privileges
from spwn_env.providers.docker.container import BARE_LABEL, RECORD_LABEL, Container
from spwn_env.providers.docker.container_spec import IDLE, ContainerSpec
from spwn_env.util import files, output

_ENDED = "spwn-env: the command exited with"
_TIME_TO_FAIL = 0.3  # seconds


def describe(plan: Plan, image_config: Mapping[str, Any], *, held: bool) -> ContainerSpec:
    """Put a Plan in the engine's terms. `image_config` is of the image that the user named.
    If the container is `held`, its own command waits for `release`."""
    new = ContainerSpec(
        plan.image,
        user=privileges.main_user(plan),
        env={"HOME": plan.system.home, **plan.env},
        secret_env=plan.secret_env,
        mounts=list(plan.mounts),
        network="",
        limits=replace(plan.limits, pids=plan.limits.pids or DEFAULT_PIDS, shm=_shm(plan)),
        cap_drop=privileges.dropped_capabilities(plan),
        new_privileges=privileges.allows_new_privileges(plan),
        selinux=not plan.system.selinux,
        platform=images.session_platform(plan),
        run_args=plan.run_args,
    )
    if not (main := plan.main_command):
        return new
    lines, command = list(main.entrypoints), _command(main, image_config)
    if not (lines or command):
        return new
    user = privileges.with_new_uid(main.user or image_config.get("User") or "0", plan.system)
    if lines and user not in ("0", "root"):  # features count on being root
        if not command:
            user = "0"
        elif plan.system.libc == "glibc":  # with it comes GNU's chroot, which changes user
            command[:0] = ["/usr/sbin/chroot", f"--userspec={user}", "--skip-chdir", "/"]
            user = "0"
    env, paths = variables.split_paths(main.env, plan.paths.work)
    lines[:0] = [paths] if paths else []
    if held:
        lines.insert(0, f"until [ -e {_release_file(plan)} ]; do sleep 0.1 || sleep 1; done")
    # All of it runs in the background, so the container outlives it.
    run = f'"$@" || echo "{_ENDED} $?" >&2' if command else ":"
    script = "\n".join(['(eval "${SPWN_ENV_VALUES-}"', *lines, f"{run}) &", IDLE])
    new.command, new.user = ["/bin/sh", "-c", script, "sh", *command], user
    new.workdir, new.healthcheck = main.working_dir or "", bool(command)
    new.env |= env | plan.env
    return new


def record_label(session: Session) -> dict[str, str]:
    """Return a label with the record as it will be, from which a lost one can be recovered."""
    record = replace(session.record, stage="created", was_ready=True, fork=None, replaced=None)
    label = container.as_label(record)
    return {RECORD_LABEL: label} if len(label) < 60_000 else {}  # Docker's longest line


def release(main: Container, plan: Plan, *, held: bool) -> None:
    """Let the container's own command start, and warn if it fails at once."""
    if not plan.main_command:
        return
    if held:
        main.sh(plan.system.user, ': >"$1"', _release_file(plan))
    if not plan.main_command.is_overridden:
        time.sleep(_TIME_TO_FAIL)
        said = main.logs(10)
        if ended := re.search(f"(?m){_ENDED} (\\d+)$", said):
            output.warn(
                f"The container's own command exited with {ended[1]}. Its output ends:\n"
                f"{said.replace(ended[0], '').strip()[-2000:]}\n"
                "The session works without it. It runs again when the container next starts."
            )


def run_bare(main: Container, image: str, mounts: list[Mount]) -> None:
    """Replace a container that is not running by one that only reaches its files, to save work.

    Starting it would run its programs, and fails once a port is taken or a mount's source is gone.
    """
    found, saved = main.find(), _saved_tag(main)
    if not found or BARE_LABEL in found["Config"]["Labels"]:
        if main.engine.inspect("images", saved):  # by an attempt that was killed
            image = saved
    elif _has_unmounted_worktree(main, found):
        no_secrets = {name: "" for name in container.variables(found) if name != "PATH"}
        container.commit(main.engine, main.session, main.name, image := saved, {}, env=no_secrets)
    main.remove()
    main.run(ContainerSpec(image, mounts=mounts, labels={BARE_LABEL: "true"}))


def remove(main: Container) -> None:
    main.remove()
    if main.engine.inspect("images", _saved_tag(main)):
        main.engine.api("DELETE", f"/images/{_saved_tag(main)}")


def _shm(plan: Plan) -> int | None:
    """Return the size of /dev/shm, or None if the config provides that folder in another way."""
    has_flag = any(re.match("--shm-size|--ipc=(?!private|shareable)", arg) for arg in plan.run_args)
    is_mounted = any(mount.target == "/dev/shm" for mount in plan.mounts)
    return plan.limits.shm or (None if has_flag or is_mounted else DEFAULT_SHM)


def _command(main: MainCommand, image_config: Mapping[str, Any]) -> list[str]:
    if main.is_overridden:
        return []
    entrypoint = image_config.get("Entrypoint") if main.entrypoint is None else main.entrypoint
    default = image_config.get("Cmd") if main.entrypoint is None else None
    words = (*(entrypoint or []), *((default if main.command is None else main.command) or []))
    has_host_values = any(variables.carrier(word) in main.late_names for word in words)
    return list(variables.with_carriers(words) if has_host_values else words)


def _release_file(plan: Plan) -> str:
    """Name a file that any user may see, and that even a container from a snapshot lacks."""
    return f"/tmp/.spwn-env-synced-{files.digest(plan.worktree)}"


def _has_unmounted_worktree(main: Container, found: Any) -> bool:
    """Tell whether a git worktree lies in the container's own files, as in /tmp."""
    if container.observe(main.engine, found).status == "missing":
        return False
    mounted = {mount["Destination"] for mount in found["Mounts"]}
    changes = main.engine.api("GET", f"/containers/{main.name}/changes", timeout=3600) or ()
    return any(each["Path"].endswith("/.git") and each["Path"] not in mounted for each in changes)


def _saved_tag(main: Container) -> str:
    return f"spwn-env/stopped:{main.name}"
