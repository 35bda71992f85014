"""The `bind` workspace: the environment sees the host's worktree, at its own path.

After each turn the host runs git and hooks in this folder, so whatever steers them is code on the
host. docs/security.md lists what the guards cannot close.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spwn_env.environment import Workspace
from spwn_env.errors import SpwnEnvError
from spwn_env.model.plan import Plan
from spwn_env.model.session import PORTABLE_WORKTREE, RUN_INSIDE, SCRIPTS_INSIDE, all_sessions
from spwn_env.model.spec import Mount
from spwn_env.providers.base import BindProvider, Keep, Observation
from spwn_env.util import files, output
from spwn_env.workspaces import git_settings, guards


class BindWorkspace(Workspace):
    provider: BindProvider

    def contribute(self, plan: Plan) -> None:
        if not self.environment.support.isolates:
            return
        session, repo = self.session, self.session.repo
        guards.report_changes(session, guards.replaced(session))
        git_config = repo.git_config()
        layout = guards.lay_out(repo, git_config)
        session.state.empty_folders = [*layout.empty_folders, *plan.outputs]
        rules = git_settings.ignore_rules(git_config, session.state.empty_folders)
        settings = git_settings.config_files(git_config, repo, SCRIPTS_INSIDE)
        session.install_scripts({"gitignore": rules, **settings})
        if not session.worktree_link.is_symlink():
            with suppress(FileNotFoundError):
                session.worktree_link.rmdir()  # a cached setup's mount point
            session.worktree_link.symlink_to(repo.worktree)
        outputs = [os.path.join(repo.worktree, name) for name in plan.outputs]
        for path in outputs:
            if os.path.realpath(path) != path or os.path.isfile(path):
                raise SpwnEnvError(
                    f"{path} is not a plain folder, and setup fills it.", "Remove it."
                )
            os.makedirs(path, exist_ok=True)
        if (Path(repo.common_dir) / "objects/info/alternates").exists():
            output.warn(
                "This repo borrows objects from another, which git inside cannot see.\n"
                "Run `git repack -a -d` and delete objects/info/alternates, or put it in `mounts`."
            )
        guards.arm(session, layout, git_config, outputs)
        session.state.folders = self._folder_ids()

        plan.worktree = PORTABLE_WORKTREE
        plan.command_env |= git_settings.variables(repo, SCRIPTS_INSIDE)
        self.place_mounts(plan, repo.worktree)
        plan.mount(
            *layout.mounts,
            Mount(str(session.scripts_dir), SCRIPTS_INSIDE, read_only=True),
            Mount(str(session.run_dir), RUN_INSIDE),
        )

    def created(self, plan: Plan) -> None:
        guards.settle(self.session)  # the mount points are new

    def inspect(self, seen: Observation) -> Observation:
        was = self.session.state.folders
        is_replaced = (
            was and was != self._folder_ids() and os.path.isdir(self.session.repo.worktree)
        )
        if is_replaced and seen.status != "missing":
            return Observation("stopped", "had a folder that was deleted and made again", True)
        return seen

    def refresh(self) -> str | None:
        session = self.session
        if session.state.guards is None:
            return None
        if self.provider.restarts_unnoticed:
            if guards.touched(session):
                self.provider.start(self.environment.plan, restart=True)
                session.save()
            guards.report_changes(session, [])
            return None
        if (dead := self._dead_folders()) and (why := self.restart_for(dead[0])):
            return why
        guards.forget_gone(session)
        exposed = guards.touched(session)
        exposed = exposed and guards.unmounted(exposed, self.provider.mount_table())
        guards.report_changes(session, exposed)
        if not exposed:
            guards.settle(session)
        elif not session.open_panes() and self.provider.is_idle():
            return f"lost its mount on {exposed[0]}, which the host replaced"
        elif session.state.guards.exposed != exposed:
            session.state.guards.exposed = exposed
            session.save()
            output.warn(
                f"The host replaced {', '.join(exposed)}, which ended our mount on it.\n"
                "Until that is back, the session sees the host's own and can change it. "
                "It comes back once nothing runs inside, or with `spwn-env up --rebuild`."
            )
        return None

    def conditions(self) -> Iterator[str]:
        yield "false" if self._dead_folders() else guards.shell_test(self.session)

    def before_turn_commit(self) -> None:
        # It saves the record. An `up` that holds the lock reports the same.
        with suppress(BlockingIOError), files.locked(self.session.folder, wait=False):
            if self.session.load():
                guards.report_changes(self.session, guards.replaced(self.session))

    def save_work(self, keep: Keep) -> None:
        """It is all on the host already."""

    def remove(self, keep: Keep) -> None:
        if keep == "all":
            return
        session = self.session
        guards.report_changes(session, guards.replaced(session))
        # Removing a folder would end another session's guard on it.
        for name in () if self._has_other_sessions() else session.state.empty_folders:
            with suppress(OSError):
                os.rmdir(os.path.join(session.repo.worktree, name))

    def _dead_folders(self) -> list[str]:
        """Mounted folders that were deleted and made again. Guards have a test of their own."""
        repo, sources = self.session.repo, self.session.state.sources.items()
        guarded = (f"{repo.worktree}/", f"{repo.common_dir}/")
        dead = (path for path, was in sources if was and files.folder_id(path) not in (0, was))
        return [path for path in dead if not path.startswith(guarded)]

    def _folder_ids(self) -> list[int]:
        session = self.session
        folders = (session.repo.worktree, session.run_dir, session.scripts_dir)
        return list(filter(None, map(files.folder_id, map(str, folders))))

    def _has_other_sessions(self) -> bool:
        for other in all_sessions():
            with suppress(OSError):
                is_here = os.readlink(other.worktree_link) == self.session.repo.worktree
                if is_here and other.folder.name != self.session.folder.name:
                    return True
        return False
