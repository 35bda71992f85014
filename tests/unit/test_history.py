"""Carrying history loses no commit and leaves no lock. Real git runs at both ends."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from spwn_env.errors import SpwnEnvError
from spwn_env.model.repo import find_repo
from spwn_env.workspaces.git import history
from tests.support.marks import extended
from tests.support.pair import commit, git
from tests.support.user import write
from tests.unit.test_sync import make_pair, pair  # noqa: F401

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("make_pair")]
HOOK = ".spwn/hooks/session-turn.sh"


@pytest.fixture
def ends(request):
    return request.getfixturevalue("pair")


def sh(folder, script):
    env = os.environ | {"GIT_EDITOR": "true"}
    return subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True)


def inside(ends, script):
    done = sh(ends.remote, script)
    assert done.returncode == 0, done.stderr
    ends.in_step()


def turn(ends):
    made = commit(ends.host, message="Turn")
    ends.in_step()
    return made


def is_reachable(ends, oid):
    """As after spwn has deleted the session's branch."""
    listed = git(ends.main, "for-each-ref", "--format=%(refname)", f"--contains={oid}")
    return bool(set(listed.split()) - {"refs/heads/session"})


def stop_on_a_conflict(ends):
    inside(ends, "echo mine >b; git commit -qam Mine")
    commit(ends.main, {"b": "theirs\n"})
    ends.in_step()
    assert sh(ends.remote, "git rebase main").returncode == 1


def test_a_branch_that_the_session_checks_out_gets_its_commits_and_its_turns(ends):
    git(ends.main, "branch", "feature")
    ends.sync()
    inside(ends, "git switch feature; echo 1 >b")
    made = turn(ends)
    inside(ends, "git switch session")
    assert git(ends.main, "rev-parse", "feature") == made
    inside(ends, "git switch feature; git commit -m Unseen --allow-empty; git switch session")
    assert git(ends.main, "log", "-2", "--format=%s", "feature").split() == ["Unseen", "Turn"]
    assert ends.reports == []

    was = git(ends.main, "rev-parse", "feature")
    inside(ends, "git switch feature; git reset --hard main")
    assert git(ends.main, "rev-parse", "feature") == git(ends.main, "rev-parse", "main")
    assert is_reachable(ends, was) and ends.said("rewritten feature", was[:8])
    inside(ends, "git switch session; git branch -D feature")
    assert git(ends.remote, "branch", "--list", "feature") and ends.said("feature", "stays")


def test_a_users_branch_takes_no_protected_change_unasked(ends):
    git(ends.main, "branch", "feature")
    ends.sync()
    git(ends.remote, "switch", "feature")
    made = commit(ends.remote, {".claude/settings.json": "{}"})
    ends.sync()
    assert git(ends.main, "rev-parse", "feature") == git(ends.main, "rev-parse", "main")
    assert is_reachable(ends, made)


@pytest.mark.parametrize("branch", ["main", "master", "elsewhere", "rebased"])
def test_a_turn_on_a_branch_that_must_not_move_is_kept_and_named(ends, branch):
    git(ends.main, "branch", "master")
    git(ends.main, "worktree", "add", ends.root / "elsewhere")
    git(ends.main, "worktree", "add", ends.root / "rebased")
    commit(ends.root / "rebased")
    assert sh(ends.root / "rebased", "git rebase --exec false main").returncode
    before = git(ends.main, "rev-parse", branch)
    ends.sync()
    inside(ends, f"git switch {branch}; echo 1 >b")
    made = turn(ends)
    assert ends.said(branch, made[:8])
    inside(ends, "git switch session")
    assert is_reachable(ends, made)
    assert git(ends.main, "rev-parse", branch) == git(ends.remote, "rev-parse", branch) == before


def start_anew(ends, lost=("far", "state")):
    """As `down` and `up` do."""
    ends.close()
    for folder in lost:
        shutil.rmtree(ends.root / folder)
    ends.shell = None
    ends.in_step()


def test_a_new_session_is_on_the_guarded_branch_of_the_last_until_the_user_leaves(ends):
    inside(ends, "git switch main; git commit --allow-empty -m Mine")
    made = commit(ends.host, message="Turn")
    start_anew(ends)
    assert git(ends.remote, "rev-parse", "main", "--symbolic-full-name", "HEAD").split() == [
        made,
        "refs/heads/main",
    ]
    assert turn(ends) == git(ends.remote, "rev-parse", "main")
    git(ends.host, "switch", "--detach", "session")
    start_anew(ends)
    assert git(ends.remote, "branch", "--show-current") == ""


@pytest.mark.parametrize("unsynced", ["", "host", "remote"])
def test_a_session_stays_on_a_guarded_branch_when_our_state_is_lost(ends, unsynced):
    before = git(ends.main, "rev-parse", "main")
    inside(ends, "git switch main; git commit --allow-empty -m Mine")
    last = commit(getattr(ends, unsynced)) if unsynced else git(ends.remote, "rev-parse", "HEAD")
    start_anew(ends, lost=["state"])
    assert git(ends.remote, "branch", "--show-current") == "main"
    assert git(ends.remote, "rev-parse", "HEAD") == last
    made = commit(ends.remote)
    ends.in_step()
    inside(ends, "git switch session")
    assert is_reachable(ends, made) and git(ends.main, "rev-parse", "main") == before


def test_a_new_session_does_not_undo_what_its_branch_gained_meanwhile(ends):
    git(ends.main, "worktree", "add", other := ends.root / "elsewhere")
    ends.sync()
    inside(ends, "git switch elsewhere; git commit --allow-empty -m Mine")
    theirs = commit(other)
    git(ends.main, "worktree", "remove", other)
    start_anew(ends)
    made = commit(ends.remote)
    ends.sync()
    assert git(ends.main, "rev-parse", "elsewhere") == theirs and is_reachable(ends, made)


def test_the_first_branch_stays_the_sessions_own_and_a_lent_one_does_not(ends):
    git(ends.main, "branch", "master")
    git(ends.host, "switch", "-c", "look")
    ends.in_step()
    inside(ends, "git switch session; echo 1 >b; git commit -am Old; git commit --amend -m New")
    assert git(ends.host, "log", "-1", "--format=%s%d") == "New (HEAD -> session)"
    git(ends.host, "switch", "master")
    ends.in_step()
    inside(ends, "git switch session")
    assert ends.reports == []
    inside(ends, "git branch -f master")
    assert git(ends.main, "rev-parse", "master") == git(ends.main, "rev-parse", "main")


@pytest.mark.parametrize(
    ("enter", "leave"),
    [
        ("git switch --detach", "git switch session"),
        ("git switch --detach", "git commit --allow-empty -m On; git switch --detach main"),
        ("git bisect start HEAD main", "git bisect reset"),
        ("git rebase --exec false main || :", "git rebase --abort"),
    ],
)
def test_a_turn_on_no_branch_outlives_the_sessions_leaving(ends, enter, leave):
    inside(ends, "for n in 1 2 3; do echo $n >b; git commit -qam $n; done")
    inside(ends, f"{enter}; echo edit >new")
    made = turn(ends)
    assert ends.reports == []
    inside(ends, leave)
    assert is_reachable(ends, made) and ends.said(made[:8])


def test_what_the_sessions_own_git_drops_is_dropped_and_what_the_user_leaves_is_kept(ends):
    inside(ends, "git switch --detach; git commit --allow-empty -m Dropped")
    inside(ends, "git commit --allow-empty --amend -m Left")
    assert ends.reports == []
    made = git(ends.remote, "rev-parse", "HEAD")
    git(ends.host, "switch", "session")
    ends.in_step()
    assert is_reachable(ends, made) and ends.said(made[:8])


def test_a_turn_that_is_made_again_on_the_sessions_commit_is_kept(ends):
    commit(ends.remote, {"b": "remote"})
    assert is_reachable(ends, turn(ends))


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_detached_head_outlives_the_worktree(ends, is_removed):
    inside(ends, "git switch --detach")
    made, repo = commit(ends.host), find_repo(ends.host)
    if is_removed:
        ends.sync()
        git(ends.main, "worktree", "remove", ends.host)
    history.release(repo, "spwn-env-far", ends.root / "state/history.json")
    assert is_reachable(ends, made)


def test_a_head_that_a_ref_leads_to_needs_no_other(ends):
    inside(ends, "git commit --allow-empty -m Mine")
    history.release(find_repo(ends.host), "spwn-env-far", ends.root / "state/history.json")
    assert git(ends.main, "branch", "--remotes") == ""


def test_a_detached_head_from_before_the_session_is_not_kept(request):
    ends = request.getfixturevalue("make_pair")()
    git(ends.host, "switch", "--detach")
    commit(ends.host)
    ends.sync()
    history.release(find_repo(ends.host), "spwn-env-far", ends.root / "state/history.json")
    assert git(ends.main, "branch", "--remotes") == ""


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_turn_straight_after_a_rebase_stopped_leaves_the_branch_alone(ends, is_carried):
    stop_on_a_conflict(ends)
    before = git(ends.main, "rev-parse", "session")
    if is_carried:
        ends.sync()
    else:
        shutil.copy(ends.remote / "b", ends.host / "b")
    made = turn(ends)
    assert git(ends.main, "rev-parse", "session") == before
    inside(ends, "echo both >b; git add b; git rebase --continue")
    assert git(ends.main, "show", "session:b") == "both"
    assert git(ends.host, "branch", "--show-current") == "session"
    assert git(ends.main, "for-each-ref", f"--contains={made}")


def test_a_commit_of_another_branchs_files_is_taken_off_the_branch(ends):
    inside(ends, "echo work >work; git add work; git commit -m Work")
    git(ends.remote, "switch", "-c", "other", "main")
    (ends.host / "work").unlink()
    made = turn(ends)
    assert git(ends.main, "show", "session:work") == "work"
    assert is_reachable(ends, made) and ends.said(made[:8])


def test_all_that_only_the_session_holds_is_saved_once(ends):
    script = """git notes add -m Note
        git update-ref refs/wip/x $(git commit-tree -m Wip HEAD^{tree})
        git worktree add --detach ../edited; echo 1 >../edited/new
        git worktree add --detach ../gone; cd ../gone; git commit --allow-empty -m Gone
        echo 1 >staged; git add staged; cd -; rm -r ../gone
        git commit --allow-empty -m One; echo aside >b; git rebase --autostash -x false main || :"""
    inside(ends, script)
    for text in ("1", "1", "2"):
        write(ends.remote.with_name("edited"), {"new": text})
        ends.engine.history.save_other_worktrees()
        ends.sync(send=False)
    branches = git(ends.main, "branch", "--format=%(refname:short)", "--list", "left-*").split()
    assert [git(ends.main, "show", f"{each}:new") for each in branches[:-1]] == ["1", "2"]
    assert git(ends.main, "show", "left-in-gone:staged") == "1"
    subjects = git(ends.main, "log", "--remotes", "--branches", "--format=%s")
    assert all(word in subjects for word in ("Wip", "Notes added", "Gone", "autostash"))
    assert ends.said("left-wip/x") and ends.said("gone is gone")


@pytest.fixture
def wrap_git(ends, monkeypatch):
    """Run a line of shell before each git that the carrying starts."""
    real = shutil.which("git")

    def wrap(line):
        write(ends.root, {"bin/git": f'#!/bin/sh\nreal={real}\n{line}\nexec $real "$@"\n'})
        (ends.root / "bin/git").chmod(0o755)
        monkeypatch.setenv("PATH", f"{ends.root}/bin:{os.environ['PATH']}")
        ends.close()

    return wrap


@pytest.mark.parametrize("signal", ["KILL", extended("TERM")])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
@pytest.mark.parametrize("end", ["host", "remote", "detached remote"])
def test_a_carry_that_is_killed_leaves_no_lock_and_no_revert(ends, wrap_git, end, moment, signal):
    target, source = (ends.host, ends.remote)[:: 1 if end == "host" else -1]
    own = git(target, "rev-parse", "--absolute-git-dir")
    if end == "detached remote":  # then the index is locked throughout
        git(source, "switch", "--detach")
    made = commit(source, {"b": "new"})
    # It dies before, in or after the `git update-ref` that moves HEAD.
    work = {"before": ":", "after": '$real "$@"', "during": f'touch "{own}/HEAD.lock"'}[moment]
    wrap_git(
        f"""case "$*" in *update-ref*--stdin) if cat "{own}"/*.owner >{ends.root}/owner &&
        mkdir {ends.root}/once; then {work}; read -r _ pid _ <{ends.root}/owner
        kill -{signal} $pid; exit 137; fi; esac"""
    )
    with suppress(SpwnEnvError):
        ends.sync()
    ends.in_step()
    assert (ends.root / "once").exists()
    assert list(ends.root.rglob("*.lock")) == []
    for folder in (source, target):
        assert (git(folder, "rev-parse", "HEAD"), git(folder, "status", "-s")) == (made, "")


@pytest.mark.parametrize("moment", ["update-index", "update-ref"])
def test_the_sessions_git_works_while_a_turns_commit_arrives(ends, wrap_git, moment):
    write(ends.remote, {"c": "the agent's"})
    ends.in_step()
    write(ends.host, {"b": "new"})
    git(ends.host, "commit", "-qm", "Turn", "b")
    wrap_git(
        f"""case "$PWD $*" in "{ends.remote}"*{moment}*) if mkdir {ends.root}/once
        then (unset GIT_INDEX_FILE; $real add c; echo $? >{ends.root}/code); fi; esac"""
    )
    ends.sync()
    ends.in_step()
    assert (ends.root / "code").read_text() == "0\n"
    for folder in (ends.host, ends.remote):
        assert git(folder, "log", "-1", "--format=%s") == "Turn"
        assert git(folder, "status", "-s") == "A  c"


def test_an_index_does_not_stay_ahead_of_a_head_that_cannot_move(ends):
    (lock := ends.remote / ".git/refs/heads/session.lock").touch()
    commit(ends.host, {"b": "first"})
    with pytest.raises(SpwnEnvError, match=r"session\.lock"):
        ends.sync()
    assert git(ends.remote, "diff", "--cached") == ""
    lock.unlink()
    made = commit(ends.host, {"b": "second"})
    ends.in_step()
    assert (git(ends.remote, "rev-parse", "HEAD"), git(ends.remote, "status", "-s")) == (made, "")


def test_a_lock_that_is_not_ours_stays_beside_a_dead_carrys_journal(ends):
    own = ends.remote / ".git"
    write(own, {"spwn-env-1.owner": "spwn-env 1 never\n", "index.lock": "", "HEAD.lock": ""})
    ends.sync()
    assert sorted(path.name for path in own.glob("*.*")) == ["HEAD.lock", "index.lock"]


@pytest.mark.parametrize("kind", ["tags", "heads"])
def test_the_cost_does_not_grow_with_the_refs(ends, wrap_git, kind):
    wrap_git(f"echo >>{ends.root}/count")

    def cost(folder, name, count):
        rows = "".join(
            f"commit refs/{kind}/{name}-{n}\ncommitter T <t@t> 1 +0000\ndata <<.\n{name} {n}\n.\n"
            f"from refs/heads/main^0\nM 644 inline b\ndata <<.\n{n}\n.\n\n"
            for n in range(count)
        )
        subprocess.run(["git", "fast-import", "--quiet"], cwd=folder, input=rows.encode())
        (ends.root / "count").write_text("")
        ends.sync()
        spent = (ends.root / "count").stat().st_size
        for each in (ends.host, ends.remote):
            assert len(git(each, "for-each-ref", f"refs/{kind}/{name}-*").splitlines()) == count
        return spent

    ends.sync()  # a new watcher's scan
    cost(ends.remote, "first", 1)
    assert cost(ends.remote, "many", 1000) <= cost(ends.remote, "few", 2) + 5
    assert cost(ends.host, "hosts", 1000) <= cost(ends.host, "two", 2) + 5


def test_among_many_refs_only_those_that_change_a_hook_are_held(ends):
    script = f"""git tag -am Fine fine; git tag blob HEAD:b; git switch -c hooked
        mkdir -p .spwn/hooks; echo true >{HOOK}; git add -A; git commit -m Hook
        git tag -am Bad bad; git switch session"""
    inside(ends, script)
    assert git(ends.main, "tag").split() == ["blob", "fine"]
    assert git(ends.main, "branch", "--list", "hooked") == ""
    assert ends.said("bad", HOOK) and ends.said("hooked", HOOK)
