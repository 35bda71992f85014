"""What the providers share whose environments see the host's own files: Docker and local."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from spwn_env.entry import launcher
from spwn_env.entry.launcher import RUN_INSIDE, SCRIPTS_INSIDE
from spwn_env.features import secrets, steps
from spwn_env.features.agents import login, mounted
from spwn_env.model.session import Session, all_sessions
from spwn_env.model.spec import Mount
from spwn_env.util import files, output
from spwn_env.workspaces import bind, git_settings, guards

# One path that leads to the worktree in every session, for files that record where they were made.
WORKTREE = f"{SCRIPTS_INSIDE}/worktree"


def provision(
    session: Session, home: str, *, with_agents: bool = True
) -> tuple[list[Mount], dict[str, str]]:
    """Make what an isolated environment mounts. Returns the mounts, and variables to go with it."""
    repo, place = session.repo, session.record.place
    git_config = repo.git_config()
    layout = bind.lay_out(repo, git_config)
    cache = session.spec.cache
    outputs = cache.outputs if cache and steps.is_cached(session.spec) else ()
    place["empty_folders"] = [*layout.empty_folders, *outputs]
    rules = git_settings.ignore_rules(git_config, place["empty_folders"])
    settings = git_settings.config_files(git_config, repo, SCRIPTS_INSIDE)
    launcher.install_scripts(session, {"gitignore": rules, **settings})
    link = session.scripts_dir / "worktree"
    if not link.is_symlink():
        with suppress(FileNotFoundError):
            link.rmdir()  # a cached setup's mount point
        link.symlink_to(repo.worktree)
    bind.make_folders(repo, outputs)
    if (Path(repo.common_dir) / "objects/info/alternates").exists():
        output.warn(
            "This repo borrows objects from another, which git inside cannot see.\n"
            "Run `git repack -a -d` and delete objects/info/alternates, or put it in `mounts`."
        )
    guards.arm(session, layout, git_config, [os.path.join(repo.worktree, n) for n in outputs])

    env = git_settings.variables(repo, SCRIPTS_INSIDE)
    of_agents: list[Mount] = []
    if with_agents:
        of_agents, agent_env = mounted.provision(session, home, secrets.resolve(session))
        env |= agent_env
    ours = [
        Mount(str(session.scripts_dir), SCRIPTS_INSIDE, read_only=True),
        Mount(str(session.run_dir), RUN_INSIDE),
    ]
    granted = [_placed(session, mount, home) for mount in session.spec.mounts]
    return bind.merged(of_agents, granted, layout.mounts, ours), env


def write_scripts(session: Session, env: Mapping[str, str], *, inside: bool) -> None:
    """`inside`: commands see our folders at the paths of `furnish`, and not at the host's."""
    texts = launcher.inside_scripts(
        session,
        env,
        worktree=session.repo.worktree,
        run_dir=RUN_INSIDE if inside else str(session.run_dir),
        path_suffix=mounted.BIN_INSIDE if inside else "",
        memory_limit=str(session.spec.limits.memory or ""),
    )
    launcher.install_scripts(session, texts)


def launcher_text(session: Session, part: str, **variables: str) -> str:
    is_isolated = "guards" in session.record.place
    return launcher.script(
        session,
        part,
        "host/direct.sh",
        detach=launcher.detach_command(),
        values=str(secrets.script_path(session)),
        guards_are_untouched=guards.shell_test(session),
        login_is_shared=login.shell_test() if is_isolated else ":",
        has_agent_folders="yes" if is_isolated else "",
        **variables,
    )


def remove(session: Session) -> None:
    guards.report_changes(session, guards.replaced(session))
    mounted.remove(session)
    if not _worktree_has_other_sessions(session):
        bind.remove_empty_folders(session.repo, session.record.place.get("empty_folders", []))
    files.remove_tree(session.folder / "home")


def _worktree_has_other_sessions(session: Session) -> bool:
    """Removing a folder would end their guard on it."""
    wanted = os.fsencode(session.repo.worktree)
    for other in all_sessions():
        with suppress(OSError):
            link = os.readlink(os.fsencode(other.scripts_dir / "worktree"))
            if link == wanted and other.folder.name != session.folder.name:
                return True
    return False


def _placed(session: Session, mount: Mount, home: str) -> Mount:
    target, second_path = mount.target, session.spec.workspace_folder
    if second_path and target.startswith(f"{second_path}/"):
        target = session.repo.worktree + target[len(second_path) :]
    return replace(mount, target=target).in_home(home)
