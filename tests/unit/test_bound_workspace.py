"""What a bound workspace adds to a Plan, and what it then makes on the host."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from spwn_env.model.plan import Facts
from spwn_env.model.record import Record, Request
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import Machine, System
from spwn_env.planning import build_plan
from spwn_env.util import files
from spwn_env.workspaces.bind import BindWorkspace


@pytest.fixture
def workspace(checkout):
    session, request = Session.named("one"), Request(str(checkout.worktree))
    session.record = Record(id="one", request=request, created=0, repo=checkout.repo, spec=Spec())
    machine = Machine(is_local=True, can_mount=True, same_kernel=True)
    workspace = BindWorkspace(SimpleNamespace(session=session, spec=Spec(), machine=machine))
    workspace.prepare()
    return workspace


def plan_of(workspace):
    session = workspace.session
    facts = Facts(session.repo, System("user", "/home/user"), session.paths, outputs=["built"])
    workspace.gather(facts)
    return build_plan(session.spec, facts)


def test_planning_writes_nothing(workspace, tmp_path):
    def seen():
        return sorted(tmp_path.rglob("*")), files.encoded(workspace.session.record)

    before = seen()
    plan_of(workspace)
    assert seen() == before


def test_all_that_the_plan_mounts_is_then_made(workspace, checkout):
    plan = plan_of(workspace)
    workspace.after_plan(plan)
    assert [mount.source for mount in plan.mounts if not os.path.exists(mount.source)] == []
    assert (checkout.worktree / "built").is_dir()
    assert plan_of(workspace) == plan


def test_the_launchers_test_holds_until_the_hosts_git_changes(workspace, checkout):
    def is_in_step():
        script = ["sh", "-c", 'spwn_in_step=$0; . "$0"', workspace.session.in_step]
        return subprocess.run(script).returncode == 0

    workspace.after_plan(plan_of(workspace))
    for path in checkout.main.parent.rglob("*"):
        files.backdate(path)
    workspace.during_create()
    assert is_in_step()
    checkout.git("pack-refs", "--all")
    assert not is_in_step()
