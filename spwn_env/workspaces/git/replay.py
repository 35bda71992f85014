"""Putting the host's commits on top of the session's, when both committed at once."""

import re
from tempfile import TemporaryDirectory

from spwn_env.util.git import Git
from spwn_env.workspaces.worktree import Worktree


def replay(git: Git, worktree: Worktree, base: str, ours: str, onto: str) -> str:
    """The commits from `base` to `ours`, made again on `onto`, less those that add nothing.

    Both ends committed the same files, so nothing is in conflict. Where both changed one, the
    version that is in the worktree is the later.
    """
    theirs = {change.path for change in git.changes(base, onto)}
    with TemporaryDirectory(dir=git.git_dir) as folder:
        scratch = git.with_index(f"{folder}/index")
        scratch("read-tree", onto)
        tree = git("rev-parse", f"{onto}^{{tree}}")
        listed = git("rev-list", "--reverse", "--first-parent", "--parents", f"{base}..{ours}")
        for row in listed.splitlines():
            commit, parent, *merged = row.split()
            changes = git.changes(parent, commit)
            kept = [c for c in changes if c.path not in theirs or worktree.entry(c.path) == c.new]
            scratch.stage(((change.path, change.new) for change in kept), "0" * len(commit))
            merged = [each for each in merged if not git.precedes(each, onto)]
            before, tree = tree, scratch("write-tree")
            if tree != before or merged or not changes:
                onto = _with(git, commit, tree, [onto, *merged])
    return onto


def _with(git: Git, commit: str, tree: str, parents: list[str]) -> str:
    headers, _, message = git("cat-file", "commit", commit).partition("\n\n")
    kept = re.findall(r"(?m)^(?:author|committer|encoding) .*", headers)  # not its signature
    lines = [f"tree {tree}", *(f"parent {parent}" for parent in parents), *kept, "", message, ""]
    return git("hash-object", "-t", "commit", "-w", "--stdin", input="\n".join(lines))
