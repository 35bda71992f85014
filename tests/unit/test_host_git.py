"""Which of the user's variables steer the git that serves `access.git`."""

import subprocess

import pytest

from spwn_env import scripts
from spwn_env.features.access import git_host
from spwn_env.model.repo import Repo

HELPER = "credential.https://forge.test.helper"
SETTINGS = [
    (HELPER, "!echo username=me; echo password=stale; :"),
    (HELPER, ""),
    (HELPER, "!echo username=me; echo password=fresh; :"),
    ("core.hooksPath", "hooks"),
]


@pytest.mark.parametrize("count", ["4", " 4\n", "99999999999"])
def test_credentials_in_variables_are_used_in_order_and_hooks_stay_off(tmp_path, count):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    repo = Repo(str(tmp_path), *[f"{tmp_path}/.git"] * 2, str(tmp_path))
    host = {"GIT_CONFIG_COUNT": count, "GIT_CONFIG_NOSYSTEM": "1"}
    for number, (key, value) in enumerate(SETTINGS):
        host |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    remote = git_host.Remote("origin", "https://forge.test/team/project.git")
    git = git_host.HostGit(repo, remote, host, tmp_path / "scratch")
    assert "password=fresh" in git("credential", "fill", input=b"url=https://forge.test\n\n")
    assert git("config", "core.hooksPath") == "/dev/null\n"


@pytest.mark.parametrize(
    ("first_line", "is_apart"),
    [("", True), ("spwn_keeps_credentials=", True), ("spwn_keeps_credentials=yes", False)],
    ids=["sync", "bind", "local"],
)
def test_a_launcher_keeps_a_panes_credentials_on_the_host(first_line, is_apart):
    settings = [*SETTINGS, ("url.https://me:fresh@forge.test/.insteadOf", "forge:")]
    words = [f"GIT_CONFIG_COUNT={len(settings)}"]
    for number, (key, value) in enumerate(settings):
        words += [f"GIT_CONFIG_VALUE_{number}={value}", f"GIT_CONFIG_KEY_{number}={key}"]
    script = f'{first_line}\n{scripts.source("host/launcher.sh")}\nexec "$@"'
    argv = ["sh", "-c", script, "enter", "--tty", "env", *words, "git", "config", "--list"]
    listed = subprocess.check_output(argv, text=True, cwd="/")
    assert "core.hookspath=hooks" in listed
    assert listed.count("fresh") == (0 if is_apart else 2)
