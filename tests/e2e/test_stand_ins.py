"""The other tests are worth only as much as the stand-ins for spwn and for the model."""

import os

from tests.support import lab
from tests.support.model_api import DUMMY_KEY

HOOK = r"""
"$SPWN_BIN" prompt 'Go on?' Yes No
echo '::spwn:set::exec=/first'
echo "  ::spwn:set::exec = /usr/bin/env 'VIA=the prefix' " >&2
printf '\377\n::spwn:set::execShell=/lost\n'
exit 1
"""


def test_spwn_reads_values_and_runs_panes(user, spwn):
    repo = user.repo(contents={".spwn/hooks/session-created.sh": HOOK}, hooks=False)
    spwn.answer("No")
    session = spwn.create(repo, check=False)
    assert session.values == {"exec": "/usr/bin/env 'VIA=the prefix'"}
    assert not session.created.ok
    assert session.created.output.startswith("No\n")
    assert spwn.questions == ["Go on?\nYes\nNo\n"]

    pane = session.pane("sh", "-c", 'echo "$VIA" >/dev/tty; stty size; exit 3', rows=9, columns=70)
    assert (pane.wait(), pane.text) == (3, "the prefix\n9 70\n")

    (session.worktree / "new").touch()
    session.turn()
    assert user.git(repo, "show", "--name-only", "--format=", session.branch) == "new"
    session.delete()
    assert not session.worktree.exists()


def test_the_scripted_model_drives_claude_code(user, model_api):
    plan = model_api.plan("id -u", "exit 3")
    env = {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}
    result = user.run("claude", "-p", plan.prompt, "--allowedTools", "Bash", env=env)
    assert result.stdout.strip() == plan.answer
    assert plan.results[0] == str(os.getuid())
    assert len(plan.errors) == 1


def test_containers_reach_a_server_on_the_bridge(model_api):
    image = lab.derive('ENTRYPOINT ["curl", "-sw", "%{http_code}"]')
    assert lab.docker("run", "--rm", image, model_api.url) == "200"
