"""Whole projects, from the hook to the end of the first command."""

import json
import re
import time
import uuid

from bench.paired import Row, medians
from tests.support.lab import docker

BARE = "docker run -d --init, and one exec"
SETUP = {"run": "echo ready >deps/ready", "inputs": ["lock"], "outputs": ["deps"]}
CONTENTS = {"lock": "1", ".gitignore": "deps\n"}


def measure(lab, runs=5):
    def bare():
        name = f"bench-{uuid.uuid4().hex}"
        run = ["run", "-d", "--init", "--name", name, lab.image, "sleep", "infinity"]
        took = lab.time("docker", *run) + lab.time("docker", "exec", name, "true")
        docker("rm", "--force", name)
        return took

    def started(repo):
        session = lab.worktree(repo)
        began = time.perf_counter()
        variables = session.hook_variables("session-created")
        said = lab.user.run("spwn-env", "up", cwd=session.worktree, env=variables, timeout=600)
        session.values["execHeadless"] = re.search("execHeadless=(.*)", said.stdout)[1]
        session.run("true")
        took = (time.perf_counter() - began) * 1000
        session.delete()
        return took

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
    ours = (lambda each=each: started(each) for each, _ in rows.values())
    base, cli, *times = medians(
        bare, lambda: devcontainer(appPort=["127.0.0.1::3000"]), *ours, runs=runs
    )
    for index, (name, (_, target)) in enumerate(rows.items()):
        yield Row(name, times[index], BARE, base, target)
        if not index:
            yield Row("  devcontainer up and exec", cli, BARE, base)
