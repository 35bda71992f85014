"""Volumes that belong to one session: kept across a rebuild, and removed by `down`."""

import re
from collections.abc import Mapping
from typing import Any

from spwn_env import files
from spwn_env.providers.docker.engine import Engine
from spwn_env.state import Session


def ensure(
    engine: Engine, session: Session, key: str, options: Mapping[str, Any] | None = None
) -> str:
    """The name of the session's volume for `key`, which is a name or any text."""
    is_name = re.fullmatch(r"[\w.-]{1,100}", key, re.ASCII)
    name = f"{session.name}_{key if is_name else files.digest(key)[:12]}"
    wanted = {"Name": name, "Labels": session.labels}
    given = {
        "Driver": (options or {}).get("driver"),
        "DriverOpts": (options or {}).get("driver_opts"),
    }
    engine.api("POST", "/volumes/create", wanted | {k: v for k, v in given.items() if v})
    return name


def remove_all(engine: Engine, session: Session) -> None:
    for volume in engine.labelled("volumes", f"spwn-env.name={session.name}"):
        engine.api("DELETE", f"/volumes/{volume['Name']}")
