"""Who may be root in a container. Setup may; a pane never is: it would leave files of root's."""

from spwn_env import scripts
from spwn_env.model.spec import Spec
from spwn_env.model.system import System
from spwn_env.providers.docker.container import Container


def step_user(spec: Spec, system: System) -> str:
    return "0" if (spec.user == "root" or system.for_root) and spec.steps else system.user


def with_new_uid(written: str, system: System) -> str:
    """For `--user`. A number may be the uid that the user had in the image."""
    user, colon, group = written.partition(":")
    if user not in (system.user, system.former_uid):
        return written
    return system.user if group.isdecimal() else system.user + colon + group


def steps_may_use_sudo(spec: Spec, system: System) -> bool:
    """Setup often has `sudo apt-get`. Then each pane gives up privileges, not the container."""
    has_tools = {"sudo", "setpriv"} <= set(system.programs)
    return bool(spec.steps) and has_tools and not keeps_privileges(spec)


def steps_can_be_root(spec: Spec, system: System) -> bool:
    """Whether setup may leave files of root's."""
    is_possible = system.for_root or "sudo" in system.programs
    return spec.user == "root" or (is_possible and bool(spec.steps))


def hand_back(own: Container, system: System) -> None:
    """Give the user what setup made as root in the home folder, and in the worktree's volumes."""
    spec, worktree = own.session.spec, own.session.repo.worktree
    if system.rootless or step_user(spec, system) != "0" or not (found := own.find()):
        return
    shared = {mount.source for mount in spec.mounts if not mount.private}
    folders, spared = [system.home], []
    for mount in found["Mounts"]:
        target = mount["Destination"]
        if mount["Type"] == "bind" or mount.get("Name") in shared:
            spared.append(target)
        elif target.startswith((f"{worktree}/", f"{system.home}/")):
            folders.append(target)
    own.sh("0", scripts.source("inside/hand-back.sh"), system.user, *folders, "--", *spared)


def keeps_privileges(spec: Spec) -> bool:
    return any("no-new-privileges" in arg and arg.endswith("false") for arg in spec.run_args)
