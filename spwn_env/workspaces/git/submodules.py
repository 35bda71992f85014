"""The host's repositories for a session's submodules.

For one that the session has checked out we make it ourselves, from the session's commits: its
config and hooks stay inside. It goes with the worktree, so new commits need a second place.
"""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote
from tempfile import TemporaryFile

from spwn_env.errors import UsageError
from spwn_env.model.protected import is_in_worktree
from spwn_env.model.repo import Repo, find_repo
from spwn_env.util import files, output, process
from spwn_env.util.git import Git, split
from spwn_env.workspaces.git.repository import Repository

# No form that names a program, as ext:: does, and no password.
_URL = re.compile(r"(?:(?:https?|ssh|git|file)://(?:\w+@)?|\w[\w.-]*@\w[\w.-]*:|/)[\w/~][^@\n]*")


def find(worktree: str, folder: str) -> Repo | None:
    """Find the repository checked out at `folder`, but not through a symlink."""
    path = os.path.join(worktree, folder)
    if is_in_worktree(folder) and os.path.realpath(path) == path and Path(path, ".git").exists():
        with suppress(UsageError):
            return find_repo(path)
    return None


def checked_out(worktree: str) -> list[str]:
    """List the folders of the submodules that are checked out, at any depth."""
    if not os.path.isfile(listing := os.path.join(worktree, ".gitmodules")):
        return []
    asked = ("--no-includes", "-z", "--file", listing, "--get-regexp", r"^submodule\..*\.path$")
    rows = split(os.fsdecode(process.git("config", *asked, cwd="/").stdout))
    folders = [f for row in rows if find(worktree, f := row.partition("\n")[2])]
    return [
        *folders,
        *(f"{f}/{inner}" for f in folders for inner in checked_out(f"{worktree}/{f}")),
    ]


def make(
    above: Repo,
    path: str,
    name: str,
    source: Repository,
    config: Mapping[str, str],
    *,
    is_shared: bool,
) -> None:
    """Make the host's repository for a submodule. If files are shared, its .git exists already."""
    worktree, modules = Path(above.worktree, path), Path(above.git_dir, "modules")
    git_dir, pointer = modules / name, worktree / ".git"
    if not is_in_worktree(name) or not worktree.is_dir() or worktree.resolve() != worktree:
        return
    if any((modules / outer / "HEAD").exists() for outer in Path(name).parents):
        return  # it would lie in another's git folder
    if pointer.is_dir() or (os.path.lexists(pointer) and not is_shared):
        return
    if not git_dir.exists() and not _fill(git_dir, worktree, source, config):
        return
    if not is_shared:
        files.write_atomically(pointer, f"gitdir: {os.path.relpath(git_dir, worktree)}\n", 0o644)


def check_out_like(parent: Repo, fork: Repo) -> dict[str, Repo]:
    """Give a fork's worktree the submodules of its parent's. Return the latter, by folder."""
    modules, config, copied = f"{parent.git_dir}/modules/", fork.git_config(), {}
    for folder in checked_out(parent.worktree):
        source = find(parent.worktree, folder)
        # A session may have written any other repository, and the host's git would obey it.
        if not (source and source.git_dir.startswith(modules)):
            output.warn(f"This fork lacks the submodule {folder}.\nRun `git submodule update -i`.")
            continue
        worktree = Path(fork.worktree, folder)
        if worktree.resolve() == worktree and worktree.is_dir() and not find(fork.worktree, folder):
            git_dir = Path(fork.git_dir, "modules", source.git_dir.removeprefix(modules))
            _copy_checkout(source, git_dir, worktree, config)
        copied[folder] = source
    return copied


def _copy_checkout(source: Repo, git_dir: Path, worktree: Path, config: Mapping[str, str]) -> None:
    """Copy a submodule, at the commit that the repository above it has. Its .git comes last, so
    that a killed copy is made again."""
    files.remove_tree(git_dir)
    shutil.copytree(source.git_dir, git_dir, ignore=shutil.ignore_patterns("*.lock", "index"))
    git, above = Git.of_user(str(git_dir), str(worktree), config), find_repo(worktree.parent)
    git("config", "core.worktree", os.path.relpath(worktree, git_dir))
    entry = f"HEAD:{worktree.relative_to(above.worktree)}"
    commit = Git.of_user(above.git_dir, above.worktree, config)("rev-parse", entry)
    moves = git("rev-parse", "HEAD") != commit and git.succeeds("cat-file", "-e", commit)
    git("checkout", "--quiet", "--force", *(["--detach", commit] if moves else []))
    pointer = f"gitdir: {os.path.relpath(git_dir, worktree)}\n"
    files.write_atomically(worktree / ".git", pointer, 0o644)


def share(repo: Repo, folder: str, module: Repo, name: str) -> bool:
    """Give HEAD's commits to the main checkout's submodule. Returns whether that has them."""
    mains = find(repo.main, folder)
    if not (mains and mains.git_dir.startswith(f"{repo.common_dir}/modules/")):
        return False
    head = Git.of_user(module.git_dir, module.worktree, {}).attempt("rev-parse", "HEAD")
    git = Git.of_user(mains.git_dir, mains.worktree, {})
    has_tip = ("cat-file", "-e", head.stdout.decode().strip())
    if not git.succeeds(*has_tip):
        quietly = ("--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules")
        git.attempt("fetch", *quietly, module.git_dir, f"+HEAD:refs/remotes/{name}/submodule")
    return git.succeeds(*has_tip)


def keep(repo: Repo, folder: str, name: str) -> None:
    """Copy a submodule that goes with the worktree, if it has commits that are nowhere else."""
    module = find(repo.worktree, folder)
    if not (module and module.git_dir.startswith(f"{repo.git_dir}/modules/")):
        return
    is_head_shared = share(repo, folder, module, name)
    kept = files.state_dir() / "kept" / name / f"{folder.replace('/', '-')}.git"
    git = Git.of_user(module.git_dir, module.worktree, {})
    unpushed = ["rev-list", "-1", "HEAD", "--branches", "--remotes=spwn-env-*", "--not"]
    unpushed += ["--exclude=spwn-env-*", "--remotes", *["HEAD"] * is_head_shared]
    if not git.attempt(*unpushed).stdout:
        return
    files.remove_tree(kept)
    files.private_dir(kept.parent)
    shutil.copytree(module.git_dir, kept, ignore=shutil.ignore_patterns("hooks"))
    git.attempt("config", "--file", str(kept / "config"), "--unset", "core.worktree")
    output.warn(
        f"The submodule {module.worktree} has commits that may not be pushed, and git deletes them "
        f"with the worktree.\nA copy is kept. To get them: git fetch {quote(str(kept))} HEAD\n"
        "`git ls-remote` on that folder lists its branches and stashes."
    )


def _fill(git_dir: Path, worktree: Path, source: Repository, config: Mapping[str, str]) -> bool:
    """Clone the session's submodule. Returns False while that has no commit yet."""
    view = source.start_look()().view
    if not view.tip:
        return False
    draft = git_dir.with_name(f"{git_dir.name}.spwn-env")
    files.remove_tree(draft)
    draft.mkdir(parents=True)
    git = Git.of_user(str(draft), str(worktree), config)
    git("init", "-q", "--template=", f"--object-format={'sha256' if view.tip[40:] else 'sha1'}")
    git("config", "core.worktree", os.path.relpath(worktree, git_dir))
    url = source.run("in_repo config remote.origin.url || :").strip()
    if _URL.fullmatch(url):
        git("remote", "add", "origin", url)
    edge = source.run('cat "$(in_repo rev-parse --git-path shallow)" 2>/dev/null || :')
    if shallow := re.findall(r"^[0-9a-f]{40,64}\n", edge, re.MULTILINE):
        (draft / "shallow").write_text("".join(shallow))
    with TemporaryFile(dir=draft) as pack:
        source.pack(set(view.refs.values()), pack)
        git("index-pack", "--stdin", input=pack)
    remotes = (item for item in view.refs.items() if item[0].startswith("refs/remotes/"))
    git("update-ref", "--stdin", input="".join(f"create {ref} {oid}\n" for ref, oid in remotes))
    draft.rename(git_dir)
    return True
