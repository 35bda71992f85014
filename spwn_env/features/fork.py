"""A fork: a new session that starts as a copy of another's environment, its parent's."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from shlex import quote
from subprocess import TimeoutExpired

from spwn_env.errors import FAILURES, CopyFailed, SpwnEnvError, Unreachable, explain
from spwn_env.features import setup_git
from spwn_env.model import setup_files
from spwn_env.model.copies import IgnoredFiles
from spwn_env.model.plan import Plan
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import CACHEABLE, EVERY_START
from spwn_env.providers import support
from spwn_env.providers.base import Provider, lost_outputs_mark
from spwn_env.util import files, output

_MOST_FORMER_PATHS = 8
_OF_A_CONTAINER = ("user", "cache", "tools", "packages", "sudo")


class Fork:
    def __init__(self, provider: Provider, ignore_rules: Path) -> None:
        """`ignore_rules` has those that are in no .gitignore."""
        self._provider, self._session, self._spec = provider, provider.session, provider.spec
        self._ignore_rules = ignore_rules
        self._ignored: IgnoredFiles | None = None
        self._submodules: dict[str, Repo] = {}
        self.parent = Session.named(self._session.record.forked_from or "")

    def copy(self, copy_submodules: Callable[[Repo, Repo], dict[str, Repo]]) -> bool:
        """Copy what the new environment needs from its first moment. False if it gets nothing."""
        session, parent, snapshots = self._session, self.parent, self._provider.snapshots
        if not snapshots:
            self._say_what_it_lacks(f"the {self._spec.provider} provider cannot copy a session")
            return False
        with self._reading_parent():
            if why := self._why_apart():
                self._say_what_it_lacks(why)
                return False
            output.say(f"copying the environment of {parent.short_id}")
            if not (is_alike := self._is_alike()):
                output.warn(
                    f"This fork lacks the tools and the home folder of {parent.short_id}: its "
                    "image, tools, user or setup differ. It gets the ignored files and data."
                )
            former = dict.fromkeys([parent.repo.worktree, *parent.state.snapshot.former_worktrees])
            session.state.snapshot.former_worktrees = list(former)[:_MOST_FORMER_PATHS]
            session.state.snapshot.rows_key = parent.state.snapshot.rows_key
            modules = self._submodules = copy_submodules(parent.repo, session.repo)
            self._ignored = IgnoredFiles(parent.repo, session.repo, self._ignore_rules, modules)
            snapshots.fork(parent, self._ignored, with_container=is_alike)
            session.record.done += self._steps_done() if is_alike else ()
        return True

    def fill(self, plan: Plan) -> None:
        """Copy the rest, into the mounts that were made with the environment."""
        assert self._provider.snapshots and self._ignored
        with self._reading_parent():
            self._provider.snapshots.fill(plan)
        setup_git.run(self._provider, "replay")
        if self._submodules:  # or git inside would take them for unused, and never update them
            with self._provider.shell() as shell:
                init = (
                    "git submodule -q init; git submodule -q foreach --recursive git submodule init"
                )
                shell.run(f"cd {quote(self._session.paths.work)} && {{ {init}; }} || :")
        if self._session.record.fork == "asked" and self._ignored.aside.exists():
            output.say(f"the files that its parent's replaced are in {self._ignored.aside}")

    @contextmanager
    def _reading_parent(self) -> Iterator[None]:
        """Hold the parent's lock, so that it is not rebuilt, removed or resumed meanwhile."""
        parent = self.parent
        try:
            with files.locked(parent.folder):
                if not (parent.load() and parent.record.stage == "created"):
                    with suppress(OSError):
                        parent.folder.rmdir()
                    raise SpwnEnvError("It has none now.", "")
                yield
        except FAILURES as error:
            with suppress(*FAILURES):
                if self._ignored:
                    self._ignored.give_back()
            if isinstance(error, Unreachable | TimeoutExpired):
                raise  # that may pass, so the next command copies again
            raise CopyFailed(
                f"The environment of {parent.short_id} could not be copied. {explain(error).cause}",
                "This fork starts clean, without its parent's tools, ignored files and data.",
            ) from None

    def _why_apart(self) -> str:
        parent, spec = self.parent, self._spec
        if support.of(parent.spec) != support.of(spec):
            return "its provider or workspace is another"
        hosts = {
            each.state.engine.endpoint and each.state.engine.endpoint.host
            for each in (parent, self._session)
        }
        is_near = parent.spec.ssh == spec.ssh and (spec.ssh or len(hosts) == 1)
        return "" if is_near else "it is on another engine"

    def _is_alike(self) -> bool:
        mine, its = (
            (each.record.fingerprints.get("image"), *attrgetter(*_OF_A_CONTAINER)(each.spec))
            for each in (self._session, self.parent)
        )
        return mine == its

    def _steps_done(self) -> list[str]:
        """Name the fork's steps that the parent has run already."""
        parent = self.parent
        done = {k: step for k, step in parent.spec.steps_of().items() if k in parent.record.done}
        has_outputs = self._has_same_inputs() and not lost_outputs_mark(parent).exists()
        again = (*EVERY_START, *(() if has_outputs else CACHEABLE))

        def without_paths(step: object, session: Session) -> str:
            worktree = session.repo.worktree
            text = files.encoded(step).decode().replace(worktree, "")
            return text.replace(f"/workspaces/{os.path.basename(worktree)}", "")

        return [
            name
            for name, step in self._spec.steps_of().items()
            if step.phase not in again
            and without_paths(step, self._session) == without_paths(done.get(name), parent)
        ]

    def _has_same_inputs(self) -> bool:
        """Compare with those of the parent's setup, and with its present ones: it may have
        installed more."""
        parent, mine = self.parent, self._session.record.fingerprints.get("setup inputs")
        if not self._spec.cache or mine == parent.record.fingerprints.get("setup inputs"):
            return True
        with suppress(SpwnEnvError):
            return mine == setup_files.digest_of_inputs(parent.repo.worktree, self._spec)
        return False

    def _say_what_it_lacks(self, why: str) -> None:
        output.warn(
            f"This fork has the code of {self.parent.short_id}, but not its installed tools, home "
            f"folder, ignored files or data: {why}."
        )
