"""A bound worktree, with a git folder and protected folders that are the session's own.

After each turn the host runs git and hooks in this folder, so whatever steers them is code on the
host. docs/reference/security.md lists what is still open.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from shlex import quote

from spwn_env.errors import FAILURES, SpwnEnvError, explain
from spwn_env.model import protected
from spwn_env.model.plan import Facts, Plan
from spwn_env.model.record import BindState
from spwn_env.model.session import PORTABLE_WORKTREE, RUN_INSIDE, SCRIPTS_INSIDE, all_sessions
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Keep, Mounting, Observation
from spwn_env.util import files, output
from spwn_env.workspaces import private_git
from spwn_env.workspaces.base import Changed, Synced, Watched, Workspace, shared_git_paths
from spwn_env.workspaces.git import settings


class BindWorkspace(Workspace):
    def prepare(self) -> None:
        session, state = self.session, self._state
        state.has_private_git = self.support.isolates and self.spec.git == "private"
        state.private_folders = []
        if state.has_private_git:
            state.private_folders = protected.coverable(session.repo, session.git_config)
            private_git.make_empty(session)

    def gather(self, facts: Facts) -> None:
        if not self.support.isolates:
            return
        session, repo = self.session, self.session.repo
        facts.worktree = PORTABLE_WORKTREE
        facts.command_env |= settings.variables(SCRIPTS_INSIDE)
        facts.workspace_mounts += (
            Mount(repo.worktree, repo.worktree),
            Mount(str(session.scripts_dir), SCRIPTS_INSIDE, read_only=True),
            Mount(str(session.run_dir), RUN_INSIDE),
        )
        if self.has_own_git:
            self._add_private_mounts(facts)
        else:
            facts.command_env |= settings.overrides(repo, SCRIPTS_INSIDE)
            facts.workspace_mounts.append(Mount(repo.common_dir, repo.common_dir))

    def after_plan(self, plan: Plan) -> None:
        if not self.support.isolates:
            return
        session, repo, state = self.session, self.session.repo, self._state
        session.install_scripts({})
        if not session.worktree_link.is_symlink():
            with suppress(FileNotFoundError):
                session.worktree_link.rmdir()  # a cached setup's mount point
            session.worktree_link.symlink_to(repo.worktree)
        for path in (outputs := self._in_worktree(plan.outputs)):
            if os.path.realpath(path) != path or os.path.isfile(path):
                cause = f"{path} is not a plain folder, and setup fills it."
                raise SpwnEnvError(cause, "Remove it.")
            os.makedirs(path, exist_ok=True)
        if self.has_own_git:
            private_git.make_sources(session, plan.mounts)

        covered = [*state.private_folders, *plan.outputs]
        state.empty_folders = sorted({*state.empty_folders, *plan.outputs})
        state.mount_points = {name: files.folder_id(f"{repo.worktree}/{name}") for name in covered}
        state.mount_points_changed, state.folders = self._last_change(), self._folder_ids()
        # A mount point inside a folder that is still empty would pass for the session's change.
        empty = (repo.common_dir, *self._in_worktree(state.private_folders))
        targets = [*(mount.target for mount in plan.mounts), *outputs]
        if plan.for_setup or any(t.startswith(f"{top}/") for t in targets for top in empty):
            self.during_create()

    def during_create(self) -> None:
        if self.has_own_git and self.session.unfinished_git.exists():
            private_git.set_up(self.provider)

    def inside_files(self) -> dict[str, str]:
        if not self.support.isolates:
            return {}
        return settings.for_commands(self.session, SCRIPTS_INSIDE, self._state.empty_folders)

    def started(self, plan: Plan) -> None:
        """Check out the submodules for setup: only the session's git can make their folders."""
        if os.path.isdir(f"{self.session.repo.git_dir}/modules"):
            self.session.in_step.unlink(missing_ok=True)
            self.sync("host")

    def after_setup(self) -> None:
        """Bring home any submodule that setup has checked out, or the host's git would fail."""
        if os.path.exists(f"{self.session.repo.worktree}/.gitmodules"):
            self.sync()

    def inspect(self, seen: Observation) -> Observation:
        was, has_worktree = self._state.folders, os.path.isdir(self.session.repo.worktree)
        if was and was != self._folder_ids() and has_worktree and seen.status != "missing":
            return Observation("stopped", "had a folder that was deleted and made again", True)
        return seen

    def refresh(self) -> str | None:
        if not (dead := self._dead_folders()):
            return None
        return f"lost {dead[0]}" if self._mounting.restarts_unnoticed else self.restart_for(dead[0])

    def conditions(self) -> Iterator[str]:
        if self._dead_folders():
            yield "false"
        worktree, stamp = self.session.repo.worktree, '"$spwn_folder/record.json"'
        for name in self._state.mount_points:
            path = quote(f"{worktree}/{name}")
            if name in self._state.private_folders:
                yield f"[ -e {path}/{private_git.KEEP} ]"
            else:
                yield f"[ -e {path} ] && ! [ {path} -nt {stamp} ]"

    def sync(self, changed: Changed = "both") -> Synced:
        if not self.has_own_git:
            return Synced()
        return Synced(private_git.carry(self.provider, by_host=changed == "host"))

    def watched(self) -> Watched:
        session, repo, entry = self.session, self.session.repo, private_git.entry_of(self.session)
        urgent = [session.private_git / "refs", session.private_files]
        urgent += (entry / name for name in ("HEAD", "index", "modules"))
        urgent += [Path(repo.common_dir, "refs/heads", repo.branch or "HEAD")]
        urgent += (Path(repo.git_dir, name) for name in ("HEAD", "index", "logs/HEAD"))
        urgent += [Path(repo.worktree, ".git")] if repo.git_dir != repo.common_dir else []
        shared = shared_git_paths(repo)
        for name in self._state.private_folders:
            shared += (p for p in Path(repo.worktree, name).glob("*") if p.name != "worktrees")
        return Watched(urgent, shared)

    @property
    def has_own_git(self) -> bool:
        return self._state.has_private_git

    def has_copy_of(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{top}/") for top in self._state.private_folders)

    def is_git_at_work(self) -> bool:
        return (private_git.entry_of(self.session) / "index.lock").exists()

    def save_work(self, keep: Keep) -> None:
        """Bring the commits home. The files are here already, and git outlives a rebuild."""
        session = self.session
        if not self.has_own_git:
            return
        try:
            private_git.bring_home(self.provider, git_stays=keep == "all")
        except FAILURES as error:
            if keep == "all":
                output.warn(f"{explain(error).cause}\nEdits in other worktrees may be lost.")
                return
            kept = files.private_dir(session.kept_dir) / f"git-{time.time_ns()}"
            with suppress(FileNotFoundError):
                session.private_git.rename(kept)
                output.warn(f"{explain(error).cause}\nCommits that are not here are in {kept}.")
        session.show_notices()

    def remove(self, keep: Keep) -> None:
        session = self.session
        if keep == "all":
            return
        if self.has_own_git:
            from spwn_env.workspaces.git import history

            history.release(session.repo, session.name, session.history_file)
        session.history_file.unlink(missing_ok=True)
        files.remove_tree(session.private_git.parent)
        if self._has_other_sessions():  # removing a folder would end their mount on it
            return
        for name in self._state.private_folders:
            private_git.remove_folder(session, name)
        for path in self._in_worktree(self._state.empty_folders):
            with suppress(OSError):
                os.rmdir(path)

    @property
    def _state(self) -> BindState:
        return self.session.state.bind

    @property
    def _mounting(self) -> Mounting:
        assert self.provider.mounting
        return self.provider.mounting

    def _in_worktree(self, names: Iterable[str]) -> list[str]:
        return [f"{self.session.repo.worktree}/{name}" for name in names]

    def _add_private_mounts(self, facts: Facts) -> None:
        session, repo, ours = self.session, self.session.repo, facts.workspace_mounts
        configured = self.spec.mounts_inside(repo.worktree, repo.worktree, facts.system.home)
        for target, source in private_git.surroundings(session).items():
            others = (*facts.mounts, *configured, *ours)
            is_needed = Path(facts.system.home).is_relative_to(target) or target.count("/") < 2
            is_taken = any(Path(target).is_relative_to(mount.target) for mount in others)
            if not (is_needed or is_taken) and os.access(target, os.W_OK):
                ours.append(Mount(str(source), target))
        ours += private_git.mounts(session)
        for name in self._state.private_folders:
            # A mount point cannot be renamed, but a plain folder above it could.
            above = (f"{repo.worktree}/{folder}" for folder in Path(name).parents[:-1])
            ours += (Mount(path, path) for path in above)
            ours.append(Mount(str(session.private_files / name), f"{repo.worktree}/{name}"))
        covered = self._in_worktree(self._state.private_folders)
        for path in (*protected.home_folders(), *protected.nested_worktrees(repo)):
            is_exposed = path.is_relative_to(repo.worktree) and path.exists()
            if is_exposed and not any(map(path.is_relative_to, covered)):
                ours.append(Mount(str(path), str(path), read_only=True))

    def _dead_folders(self) -> list[str]:
        """List the mounts that ended when the host deleted their source, or what they cover."""
        state, repo = self._state, self.session.repo
        points = {f"{repo.worktree}/{name}": was for name, was in state.mount_points.items()}
        dead = [path for path, was in points.items() if files.folder_id(path) != was]
        # A folder that is made again often gets the same inode, and then only the session can tell.
        is_in_doubt = not dead and (changed := self._last_change()) != state.mount_points_changed
        if is_in_doubt and not (dead := self._unmounted(list(points))):
            state.mount_points_changed = changed
            self.session.save()
        inner = (f"{repo.worktree}/", f"{repo.common_dir}/")  # such as another session's worktree
        for path, was in state.sources.items():
            if was and not path.startswith(inner) and files.folder_id(path) not in (0, was):
                dead.append(path)
        return dead

    def _last_change(self) -> int:
        folders = filter(os.path.isdir, self._in_worktree(self._state.mount_points))
        return max((os.stat(path).st_ctime_ns for path in folders), default=0)

    def _unmounted(self, paths: list[str]) -> list[str]:
        if self._mounting.restarts_unnoticed:
            return paths
        if not self._mounting.is_running():
            return []
        with self.provider.shell() as shell:
            table = shell.run("cat /proc/self/mountinfo")
        points = {line.split(b" ")[4] for line in table.splitlines()}
        return [path for path in paths if _as_in_mountinfo(path) not in points]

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


def _as_in_mountinfo(path: str) -> bytes:
    return re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(path))
