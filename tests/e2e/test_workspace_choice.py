"""Which workspace a session gets, and the move from `bind` to `sync`."""

import json

from tests.support import lab
from tests.support.model_api import DUMMY_KEY
from tests.support.user import write

CONFIG = ".config/spwn-env/config.toml"


def is_bound(session):
    mounts = json.loads(lab.docker("inspect", "-f", "{{json .Mounts}}", session.container))
    return any(each["Source"] == str(session.worktree) for each in mounts)


def named_by_doctor(session):
    found = session.user.spwn_env("doctor", "--json", cwd=session.worktree, check=False).json()
    return any(f["check"] == "workspace" and session.id[:8] in f["message"] for f in found)


def test_a_repo_needs_approval_for_bind_and_gets_sync_otherwise(user, spwn, image):
    repo = user.repo({"image": image})
    assert user.spwn_env("config", "--json", cwd=repo).json()["workspace"] == "sync"
    session = spwn.create(repo)
    write(session.worktree, {".spwn/env.toml": f'image = "{image}"\nworkspace = "bind"'})
    assert 'workspace = "bind"' in session.fire("session-created").output
    assert not (is_bound(session) or named_by_doctor(session))
    user.spwn_env("approve", "--yes", cwd=session.worktree)
    session.fire("session-created").check()
    assert is_bound(session)


def test_a_bound_session_stays_so_until_a_rebuild_moves_it_whole(user, spwn, image, model_api):
    user.choose_workspace("bind")
    write(user.home, {".claude/.credentials.json": '{"token": "mine"}'})
    repo = user.repo({"image": image}, {".gitignore": "deps\n*.local\n", "a": "0\n"})
    session = spwn.create(repo)
    session.sh(
        """set -e; git branch side; echo 1 >a; git commit -qam One; echo 2 >a; git stash -q
        echo aside >other; git stash push -qum Second
        echo 3 >a; git add a; echo 4 >a; echo new >new; echo key >'a "b".local'
        mkdir -p deps/bin; cp /bin/true deps/tool; ln -s ../tool deps/bin/tool
        mkdir node_modules; echo package >node_modules/in-no-gitignore
        """
    )
    show = """set -e; git log --format=%s; git branch -l side; git status --short; git diff
        git diff --cached; git stash list; git stash show -p 1
        cat new *.local node_modules/*; deps/bin/tool; cat ~/.claude/.credentials.json"""

    def converse(flag):
        prompt = model_api.plan().prompt
        session.run(session.agent(), "-p", prompt, flag, session.agent_session, env=agent_env)

    agent_env = {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}
    converse("--session-id")
    before, container = session.sh(show), session.container

    (user.home / CONFIG).unlink()
    session.fire("session-created").check()
    assert session.container == container
    assert named_by_doctor(session)
    fork = session.fork()
    assert fork.sh("cat *.local") == "key"

    user.spwn_env("up", "--rebuild", cwd=session.worktree)
    assert not (is_bound(session) or named_by_doctor(session))
    assert session.sh(show) == before
    assert (session.worktree / "deps/tool").exists()
    converse("--resume")  # which fails without the transcript
