"""The `sync` workspace: the environment has a copy of the worktree, which we keep in step."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import join, quote
from typing import TYPE_CHECKING

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, Unreachable, UsageError, explain
from spwn_env.features.agents import agents_in_use, login
from spwn_env.model import copies
from spwn_env.model.plan import Facts, Plan
from spwn_env.model.system import System
from spwn_env.providers.base import Keep, Observation, Storage
from spwn_env.util import files, output, process
from spwn_env.util.git import Git
from spwn_env.workspaces.base import Changed, Gone, Synced, Watched, Workspace, shared_git_paths
from spwn_env.workspaces.git import settings

if TYPE_CHECKING:
    from spwn_env.workspaces.sync.connection import Connection
    from spwn_env.workspaces.sync.peer import Peer

_IGNORED = "ignored-files.tar"


class SyncWorkspace(Workspace):
    _connection: "Connection | None" = None
    _started: "Peer | None" = None

    def check(self, system: System | None) -> None:
        """Refuse a git that ignores the variables with which the sync turns off hooks."""
        git = process.require("git", "Install git.")
        printed = process.run([git, "--version"], timeout=10).stdout
        if [int(number) for number in re.findall(rb"\d+", printed)[:2]] < [2, 32]:
            raise UsageError("The sync needs git 2.32 or later on this machine.", "Upgrade git.")

    def prepare(self) -> None:
        copies.name_left_out(self.session.repo, self.spec.copy)
        state = self.session.state
        state.sync.paths = state.sync.paths or self._storage.paths()
        self.session.save()

    def gather(self, facts: Facts) -> None:
        facts.copy = paths = self.session.paths
        facts.worktree = paths.work
        facts.command_env |= settings.variables(paths.scripts)

    def during_create(self) -> None:
        """Do the host's share of a first sync."""
        from spwn_env.workspaces.sync import connection, first
        from spwn_env.workspaces.sync.peer import Peer

        repo, folder, config = self.session.repo, self.session.sync_dir, self.session.git_config
        with files.locked(folder):
            if not (folder / "ledger.json").exists():
                store = Git.of_store(folder / "store", repo.worktree)
                self._started = Peer.on_host(store, connection.compression(self.provider))
                first.start_store(self._started, repo, store, config)
                first.pack_history(repo, store, config)

    def inside_files(self) -> dict[str, str]:
        return settings.for_commands(self.session, self.session.paths.scripts)

    def started(self, plan: Plan) -> None:
        from spwn_env.workspaces.sync.connection import Connection

        started, self._started = self._started, None
        with (
            self.provider.shell() as shell,
            Connection(self.provider, shell=shell, started=started) as connection,
        ):
            connection.forget_lost_files()
            connection.sync()

    def inspect(self, seen: Observation) -> Observation:
        paths, transport = self.session.state.sync.paths, self.provider.transport
        if seen.status != "running":
            return seen
        with self.provider.shell() as shell:
            made = paths and shell.run(f"[ ! -f {quote(paths.scripts)}/env.sh ] || echo yes")
        return seen if made else Observation("missing", f"is gone from {transport.name}")

    def sync(self, changed: Changed = "both") -> Synced:
        from spwn_env.workspaces.sync.connection import Connection

        if self._connection:
            is_news, may_scan = changed == "session", changed != "watched"
            return self._connection.sync(only_for_news=is_news, may_scan=may_scan)
        if self.session.record.stage == "created" and self.provider.inspect().status == "running":
            with suppress(Gone), Connection(self.provider) as connection:
                return connection.sync()
        return Synced()

    def watched(self) -> Watched:
        from spwn_env.workspaces.sync.scope import synced_folders

        repo, paths, copied = self.session.repo, self.session.paths, self.spec.copy
        urgent = [Path(repo.git_dir, name) for name in ("HEAD", "index", "logs/HEAD", "MERGE_HEAD")]
        urgent += [path for agent in agents_in_use() for path in login.places(agent)]
        urgent += [Path(repo.worktree, name) for name in copied]
        agents = [paths.agent_folder(agent.name) for agent in agents_in_use()]
        agents += [f"{a}/{name}/" for a in agents for name in ("projects", "sessions", "tmp")]
        inside = ["perl", f"{paths.scripts}/watch.pl", f"{paths.root}/store", paths.work, *agents]
        store = self.session.sync_dir / "store"
        outside = ["perl", str(scripts.FOLDER / "inside/watch.pl"), str(store), repo.worktree]
        folders = partial(synced_folders, store, repo.worktree)
        return Watched(urgent, shared_git_paths(repo), folders, inside, outside)

    def connected(self, *, inspects: bool = False) -> "Connection":
        from spwn_env.workspaces.sync.connection import Connection

        self._connection = Connection(self.provider, inspects=inspects)
        return self._connection

    @property
    def connections(self) -> int:
        return self._connection.connections if self._connection else 0

    @property
    def has_own_git(self) -> bool:
        return self.session.state.sync.paths is not None

    def losses(self) -> list[str]:
        if not self.has_own_git or self._storage.has_copy():
            return []
        return ["the worktree's ignored files", "edits and commits that were not synced"]

    def pack_ignored_files(self) -> None:
        paths = self.session.paths
        outputs = self.spec.cache.outputs if self.spec.cache else ()  # setup makes these again
        listing = "git ls-files --others --ignored --exclude-standard --directory -z -- . "
        listing += join(f":!{path}" for path in outputs)
        enter = f"cd {quote(paths.work)}\n{scripts.exports(settings.variables(paths.scripts))}\n"
        with self.provider.shell() as shell:
            if names := shell.run(enter + listing).split(b"\0")[:-1]:
                lines = b"".join(b"./%s\n" % name for name in names)
                shell.run(f"{enter}tar -cf ~/{_IGNORED} -T -", lines)
                output.say(f"the ignored files of the old copy come along in ~/{_IGNORED}")

    def has_copy_of(self, path: str) -> bool:
        return True

    def is_git_at_work(self) -> bool:
        assert self._connection
        lock = quote(f"{self.session.paths.work}/.git/index.lock")
        with suppress(Gone):
            return bool(self._connection.run(f"[ ! -e {lock} ] || echo yes"))
        return False

    def save_work(self, keep: Keep) -> None:
        """End the session's processes, and sync a last time."""
        if self.session.state.sync.paths is None:
            return
        provider = self.provider
        copy_stays = keep == "all" and self._storage.outlives_rebuild
        try:
            status = provider.inspect().status
            # Even if the copy stays, a stopped container may hold a further worktree.
            is_at_risk = not copy_stays or status == "stopped"
            if status == "running" or (is_at_risk and self._storage.reach(status)):
                from spwn_env.workspaces.sync.connection import Connection

                with Connection(provider) as connection:
                    connection.retire(forget_the_past=keep != "all")
        except (SpwnEnvError, OSError) as error:
            if not (copy_stays or (isinstance(error, Unreachable) and self._storage.has_ended())):
                self._storage.disconnect()
                raise self._refusal(error) from None
        finally:
            self.session.show_notices()

    def remove(self, keep: Keep) -> None:
        self._storage.disconnect()
        if keep != "all" and self.session.state.sync.paths:
            from spwn_env.workspaces.git import history

            history.release(self.session.repo, self.session.name, self.session.history_file)
            self.session.history_file.unlink(missing_ok=True)
            self.session.state.sync.paths = None
            self.session.save()

    @property
    def _storage(self) -> Storage:
        assert self.provider.storage
        return self.provider.storage

    def _refusal(self, error: SpwnEnvError | OSError) -> SpwnEnvError:
        session, failure = self.session, explain(error)
        again = f"`spwn-env down {quote(session.short_id)}`"
        where = self._storage.describe()
        cause = f"{failure.cause}\nThe copy may hold work that is not here, so it stays: {where}."
        if isinstance(error, Unreachable):
            remedy = f"Run {again} when it answers. If it never will, delete {session.folder}."
            return Unreachable(cause, remedy)
        remedy = f"{failure.remedy} Or take what you need and delete the copy. Then run {again}."
        return SpwnEnvError(cause, remedy)
