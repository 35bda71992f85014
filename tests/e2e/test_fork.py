import json
import os
import signal
import subprocess

import pytest

from tests.support import lab, sshd
from tests.support.spwn import Session
from tests.support.user import write

HEALTHY = '{test: "pg_isready -q -h 127.0.0.1", interval: 200ms, retries: 600}'
IGNORED = {".gitignore": "deps\n*.local\nbuilt/\n", "lock": "1"}
# Money only moves, and each move is logged: any copy that is not of one moment fails the check.
SEED = """create table accounts as select n as id, 100 as money from generate_series(1, 1000) n;
alter table accounts add primary key (id); create table moves (id serial primary key, pad text);
create table counted as select 0 as moves"""
MOVE = """\\set a random(1, 500)
begin; update accounts set money = money - 1 where id = :a;
update accounts set money = money + 1 where id = :a + 500;
insert into moves (pad) values (repeat('x', 500)); update counted set moves = moves + 1; commit;
"""
CHECK = """create extension if not exists amcheck;
select bt_index_check('moves_pkey', true), bt_index_check('accounts_pkey', true),
(select sum(money) from accounts), (select count(*) from moves) - (select moves from counted)"""


@pytest.fixture
def user(new_user):
    new_user.closers.append(lambda: drop_everything(new_user))
    return new_user


def drop_everything(user):
    for folder in user.sessions():
        user.spwn_env("down", folder.name)
    user.spwn_env("gc")


def snapshots(user):
    return sorted(each.name for each in (user.cache / "snapshots").glob("*"))


def on_engine(snapshots):
    listed = lab.docker("images", "spwn-env/snapshot") + lab.docker("volume", "ls")
    return [name for name in snapshots if name in listed]


def containers(session):
    ids = session.user.objects("container", session.id)
    # One may be removed between the two calls, and is then left out.
    return json.loads(lab.docker("inspect", *ids, check=False)) if ids else []


def statuses(session):
    return {each["State"]["Status"] for each in containers(session)}


def sql(session, query):
    return session.sh('psql -h db -U postgres -Atq -v ON_ERROR_STOP=1 -c "$1"', query)


def with_database(user, **config):
    lab.need("plugins")
    compose = f"services: {{db: {{image: {lab.image('postgres')}, healthcheck: {HEALTHY}}}}}"
    setup = {
        "run": "psql -h db -U postgres -f seed.sql && date +%s%N | tee ~/ran >deps/ran && "
        "mkdir apps/a/built && pwd >apps/a/built/path && git config a.b c",
        "inputs": ["seed.sql"],
        "outputs": ["deps", "apps/*/built"],
    }
    config |= {"image": lab.image("full"), "services": {"compose": "compose.yaml"}, "setup": setup}
    contents = {"compose.yaml": compose, "seed.sql": SEED, "move.sql": MOVE, "apps/a/code": ""}
    return user.repo(config, IGNORED | contents)


@pytest.mark.parametrize("where", ["bind", "ssh"])
def test_a_fork_has_its_parents_things_and_its_own_identity(user, spwn, image, where, request):
    config = {"image": image, "pass_env": ["TOKEN"], "setup": {"run": "echo once >>~/setup"}}
    if where == "ssh":
        config["ssh"] = sshd.servers(request).settings(user)
        user.env["DOCKER_HOST"] = user.no_engine
    else:
        config["ports"] = [3000]
    repo = user.repo(config, IGNORED, approve=True)
    parent = spwn.create(repo, env={"TOKEN": "0f-the-parent"})
    parent.sh(
        """echo tool >/tmp/tool; echo home >~/note; echo key >'a "b".local'; echo own >~/.claude/own
        mkdir -p built/deep .venv; echo "$PWD" >built/deep/path; echo '*' >.venv/.gitignore
        echo unsaved.txt >>.gitignore; echo secret >unsaved.txt"""
    )
    fork = parent.fork(env={"TOKEN": "0f-the-fork"})
    show = """cat /tmp/tool ~/note ~/setup 'a "b".local' .venv/.gitignore"""
    assert fork.sh(show).split() == ["tool", "home", "once", "key", "*"]
    assert fork.sh("git status --porcelain; ls unsaved.txt ~/.claude/own 2>/dev/null; :") == ""
    assert fork.sh("echo $SPWN_ENV_SESSION $TOKEN") == f"{fork.id} 0f-the-fork"
    (own,) = containers(fork)
    (taken,) = json.loads(lab.docker("image", "inspect", own["Image"]))
    for text in (json.dumps(own["Config"]), json.dumps(taken["Config"])):
        assert "0f-the-parent" not in text
        assert b"0f-the-parent".hex() not in text
    if where != "ssh":
        assert fork.sh("echo $SPWN_ENV_URL_3000") != parent.sh("echo $SPWN_ENV_URL_3000")

    # A path that was recorded in the parent leads to the fork's own files.
    fork.sh('echo changed >"$(cat built/deep/path)/new.local" && echo fork >~/note')
    assert fork.sh("cat new.local") == "changed"
    assert parent.sh("cat ~/note; ls new.local 2>/dev/null; :") == "home"
    grandchild = fork.fork(env={"TOKEN": "0f-the-third"})
    made = snapshots(user)
    parent.delete()
    fork.delete()
    user.spwn_env("stop", grandchild.id)
    assert statuses(grandchild) == {"exited"}
    assert grandchild.sh(f"{show} new.local").split() == [
        *("tool", "fork", "once", "key", "*", "changed")
    ]
    grandchild.delete()
    assert (len(made), snapshots(user), on_engine(made), user.leftovers()) == (2, [], [], [])


def test_a_database_under_load_is_forked_whole_and_setups_rows_are_cached(user, spwn):
    """FORKS=10 makes more of them."""
    parent = spwn.create(repo := with_database(user, ports=[3000]))
    ran = parent.sh("cat deps/ran")
    parent.sh("echo more >deps/added; rm deps/ran")
    load = "pgbench -n -c 2 -T 900 -h db -U postgres -f move.sql postgres >/tmp/load 2>&1 &"
    parent.sh(load)
    lab.eventually(lambda: sql(parent, "select moves > 0 from counted") == "t")
    counts = []
    for _ in range(int(os.environ.get("FORKS", "2"))):
        fork = parent.fork()
        assert sql(fork, CHECK) == "||100000|0"
        counts.append(int(sql(fork, "select moves from counted")))
        assert fork.sh("ls deps; cat ~/ran").split() == ["added", ran]
        fork.delete()
    assert counts == sorted(set(counts)), "the parent's load went on"
    assert parent.sh("cat /tmp/load; pgrep -c pgbench").splitlines()[-1] == "1"

    second = spwn.create(repo)  # no fork: it has the seed, and nothing of the parent's
    assert (sql(second, "select moves from counted"), second.sh("cat deps/*")) == ("0", ran)
    sql(second, "update counted set moves = 7")
    user.spwn_env("stop", second.branch)
    assert statuses(second) == {"exited"}
    assert sql(second, "select moves from counted") == "7"
    user.spwn_env("up", "--rebuild", cwd=second.worktree)
    assert sql(second, "select moves from counted") == "7"
    made = snapshots(user)
    drop_everything(user)
    assert (len(made), on_engine(made), user.leftovers()) == (1, [], [])


def test_a_synced_setup_is_cached_with_its_rows_and_its_git_settings(user, spwn):
    repo = with_database(user, workspace="sync")
    first, second = spwn.create(repo), spwn.create(repo)
    show = "cat ~/ran deps/ran apps/*/built/path; git config a.b"
    assert "came from the cache" in second.created.output
    assert second.sh(show) == first.sh(show)
    assert [sql(each, CHECK) for each in (first, second)] == ["||100000|0"] * 2
    second.sh('echo own >"$(cat apps/a/built/path)/deps/own"')
    user.spwn_env("up", "--rebuild", cwd=second.worktree)
    assert (second.sh("ls deps"), first.sh("ls deps")) == ("own\nran", "ran")
    made = snapshots(user)
    drop_everything(user)
    assert (len(made), on_engine(made), user.leftovers()) == (1, [], [])


def test_a_killed_fork_leaves_its_parent_running_and_a_failed_one_starts_clean(user, spwn, image):
    repo = user.repo({"image": image}, IGNORED)
    parent = spwn.create(repo)
    parent.sh("echo parent >a.local; echo home >~/note")
    fork = Session(spwn, repo, "killed", parent.branch)
    user.git(repo, "worktree", "add", "--quiet", "-b", fork.branch, fork.worktree)
    # The files are listed again while the parent is paused: hold it there.
    is_paused = f"docker inspect -f '{{{{.State.Paused}}}}' {parent.container} | grep -q true"
    hold = f'case "$*" in *--ignored*) ! {is_paused} || exec sleep 100 ;; esac'
    write(user.bin, {"git": f'#!/bin/sh\n{hold}\nexec {user.which("git")} "$@"\n'})
    env = user.environment(fork.hook_variables("session-created"))
    with subprocess.Popen(["spwn-env", "up"], env=env, start_new_session=True) as up:
        lab.eventually(lambda: statuses(parent) == {"paused"})
        os.killpg(up.pid, signal.SIGKILL)
    lab.eventually(lambda: statuses(parent) == {"running"} and not containers(fork))
    (user.bin / "git").unlink()
    fork.fire("session-created").check()
    assert fork.sh("cat a.local ~/note").split() == ["parent", "home"]
    assert len(snapshots(user)) == 1

    lab.docker("rm", "--force", parent.container)
    clean = parent.fork()
    assert "starts clean" in clean.created.output
    assert clean.sh("ls ~/note a.local 2>/dev/null; :") == ""
    for each in (parent, fork, clean):
        each.delete()
    assert (snapshots(user), user.leftovers()) == ([], [])


def test_only_a_fork_or_from_copies_and_nothing_is_lost_to_it(user, spwn, image):
    repo = user.repo({"image": image}, IGNORED)
    user.spwn_env("up", "--id", "in-main", cwd=repo)
    user.spwn_env(
        "exec", "--id", "in-main", "--", "sh", "-c", "echo main | tee ~/note >a.local", cwd=repo
    )
    ordinary = spwn.create(repo)
    assert ordinary.sh("ls ~/note a.local 2>/dev/null; :") == ""
    write(repo, {".spwn/env.local.toml": "fork = false\n"})
    assert "copying" not in ordinary.fork().created.output

    other = user.root / "other"
    user.git(repo, "worktree", "add", "--quiet", other)
    write(other, {"a.local": "mine"})
    said = user.spwn_env("up", "--from", "in-main", cwd=other).stderr
    assert (
        user.spwn_env("exec", "--", "sh", "-c", "cat ~/note a.local", cwd=other).stdout.split()
        == ["main"] * 2
    )
    aside = repo / ".git/worktrees/other/spwn-env-replaced"
    assert (str(aside) in said, (aside / "a.local").read_text()) == (True, "mine")
    for words, complaint in (
        (["--from", ordinary.id], "has an environment already"),
        (["--id", "new", "--from", "nobody"], "No session matches nobody"),
    ):
        refused = user.spwn_env("up", *words, cwd=other, check=False)
        assert (refused.returncode, complaint in refused.stderr) == (2, True)


def test_a_provider_that_cannot_fork_or_stop_says_so(user, spwn):
    parent = spwn.create(user.repo({"provider": "local"}, approve=True))
    assert "not its installed tools" in parent.fork().created.output
    assert "cannot stop" in user.spwn_env("stop", parent.id, check=False).stderr
