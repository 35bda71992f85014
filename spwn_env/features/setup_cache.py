"""Setup that runs once per lockfile, in an environment of its own that becomes a snapshot.

creation.py drives it. This module knows a setup's key, and what it writes in each workspace.
"""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from shlex import quote

import msgspec
from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.config import registries
from spwn_env.features import secrets, setup_git
from spwn_env.features.base import Feature
from spwn_env.model import setup_files
from spwn_env.model.plan import Facts, Plan
from spwn_env.model.session import PORTABLE_WORKTREE, Session, loaded_sessions
from spwn_env.model.setup_files import PlainCopies
from spwn_env.model.spec import CACHEABLE, Cache, Spec
from spwn_env.providers.base import Keep, Restored, Snapshots, Written, lost_outputs_mark
from spwn_env.util import files, globs, output

# Options of `docker run` that change nothing of what a setup makes.
_IRRELEVANT_FLAGS = ("--publish", "--expose", "--label", "--name", "--memory", "--cpu", "--shm-")
_RELOCATE = scripts.source("inside/relocate.sh")


class SetupCache(Feature, ABC):
    _key_suffix = ""  # keeps the two workspaces' snapshots apart
    _made_in = ""  # where setup sees the worktree, if not at its own path
    _has_git_changes = _has_outputs = False
    _failed: Sequence[str] = ()  # the guessed steps that the snapshot lacks

    @property
    def snapshots(self) -> Snapshots:
        assert self.provider.snapshots
        return self.provider.snapshots

    def fingerprints(self) -> dict[str, str]:
        record = self.session.record
        had_cache = record.stage == "created" and self.session.spec.cache
        if had_cache and "setup inputs" not in record.fingerprints:
            return {}  # an upgrade replaces no container
        if record.stage == "created" and self._is_guessed:  # nor does a session's own `npm add`
            return {"setup inputs": record.fingerprints["setup inputs"]}
        return {"setup inputs": setup_files.digest_of_inputs(self.session.repo.worktree, self.spec)}

    def prepare(self) -> None:
        self.session.state.snapshot.outputs = []

    def after_copy(self, plan: Plan) -> None:
        if self._has_git_changes:
            setup_git.run(self.provider, "replay")
        if self._has_outputs:
            self._relocate()

    def after_setup(self) -> None:
        if self._failed and set(self._failed) <= set(self.session.record.done):
            self._failed_list.unlink(missing_ok=True)  # the next session can cache them too

    def key(self) -> str:
        """Digest all that setup's result depends on."""
        session, spec = self.session, self._portable_spec()
        commands = [(step.commands, step.cwd) for step in spec.steps_of(CACHEABLE).values()]
        variables = (spec.env, spec.late_env, secrets.resolve(session, {}, agents=False))
        run_args = [arg for arg in spec.run_args if not arg.startswith(_IRRELEVANT_FLAGS)]
        setting = (spec.allow, run_args, spec.user, sorted(self._cache.outputs))
        assert session.state.engine.endpoint and session.state.engine.image
        # By repo, so that a repo that the user does not trust cannot fill the cache for another.
        engine = (
            f"{spec.ssh} {session.state.engine.socket}"
            if spec.ssh
            else session.state.engine.endpoint.host
        )
        where = (session.repo.common_dir, engine + self._key_suffix, str(files.cache_dir()))
        of_services = [self._services()] if spec.service_models else []
        found = registries.of(session, self.spec)
        of_host = [found.bundle, found.exports] if found.script or found.exports else []
        parts = [commands, variables, setting, where, *of_services, *of_host]
        described = msgspec.json.encode(parts, order="sorted")
        session.record.fingerprints |= (inputs := self.fingerprints())
        return files.digest(session.state.engine.image.tag, *inputs.values(), described)

    def note_failed(self, names: list[str]) -> None:
        """Note the guessed steps that a setup's snapshot is going to lack."""
        if names:
            files.private_dir(self._failed_list.parent)
            files.write_atomically(self._failed_list, "\n".join(names))
        else:
            self._failed_list.unlink(missing_ok=True)

    def stored_key(self, key: str) -> str:
        """Return the key of a setup's snapshot. One that lacks a step never has that of a whole
        one, and each session runs the step for itself."""
        self._failed_list, self._failed = files.cache_dir() / "failed-steps" / key, ()
        with suppress(FileNotFoundError):
            self._failed = self._failed_list.read_text().split("\n")
        return files.digest(key, *self._failed) if self._failed else key

    def use(self, key: str, restored: Restored) -> None:
        """Note what the session gets from a restored snapshot."""
        self._has_git_changes, self._has_outputs = restored.written.has_git_changes, True
        if unlisted := restored.written.unlisted:
            more = f" and {len(unlisted) - 8} more" if len(unlisted) > 8 else ""
            output.warn(
                f"Setup wrote {', '.join(unlisted[:8])}{more}, which `setup.outputs` does not "
                "list, so sessions that start from the cache lack that.\n"
                'Add it there: a folder by its name, and a file by a glob, such as "build.lo?".'
            )
        if restored.is_whole:
            cached = self.spec.steps_of(CACHEABLE)
            self.session.record.done += (name for name in cached if name not in self._failed)
        else:
            output.say("it runs all the same, for the data that this session's services have")

    def inherit(self, parent: Session) -> None:
        """Note what a fork gets from its parent's cached setup."""
        self._has_outputs = True  # with no notes, relocate.sh does nothing

    def refuse(self, key: str, leak: str) -> None:
        files.write_atomically(files.private_dir(files.cache_dir() / "uncacheable") / key, leak)

    def is_refused(self, key: str) -> bool:
        """Tell whether this setup has written a secret to a file before, and warn if so."""
        if not (refused := files.cache_dir() / "uncacheable" / key).exists():
            return False
        output.warn(
            f"Setup is not cached: it writes a passed variable's value to {refused.read_text()}."
            "\nRemove that file at the end of setup, or move a value that is no secret to [env]."
        )
        return True

    def clear_outputs(self) -> None:
        """Prepare the host's worktree for a setup that is going to run."""

    def adapt(self, plan: Plan) -> Spec:
        """Change the Plan for setup's own environment. Return the config that its steps get."""
        # The snapshot's image would keep these, for sessions with other ports or none.
        plan.env = {k: v for k, v in plan.env.items() if not re.match("SPWN_ENV_(PORT|URL)_", k)}
        return self.spec

    def start_watching(self) -> None:
        self._note_worktree()
        setup_git.run(self.provider, "before")

    def written(self) -> Written:
        """Find what setup has written since `start_watching`."""
        of_git, (outputs, others) = setup_git.run(self.provider, "save"), self._find_written()
        worktree = self.session.repo.worktree
        made_in = self._made_in or worktree
        setup_git.sh(
            self.provider, _RELOCATE, "note", worktree, made_in, *(f"./{name}" for name in outputs)
        )
        self.session.record.fingerprints |= self.fingerprints()  # `npm install` edits its inputs
        return Written(outputs, [n for n in others if f"./work/{n}" not in of_git], bool(of_git))

    @abstractmethod
    def _note_worktree(self) -> None: ...

    @abstractmethod
    def _find_written(self) -> tuple[list[str], list[str]]:
        """Return the outputs, and the other untracked files and folders that are new."""

    @property
    def _cache(self) -> Cache:
        assert self.spec.cache
        return self.spec.cache

    @property
    def _is_guessed(self) -> bool:
        return any(step.is_guessed for step in self.spec.steps)

    def _relocate(self) -> None:
        """Make setup's files name this worktree. A path that would need quoting in them is left,
        since the former one leads here too."""
        worktree, former = self.session.repo.worktree, self.session.state.snapshot.former_worktrees
        paths = {worktree, self._made_in, *former}
        plain = sorted(filter(re.compile("[A-Za-z0-9/._@+-]+").fullmatch, paths), key=len)
        wanted = plain if worktree in plain and len(plain) > 1 else []
        setup_git.sh(
            self.provider, _RELOCATE, "apply", worktree, *reversed(wanted)
        )  # one may start with another

    def _portable_spec(self) -> Spec:
        """Return the config with no path that is this session's alone."""
        spec, worktree = self.spec, self.session.repo.worktree
        folder = (spec.workspace_folder or "").rstrip("/")
        own = [worktree, *([folder] if os.path.basename(worktree) in folder.split("/") else [])]
        pattern = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, own))})(?![\w.-])")

        def portable(text: str) -> str:
            return pattern.sub(PORTABLE_WORKTREE, text)

        portable_steps = (
            replace(
                step,
                commands=tuple(tuple(map(portable, command)) for command in step.commands),
                cwd=self._portable(step.cwd or worktree),
            )
            for step in spec.steps
        )
        return replace(
            spec,
            steps=tuple(portable_steps),
            env={name: portable(value) for name, value in spec.env.items()},
            late_env={name: portable(value) for name, value in spec.late_env.items()},
            run_args=tuple(map(portable, spec.run_args)),
        )

    def _portable(self, folder: str) -> str:
        for root in filter(None, (self.session.repo.worktree, self.spec.workspace_folder)):
            if root != "/" and Path(folder).is_relative_to(root):
                return PORTABLE_WORKTREE + folder[len(root) :]
        return folder

    def _services(self) -> object:
        """Describe what the services' first data depends on, such as the files in /…init…/."""
        session, spec, worktree = self.session, self.spec, self.session.repo.worktree
        mounts = (m for service in spec.service_models.values() for m in service.get("volumes", []))
        paths: list[Path] = []
        for mount in (each for each in mounts if each["type"] == "bind"):
            source = Path(mount["source"])
            paths += sorted(source.glob("*")) if "init" in mount["target"] else []
            paths.append(source)
        images = {k: v for k, v in session.record.fingerprints.items() if k.startswith("image for")}
        known = secrets.known(session, spec)
        return (
            files.encoded(spec.service_models).decode().replace(worktree, ""),
            files.digest(*(path for path in paths if path.is_file() and os.access(path, os.R_OK))),
            images,
            [known.get(name) for name in spec.host_names],
        )


class SyncedSetupCache(SetupCache):
    """Setup fills plain folders of the first session's copy. Its files name that session's
    worktree, so later sessions show their own at that path too."""

    _key_suffix = " sync"

    def use(self, key: str, restored: Restored) -> None:
        super().use(key, restored)
        state, former = self.session.state, [restored.made_in]
        own, its = map(os.path.basename, (self.session.repo.worktree, restored.made_in))
        # A devcontainer's workspace folder is often named for the worktree.
        if own in (parts := (self.spec.workspace_folder or "").split("/")):
            former.append("/".join(its if part == own else part for part in parts))
        state.snapshot.former_worktrees = list(
            dict.fromkeys([*former, *state.snapshot.former_worktrees])
        )

    def _note_worktree(self) -> None:
        repo = self.session.repo
        self._before = self._untracked("--directory")
        self._named = setup_files.untracked(repo, setup_files.literal(self._cache.outputs))
        setup_git.sh(self.provider, 'cd "$1"; mkdir -p -- "$@"', repo.worktree, *self._named)

    def _find_written(self) -> tuple[list[str], list[str]]:
        has_globs = len(self._named) < len(self._cache.outputs)
        outputs = list(dict.fromkeys(self._named + (self._matches() if has_globs else [])))
        others = [
            name
            for name in sorted(self._untracked("--directory") - self._before)
            if not any(f"{name}/".startswith(f"{o}/") or o.startswith(f"{name}/") for o in outputs)
            and not name.endswith("__pycache__")
        ]
        # Nobody has listed what a guessed step makes, such as a package's generated version file.
        return (outputs + others, []) if self._is_guessed else (outputs, others)

    def _matches(self) -> list[str]:
        """List the outermost untracked files and folders that `outputs` matches."""
        paths = {path for name in self._untracked() for path in _with_folders(name)}
        found: set[str] = set()
        for path in setup_files.untracked(self.session.repo, sorted(paths)):
            is_inner = not found.isdisjoint(_with_folders(path))
            if not is_inner and any(globs.covers(each, path) for each in self._cache.outputs):
                found.add(path)
        return sorted(found)

    def _untracked(self, *flags: str) -> set[str]:
        words = ("-C", self.session.repo.worktree, "ls-files", "-z", "--others", *flags)
        listed = setup_git.sh(self.provider, 'git "$@"', *words)
        return {name.rstrip("/") for name in listed.split("\0")[:-1]}


class BoundSetupCache(SetupCache):
    """Outputs are mounts, or copies in the host's worktree. Setup runs at a path that leads to the
    worktree in every session, because virtualenvs and the like record where they were made."""

    _made_in = PORTABLE_WORKTREE

    def gather(self, facts: Facts) -> None:
        facts.outputs = _mounted_outputs(self.session)

    def refresh(self) -> str | None:
        lost = [path for path in self.snapshots.markers() if not path.exists()]
        return self.restart_for(str(lost[0].parent)) if lost else None

    def after_setup(self) -> None:
        super().after_setup()
        if "setup" not in self.session.state.failures:
            lost_outputs_mark(self.session).unlink(missing_ok=True)

    def conditions(self) -> Iterator[str]:
        return (f"[ -e {quote(str(path))} ]" for path in self.snapshots.markers())

    def remove(self, keep: Keep) -> None:
        repo = self.session.repo
        others = (each for each in loaded_sessions() if each.id != self.session.id)
        if keep == "nothing" and not any(each.record.repo == repo for each in others):
            PlainCopies(repo).give_back()

    def use(self, key: str, restored: Restored) -> None:
        repo, outputs, cache = self.session.repo, restored.on_host, self._cache
        mounted = [name for name in outputs if cache.mode == "mount" and outputs[name].is_dir()]
        self.session.state.snapshot.outputs = mounted
        if copied := {name: path for name, path in outputs.items() if name not in mounted}:
            PlainCopies(repo).place(key, copied, cache.outputs if not mounted else tuple(copied))
        super().use(key, restored)

    def inherit(self, parent: Session) -> None:
        super().inherit(parent)
        if self._cache.mode == "mount":
            names = (*_mounted_outputs(parent), *setup_files.literal(self._cache.outputs))
            self.session.state.snapshot.outputs = list(dict.fromkeys(names))

    def clear_outputs(self) -> None:
        """Hide the host's own copies, which may be for another system."""
        repo, patterns = self.session.repo, self._cache.outputs
        present, named = setup_files.outputs_in(repo, patterns), setup_files.literal(patterns)
        if self._cache.mode == "copy":
            PlainCopies(repo).make_room(present, patterns)
            for name in named:
                Path(repo.worktree, name).mkdir(parents=True, exist_ok=True)
            return
        loose = [n for n in present if n not in named and Path(repo.worktree, n).is_file()]
        self.session.state.snapshot.outputs = [name for name in present if name not in loose]
        if loose:
            PlainCopies(repo).make_room(loose, tuple(loose))

    def adapt(self, plan: Plan) -> Spec:
        super().adapt(plan)
        worktree = self.session.repo.worktree
        # Here the portable path is a mount, not a link: tools resolve links before they record one.
        self.session.worktree_link.unlink()
        inner = [mount for mount in plan.mounts if Path(mount.target).is_relative_to(worktree)]
        plan.mount(*(replace(mount, target=self._portable(mount.target)) for mount in inner))
        return self._portable_spec()

    def _note_worktree(self) -> None:
        self._began = time.time_ns()

    def _find_written(self) -> tuple[list[str], list[str]]:
        repo, mounted = self.session.repo, _mounted_outputs(self.session)
        outputs = list(dict.fromkeys(mounted + setup_files.outputs_in(repo, self._cache.outputs)))
        of_services = self.spec.services.host_files() if self.spec.services else []
        others = {os.path.relpath(path, repo.worktree) for path in of_services}
        return outputs, setup_files.written_since(repo, self._began, [*outputs, *others])


def _mounted_outputs(session: Session) -> list[str]:
    spec = session.spec
    return list(session.state.snapshot.outputs) if spec.cache and spec.steps_of(CACHEABLE) else []


def _with_folders(name: str) -> list[str]:
    return list(accumulate(name.split("/"), lambda folder, part: f"{folder}/{part}"))
