"""What a cold `up` asks the engine to change, and what a healthy one imports."""

import itertools
import json
import os
import re
import sys

import pytest
import yaml

from spwn_env.model.session import Session
from tests.support import golden, lab

CONFIGS = {
    "plain": {},
    "bind": {"workspace": "bind"},
    "service": {
        "ports": [3000],
        "limits": {"memory": "1g", "cpus": 1, "pids": 500},
        "services": {"compose": "compose.yaml"},
    },
}
HEAVY = """asyncio docker dotenv hashlib http.client inspect paramiko requests rich shtab ssl
    tenacity urllib3 yaml"""
UNUSED = """providers.kubernetes providers.local providers.ssh providers.docker.build
    providers.docker.network providers.docker.cached_setup features.ports features.services
    features.allow_list features.setup_cache transports.ssh transports.kubectl
    config.devcontainer config.compose"""


def traced_up(user, repo):
    report, tracer = user.root / "report.json", lab.CHECKOUT / "tests/support/trace.py"
    user.run(sys.executable, "-I", tracer, report, "up", "--id", "one", cwd=repo)
    return json.loads(report.read_text())


def brief(value):
    """Without the text of scripts, the record and the secrets, which have tests of their own."""
    if isinstance(value, dict):
        return {key: "…" if key == "spwn-env.record" else brief(v) for key, v in value.items()}
    if isinstance(value, list):
        return list(map(brief, value))
    if isinstance(value, str):
        return "…" if "\n" in value else re.sub(r"(SPWN_ENV_(VALUES|KEPT)=).*", r"\1…", value)
    return value


def describe(entry):
    if "command" in entry:
        return "\n  ".join(brief(entry["command"])) + "\n"
    body = brief(json.loads(entry["body"] or "null"))
    text = yaml.safe_dump(body, allow_unicode=True, width=1000) if body else ""
    return entry["request"] + "\n" + re.sub(r"(?m)^(?=.)", "  ", text)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_cold_up_asks_what_the_golden_file_says(user, kind):
    if "LAB_NETNS" not in os.environ:
        pytest.skip("the golden files are of the lab's own engine")
    lab.need("plugins")
    compose = f"services: {{db: {{image: {lab.image('busybox')}, command: sleep 999, init: true}}}}"
    config = {"image": lab.image("full")} | CONFIGS[kind]
    repo = user.repo(config, {"compose.yaml": compose}, hooks=False)
    user.spwn_env("up", "--id", "warm", cwd=repo)  # the first use of an image prepares it
    user.spwn_env("down", "warm")
    asked = map(describe, traced_up(user, repo)["asked"])
    # A network is asked for again if another session has just taken its addresses.
    asked = (re.sub(r"\b\d+\.\d+\.\d+\.\d+/\d+", "@SUBNET@", each) for each in asked)
    text = "".join(each for each, _ in itertools.groupby(asked))

    session = Session(user.state / "sessions/one")
    assert session.load()
    names = {"ROOT": user.root, "CACHE": user.cache, "SESSION": session.folder}
    names |= {"NAME": session.name, "CLAUDE": lab.claude()}
    names |= {f"PORT_{name}": port for name, port in session.record.host_ports.items()}
    text = re.sub(r"\n  --config\n.*\n  --host\n.*", "", text)
    golden.check(f"engine-{kind}", golden.normalise(text, names))


def test_a_start_and_its_first_command_share_one_shell(user, spwn, image):
    session = spwn.create(user.repo({"image": image}))

    def shells():
        rows = lab.docker("top", session.container, "-o", "pid,args").splitlines()
        return {row.split()[0] for row in rows if row.split()[1:] == ["sh"]}

    (first,) = shells()
    session.run("true")
    assert first in shells()

    restarted = spwn.create(session.project)  # its supervisor is left with a dead link
    lab.docker("restart", "--time=0", restarted.container)
    assert restarted.sh("echo works") == "works"


@pytest.mark.parametrize("workspace", ["bind", "sync"])
def test_a_healthy_up_imports_only_what_it_uses(user, image, workspace):
    repo = user.repo({"image": image, "workspace": workspace}, hooks=False)
    user.spwn_env("up", "--id", "one", cwd=repo)
    modules = {name.removeprefix("spwn_env.") for name in traced_up(user, repo)["modules"]}
    other = {"bind": "workspaces.sync", "sync": "workspaces.bind"}[workspace]
    assert "providers.docker.provider" in modules
    unused = {*HEAVY.split(), *UNUSED.split(), other}
    if workspace == "sync":
        unused.remove("features.ports")  # entry/supervised.py imports it, to reclaim ports
    assert modules & unused == set()
