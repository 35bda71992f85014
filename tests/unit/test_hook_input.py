"""Bad input to the hooks that `init` installs."""

import pytest

from tests.support.agent_hosts import installed, payload, project, start

pytestmark = pytest.mark.integration

SETTINGS = {"claude": ".claude", "paddock": ".claude", "wave": ".wave"}
BAD = {
    "is empty": "",
    "not valid JSON": '{"session_id": "\udcff',
    "unknown shape": "[1]",
    "over 10 MB": " " * (11 << 20) + payload("PreToolUse", "/"),
    "'Teleport'": payload("Teleport", "/"),
}


@pytest.mark.parametrize("host", SETTINGS)
def test_bad_input_is_named_and_lets_no_command_run(user, host):
    repo = project(user, host, {})
    settings = repo / SETTINGS[host] / "settings.json"
    env = {"CLAUDE_ENV_FILE": user.root / "env.sh", "CLAUDE_CODE_SESSION_ID": "some-session"}
    for reason, text in BAD.items():
        for event, code in ("SessionStart", 1), ("PreToolUse", 2):
            command = installed(settings, event)
            result = user.run("sh", "-c", command, cwd=repo, env=env, input=text, check=False)
            assert (result.returncode, result.stdout) == (code, "")
            assert result.stderr.startswith("spwn-env: The hook's input")
            assert reason in result.stderr
    assert user.leftovers() == []


def test_input_that_never_ends_is_refused(user):
    repo = project(user, "claude", {})
    guard = installed(repo / ".claude/settings.json", "PreToolUse")
    assert start(user, "sh", "-c", guard, cwd=repo).wait(30) == 2


def test_inside_an_environment_the_hooks_need_no_spwn_env(user):
    repo = project(user, "paddock", {})
    env = {"SPWN_ENV_SESSION": "mine", "PATH": "/usr/bin:/bin"}
    for event in ("SessionStart", "PreToolUse", "UserPromptSubmit", "SessionEnd"):
        command = installed(repo / ".claude/settings.json", event)
        result = user.run("sh", "-c", command, cwd=repo, env=env, input=payload(event, repo))
        assert result.output == ""
