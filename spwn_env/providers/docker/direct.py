"""Starting a plain container through the API, which saves the 40 ms of the `docker` command.

Only the flags that every session has are translated. All else is left to the command.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from spwn_env.model.spec import Mount
from spwn_env.providers.docker.engine import Engine, EngineError


def settings(args: Sequence[str], mounts: Sequence[Mount]) -> dict[str, Any] | None:
    """The API's words for `docker run --init` with these, or None if we do not know them all."""
    host: dict[str, Any] = {"Init": True, "NetworkMode": "default"}
    config: dict[str, Any] = {"HostConfig": host}
    for arg in args:
        match arg.split("=", 1):
            case ["--user", user]:
                config["User"] = user
            case ["--no-healthcheck"]:
                config["Healthcheck"] = {"Test": ["NONE"]}
            case ["--pids-limit", count] if count.isdecimal():
                host["PidsLimit"] = int(count)
            case ["--security-opt", "no-new-privileges"]:
                host["SecurityOpt"] = ["no-new-privileges"]
            case _:
                return None
    if any(mount.kind != "bind" for mount in mounts):
        return None
    host["Mounts"] = [
        {
            "Type": "bind",
            "Source": _text(m.source),
            "Target": _text(m.target),
            "ReadOnly": m.read_only,
        }
        for m in mounts
    ]
    return config


def command_adds_nothing(engine: Engine) -> bool:
    """It sets its config's proxies in each container, and a script in its place may do anything."""
    with suppress(OSError):
        if b'"proxies"' in Path(engine.endpoint.config_dir, "config.json").read_bytes().lower():
            return False
    with suppress(OSError), open(engine.argv()[0], "rb") as program:
        return engine.endpoint.host.startswith("unix://") and program.read(2) != b"#!"
    return False


def run(engine: Engine, name: str, config: Mapping[str, Any], env: Mapping[str, str]) -> None:
    body = {**config, "Env": [_text(f"{key}={value}") for key, value in env.items()]}
    if engine.api("POST", f"/containers/create?name={name}", body, timeout=300) is None:
        raise EngineError(f"No such image: {config['Image']}")
    if engine.api("POST", f"/containers/{name}/start", timeout=300) is None:
        raise EngineError(f"the container {name}, or something that it needs, is gone")


def _text(value: str) -> str:
    """JSON has no way to carry other bytes, and the command replaces them too."""
    return os.fsencode(value).decode(errors="replace")
