"""Who may be root in a container. Setup may; a pane never is: it would leave files of root's."""

from spwn_env.model.spec import Spec
from spwn_env.model.system import System


def step_user(spec: Spec, system: System) -> str:
    return "0" if spec.user == "root" and spec.steps else system.user


def steps_may_use_sudo(spec: Spec, system: System) -> bool:
    """Setup often has `sudo apt-get`. Then each pane gives up privileges, not the container."""
    has_tools = {"sudo", "setpriv"} <= set(system.programs)
    return bool(spec.steps) and has_tools and not keeps_privileges(spec)


def steps_can_be_root(spec: Spec, system: System) -> bool:
    """Whether setup may leave files of root's."""
    return spec.user == "root" or ("sudo" in system.programs and bool(spec.steps))


def keeps_privileges(spec: Spec) -> bool:
    return any("no-new-privileges" in arg and arg.endswith("false") for arg in spec.run_args)
