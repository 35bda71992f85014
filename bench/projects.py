"""Whole projects, from the hook to the end of the first command; and a fork of one."""

import json
import re
import time
import uuid

from bench.paired import Row, medians
from tests.support.lab import docker, image

BARE = "docker run -d --init, and one exec"
SETUP = {"run": "echo ready >deps/ready", "inputs": ["lock"], "outputs": ["deps"]}
CONTENTS = {"lock": "1", ".gitignore": "deps\n"}
PACKAGES = """for n in $(seq 200); do
  mkdir deps/$n; head -c 1000000 /dev/urandom | split -b 10000 - deps/$n/
done"""
ROWS = "create table filler as select n, repeat('x', 1000) from generate_series(1, 90000) n"


def measure(lab, runs=5):
    def bare():
        name = f"bench-{uuid.uuid4().hex}"
        run = ["run", "-d", "--init", "--name", name, lab.image, "sleep", "infinity"]
        took = lab.time("docker", *run) + lab.time("docker", "exec", name, "true")
        docker("rm", "--force", name)
        return took

    def started(repo, parent=None, env=None):
        """The time, and what `up` said."""
        session = lab.worktree(repo)
        session.base_branch = parent.branch if parent else session.base_branch
        began = time.perf_counter()
        variables = session.hook_variables("session-created") | (env or {})
        said = lab.user.run("spwn-env", "up", cwd=session.worktree, env=variables, timeout=600)
        session.values["execHeadless"] = re.search("execHeadless=(.*)", said.stdout)[1]
        session.run("true")
        took = (time.perf_counter() - began) * 1000
        session.delete()
        return took, said.stderr

    def devcontainer(**described):
        text = json.dumps({"image": lab.image, **described})
        folder = lab.repo({}, {".devcontainer.json": text}, hooks=False)
        there = ["--workspace-folder", folder]
        try:
            took = lab.time("devcontainer", "up", *there, "--update-remote-user-uid-default=off")
            return took + lab.time("devcontainer", "exec", *there, "true")
        finally:
            label = f"--filter=label=devcontainer.local_folder={folder}"
            docker("rm", "--force", *docker("ps", "--all", "--quiet", label).split(), check=False)

    def repo(config, service=None):
        compose = {"compose.yaml": json.dumps({"services": {"db": service}})} if service else {}
        config = config | ({"services": {"compose": "compose.yaml"}} if service else {})
        return lab.repo({"image": lab.image} | config, CONTENTS | compose)

    port, allowed = {"ports": [3000]}, {"network": {"allow": ["@claude"]}}
    whole = port | allowed | {"setup": SETUP}
    idle = {"image": lab.image, "command": "sleep infinity", "init": True}
    rows = {
        "a session with a port": (repo(port), 1.4),
        "with an allow-list": (repo(allowed), 1.6),
        "sync, small repo, cached setup": (repo({"workspace": "sync", "setup": SETUP}), 2.5),
        "a port, an allow-list, cached setup and one small service": (repo(whole, idle), 3),
    }
    ours = (lambda each=each: started(each)[0] for each, _ in rows.values())
    base, cli, *times = medians(
        bare, lambda: devcontainer(appPort=["127.0.0.1::3000"]), *ours, runs=runs
    )
    for index, (name, (_, target)) in enumerate(rows.items()):
        yield Row(name, times[index], BARE, base, target)
        if not index:
            yield Row("  devcontainer up and exec", cli, BARE, base)

    check = {"test": "pg_isready -q -h 127.0.0.1", "interval": "200ms", "retries": 600}
    database = {"image": image("postgres"), "healthcheck": check}
    project = repo(whole | {"image": image("full")}, database)
    parent, pauses = lab.spwn.create(project), []
    parent.sh(PACKAGES)
    parent.sh('psql -h db -U postgres -c "$1" -c checkpoint', ROWS)

    def fork():
        took, said = started(project, parent, {"SPWN_ENV_VERBOSE": "1"})
        lines = (line for line in said.splitlines() if "the source was paused" in line)
        pauses.append(sum(float(re.search(r"([\d.]+) ms", line)[1]) for line in lines))
        return took

    forked, fresh = medians(fork, lambda: started(project)[0], runs=min(runs, 3), warm_up=0)
    name = "a fork of that on PostgreSQL, with 200 MB of packages and 100 MB of rows: time added"
    yield Row(name, forked - fresh, target=2000)
    yield Row("  the parent's pauses, in all", sorted(pauses)[len(pauses) // 2], target=1000)
