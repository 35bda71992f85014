"""A mistake gets its cause, a remedy and the right exit code. `spwn_env` rejects tracebacks."""

import pytest

from tests.support.user import write


def assert_explained(result, code, *words):
    assert result.returncode == code, result.output
    assert all(word in result.stderr for word in words), result.stderr
    assert 2 <= len(result.stderr.strip().splitlines()) <= 8, result.stderr


@pytest.mark.parametrize("command", ["init", "up", "down", "config", "shell", "exec -- true"])
def test_outside_a_repo(user, command):
    assert_explained(user.spwn_env(*command.split(), check=False), 2, "git")
    assert user.sessions() == []


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('imgae = "node"', ["env.toml", "imgae", "`image`"]),
        ('provider = "vm"', ["env.toml", "provider", "docker"]),
        ('[limits]\nmemory = "lots"', ["env.toml", "limits.memory"]),
        ("image = node", ["env.toml"]),
    ],
)
def test_a_bad_config_keeps_the_session_off_the_host(user, spwn, config, words):
    session = spwn.create(user.repo(config), check=False)
    assert 2 in session.created.exit_codes.values()
    assert all(word in session.created.panel for word in words), session.created.panel
    assert_explained(session.run("touch", "ran", check=False), 125, *words)
    assert not (session.worktree / "ran").exists()
    session.delete()
    assert user.leftovers() == []


def test_the_prefix_works_once_the_config_is_mended(user, spwn, image):
    session = spwn.create(user.repo("imgae = 1"), check=False)
    write(session.worktree, {".spwn/env.toml": f'image = "{image}"'})
    assert session.sh("echo $SPWN_ENV_SESSION") == session.id


@pytest.mark.parametrize(
    ("config", "code", "word"),
    [
        ({"user": "nobody-here"}, (1, 2), "nobody-here"),
        ({"image": "Not An Image"}, (2,), "Not An Image"),
        ({"mounts": ["~/absent:ro"]}, (1, 2), "absent"),
    ],
)
def test_a_config_that_names_what_is_not_there(user, image, config, code, word):
    repo = user.repo({"image": image, **config}, hooks=False)
    user.spwn_env("approve", "--yes", cwd=repo, check=False)
    result = user.spwn_env("up", cwd=repo, check=False)
    assert result.returncode in code and word in result.stderr, result.output
    assert not (user.home / "absent").exists()


def test_a_restriction_that_the_provider_cannot_honour(user):
    repo = user.repo({"provider": "local", "limits": {"pids": 9}}, hooks=False)
    user.spwn_env("approve", "--yes", cwd=repo, check=False)
    assert_explained(user.spwn_env("up", cwd=repo, check=False), 2, "limits")


def test_no_engine(user):
    repo = user.repo({"image": "node:22"}, hooks=False)
    result = user.spwn_env("up", cwd=repo, env={"DOCKER_HOST": user.no_engine}, check=False)
    assert_explained(result, 1, user.no_engine)
    config = user.spwn_env("config", "--json", cwd=repo, env={"DOCKER_HOST": user.no_engine})
    assert config.json()["image"] == "node:22"


@pytest.mark.parametrize("words", ["", "upp", "up --provider vm", "up --id=", "exec", "ls --what"])
def test_bad_usage(user, words):
    result = user.spwn_env(*words.split(), cwd=user.repo(hooks=False), check=False)
    assert result.returncode == 2 and result.output
