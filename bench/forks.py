"""What a fork adds to the start of a whole project, and how long its parent is paused."""

import json
import re
import statistics
import time

from bench.paired import Row, medians
from tests.support.lab import image

SETUP = {"run": "echo ready >deps/ready", "inputs": ["lock"], "outputs": ["deps"]}
PACKAGES = """for n in $(seq 200); do
  mkdir deps/$n; head -c 1000000 /dev/urandom | split -b 10000 - deps/$n/
done"""
ROWS = "create table filler as select n, repeat('x', 1000) from generate_series(1, 90000) n"


def project(lab):
    check = {"test": "pg_isready -q -h 127.0.0.1", "interval": "200ms", "retries": 600}
    compose = {"services": {"db": {"image": image("postgres"), "healthcheck": check}}}
    config = {"image": image("full"), "ports": [3000], "network": {"allow": ["@claude"]}}
    config |= {"setup": SETUP, "services": {"compose": "compose.yaml"}}
    contents = {"lock": "1", ".gitignore": "deps\n", "compose.yaml": json.dumps(compose)}
    return lab.repo(config, contents)


def started(lab, repo, parent=None):
    """The time from the hook to the end of the first command, and what `up` said."""
    session = lab.worktree(repo)
    session.base_branch = parent.branch if parent else session.base_branch
    variables = session.hook_variables("session-created") | {"SPWN_ENV_VERBOSE": "1"}
    began = time.perf_counter()
    said = lab.user.run("spwn-env", "up", cwd=session.worktree, env=variables, timeout=600)
    session.values["execHeadless"] = re.search("execHeadless=(.*)", said.stdout)[1]
    session.run("true")
    took = (time.perf_counter() - began) * 1000
    session.delete()
    return took, said.stderr


def measure(lab, runs=3):
    repo, pauses = project(lab), []
    parent = lab.spwn.create(repo)
    parent.sh(PACKAGES)
    parent.sh('psql -h db -U postgres -c "$1" -c checkpoint', ROWS)

    def fork():
        took, said = started(lab, repo, parent)
        lines = (line for line in said.splitlines() if "the source was paused" in line)
        pauses.append(sum(float(re.search(r"([\d.]+) ms", line)[1]) for line in lines))
        return took

    forked, fresh = medians(fork, lambda: started(lab, repo)[0], runs=runs, warm_up=0)
    name = "a fork on PostgreSQL, with 200 MB of packages and 100 MB of rows: time added"
    yield Row(name, forked - fresh, target=2000)
    yield Row("  the parent's pauses, in all", statistics.median(pauses), target=1000)
