"""Sessions that the first release made go on working, with all that they hold."""

import pytest

from tests.support import lab, network, release


def sql(session, query):
    return session.sh('psql -h db -U postgres -Atqc "$1"', query)


@pytest.mark.parametrize("workspace", ["bind", "sync"])
def test_the_releases_sessions_are_taken_over(user, spwn, workspace):
    lab.need("plugins")
    compose = f"""
services:
  db:
    image: {lab.image("postgres")}
    healthcheck: {{test: "pg_isready -q -h 127.0.0.1", interval: 200ms, retries: 200}}
"""
    config = {"image": lab.image("full"), "workspace": workspace, "ports": [3000]}
    with release.installed(user) as folder:
        repo = user.repo(
            config | {"services": {"compose": "compose.yaml"}}, {"compose.yaml": compose}
        )
        sessions = [spwn.create(repo, state) for state in ("running", "stopped")]
        before = {}
        for session in sessions:
            assert str(folder) in (user.state / "sessions" / session.id / "enter").read_text()
            session.sh('echo "$1" >~/note; echo "$1" >note', session.id)
            sql(session, f"create table notes as select '{session.id}'")
            containers = sorted(user.objects("container", session.id))
            before[session] = containers, network.ports(session), dict(session.values)
            if session.id == "stopped":
                lab.docker("kill", *containers)

    def assert_intact(session):
        assert session.sh("cat ~/note note").split() == [session.id] * 2
        assert sql(session, "table notes") == session.id
        containers = sorted(user.objects("container", session.id))
        assert (containers, network.ports(session), session.values) == before[session]

    for session in sessions:
        assert_intact(session)
        assert "new environment" not in session.fire("session-created").check().output
        assert_intact(session)
        network.serve(session, 3000, session.id)
        assert network.get(before[session][1]["3000"]) == session.id
        session.sh("echo after >later")
        assert (session.worktree / "later").read_text() == "after\n"
        session.delete()
    assert user.leftovers() == []
