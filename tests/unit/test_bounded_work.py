import glob

import pytest

from spwn_env.transports import LocalTransport
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import globs, output
from tests.support.user import write

FILES = ["a/.env", "a/b/x.json", "a/.hidden/x.json", "c/x.json", "x.json", "[id]/x.json"]


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("pattern", ["**/x.json", "*/*", "**/.env", "a/**", "**/**/?.js[a-z]n"])
def test_globs_match_as_pythons_do(tmp_path, pattern, hidden):
    write(tmp_path, dict.fromkeys(FILES, ""))
    expected = glob.glob(pattern, root_dir=tmp_path, recursive=True, include_hidden=hidden)
    found = globs.matches(str(tmp_path), pattern, hidden=hidden)
    assert sorted(found) == sorted({name.rstrip("/") for name in expected})


def test_globs_enter_no_link_git_folder_or_other_worktree(tmp_path):
    write(tmp_path, {f"{name}/.env": "" for name in ("a", "b", ".git", "other", "module")})
    write(tmp_path, {"other/.git": "gitdir: /r/.git/worktrees/other\n"})
    write(tmp_path, {"module/.git": "gitdir: /r/.git/worktrees/w/modules/module\n"})
    for link, target in ("a/b", "../b"), ("b/a", "../a"), ("a/up", ".."), ("b/up", ".."):
        (tmp_path / link).symlink_to(target)
    assert sorted(globs.matches(str(tmp_path), "**/.env")) == ["a/.env", "b/.env", "module/.env"]
    assert list(globs.matches(str(tmp_path), "*/b/.env")) == []


def test_a_long_log_keeps_its_start_and_its_end(tmp_path):
    log = tmp_path / "log"
    for lines in (b"first\n", *[(b"x" * 999 + b"\n") * 1000] * 30, b"last\n"):
        output.log(log, lines)
        assert log.stat().st_size <= output.MAX_LOG_BYTES
    first, *middle, last = log.read_text().splitlines()
    assert (first, last) == ("first", "last")
    assert ["left out" in line for line in middle if line != "x" * 999] == [True]


def test_a_script_as_long_as_a_bundle_of_certificates_runs_whole_and_stops_at_an_error():
    text = ("x" * 64 + "\n") * 50_000
    with Shell(LocalTransport()) as shell:
        assert shell.run(f"printf %s '{text}' # a comment") == text.encode()
        with pytest.raises(ScriptFailed):
            shell.run(f": '{text}'; false; echo went on")
