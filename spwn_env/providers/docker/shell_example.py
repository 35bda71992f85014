"""Removing the container of a session that spwn's example hook made, before the user had us."""

import os

from spwn_env.model.repo import find_repo
from spwn_env.model.session import Session
from spwn_env.providers.docker import container
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.ownership import reclaim


def remove(name: str) -> bool:
    engine = Engine.current()
    found = engine.inspect("containers", name)
    if not found or found["Name"].lstrip("/") != name:
        return False
    container.delete(engine, found["Id"])
    # It ran as root.
    for mount in found["Mounts"]:
        source = mount.get("Source", "")
        if source == mount["Destination"] and os.path.isfile(os.path.join(source, ".git")):
            reclaim(engine, Session.named(name), found["Image"], find_repo(source))
    return True
