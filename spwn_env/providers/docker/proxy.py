"""The proxy of `[network] allow`: the one container both on the session's network and off it."""

import re
import time
from collections import Counter

from spwn_env.errors import SpwnEnvError
from spwn_env.features.allow_list import PROXY_HOST
from spwn_env.model.session import Session
from spwn_env.providers.docker import build, container, network
from spwn_env.providers.docker.engine import Engine

_CONFINED = (
    *("--init", "--read-only", "--tmpfs=/tmp", "--cap-drop=ALL", "--pids-limit=1024"),
    *("--security-opt=no-new-privileges", "--sysctl=net.ipv4.ip_forward=0"),
    *("--log-driver=json-file", "--log-opt=max-size=1m", "--log-opt=max-file=2"),
)


def name_of(session: Session) -> str:
    return f"{session.name}-proxy"


def is_down(engine: Engine, session: Session) -> bool:
    found = container.find(engine, session, name_of(session))
    networks = found["NetworkSettings"]["Networks"] if found else {}
    return not (session.name in networks and found["State"]["Status"] == "running")


def start(engine: Engine, session: Session) -> None:
    """Make it anew: it holds nothing but its log."""
    name, ports = name_of(session), session.state.ports
    image, joined = build.own_image(engine, session, "proxy"), network.ensure(engine, session)
    env = {
        "ALLOW": " ".join(session.spec.allow or ()),
        "CLIENTS": joined["IPAM"]["Config"][0]["Subnet"],
        "FORWARD": " ".join(f"{each.outside}:{session.name}:{each.inside}" for each in ports),
    }
    args = [f"--name={name}", *_CONFINED]
    args += [f"--label={key}={value}" for key, value in session.labels.items()]
    args += [f"--env={key}={value}" for key, value in env.items()]
    args += [f"--publish=127.0.0.1:{each.outside}:{each.outside}" for each in ports]
    container.remove(engine, session, name)
    engine.run("create", *args, image)
    member = {"Container": name, "EndpointConfig": {"Aliases": [PROXY_HOST]}}
    engine.api("POST", f"/networks/{joined['Id']}/connect", member)
    engine.api("POST", f"/containers/{name}/start")
    _wait_until_it_listens(engine, session)


def refusals(engine: Engine, session: Session) -> str:
    if not container.find(engine, session, name_of(session)):
        return ""
    names = Counter(re.findall(r'refused on filtered \w+ "(.*)"', _log(engine, session)))
    return "".join(f"refused by [network] allow: {name} ({n}x)\n" for name, n in names.items())


def _log(engine: Engine, session: Session) -> str:
    return engine.run("logs", name_of(session)).decode(errors="replace")


def _wait_until_it_listens(engine: Engine, session: Session) -> None:
    deadline = time.monotonic() + 30
    while "Accepting connections" not in (said := _log(engine, session)):
        if is_down(engine, session) or time.monotonic() > deadline:
            container.remove(engine, session, name_of(session))
            raise SpwnEnvError(
                f"The allow-list's proxy did not start, so neither will the session.\n{said}",
                "Try again; `spwn-env doctor` may help.",
            )
        time.sleep(0.05)
