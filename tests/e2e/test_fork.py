import itertools
import json
import os
import re
import signal
import subprocess
import uuid

import pytest

from tests.support import lab, targets
from tests.support.marks import WORKSPACES, extended
from tests.support.relay import Relay, http
from tests.support.spwn import Session, Spwn
from tests.support.user import write

TARGETS = targets.discover()
ENGINES = [
    "docker",
    *map(extended, ["docker_bind", "docker_ssh", "podman", "podman_rootless", "mac"]),
]
VERBOSE = {"SPWN_ENV_VERBOSE": "1"}
# Each number goes to three files in turn, and names a fourth. Only a pause makes them agree.
COUNT = """cd "$1"; mkdir -p a z; n=0; echo 0 | tee a/1 2 >z/3; : >z/at-0
(while n=$((n + 1)); [ $n -lt 200000 ]; do
  for f in a/1 2 z/3; do echo $n >>$f; done; mv z/at-$((n - 1)) z/at-$n
done) >/dev/null 2>&1 &"""
HEALTHY = '{test: "pg_isready -q -h 127.0.0.1", interval: 1s, retries: 600}'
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


@pytest.fixture
def target(request, monkeypatch):
    kind = TARGETS[request.param]
    with kind.new_user(None) as user:
        made = kind(user, request)
        if "podman" in request.param:
            monkeypatch.setenv("LAB_DOCKER_HOST", user.env["DOCKER_HOST"])
        user.closers.append(lambda: drop_everything(user))
        yield made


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
    """Ask with `ps`: on Docker 20.10, `inspect` can hang a container that is paused."""
    ids = session.user.objects("container", session.id)
    filters = (f"--filter=id={id}" for id in ids)
    return set(lab.docker("ps", "-a", "--format={{.State}}", *filters).split()) if ids else set()


def sql(session, query):
    return session.sh('psql -h db -U postgres -Atq -v ON_ERROR_STOP=1 -c "$1"', query)


def counted(session, folder):
    """How far COUNT had got. Fails unless its files are of one moment."""
    script = 'cd "$1"; tail -qn1 a/1 2 z/3; ls z | sed -n s/at-//p'
    numbers = list(map(int, session.sh(script, folder).split()))
    assert len(numbers) == 4
    assert numbers == sorted(numbers, reverse=True)
    assert numbers[0] - numbers[-1] <= 1
    return numbers[-1]


def begin_fork(parent):
    """A fork whose worktree exists, and its `up`, which says each step as it ends."""
    user, fork = parent.user, Session(parent.spwn, parent.project, str(uuid.uuid4()), parent.branch)
    user.git(fork.project, "worktree", "add", "--quiet", "-b", fork.branch, fork.worktree)
    env = user.environment(fork.hook_variables("session-created") | VERBOSE)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    up = subprocess.Popen(["spwn-env", "up"], env=env, text=True, start_new_session=True, **pipes)
    return fork, up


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


@pytest.mark.parametrize("target", ENGINES, indirect=True)
def test_a_fork_has_its_parents_things_and_its_own_identity(target):
    user, spwn = target.user, Spwn(target.user)
    config = target.config() | {"pass_env": ["TOKEN"], "setup": {"run": "echo once >>~/setup"}}
    config |= {} if "ports" in target.untestable else {"ports": [3000]}
    repo = user.repo(config, IGNORED, approve=True)
    parent = spwn.create(repo, env={"TOKEN": "0f-the-parent"})
    parent.sh(
        """echo tool >/tmp/tool; echo home >~/note; echo key >'a "b".local'; echo own >~/.claude/own
        mkdir -p built/deep .venv; echo "$PWD" >built/deep/path; echo '*' >.venv/.gitignore
        mkdir node_modules; echo package >node_modules/in-no-gitignore
        echo unsaved.txt >>.gitignore; echo secret >unsaved.txt"""
    )
    fork = parent.fork(env={"TOKEN": "0f-the-fork"} | VERBOSE)
    assert "was paused" not in fork.created.output, "nothing changed during the copy"
    show = """cat /tmp/tool ~/note ~/setup 'a "b".local' .venv/.gitignore node_modules/*"""
    assert fork.sh(show).split() == ["tool", "home", "once", "key", "*", "package"]
    assert fork.sh("git status --porcelain; ls unsaved.txt ~/.claude/own 2>/dev/null; :") == ""
    assert fork.sh("echo $SPWN_ENV_SESSION $TOKEN") == f"{fork.id} 0f-the-fork"
    (own,) = containers(fork)
    (taken,) = json.loads(lab.docker("image", "inspect", own["Image"]))
    for text in (json.dumps(own["Config"]), json.dumps(taken["Config"])):
        assert "0f-the-parent" not in text
        assert b"0f-the-parent".hex() not in text
    if "ports" in config:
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
        *("tool", "fork", "once", "key", "*", "package", "changed")
    ]
    grandchild.delete()
    assert (len(made), snapshots(user), on_engine(made), user.leftovers()) == (2, [], [], [])


@pytest.mark.extended
@pytest.mark.parametrize("target", ENGINES[:4], indirect=True)
def test_files_that_are_being_written_are_forked_as_of_one_moment(target):
    make = (
        "mkdir -p deps/a/b/c deps/gone deps/anew; touch deps/a/b/c/kept deps/a/lost deps/anew/old"
    )
    setup = {"run": make, "inputs": ["lock"], "outputs": ["deps"]}
    repo = target.user.repo(target.config() | {"setup": setup}, IGNORED, approve=True)
    parent = Spwn(target.user).create(repo)
    parent.sh(
        """cd deps; rm -r a/lost gone anew; mkdir anew ../built; echo new | tee anew/new >a/b/c/new
        chmod 700 a/b; ln -s a/b link; ln anew/new anew/twin"""
    )
    listing = (
        "find deps -name busy -prune -o -printf '%p %M %u %l\\n' | sort; stat -c %h deps/anew/*"
    )
    parent.sh("mkdir deps/busy")
    for folder in ("built", "deps/busy"):
        parent.sh(COUNT, folder)
    fork = parent.fork()
    assert fork.sh(listing) == parent.sh(listing)
    for folder in ("built", "deps/busy"):
        reached = counted(fork, folder)
        assert 0 < reached < int(parent.sh('tail -n1 "$1"/2', folder))
    assert fork.fork().sh(listing) == parent.sh(listing)


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("workspace", "forks"), [extended("bind", 2), extended("sync", 10), ("sync", 2)]
)
def test_a_database_under_load_is_forked_whole_and_setups_rows_are_cached(
    user, spwn, workspace, forks
):
    parent = spwn.create(repo := with_database(user, ports=[3000], workspace=workspace))
    ran = parent.sh("cat deps/ran")
    parent.sh("echo more >deps/added; rm deps/ran")
    load = "pgbench -n -c 2 -T 900 -h db -U postgres -f move.sql postgres >/tmp/load 2>&1 &"
    parent.sh(load)
    lab.eventually(lambda: sql(parent, "select moves > 0 from counted") == "t")
    counts = []
    for _ in range(forks):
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


@pytest.mark.extended
def test_a_synced_setup_is_cached_with_its_rows_and_its_git_settings(user, spwn):
    repo = with_database(user)
    first, second = spwn.create(repo), spwn.create(repo)
    show = "cat ~/ran deps/ran; git config a.b"
    assert "came from the cache" in second.created.output
    assert second.sh(show) == first.sh(show)
    assert second.sh("cat apps/*/built/path") == str(second.worktree)
    assert [sql(each, CHECK) for each in (first, second)] == ["||100000|0"] * 2
    second.sh('echo own >"$(cat apps/a/built/path)/deps/own"')
    user.spwn_env("up", "--rebuild", cwd=second.worktree)
    assert (second.sh("ls deps"), first.sh("ls deps")) == ("own\nran", "ran")
    made = snapshots(user)
    drop_everything(user)
    assert (len(made), on_engine(made), user.leftovers()) == (1, [], [])


def test_a_killed_fork_leaves_its_parent_running_and_a_failed_one_starts_clean(user, spwn, image):
    repo = user.repo({"image": image, "workspace": "bind"}, IGNORED)  # the host's git holds it
    parent = spwn.create(repo)
    parent.sh("echo parent >a.local; echo home >~/note; mkdir built")
    parent.sh(COUNT, "built")
    # The files are listed again while the parent is paused: hold it there.
    is_paused = f"docker inspect -f '{{{{.State.Paused}}}}' {parent.container} | grep -q true"
    hold = f'case "$*" in *--ignored*) ! {is_paused} || exec sleep 100 ;; esac'
    write(user.bin, {"git": f'#!/bin/sh\n{hold}\nexec {user.which("git")} "$@"\n'})
    fork, up = begin_fork(parent)
    with up:
        lab.eventually(lambda: statuses(parent) == {"paused"})
        os.killpg(up.pid, signal.SIGKILL)
    lab.eventually(lambda: statuses(parent) == {"running"} and not containers(fork))
    (user.bin / "git").unlink()
    fork.fire("session-created").check()
    assert fork.sh("cat a.local ~/note").split() == ["parent", "home"]
    assert len(snapshots(user)) == 1

    lab.docker("rm", "--force", parent.container)
    parent.worktree.rename(user.root / "away")  # so it cannot be revived
    clean = parent.fork()
    (user.root / "away").rename(parent.worktree)
    assert "starts clean" in clean.created.output
    assert clean.sh("ls ~/note a.local 2>/dev/null; :") == ""
    for each in (parent, fork, clean):
        each.delete()
    assert (snapshots(user), user.leftovers()) == ([], [])


@pytest.mark.extended
def test_a_parent_that_is_slow_to_pause_is_copied_all_the_same(user, spwn, image):
    """The refusal is runc's on a busy machine. There are more of them than one `up` waits out."""
    relay = Relay(user)
    user.env["DOCKER_HOST"] = relay.endpoint
    parent = spwn.create(user.repo({"image": image}, IGNORED))
    parent.sh("echo key >a.local; sleep 600 3<>~/database >/dev/null 2>&1 &")
    refusals = [http(500, b'{"message": "OCI runtime pause failed: unable to freeze"}')] * 12
    relay.answer = lambda line: refusals.pop() if refusals and "/pause" in line else None
    fork = parent.fork(check=False)
    assert "too busy to be paused" in fork.created.output
    assert (fork.sh("cat a.local; ls ~").split(), refusals) == (["key", "database"], [])
    for each in (fork, parent):
        each.delete()


@pytest.mark.parametrize("workspace", WORKSPACES)
def test_a_fork_has_the_git_hooks_and_settings_of_the_setup_that_it_skips(
    user, spwn, image, workspace
):
    hook = "printf '#!/bin/sh\\necho %s\\n' {0} >{1}; chmod +x {1}"
    install = f"""echo once >>~/setup; git config a.b 'c d'; git config core.hooksPath .husky/_
        mkdir -p .husky/_; echo '*' >.husky/_/.gitignore
        {hook.format("husky", ".husky/_/pre-commit")}
        {hook.format("plain", "$(git rev-parse --git-common-dir)/hooks/pre-commit")}"""
    config = {"image": image, "workspace": workspace, "setup": {"run": install}}
    parent = spwn.create(user.repo(config))
    user.spwn_env("up", "--rebuild", cwd=parent.worktree)  # this setup finds its settings made
    show = """cat ~/setup; git config a.b; git commit -q --allow-empty -m One 2>&1
        git config --unset core.hooksPath; git commit -q --allow-empty -m Two 2>&1"""
    assert parent.fork().sh(show).splitlines() == ["once", "c d", "husky", "plain"]


@pytest.mark.parametrize("workspace", WORKSPACES)
def test_a_fork_is_whole_after_a_rebuild_by_hand_or_a_loss(user, spwn, image, workspace):
    library = user.repo(None, IGNORED, name="library", hooks=False)
    user.git(library, "bundle", "create", user.root / "library.bundle", "HEAD", "main")
    check_out = """git clone -q --bare library.bundle /tmp/library
        git config submodule.lib.url /tmp/library
        git -c protocol.file.allow=always submodule update --init; date +%N >lib/built.local"""
    config = {"image": image, "workspace": workspace, "setup": {"run": check_out}}
    repo = user.repo(config, IGNORED)
    user.git(repo, "-c", "protocol.file.allow=always", "submodule", "add", library, "lib")
    (user.root / "library.bundle").rename(repo / "library.bundle")
    user.commit(repo)
    user.git(repo, "submodule", "deinit", "--all")
    parent = spwn.create(repo)
    user.spwn_env("up", "--rebuild", cwd=parent.worktree)
    parent.sh("""echo key >a.local; echo home >~/note
        cd lib; echo 2 >lock; git commit -qam Inner; cd ..; git commit -qam Outer""")
    show = (
        "cat a.local lib/lock lib/built.local; git status --short; git submodule status | cut -c-41"
    )
    fork = parent.fork()
    assert (fork.sh(show), fork.sh("cat ~/note")) == (parent.sh(show), "home")
    fork.sh("cd lib; echo 3 >lock; git commit -qam Own; cd ..; git commit -qam Own")
    assert [(s.worktree / "lib/lock").read_text() for s in (parent, fork)] == ["2\n", "3\n"]
    assert user.git(fork.worktree, "status", "--short") == ""

    lab.docker("rm", "--force", parent.container)
    fork = parent.fork()
    assert "had lost its container" in fork.created.output
    assert fork.sh("cat a.local") == "key"
    user.spwn_env("down", parent.id)
    assert "has only the code" in parent.fork().created.output


@pytest.mark.timeout(900)
@pytest.mark.parametrize("workspace", ["bind", "sync"])
@pytest.mark.extended
def test_a_kill_at_each_step_leaks_nothing_and_the_parent_goes_on(user, spwn, workspace):
    """Every other fork is then deleted, and the rest are finished by their hook."""
    parent = spwn.create(with_database(user, workspace=workspace))
    parent.sh("echo more >deps/added; echo key >a.local")
    parent.sh("pgbench -n -R 20 -T 900 -h db -U postgres -f move.sql postgres >/dev/null 2>&1 &")
    before = sorted(user.leftovers()), snapshots(user)
    step = re.compile(r"API: (POST /(commit|volumes|containers/\S*(create|start|pause))|DELETE)")
    for count in itertools.count():
        fork, up = begin_fork(parent)
        with up:
            if is_killed := any(itertools.islice(filter(step.search, up.stderr), count, count + 1)):
                os.killpg(up.pid, signal.SIGKILL)
        lab.eventually(lambda: statuses(parent) == {"running"})
        if count % 2 or not is_killed:
            (event := fork.fire("session-created")).check()
            assert "starts clean" not in event.output, count
            assert fork.sh("cat deps/added a.local") == "more\nkey"
            assert sql(fork, CHECK) == "||100000|0"
        made = set(snapshots(user)) - set(before[1])
        fork.delete()
        assert (sorted(user.leftovers()), snapshots(user), on_engine(made)) == (*before, [])
        if not is_killed:
            break
    assert count > 8
    assert parent.sh("pgrep -c pgbench") == "1"


@pytest.mark.extended
@pytest.mark.parametrize("workspace", ["bind", "sync"])
def test_a_fork_gets_the_rows_of_a_parent_whose_containers_were_lost(user, spwn, workspace):
    parent = spwn.create(with_database(user, workspace=workspace))
    sql(parent, "update counted set moves = 7")
    parent.sh("echo key >a.local")
    lab.docker("rm", "--force", *user.objects("container", parent.id))
    fork = parent.fork()
    assert (sql(fork, "select moves from counted"), fork.sh("cat a.local")) == ("7", "key")


@pytest.mark.extended
def test_a_pause_is_no_reason_to_restart_the_parents_service(user, spwn, image):
    """Docker calls a container unhealthy from its pause until its next check."""
    lab.need("plugins")
    service = {"image": image, "volumes": ["/data"], "init": True}
    service["command"] = ["sh", "-c", "while sleep 0.01; do date >/data/now; done"]
    service["healthcheck"] = {"test": "true", "interval": "3s"}
    contents = {"compose.yaml": json.dumps({"services": {"clock": service}})}
    parent = spwn.create(
        user.repo({"image": image, "services": {"compose": "compose.yaml"}}, contents)
    )
    starts = {each["State"]["StartedAt"] for each in containers(parent)}
    _, up = begin_fork(parent)
    with up:
        assert any("was paused" in line for line in up.stderr)
        parent.fire("session-created").check()
        up.communicate()
    assert {each["State"]["StartedAt"] for each in containers(parent)} == starts


@pytest.mark.parametrize("workspace", WORKSPACES)
def test_only_a_fork_or_from_copies_and_nothing_is_lost_to_it(user, spwn, image, workspace):
    user.choose_workspace(workspace)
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
    kept = aside if workspace == "bind" else other
    assert (str(aside) in said, (kept / "a.local").read_text()) == (kept == aside, "mine")
    for words, complaint in (
        (["--from", ordinary.id], "has an environment already"),
        (["--id", "new", "--from", "nobody"], "No session matches nobody"),
    ):
        refused = user.spwn_env("up", *words, cwd=other, check=False)
        assert (refused.returncode, complaint in refused.stderr) == (2, True)


@pytest.mark.extended
@pytest.mark.parametrize("workspace", WORKSPACES)
def test_a_fork_that_is_no_copy_of_its_parent_still_gets_its_setup(user, spwn, image, workspace):
    user.choose_workspace(workspace)
    setup = {"run": "date +%N | tee ~/ran >deps/ran", "inputs": ["lock"], "outputs": ["deps"]}
    parent = spwn.create(repo := user.repo({"image": image, "setup": setup}, IGNORED))
    ran = parent.sh("touch deps/added; cat ~/ran")
    write(repo, {".spwn/env.local.toml": "fork = false\n"})
    assert parent.fork().sh("cat ~/ran; ls deps").split() == [ran, "ran"]

    write(repo, {".spwn/env.local.toml": '[setup]\ninputs = ["lock", ".gitignore"]\n'})
    unlike = parent.fork()
    assert "lacks the tools" in unlike.created.output
    in_home, in_output, *names = unlike.sh("cat ~/ran deps/ran; ls deps").split()
    assert (in_home == in_output != ran, names) == (True, ["added", "ran"])
    assert not (unlike.worktree / "deps/ran").exists()


def test_a_provider_that_cannot_fork_or_stop_says_so(user, spwn):
    parent = spwn.create(user.repo({"provider": "local"}, approve=True))
    assert "not its installed tools" in parent.fork().created.output
    assert "cannot stop" in user.spwn_env("stop", parent.id, check=False).stderr
