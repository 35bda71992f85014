"""What spwn does besides making and deleting a session."""

import pytest

from tests.support import lab
from tests.support.user import write

VERIFY = """#!/bin/sh
exec spwn-env exec -- sh -c 'echo "${SPWN_ENV_SESSION%-*}" $(cat ours theirs); touch made; exit 7'
"""


@pytest.fixture(params=["bind", "sync"])
def config(request, image):
    return {"image": image, "workspace": request.param}


def test_deleting_a_shell_spares_its_session(user, spwn, image):
    session = spwn.create(user.repo({"image": image}))
    shell = session.open_shell()
    shell.sh("echo kept >/tmp/only-here")
    shell.delete()
    assert session.sh("cat /tmp/only-here") == "kept"
    session.delete()
    assert user.leftovers() == []


def test_a_session_whose_hook_chose_its_id_is_not_taken_for_a_shell(user, spwn):
    repo = user.repo({"provider": "local"}, approve=True)
    hook = "#!/bin/sh\nspwn-env up --id mine"
    user.commit(repo, {".spwn/hooks/session-created.d/20-spwn-env.sh": hook})
    session = spwn.create(repo)
    session.open_shell().delete()
    assert session.sh("echo $SPWN_ENV_SESSION") == "mine"
    session.delete()
    assert user.sessions() == []


@pytest.mark.parametrize("state", ["no repo", "no commit", "no branch"])
def test_init_and_doctor_say_when_no_hook_fires(user, spwn, state):
    assert "run on your machine" in user.spwn_env("init", "--global").stdout
    project = user.root / "project"
    write(project, {".spwn/env.toml": 'provider = "local"'})
    if state != "no repo":
        user.git(project, "init")
    if state == "no branch":
        user.commit(project)
        assert "no hook" not in user.spwn_env("init", cwd=project).output
        user.commit(project)
        assert "no hook" not in user.spwn_env("doctor", cwd=project, check=False).output
        user.git(project, "checkout", "--detach")

    assert spwn.create(project, check=False).sh('echo "${SPWN_ENV_SESSION-host}"') == "host"
    assert "spwn runs no hook" in user.spwn_env("init", cwd=project, check=False).output
    findings = user.spwn_env("doctor", "--json", cwd=project, check=False).json()
    (status,) = (each["status"] for each in findings if "spwn runs no hook" in each["message"])
    assert status == ("warning" if state == "no repo" else "error")


def test_init_says_when_the_config_needs_approval(user):
    repo = user.repo({"provider": "local"})
    assert "spwn-env approve" in user.spwn_env("init", cwd=repo).stdout
    user.spwn_env("approve", "--yes", cwd=repo)
    assert "spwn-env approve" not in user.spwn_env("init", cwd=repo).stdout


def test_a_fork_a_rewind_and_a_merge_from_the_base(user, spwn, config):
    session = spwn.create(user.repo(config))
    session.sh("echo first >file")
    session.turn()
    checkpoint = session.checkpoint()
    session.sh("echo second >file; touch later")
    session.turn()
    fork = session.fork()

    session.rewind(checkpoint)
    assert session.sh("cat file; ls") == "first\nREADME.md\nfile"
    session.turn()
    user.commit(session.project, {"upstream": "from main"})
    assert session.sync_from_base() == []
    assert session.sh("cat upstream; git status --porcelain") == "from main"

    session.delete()
    assert fork.sh("cat file; git status --porcelain") == "second"
    fork.delete()
    assert user.leftovers() == []
    assert user.git(session.project, "branch", "--format=%(refname:short)") == "main"


def test_a_verify_runs_on_the_merge_inside_and_leaves_nothing(user, spwn, config):
    repo = user.repo(config, {".spwn/hooks/session-integrate.sh": VERIFY})
    session = spwn.create(repo)
    session.sh("echo session >ours")
    session.turn()
    user.commit(repo, {"theirs": "base"})

    def traces():
        of_agents = sorted(user.home.glob(".claude/*/*"))
        return user.leftovers(), of_agents, user.git(repo, "for-each-ref")

    before = traces()
    verified = session.verify()
    assert "verify session base" in verified.output.splitlines()
    assert verified.exit_codes == {"repo:session-integrate.sh": 7}
    assert traces() == before
    assert session.sh("ls") == "README.md\nours"


def test_a_verify_whose_setup_fails_runs_nothing_and_leaves_nothing(user, spwn, image):
    config = {"image": image, "setup": {"run": "test ! -e theirs"}}
    session = spwn.create(user.repo(config, {".spwn/hooks/session-integrate.sh": VERIFY}))
    user.commit(session.project, {"theirs": "base"})
    before = user.leftovers()
    assert session.verify().exit_codes == {"repo:session-integrate.sh": 125}
    assert user.leftovers() == before


def test_our_git_settings_yield_to_all_others(user, spwn):
    image = lab.derive("RUN git config --system alias.theirs version")
    name = 'A "B" \\ #;C'
    user.git(user.root, "config", "--global", "user.name", name)
    session = spwn.create(user.repo({"image": image}))
    script = """set -e
        git theirs >/dev/null; git config credential.https://github.com.helper >/dev/null
        git init -q /tmp/fixture; cd /tmp/fixture; git config user.name
        git config --global user.name Global; git config user.name
        git config user.name Fixture; git config user.name
        git config commit.gpgsign true; git config commit.gpgsign
    """
    assert session.sh(script).splitlines() == [name, "Global", "Fixture", "true"]
