"""What a session's container is to be: a Plan, in the engine's terms."""

from typing import Any

from msgspec.structs import replace

from spwn_env.model.plan import Plan
from spwn_env.model.spec import DEFAULT_PIDS, Spec
from spwn_env.providers import mounts
from spwn_env.providers.docker import container, privileges
from spwn_env.providers.docker.container import Container, ContainerSpec


def has_program(spec: Spec) -> bool:
    """Whether it runs something by itself; see main_command.py."""
    return bool(spec.entrypoints) or not spec.override_command


def describe(own: Container, spec: Spec, plan: Plan, image: str) -> ContainerSpec:
    system, limits = plan.system, spec.limits
    new = ContainerSpec(image, {"HOME": system.home, **plan.env}, list(plan.mounts))
    new.secret_env = plan.secret_env
    new.args = [*spec.run_args, f"--pids-limit={limits.pids or DEFAULT_PIDS}"]
    if limits.memory:
        new.args += [f"--memory={limits.memory}", f"--memory-swap={limits.memory}"]
    if limits.cpus:
        new.args.append(f"--cpus={limits.cpus}")
    if not (privileges.steps_may_use_sudo(spec, system) or privileges.keeps_privileges(spec)):
        new.args.append("--security-opt=no-new-privileges")
    if system.selinux:  # the other way would relabel the user's files
        new.args.append("--security-opt=label=disable")
    # Docker 20.10 gives a later root no capabilities unless the main process is root too.
    new.args.append(f"--user={privileges.step_user(spec, system)}")
    if has_program(spec):
        from spwn_env.providers.docker import main_command

        main_command.describe(new, spec, plan, _named_image(own)["Config"])
    new.args += [] if new.command else ["--no-healthcheck"]
    return new


def add_second_paths(own: Container, spec: Spec, new: ContainerSpec) -> None:
    """Show the worktree where a devcontainer expects it, and where copied files say that it is."""
    session, worktree = own.session, own.session.repo.worktree
    if not (spec.workspace_folder or session.state.former_worktrees):
        return
    from spwn_env.providers.docker import second_paths, volumes

    if spec.workspace_folder and (paths := second_paths.of(spec, session.repo)):
        volumes.share_between_paths(own.engine, session, new, _named_image(own))
        new.mounts = second_paths.repeated(new.mounts, worktree, paths)
    free = second_paths.free(session.state.former_worktrees, new.mounts)
    new.mounts = second_paths.repeated(new.mounts, worktree, free)
    mounts.make_mount_points(new.mounts)


def add_record(own: Container, new: ContainerSpec) -> None:
    """As it will be, so that a lost record can be recovered."""
    record = replace(own.session.record, stage="created", was_ready=True, fork=None)
    if len(label := container.as_label(record)) < 60_000:  # Docker's longest line
        new.record = label


def _named_image(own: Container) -> Any:
    wanted = own.session.record.fingerprints["image"]
    return own.engine.inspect("images", wanted) or {"Id": wanted, "Config": {}}
