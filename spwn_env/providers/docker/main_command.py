"""What a container runs by itself: features' entrypoints, and the image's or service's command."""

import re
import time
from typing import Any

from spwn_env.config import variables
from spwn_env.model.plan import Plan
from spwn_env.model.spec import Spec
from spwn_env.providers.docker import privileges
from spwn_env.providers.docker.container import ENDED, Container, ContainerSpec
from spwn_env.util import files, output, process

_TIME_TO_FAIL = 0.3  # seconds


def describe(new: ContainerSpec, spec: Spec, plan: Plan, image: Any) -> None:
    """`image` is the config of the image that the user named."""
    new.entrypoints = list(spec.entrypoints)
    if not spec.override_command:
        entrypoint = image.get("Entrypoint") if spec.entrypoint is None else spec.entrypoint
        default = image.get("Cmd") if spec.entrypoint is None else None
        command = default if spec.command is None else spec.command
        words = (*(entrypoint or []), *(command or []))
        is_ours = any(variables.carrier(word) in spec.late_env for word in words)
        new.command = list(variables.with_carriers(words) if is_ours else words)
    if not (new.entrypoints or new.command):
        return
    user = privileges.with_new_uid(spec.container_user or image.get("User") or "0", plan.system)
    if new.entrypoints and user not in ("0", "root"):  # features count on being root
        if not new.command:
            user = "0"
        elif plan.system.libc == "glibc":  # with it comes GNU's chroot, which changes user
            new.command[:0] = ["/usr/sbin/chroot", f"--userspec={user}", "--skip-chdir", "/"]
            user = "0"
    new.args.append(f"--user={user}")
    new.args += [f"--workdir={spec.working_dir}"] if spec.working_dir else []
    new.env |= spec.env | plan.env
    if plan.copy:
        wait = f"until [ -e {_synced(plan)} ]; do sleep 0.1 || sleep 1; done"
        new.entrypoints.insert(0, wait)


def release(own: Container, plan: Plan) -> None:
    """The worktree's files are there. Say so if the command fails at once."""
    if plan.copy:
        own.sh(plan.system.user, ': >"$1"', _synced(plan))
    if not own.session.spec.override_command:
        time.sleep(_TIME_TO_FAIL)
        said = printed(own, 10)
        if ended := re.search(f"(?m){ENDED} (\\d+)$", said):
            output.warn(
                f"The container's own command exited with {ended[1]}. Its output ends:\n"
                f"{said.replace(ended[0], '').strip()[-2000:]}\n"
                "The session works without it. It runs again when the container next starts."
            )


def printed(own: Container, lines: int) -> str:
    argv = own.engine.argv("logs", f"--tail={lines}", own.name)
    done = process.run(argv, env=own.engine.environment(), timeout=30)
    return output.harmless(done.stdout + done.stderr).strip()


def _synced(plan: Plan) -> str:
    """A file that any user may see, and that a new container lacks, even one from a snapshot."""
    return f"/tmp/.spwn-env-synced-{files.digest(plan.worktree)}"
