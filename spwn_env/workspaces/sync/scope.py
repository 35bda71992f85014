"""Which files are synced: worked out on the host, for both ends.

They are those that git does not ignore, those that it tracks, and the config's `copy`. The host's
other files, such as .env, stay out, though a session could reach one by changing a .gitignore, by
making a file of that name, or by `git add -f`.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from spwn_env.features import tool_files
from spwn_env.model import git_state
from spwn_env.model.protected import is_in_worktree
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.util import files, globs
from spwn_env.util.git import GITLINK, SYMLINK, Change, Content, Git, GitFailed, split
from spwn_env.workspaces.git import hidden, submodules
from spwn_env.workspaces.worktree import DRAFT_PREFIX, subfolders

_RULES = ".gitignore"


def ignore_rules(repo: Repo, config: Mapping[str, str]) -> bytes:
    """Read the user's ignore rules that are in no .gitignore."""
    # Claude's subagents work in /.claude/worktrees/. Their branches travel.
    ours = f"{DRAFT_PREFIX}*\n/.claude/worktrees/\n"
    return os.fsencode("\n".join([*hidden.users_rules(repo, config), ours]))


def rules_file(session: Session, spec: Spec) -> Path:
    """Write the ignore rules by which a fork or a new copy gets ignored files: tools' and the
    user's, which are in no .gitignore."""
    repo = session.repo
    of_tools = os.fsencode("\n".join([*tool_files.ignore_rules(repo, spec), ""]))
    files.write_atomically(session.ignore_rules, of_tools + ignore_rules(repo, repo.git_config()))
    return session.ignore_rules


def write_rules(repo: Repo, store: Git, config: Mapping[str, str]) -> bytes:
    """Give the host's store the user's and the session's ignore rules, and return them."""
    path = store.git_dir / "info/exclude"
    rules = os.fsencode(hidden.sessions_rules(repo)) + ignore_rules(repo, config)
    if not path.exists() or path.read_bytes() != rules:
        files.write_atomically(path, rules)
    return rules


def tracked(git: Git) -> tuple[list[str], list[str]]:
    """List the tracked files, and the submodules that are checked out, at any depth."""
    paths, folders = [], []
    for row in split(git("ls-files", "--stage", "-z")):
        about, _, path = row.partition("\t")
        if not about.startswith(GITLINK):
            paths.append(path)
        elif path.isprintable() and (repo := submodules.find(git.worktree, path)):
            inner_paths, inner_folders = tracked(Git.of_user(repo.git_dir, repo.worktree, {}))
            paths += [f"{path}/{inner}" for inner in inner_paths]
            folders += [path, *(f"{path}/{inner}" for inner in inner_folders)]
    return paths, list(dict.fromkeys(folders))


def is_unaffected(store: Git, git: Git, before: Sequence[str], now: Sequence[str]) -> bool:
    """Tell, from two values of `History.tracking`, that git tracks the same ignored files."""
    if not (before and now) or os.path.lexists(f"{git.worktree}/.gitmodules"):
        return False
    try:
        changes = git.changes(before[0], now[0])
    except GitFailed:  # the earlier commit has been dropped, or there was none
        return False
    paths = [change.path for change in changes if not (change.old and change.new)]
    paths += map(git_state.unquoted, set(before[1:]) ^ set(now[1:]))
    if any(os.path.basename(change.path) == _RULES for change in changes):
        return False
    is_plain = not any(os.path.isdir(f"{git.worktree}/{path}") for path in paths)
    return is_plain and not store.ignored(paths)


def matches(worktree: str, patterns: Iterable[str]) -> list[str]:
    """Expand globs. One that matches nothing is kept, as a file that may yet appear."""
    found = (
        list(globs.matches(worktree, pattern)) or [pattern]
        if not os.path.lexists(os.path.join(worktree, pattern))
        else [pattern]
        for pattern in patterns
    )
    return sorted({os.path.normpath(path) for paths in found for path in paths})


def growing(worktree: str, paths: Iterable[str]) -> bytes:
    """List, for sync.sh, the paths and globs at which each snapshot looks for new files."""
    named = (path for path in sorted(paths) if is_in_worktree(path) and "\n" not in path)
    return os.fsencode("".join(f"{p}\n" for p in named if not Path(worktree, p).is_file()))


def files_below(worktree: str, paths: Iterable[str]) -> Iterator[str]:
    for path in filter(is_in_worktree, paths):
        full = Path(worktree, path)
        if full.parent.resolve() != full.parent:
            continue
        if full.is_dir() and not full.is_symlink():
            yield from files_below(worktree, (f"{path}/{name}" for name in os.listdir(full)))
        elif full.is_symlink() or full.is_file() or not full.exists():
            yield path


def synced_folders(store: Path, worktree: str) -> Iterator[str]:
    """Yield the host's folders in which a change may need syncing: all but ignored ones and
    nested repositories, unless a file in them is synced."""
    git, root = Git.of_store(store, worktree), os.path.realpath(worktree)
    with_files = {""}
    for path in split(git("ls-files", "-z")):
        while (path := os.path.dirname(path)) not in with_files:
            with_files.add(path)
    level = [root]
    while level:
        yield from level
        below = {path[len(root) + 1 :] for folder in level for path in subfolders(folder)}
        others = {
            path
            for path in below - with_files
            if os.path.basename(path) != ".git" and not os.path.lexists(f"{root}/{path}/.git")
        }
        others -= set(git.ignored(others))
        level = [f"{root}/{path}" for path in (below & with_files) | others]


def exposing_ignored(
    store: Git, changes: Sequence[Change], read: Callable[[str], Content]
) -> dict[str, str]:
    """Find the changes that would bring an ignored file into the sync, each with the reason."""
    changes = [change for change in changes if is_in_worktree(change.path)]
    added = (change.path for change in changes if change.old is None)
    taken = [path for path in added if os.path.lexists(f"{store.worktree}/{path}")]
    taken = [path for path in taken if not os.path.isdir(f"{store.worktree}/{path}")]
    reasons = dict.fromkeys(
        store.ignored(unsynced(store, taken)),
        "this machine has an ignored file of that name",
    )
    rules = [c for c in changes if os.path.basename(c.path).casefold() == _RULES]
    if rules and (exposed := _exposed(store, rules, read)):
        for change in rules:
            above = os.path.join(os.path.dirname(change.path), "").casefold()
            if below := [path for path in exposed if path.casefold().startswith(above)]:
                reasons[change.path] = f"this machine's {below[0]} would no longer be ignored"
    return reasons


def unsynced(store: Git, paths: Collection[str]) -> list[str]:
    synced = set(split(store("ls-files", "-z"))) if paths else set()
    return [path for path in paths if path not in synced]


def never_added(git: Git, paths: Collection[str]) -> list[str]:
    """Find the paths whose index entry came with a session's history, not from the file here."""
    listed = git("ls-files", "--debug", "-z") if paths else ""
    unread = set(re.findall(r"(?:\A|flags: \w+\n)([^\0]+)\0  ctime: 0:0\n", listed))
    return [p for p in paths if p in unread and os.path.lexists(f"{git.worktree}/{p}")]


def _exposed(store: Git, rules: list[Change], read: Callable[[str], Content]) -> list[str]:
    """List the files that new `rules` would stop ignoring.

    They are tried in a folder of their own, because in the worktree a `git add -A` could meet them.
    """
    rows = split(store("status", "--porcelain", "-z", "--no-renames", "--ignored=matching"))
    hidden = [row[3:] for row in rows if row.startswith("!! ")]
    with TemporaryDirectory(dir=store.git_dir) as trial:
        for folder in {parent for path in hidden for parent in PurePosixPath(path).parents}:
            Path(trial, folder).mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                ours = Path(store.worktree, folder, _RULES).read_bytes()
                Path(trial, folder, _RULES).write_bytes(ours)
        for path, _, new in rules:
            with suppress(OSError), open(Path(trial, path), "wb") as file:
                file.writelines(read(new.oid) if new and new.mode != SYMLINK else ())
        still = Git.of_store(store.git_dir, trial).ignored(hidden)
    return sorted(set(hidden) - set(still))
