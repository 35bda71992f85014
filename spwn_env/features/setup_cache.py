"""Setup that runs once per lockfile, in an environment of its own that becomes a snapshot.

It runs at a path that leads to the worktree in every session, so that virtualenvs and the like,
which record where they were made, work in the next one.
"""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import msgspec
from msgspec.structs import replace

from spwn_env.environment import Feature
from spwn_env.errors import SetupFailed, UsageError
from spwn_env.features import secrets, steps
from spwn_env.model.plan import Plan
from spwn_env.model.session import PORTABLE_WORKTREE
from spwn_env.model.spec import CACHEABLE, Cache
from spwn_env.providers.base import BindProvider
from spwn_env.util import files, output


class SetupCache(Feature):
    provider: BindProvider
    _failure: SetupFailed | None = None

    def fingerprints(self) -> dict[str, str]:
        worktree = self.session.repo.worktree
        parts: list[str | bytes] = []
        for pattern in self._cache.inputs:
            found = sorted(_input_files(Path(worktree), pattern, self._cache.outputs))
            if not found and not glob.has_magic(pattern):
                raise UsageError(
                    f"`setup.inputs` names {pattern}, which {worktree} does not have.",
                    "Commit it, or take it out of `setup.inputs`.",
                )
            for path in found:
                parts += [str(path.relative_to(worktree)), path.read_bytes()]
        return {"setup inputs": files.digest(*parts)}

    def prepare(self) -> None:
        if not (cached := self.spec.steps_of(CACHEABLE)):
            return
        key = self._key()
        with files.named_lock(f"snapshot-{key}"):
            if self.provider.use_snapshot(key):
                output.say("setup came from the cache")
            elif not self._make(key):
                return
        self.session.record.done += cached

    def contribute(self, plan: Plan) -> None:
        plan.outputs = list(self._cache.outputs) if self.spec.steps_of(CACHEABLE) else []

    def created(self, plan: Plan) -> None:
        if self._failure:  # only now is there a place in which to repair it
            raise self._failure

    def refresh(self) -> str | None:
        lost = [path for path in self.provider.snapshot_markers() if not os.path.exists(path)]
        return self.restart_for(os.path.dirname(lost[0])) if lost else None

    def conditions(self) -> Iterator[str]:
        return (f"[ -e {quote(path)} ]" for path in self.provider.snapshot_markers())

    def _make(self, key: str) -> bool:
        refused = files.cache_dir() / "uncacheable" / key
        if not refused.exists():
            try:
                leak = self.provider.make_snapshot(
                    key, self._setup_plan(), self._set_up, secrets.secrets(self.session)
                )
            except SetupFailed as failure:
                self._failure = failure
                return False
            self.session.record.fingerprints |= self.fingerprints()  # `npm install` edits its own
            if not leak:
                return True
            files.write_atomically(files.private_dir(refused.parent) / key, leak)
        output.warn(
            f"Setup is not cached: it writes a passed variable's value to {refused.read_text()}."
            "\nRemove that file at the end of setup, or move a value that is no secret to [env]."
        )
        return False

    def _setup_plan(self) -> Plan:
        plan, worktree = self.environment.plan(for_setup=True), self.session.repo.worktree
        # Here it is a mount, not a link: tools resolve links before they record a path.
        self.session.worktree_link.unlink()
        inner = [mount for mount in plan.mounts if Path(mount.target).is_relative_to(worktree)]
        plan.mount(*(replace(mount, target=self._portable(mount.target)) for mount in inner))
        return plan

    def _set_up(self) -> None:
        self.environment.entry.install()
        for step in self.spec.steps_of(CACHEABLE).values():
            cwd = self._portable(step.cwd or self.session.repo.worktree)
            steps.run_inside(self.environment, step, cwd=cwd, with_agents=False)

    def _key(self) -> str:
        session, spec = self.session, self.spec
        commands = [
            (step.commands, self._portable(step.cwd or session.repo.worktree))
            for step in spec.steps_of(CACHEABLE).values()
        ]
        variables = (spec.env, spec.late_env, secrets.resolve(session, {}, agents=False))
        setting = (spec.allow, spec.ports, spec.run_args, spec.user, self._cache.outputs)
        assert session.state.endpoint and session.state.image
        # By repo, so that a repo that the user does not trust cannot fill the cache for another.
        where = (session.repo.common_dir, session.state.endpoint.host, str(files.cache_dir()))
        described = msgspec.json.encode([commands, variables, setting, where], order="sorted")
        session.record.fingerprints |= (inputs := self.fingerprints())
        return files.digest(session.state.image.tag, *inputs.values(), described)

    def _portable(self, folder: str) -> str:
        for root in filter(None, (self.session.repo.worktree, self.spec.workspace_folder)):
            if root != "/" and Path(folder).is_relative_to(root):
                return PORTABLE_WORKTREE + folder[len(root) :]
        return folder

    @property
    def _cache(self) -> Cache:
        assert self.spec.cache
        return self.spec.cache


def _input_files(root: Path, pattern: str, outputs: tuple[str, ...]) -> Iterator[Path]:
    is_literal = (root / pattern).exists()
    for name in [pattern] if is_literal else glob.glob(pattern, root_dir=root, recursive=True):
        # `**/package.json` does not mean those of the dependencies.
        is_output = "node_modules" in Path(name).parts or any(
            map(Path(name).is_relative_to, outputs)
        )
        if is_literal or not is_output:
            path = root / name
            yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
