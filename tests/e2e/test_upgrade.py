"""Sessions that each earlier release made go on working, with all that they hold."""

import pytest

from tests.support import lab, network, release
from tests.support.marks import extended
from tests.support.spwn import Spwn

# A container of 3859c8a has the user's name in GIT_CONFIG_COUNT, which spwn's own value replaces.
COMMIT = "git -c user.name=Agent -c user.email=agent@example.invalid commit -qm"


def sql(session, query):
    return session.sh('psql -h db -U postgres -Atqc "$1"', query)


def is_bound(session):
    mounts = lab.docker("inspect", "--format={{json .Mounts}}", *containers_of(session))
    return f'"Source":"{session.worktree}"' in mounts


def containers_of(session):
    return sorted(session.user.objects("container", session.id))


@pytest.mark.parametrize("commit", release.COMMITS)
@pytest.mark.parametrize("workspace", ["unset", extended("sync")])
def test_the_releases_sessions_are_taken_over(user, spwn, workspace, commit):
    lab.need("plugins")
    compose = f"""
services:
  db:
    image: {lab.image("postgres")}
    healthcheck: {{test: "pg_isready -q -h 127.0.0.1", interval: 1s, retries: 200}}
"""
    config = {"image": lab.image("full"), "ports": [3000]}
    config |= {} if workspace == "unset" else {"workspace": workspace}
    with release.installed(user, commit) as folder:
        repo = user.repo(
            config | {"services": {"compose": "compose.yaml"}}, {"compose.yaml": compose}
        )
        sessions = [spwn.create(repo, state) for state in ("running", "stopped")]
        before = {}
        for session in sessions:
            assert str(folder) in (user.state / "sessions" / session.id / "enter").read_text()
            session.sh('echo "$1" >~/note; echo "$1" >note', session.id)
            sql(session, f"create table notes as select '{session.id}'")
            session.sh(f"git add note; {COMMIT} Before")
            containers = containers_of(session)
            before[session] = containers, network.ports(session), dict(session.values)
            if session.id == "stopped":
                lab.docker("kill", *containers)

    def assert_intact(session):
        assert session.sh("cat ~/note note").split() == [session.id] * 2
        assert sql(session, "table notes") == session.id
        assert (containers_of(session), network.ports(session), session.values) == before[session]
        assert is_bound(session) == (workspace == "unset")  # both releases' default was `bind`

    for session in sessions:
        assert_intact(session)
        assert not any(entry["outdated"] for entry in user.spwn_env("ls", "--json").json())
        assert "changed" not in session.fire("session-created").check().output
        assert_intact(session)
        network.serve(session, 3000, session.id)
        assert network.get(before[session][1]["3000"]) == session.id
        session.sh(f"echo after >later; git add later; {COMMIT} After")
        assert user.git(session.worktree, "log", "--format=%s").split() == [
            "After",
            "Before",
            "Start",
        ]
        assert (session.worktree / "later").read_text() == "after\n"
        session.delete()
    assert user.leftovers() == []


@pytest.mark.extended
def test_a_fork_keeps_its_container_and_its_cached_setup(new_user, image):
    user, spwn = new_user, Spwn(new_user)
    setup = {"run": "mkdir -p deps; date +%N >deps/made", "inputs": ["lock"], "outputs": ["deps"]}
    with release.installed(user, "3abe573"):
        repo = user.repo({"image": image, "setup": setup}, {".gitignore": "deps\n", "lock": "1"})
        parent = spwn.create(repo)
        held = parent.sh("echo parent >~/note; cat deps/made ~/note")
        fork = parent.fork()
        before = {session: session.container for session in (parent, fork)}
    for session, container in before.items():
        session.fire("session-created").check()
        assert (session.sh("cat deps/made ~/note"), session.container) == (held, container)
        session.delete()
    user.spwn_env("gc")
    assert user.leftovers() == []


@pytest.mark.extended
def test_a_stored_snapshot_serves_its_session_and_a_new_image_gets_its_own(new_user, image):
    user, spwn = new_user, Spwn(new_user)
    user.choose_workspace("bind")
    run = "date +%N >deps/made; git config a.b c"
    setup = {"run": run, "inputs": ["lock"], "outputs": ["deps"]}
    with release.installed(user, "3abe573"):
        repo = user.repo({"image": image, "setup": setup}, {".gitignore": "deps\n", "lock": "1"})
        made = (old := spwn.create(repo)).sh("cat deps/made")
    new = spwn.create(repo)
    assert new.sh("cat deps/made") != made  # this release adds more to an image
    user.spwn_env("gc")
    user.spwn_env("stop", old.id)
    assert (new.sh("git config a.b"), old.sh("cat deps/made")) == ("c", made)
    for session in (old, new):
        session.delete()
    user.spwn_env("gc")
    assert (user.leftovers(), list(user.cache.glob("snapshots/*"))) == ([], [])


@pytest.mark.extended
def test_a_session_whose_repo_chose_bind_goes_on_before_that_is_approved(user, spwn, image):
    with release.installed(user, "3abe573"):
        session = spwn.create(user.repo({"image": image, "workspace": "bind"}))
        session.sh("echo kept >~/note")
    lab.docker("kill", session.container)
    assert session.sh("cat ~/note") == "kept"
    session.fire("session-created")
    assert session.sh("cat ~/note") == "kept"
    user.spwn_env("approve", "--yes", cwd=session.worktree)
    session.fire("session-created").check()
    assert session.sh("cat ~/note") == "kept"
    assert is_bound(session)
