"""Ignored files, such as .env, that a new worktree lacks: those that `copy` and .worktreeinclude
name, and those that a fork gets from its parent."""

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from shlex import join, quote

import msgspec

from spwn_env.model import protected, setup_files
from spwn_env.model.repo import Repo
from spwn_env.util import files, git, globs, output

INCLUDE_FILE = ".worktreeinclude"
_FLAGS = ("--others", "--ignored", "--exclude-standard", "--directory")  # for `git ls-files`
_MOST_NAMED = 5
_PATHS_PER_CALL = 500
# Each environment makes its own: the host's may be built for another system.
_REBUILT = ("node_modules", ".venv", "venv", "target", "__pycache__", ".*_cache", ".tox", "*.pyc")


def copy_from_main(repo: Repo, entries: Iterable[str]) -> None:
    """Copy what is missing. A file that the worktree has is the session's, and stays."""
    if repo.main == repo.worktree:
        return
    for entry in entries:
        is_literal = os.path.lexists(os.path.join(repo.main, entry))
        matches = (n for n in globs.matches(repo.main, entry) if globs.is_plain(repo.main, n))
        names = [entry] if is_literal else list(matches)
        if not names:
            output.say(f"`copy` names {entry}, which {repo.main} does not have yet.")
        for name in map(os.path.normpath, names):
            # A folder that has tracked files too is in the worktree already, without the rest.
            is_partial = name != "." and os.path.isdir(os.path.join(repo.worktree, name))
            _copy(repo, _ignored(repo.main, name) if is_partial else [name])
    _copy(repo, _included(repo.main))


def synced(repo: Repo, entries: Iterable[str]) -> list[str]:
    """List the ignored paths and globs that travel: `entries`, and those of .worktreeinclude."""
    patterns = _include_patterns(repo.main)
    # A plain line also stands for what has yet to be made, unless a `!` line may take it back.
    is_plain = not any(pattern.startswith("!") for pattern in patterns)
    plain = {p.strip("/") for p in patterns if is_plain and "**" not in p and "\\" not in p}
    plain = set(filter(protected.is_in_worktree, plain))
    rest = (name for name in _included(repo.main) if not _is_covered(name, plain))
    return [*entries, *sorted(plain), *rest]


def name_left_out(repo: Repo, entries: Sequence[str]) -> None:
    """Tell the user which ignored files a synced session lacks, and how to bring them."""
    found = {name for root in {repo.main, repo.worktree} for name in _ignored(root)}
    travelling = synced(repo, entries)
    exact, patterns = set(travelling), list(filter(globs.is_glob, travelling))
    # Nobody misses the agents' own folders, or the worktrees in them.
    unwanted = (*protected.FOLDERS, "**/.DS_Store")
    left = [
        name
        for name in found
        if exact.isdisjoint(map(str, (Path(name), *Path(name).parents)))
        and not _is_covered(name.rstrip("/"), (*patterns, *unwanted))
        and not Path(repo.worktree).is_relative_to(Path(repo.main, name))
    ]
    if not left:
        return
    left.sort(key=lambda name: (_is_rebuilt(name), name.endswith("/"), name.count("/"), name))
    named, more = left[:_MOST_NAMED], len(left) - _MOST_NAMED
    said = f"ignored files stay out of the session: {', '.join(named)}"
    said += f" and {more} more" if more > 0 else ""
    if wanted := [name.rstrip("/") for name in named if not _is_rebuilt(name)]:
        listed = (msgspec.json.encode(output.harmless(n)).decode() for n in (*entries, *wanted))
        said += f"\nTo bring them, put this in .spwn/env.toml: copy = [{', '.join(listed)}]"
    output.say(said)


def _is_rebuilt(name: str) -> bool:
    return any(fnmatchcase(Path(name).name, pattern) for pattern in _REBUILT)


def _is_covered(name: str, patterns: Iterable[str]) -> bool:
    return any(globs.covers(pattern, name) for pattern in patterns)


def _include_patterns(main: str) -> list[str]:
    if not (path := Path(main, INCLUDE_FILE)).is_file():
        return []
    lines = path.read_text("utf-8-sig", "surrogateescape").split("\n")
    return [line.rstrip(" ") for line in lines if line.strip() and not line.startswith("#")]


def _included(main: str) -> list[str]:
    """List the main checkout's ignored files that its .worktreeinclude matches.

    A wholly ignored folder is searched only if a pattern names it: `.env` is not meant for the
    packages in node_modules.
    """
    if not (patterns := _include_patterns(main)):
        return []

    starts = {pattern.removeprefix("**/").strip("/").split("/")[0] for pattern in patterns}
    candidates = [
        name
        for name in _ignored(main)
        if not name.endswith("/")
        or any(fnmatchcase(folder, start) for folder in name.split("/") for start in starts)
    ]
    found = []
    for first in range(0, len(candidates), _PATHS_PER_CALL):
        some = candidates[first : first + _PATHS_PER_CALL]
        found += _untracked(main, f"--exclude-from={INCLUDE_FILE}", "--", *some)
    # A link could lead out of the checkout, and a folder in this list is another repository.
    return [name for name in found if not name.endswith("/") and globs.is_plain(main, name)]


def _ignored(root: str, *below: str) -> list[str]:
    """List the ignored files, and the wholly ignored folders with a final slash."""
    names = _untracked(root, "--exclude-standard", "--directory", "--", *below)
    # Git also lists a folder that merely holds nothing else, before the files in it.
    pairs = zip(names, [*names[1:], ""], strict=False)
    return [name for name, after in pairs if not (name.endswith("/") and after.startswith(name))]


def _untracked(root: str, *options: str) -> list[str]:
    listing = ("--literal-pathspecs", "ls-files", "-z", "--others", "--ignored")
    return git.paths(root, *listing, *options)


def _copy(repo: Repo, names: Iterable[str]) -> None:
    missing = [
        name + "/" * os.path.isdir(os.path.join(repo.main, name))
        for name in map(os.path.normpath, names)
        if not os.path.lexists(os.path.join(repo.worktree, name))
        and globs.is_plain(repo.worktree, name)
    ]
    if not missing:
        return
    import shutil
    import tempfile

    asked = os.fsencode("".join(f"./{name}\0" for name in missing))
    check = ("check-ignore", "--no-index", "-z", "--stdin")
    ignored = set(git.paths(repo.worktree, *check, input=asked))
    # Half a copy would pass for the session's own. The draft is where git does not commit it.
    with tempfile.TemporaryDirectory(prefix="spwn-env-", dir=repo.git_dir) as drafts:
        for name in missing:
            source, target = Path(repo.main, name), Path(repo.worktree, name)
            if f"./{name}" not in ignored:
                said = f"{Path(name)} was copied, but git does not ignore it."
                output.warn(f"{said} Add it to .gitignore.")
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = os.path.join(drafts, "copy")
            if source.is_dir():
                shutil.copytree(source, draft, symlinks=True)
            else:
                shutil.copy2(source, draft)
            shutil.move(draft, target)


class IgnoredFiles:
    """Chooses which of a parent's ignored files its fork gets, and makes room for them."""

    def __init__(self, parent: Repo, fork: Repo, rules: Path, submodules: dict[str, Repo]) -> None:
        """`rules` has the ignore rules that are in no .gitignore. `submodules` are the parent's,
        by folder."""
        self._repos = {"": parent} | {f"{folder}/": each for folder, each in submodules.items()}
        self._parent, self._fork, self._rules = parent, fork, rules
        # On the same disk, and it goes when the worktree does.
        self.aside = Path(fork.git_dir, "spwn-env-replaced")
        self._chosen: dict[tuple[str, ...], list[str]] = {}
        self._placed: set[str] = set()

    def on_host(self) -> list[str]:
        """List the ignored files to copy from the parent's worktree on the host."""
        flags = *_FLAGS, f"--exclude-from={self._rules}"
        listed = ((top, setup_files.listed(repo, *flags)) for top, repo in self._repos.items())
        return self._choose([top + name for top, names in listed for name in names])

    def in_copy(self, run: Callable[[str], bytes], folder: str) -> list[str]:
        """List the ignored files to copy from a synced copy, where `run` runs shell text."""
        ours = "git --git-dir=.git --work-tree=. -c core.fsmonitor="
        listing = f"{ours} ls-files -z {join(_FLAGS)} --exclude-from=/dev/shm/rules"
        run(f"printf %s {quote(os.fsdecode(self._rules.read_bytes()))} >/dev/shm/rules")
        names: list[str] = []
        for top in self._repos:
            printed = run(f"cd {quote(f'{folder}/{top}')}; [ ! -e .git ] || {listing}")
            names += (top + name for name in os.fsdecode(printed).split("\0")[:-1])
        return self._choose(names)

    def _choose(self, listed: list[str]) -> list[str]:
        """Keep the outermost of the parent's names that the fork ignores too. Its rules may
        differ, and the host would commit whatever they do not cover."""
        if (key := tuple(listed)) not in self._chosen:
            with_rules = git.without_hooks({}, {"core.excludesFile": str(self._rules)})
            forks_git = git.Git(self._fork.git_dir, self._fork.worktree, **with_rules)
            ignored = set(forks_git.ignored(listed))
            # A virtualenv, for one, brings its own rule.
            ruled = {n.removesuffix(".gitignore") for n in listed if n.endswith("/.gitignore")}
            ignored |= ruled.intersection(listed)
            names = set(filter(self._may_copy, (name.rstrip("/") for name in ignored)))
            outermost = (name for name in names if names.isdisjoint(map(str, Path(name).parents)))
            self._chosen[key] = sorted(outermost)
        return [name for name in self._chosen[key] if self._is_reached(name)]

    def make_room(self, names: Iterable[str]) -> None:
        """Set aside what the fork's worktree has under these names."""
        for name in set(names) - self._placed:
            path, kept = Path(self._fork.worktree, name), self.aside / name
            self._placed.add(name)
            if os.path.lexists(path) and not os.path.lexists(kept):
                setup_files.move(path, kept)

    def give_back(self) -> None:
        """Undo a failed copy: remove what it placed, and put back what was set aside."""
        for name in self._placed:
            path, kept = Path(self._fork.worktree, name), self.aside / name
            if self._is_reached(name):
                files.remove_tree(path)
                if os.path.lexists(kept):
                    setup_files.move(kept, path)

    def _is_reached(self, name: str) -> bool:
        return globs.is_plain(self._fork.worktree, os.path.dirname(name))

    def _may_copy(self, name: str) -> bool:
        if not protected.is_in_worktree(name) or name in self._tracked:
            return False
        holds_more = any(other.startswith(f"{name}/") or other == name for other in self._foreign)
        return not (holds_more or self._protected.protects(name))

    @cached_property
    def _tracked(self) -> set[str]:
        return setup_files.tracked(self._fork)

    @cached_property
    def _protected(self) -> protected.ProtectedPaths:
        worktree, paths = self._fork.worktree, protected.paths(self._fork)
        links = (name for name in self._tracked if os.path.islink(f"{worktree}/{name}"))
        return protected.ProtectedPaths(worktree, paths, links)

    @cached_property
    def _foreign(self) -> list[str]:
        """The other worktrees, and our own folders, that lie in the parent's or the fork's."""
        repos = (self._parent, self._fork)
        paths = [
            *protected.home_folders(),
            *(p for r in repos for p in protected.nested_worktrees(r)),
        ]
        return [os.path.relpath(path, repo.worktree) for path in paths for repo in repos]
