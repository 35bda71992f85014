"""Which programs a hook is taken to need, and which LFS files a session is given."""

import pytest

from spwn_env.util.git import Git
from spwn_env.workspaces.git import hooks, lfs
from tests.support.pair import commit, git, new_repo


@pytest.mark.parametrize(
    ("script", "programs"),
    [
        ("npx-x lint-staged\nCI=1 exec yarn-x test", ["npx-x", "yarn-x"]),
        ('. "$(dirname "$0")/_/husky.sh"\nnpx-x test', ["npx-x"]),
        ("command -v lint-x >/dev/null || exit 0\nlint-x", []),
        ("check() {\n  :\n}\ncheck", []),
        (". ./library\ncheck_x", []),
        ("# word\n: 'one\nword' \\\nword <<END\nword\nEND\ncase $1 in\nword|other) ;;\nesac", []),
    ],
)
def test_the_programs_of_a_script(script, programs):
    builtins = (".", "case", "command", "esac")  # the shell inside knows these
    assert [word for word in hooks._programs(script) if word not in builtins] == programs


def test_of_too_many_lfs_files_the_other_branches_come_smallest_first(tmp_path, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "T")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "t@example.invalid")
    pointers = {digit: f"version 1\noid sha256:{digit * 64}\nsize 1\n" for digit in "123"}
    repo = new_repo(tmp_path / "repo", {"1": pointers["1"]})
    git(repo, "switch", "-qc", "other")
    commit(repo, pointers)
    git(repo, "switch", "-q", "-")
    names = [f"{digit * 2}/{digit * 2}/{digit * 64}" for digit in "1234"]
    sizes = dict(zip(names, (1, lfs.MOST_BYTES, 1, 1), strict=True))
    assert lfs._of_branches(Git(repo / ".git", str(repo)), sizes) == {names[2]}
