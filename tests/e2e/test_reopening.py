"""spwn reopens an agent's pane with `--resume`, whether or not the first pane ever ran."""

from tests.support.model_api import DUMMY_KEY


def test_a_session_whose_first_pane_was_refused_opens_later(user, spwn, image, model_api):
    user.env |= {**model_api.claude_env, "ANTHROPIC_API_KEY": DUMMY_KEY}
    session = spwn.create(user.repo({"image": image, "pass_env": ["TOKEN"]}), check=False)
    claude = ["claude", "--dangerously-skip-permissions", "-p"]
    first = session.run(*claude, "Hello", "--session-id", session.agent_session, check=False)
    assert first.returncode == 125

    user.spwn_env("approve", "--yes", cwd=session.worktree)
    plans = [model_api.plan("true") for _ in range(2)]
    for plan in plans:
        session.run(*claude, plan.prompt, "--resume", session.agent_session)
    assert all(plan.answer in session.transcript().read_text() for plan in plans)
