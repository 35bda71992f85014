"""What a Dockerfile, a port, a service and an allow-list add to `up`."""

import json

from bench.paired import Row, medians

PLAIN = "the same with an image alone"


def measure(lab):
    service = {"image": lab.image, "command": "sleep infinity", "init": True}
    compose = {"compose.yaml": json.dumps({"services": {"idle": service}})}
    dockerfile = {".spwn/env/Dockerfile": f"FROM {lab.image}\nCOPY Dockerfile /\n"}
    image = {"image": lab.image}
    repos = {
        PLAIN: lab.repo(),
        "a Dockerfile, already built": lab.repo({}, dockerfile),
        "a port": lab.repo(image | {"ports": [3000]}),
        "one service": lab.repo(image | {"services": {"compose": "compose.yaml"}}, compose),
        "an allow-list": lab.repo(image | {"network": {"allow": ["@claude"]}}),
    }
    cold = medians(*(lambda repo=repo: lab.cold_up(repo) for repo in repos.values()), runs=5)
    sessions = [lab.spwn.create(repo) for repo in repos.values()]
    healthy = medians(*(lambda session=session: lab.up(session) for session in sessions))
    for what, (plain, *others) in (("cold", cold), ("healthy", healthy)):
        for name, took in zip(list(repos)[1:], others, strict=True):
            yield Row(f"{what} up with {name}", took, PLAIN, plain)
