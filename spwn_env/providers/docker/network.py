"""A session's own network, which it has only for services or an allow-list."""

import os
from ipaddress import IPv4Network
from typing import Any

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.session import Session
from spwn_env.providers.docker.container import NAME_LABEL
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files

# Docker's own pools are cut into about 30 large networks, so we cut small ones from another range.
_POOL_VARIABLE, _POOL, _PREFIX = "SPWN_ENV_SUBNETS", "10.231.0.0/16", 26
# With no address on its bridge, the engine's own machine is out of reach too.
_CLOSED = {"com.docker.network.bridge.inhibit_ipv4": "true"}
# Docker answers for the session's own names. It passes others to this address, where nobody is.
NO_DNS = "127.0.0.1"


def is_needed(session: Session) -> bool:
    spec = session.spec
    return spec.allow is not None or bool(spec.service_models)


def find(engine: Engine, session: Session) -> Any:
    found = engine.api("GET", f"/networks/{session.name}")
    if found and (found["Labels"] or {}).get(NAME_LABEL) != session.name:
        raise SpwnEnvError(
            f"A network named {session.name} exists, and spwn-env did not make it.",
            "Remove it, or use another session id.",
        )
    return found


def ensure(engine: Engine, session: Session) -> Any:
    is_closed = session.spec.allow is not None
    if (found := find(engine, session)) and found["Internal"] == is_closed:
        return found
    remove(engine, session)
    wanted = {"Name": session.name, "Labels": session.labels, "CheckDuplicate": True}
    wanted |= {"Driver": "bridge", "Internal": is_closed, "Options": _CLOSED if is_closed else {}}
    subnets = _subnets()
    first = int(files.digest(session.name), 16) % len(subnets)
    for subnet in (subnets[first:] + subnets[:first])[:200]:
        try:
            engine.api(
                "POST", "/networks/create", wanted | {"IPAM": {"Config": [{"Subnet": subnet}]}}
            )
            return find(engine, session)
        except EngineError as error:
            if not any(sign in error.cause for sign in ("overlap", "already used")):
                raise
    raise SpwnEnvError(
        "No subnet is free for this session's network.",
        f"Run `spwn-env gc`, or set {_POOL_VARIABLE} to an unused range such as 10.99.0.0/16.",
    )


def remove(engine: Engine, session: Session) -> None:
    for each in engine.labelled("networks", f"{NAME_LABEL}={session.name}"):
        path = f"/networks/{each['Id']}"
        for member in (engine.api("GET", path) or {}).get("Containers") or ():
            engine.api("POST", f"{path}/disconnect", {"Container": member, "Force": True})
        engine.api("DELETE", path)


def _subnets() -> list[str]:
    said = os.environ.get(_POOL_VARIABLE) or _POOL
    try:
        subnets = IPv4Network(said.strip()).subnets(new_prefix=_PREFIX)
        return [str(subnet) for subnet, _ in zip(subnets, range(1024), strict=False)]
    except ValueError:
        raise UsageError(
            f"{_POOL_VARIABLE} is {said!r}.", f"Set it to a range such as {_POOL}."
        ) from None
