"""Which files the agents add to a Plan, and how those are mounted or uploaded."""

import os
import shutil

import msgspec
import pytest

from spwn_env.features.access.feature import Access
from spwn_env.features.agents import CLAUDE, login
from spwn_env.features.agents.feature import Agents
from spwn_env.features.files import Files
from spwn_env.features.host_builds import HostBuilds
from spwn_env.features.secrets import Secrets
from spwn_env.features.setup_cache import BoundSetupCache
from spwn_env.model.plan import Facts
from spwn_env.model.record import Paths, Record, Request
from spwn_env.model.repo import Repo
from spwn_env.model.session import BIN_INSIDE, Session
from spwn_env.model.spec import Access as Grants
from spwn_env.model.spec import Spec
from spwn_env.model.system import Machine, System
from spwn_env.planning import build_plan
from spwn_env.providers.local import LocalProvider
from spwn_env.transports import LocalTransport
from tests.support.user import write


class Here(LocalProvider):
    """An environment on this machine, whose image has every agent."""

    machine = Machine(True, True, True, shares=lambda path: "unshared" not in path)
    transport = LocalTransport()

    def system(self):
        return System("user", "/in", programs=dict.fromkeys(["claude", "gemini"], "/bin/true"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in set(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, {".claude/hooks/guard.sh": f"{tmp_path}/.claude/hooks/lib.sh"})
    return tmp_path


def provider_of(home, *, uploaded, **settings):
    session, spec = Session.named("one"), Spec(provider="local", sandbox=True, **settings)
    session.folder.mkdir(parents=True, exist_ok=True)
    repo = Repo(str(home / "worktree"), "", "", str(home / "main"))
    session.record = Record(id="one", request=Request(""), created=1, repo=repo, spec=spec)
    if uploaded:
        session.state.sync.paths = Paths(*(str(home / name) for name in ("root", "work", "cache")))
    return Here(session, spec)


def plan_of(provider, features):
    session = provider.session
    facts = Facts(session.repo, provider.system(), session.paths)
    for feature in features:
        feature.gather(facts)
    return build_plan(session.spec, facts)


def deliver(home, *, uploaded=False):
    """Plan and start an environment. Returns the Plan, and where Claude's folder is here."""
    provider = provider_of(home, uploaded=uploaded)
    session, features = provider.session, [Agents(provider), Files(provider)]
    for feature in features:
        feature.before_plan()
    plan = plan_of(provider, features)
    for feature in features:
        feature.after_plan(plan)
    Files(provider).started(plan)
    return plan, home / "root/home/.claude" if uploaded else login.private_folder(session, CLAUDE)


def mounts(plan):
    return {mount.target: (mount.source, mount.read_only) for mount in plan.mounts}


@pytest.mark.parametrize("uploaded", [False, True])
def test_gathering_the_facts_changes_no_file_and_no_state(home, monkeypatch, uploaded):
    def everything():
        stored = msgspec.json.encode(provider.session.record)
        return stored, {path: path.lstat().st_mtime_ns for path in home.rglob("*")}

    write(home, {".claude/settings.json": "{}", "bin/codex": "#!/bin/sh\n"})
    (home / "bin/codex").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:/usr/bin:/bin")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-that-stays-outside")
    provider = provider_of(home, uploaded=uploaded, access=Grants(api_keys="proxy"))
    provider.session.briefing.write_text("an earlier one")
    kinds = Secrets, Agents, Access, Files, BoundSetupCache, HostBuilds
    for kind in kinds:
        kind(provider).before_plan()
    before = everything()
    plan = plan_of(provider, [kind(provider) for kind in kinds])
    assert everything() == before
    assert [file.target for file in plan.files if file.mode == "program"] == [f"{BIN_INSIDE}/codex"]


def test_hooks_are_mounted_read_only_at_both_paths_and_links_are_followed(home):
    write(home, {"dotfiles/tea/SKILL.md": "", "unshared/SKILL.md": "far", ".claude/skills/a": ""})
    (home / ".claude/skills/tea").symlink_to(home / "dotfiles/tea")
    (home / ".claude/skills/far").symlink_to(home / "unshared")
    plan, folder = deliver(home)
    hooks, found = str(home / ".claude/hooks"), mounts(plan)
    assert found["/in/.claude"] == (str(folder), False)
    assert found["/in/.claude/hooks"] == found[hooks] == (hooks, True)
    assert found["/in/.claude/skills/tea"] == (str(home / "dotfiles/tea"), True)
    assert "/in/.claude/skills/far" not in found
    assert (folder / "skills/far/SKILL.md").read_text() == "far"


def test_a_session_cannot_change_the_programs_in_a_shared_folder(home):
    (home / ".gemini").mkdir()
    found = mounts(deliver(home)[0])
    assert found["/in/.gemini/tmp"] == (str(home / ".gemini/tmp"), False)
    assert found["/in/.gemini/tmp/bin"] == (str(home / ".gemini/tmp/bin"), True)


def test_nothing_is_written_through_a_link_that_the_session_made(home):
    write(home, {".claude/plugins/config.json": "{}", "victim/config.json": "mine"})
    _, folder = deliver(home)
    shutil.rmtree(folder / "plugins")
    (folder / "plugins").symlink_to(home / "victim")
    deliver(home)
    assert (home / "victim/config.json").read_text() == "mine"


@pytest.mark.parametrize("has_tar", [True, False])
def test_an_upload_mounts_nothing_and_points_scripts_at_their_copies(home, monkeypatch, has_tar):
    (home / ".claude/hooks/link").symlink_to("guard.sh")
    if not has_tar:
        write(home, {"bin/tar": "#!/bin/sh\nexit 127\n"})
        monkeypatch.setenv("PATH", f"{home}/bin:/usr/bin:/bin")
    plan, folder = deliver(home, uploaded=True)
    assert plan.mounts == [] and not login.our_folder(CLAUDE).exists()
    assert (folder / "hooks/guard.sh").read_text() == f"{folder}/hooks/lib.sh"
    assert os.readlink(folder / "hooks/link") == "guard.sh"


@pytest.mark.parametrize("uploaded", [False, True])
def test_plugins_data_is_given_once_and_backups_go_with_a_secret(home, uploaded):
    write(home, {".claude/plugins/data/p/x": "first"})
    _, folder = deliver(home, uploaded=uploaded)
    write(folder, {"plugins/data/p/x": "own", "backups/old": "secret"})
    write(home, {".claude/settings.json": '{"env": {"A_TOKEN": "c4nary-0f-the-user"}}'})
    deliver(home, uploaded=uploaded)
    assert (folder / "plugins/data/p/x").read_text() == "own"
    assert not (folder / "backups").exists()


def test_a_running_environment_gets_a_new_briefing_and_keeps_its_own_notes(home):
    provider = provider_of(home, uploaded=True)
    _, folder = deliver(home, uploaded=True)
    write(folder, {"CLAUDE.md": "Remember this."})
    provider.session.state.failures["setup"] = "no lockfile", ""
    Agents(provider).after_setup()
    text = (folder / "CLAUDE.md").read_text()
    assert text.startswith("Remember this.") and "no lockfile" in text
