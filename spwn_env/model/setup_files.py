"""The files of the worktree that a cached setup reads and writes."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Cache, Spec
from spwn_env.util import files, git, globs, output, process


def digest_of_inputs(worktree: str, spec: Spec) -> str:
    cache, is_guessed = spec.cache or Cache(()), any(step.is_guessed for step in spec.steps)
    parts: list[str | Path] = []
    for pattern in cache.inputs:
        found = sorted(_input_files(worktree, pattern, cache.outputs))
        if not found and not (is_guessed or globs.is_glob(pattern)):
            raise UsageError(
                f"`setup.inputs` names {pattern}, which {worktree} does not have.",
                "Commit it, or take it out of `setup.inputs`.",
            )
        for path in found:
            parts += [str(path.relative_to(worktree)), path]
    return files.digest(*parts)


def _input_files(root: str, pattern: str, outputs: tuple[str, ...]) -> Iterator[Path]:
    def is_source(name: str) -> bool:
        return not any(globs.covers(each, name) for each in outputs)

    def is_input(name: str) -> bool:
        """`**/package.json` does not mean those of the dependencies."""
        return "node_modules" not in name.split("/") and is_source(name)

    names: Iterable[str] = [pattern]
    if not Path(root, pattern).exists():
        names = filter(is_input, globs.matches(root, pattern, hidden=False, enter=is_input))
    for name in names:
        path = Path(root, name)
        if path.is_file():
            yield path
        elif name == pattern or not path.is_symlink():
            above = "" if name == "." else f"{name}/"
            inner = globs.matches(str(path), "**", enter=lambda n: is_source(above + n))  # noqa: B023
            yield from filter(Path.is_file, (path / n for n in inner if is_source(above + n)))


def literal(patterns: Iterable[str]) -> list[str]:
    """List the outputs that are not globs. They are folders, made before setup runs."""
    return [each for each in patterns if "*" not in each and "?" not in each]


def outputs_in(repo: Repo, patterns: tuple[str, ...]) -> list[str]:
    """List the literal outputs, then what the globs match now, but for what git tracks."""
    named, found = literal(patterns), set[str]()
    for pattern in (each for each in patterns if each not in named):
        in_git = tracked(repo)
        for name in globs.matches(repo.worktree, pattern, enter=lambda n: n not in found):
            path = os.path.join(repo.worktree, name)
            is_ordinary = os.path.isdir(path) or os.path.isfile(path)
            if is_ordinary and not os.path.islink(path) and name not in in_git:
                found.add(name)
    covered = {*named, *found}
    outermost = (name for name in found if covered.isdisjoint(map(str, Path(name).parents)))
    return list(dict.fromkeys([*named, *sorted(outermost)]))


def written_since(repo: Repo, nanoseconds: int, excluded: Iterable[str]) -> list[str]:
    """List the worktree's untracked files and folders that hold a newer file."""
    skipped = tuple(f"{name}/" for name in excluded)

    def counts(name: str) -> bool:
        return not f"{name}/".startswith(skipped) and not name.endswith("__pycache__")

    def is_new(name: str) -> bool:
        with suppress(OSError):
            path = Path(repo.worktree, name)
            is_file = path.is_symlink() or not path.is_dir()
            return is_file and counts(name) and path.lstat().st_ctime_ns >= nanoseconds
        return False

    def holds_new(name: str) -> bool:
        if not name.endswith("/"):
            return is_new(name)
        folder = os.path.join(repo.worktree, name)
        if not counts(name[:-1]) or globs.is_worktree(folder):
            return False
        inner = globs.matches(folder, "**", enter=lambda each: counts(name + each))
        return any(is_new(name + each) for each in inner)

    untracked = listed(repo, "--others", "--directory")
    return [name.rstrip("/") for name in untracked if holds_new(name)]


class _Placed(msgspec.Struct):
    key: str = ""  # of the snapshot, once all of it is there
    patterns: tuple[str, ...] = ()  # what these match is setup's
    set_aside: list[str] = []


class PlainCopies:
    """Outputs that are copied into the worktree. What the host had there is set aside until `down`,
    in the worktree's git folder: that is on the same disk, and goes when the worktree does."""

    def __init__(self, repo: Repo) -> None:
        self._repo, self._folder = repo, Path(repo.git_dir, "spwn-env-outputs")
        self._placed = _Placed()
        with suppress(FileNotFoundError, msgspec.MsgspecError):
            stored = (self._folder / "placed.json").read_bytes()
            self._placed = msgspec.json.decode(stored, type=_Placed)

    def make_room(self, names: Iterable[str], patterns: tuple[str, ...]) -> None:
        placed, in_git = self._placed, tracked(self._repo)
        paths = {name: self._path(name) for name in names}
        for name in filter(in_git.__contains__, paths):
            raise UsageError(
                f"`setup.outputs` names {name}, where git tracks files that a copy would replace.",
                "List only what git ignores.",
            )
        placed.key = ""
        self._save()
        for name, path in paths.items():
            with suppress(OSError):
                path.rmdir()
            if self._aside(name).exists() or any(globs.covers(p, name) for p in placed.patterns):
                files.remove_tree(path)
            elif path.exists():
                placed.set_aside.append(name)
                self._save()
                move(path, self._aside(name))
                output.say(f"the host's own {name} is in {self._aside(name)} until `down`")
        placed.patterns = patterns
        self._save()

    def place(self, key: str, cached: Mapping[str, Path], patterns: tuple[str, ...]) -> None:
        """Copy the outputs in. An earlier copy of this snapshot stays, with what was added."""
        if self._placed.key == key:
            cached = {name: each for name, each in cached.items() if not self._path(name).exists()}
        self.make_room(cached, patterns)
        for name, source in cached.items():
            self._path(name).parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                self._path(name).mkdir()
                fill(self._path(name), source)
            else:
                _cp([str(source)], self._path(name))
        self._placed.key = key
        self._save()

    def give_back(self) -> None:
        for name in self._placed.set_aside:
            if self._aside(name).exists():
                files.remove_tree(self._path(name))
                move(self._aside(name), self._path(name))
        files.remove_tree(self._folder)

    def _path(self, name: str) -> Path:
        if not globs.is_plain(self._repo.worktree, name):
            path = os.path.join(self._repo.worktree, name)
            raise SpwnEnvError(f"{path} is behind a link, and setup fills it.", "Remove the link.")
        return Path(self._repo.worktree, name)

    def _aside(self, name: str) -> Path:
        return self._folder / f"{os.path.basename(name)}-{files.digest(name)[:8]}"

    def _save(self) -> None:
        path = files.private_dir(self._folder) / "placed.json"
        files.write_atomically(path, msgspec.json.encode(self._placed))


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError:  # to another disk
        draft = target.with_name(f".{target.name}.part")
        files.remove_tree(draft)
        _cp([str(source)], draft)
        draft.rename(target)
        files.remove_tree(source)


def fill(folder: Path, cached: Path) -> None:
    """Copy a cached folder's content. A write through a hard link would change the cache."""
    from concurrent.futures import ThreadPoolExecutor

    entries = list(map(str, cached.iterdir()))
    # Many small files keep one `cp` waiting on the processor, not on the disk.
    workers = min(os.cpu_count() or 1, 8)
    shares = min(len(entries), max(workers, len(entries) // 500))
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda first: _cp(entries[first::shares], folder), range(shares)))


def _cp(sources: list[str], target: Path) -> None:
    cp = process.require("cp", "Install coreutils.")
    is_new = not target.exists()
    for flags in (["-a", "-c" if sys.platform == "darwin" else "--reflink=auto"], ["-af"]):
        copied = process.run([cp, *flags, *sources, str(target)], timeout=3600)
        if not copied.returncode:
            return
        if is_new:
            files.remove_tree(target)
    raise SpwnEnvError(
        f"Setup's result could not be copied: {os.fsdecode(copied.stderr[-300:])}",
        "Free some space (`spwn-env gc` may help), then try again.",
    )


def untracked(repo: Repo, names: Iterable[str]) -> list[str]:
    """Keep the names that a copy may replace: git tracks nothing at or below them."""
    in_git = tracked(repo)
    return [name for name in names if name not in in_git]


def tracked(repo: Repo) -> set[str]:
    """List the tracked files, and the folders that they are in."""
    names = set()
    for name in listed(repo):
        while name and name not in names:
            names.add(name)
            name = name.rpartition("/")[0]
    return names


def listed(repo: Repo, *flags: str) -> list[str]:
    """Run `git ls-files`. Name the git folder, as setup may have changed the pointer to it."""
    places = f"--git-dir={repo.git_dir}", "--work-tree=."
    return git.paths(repo.worktree, *places, "ls-files", "-z", *flags)
