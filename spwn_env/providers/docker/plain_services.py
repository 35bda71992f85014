"""Starting services through the API, which saves the third of a second that Compose takes.

Only a project whose every key is known here goes this way. Its containers have Compose's names and
labels, so Compose can take them over when the file comes to need it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import msgspec

from spwn_env.providers.docker import container
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files, threads

Request = dict[str, Any]  # the body of the API's request for a new container

_HASH_LABEL, _OURS = "com.docker.compose.config-hash", "spwn-env-"
_AS_THEY_ARE = {
    **{"image": "Image", "command": "Cmd", "entrypoint": "Entrypoint", "user": "User"},
    **{"working_dir": "WorkingDir", "hostname": "Hostname", "stop_signal": "StopSignal"},
    **{"tty": "Tty", "labels": "Labels"},
}
_OF_THE_HOST = {"init": "Init", "dns": "Dns", "cap_drop": "CapDrop", "read_only": "ReadonlyRootfs"}
_TIMES = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}
_NANOSECONDS = {"h": 3600e9, "m": 60e9, "s": 1e9, "ms": 1e6, "µs": 1e3, "ns": 1}


class _Unknown(Exception):
    """Only Compose knows what this means."""


def requests(
    project: str, services: Mapping[str, Any], existing: Mapping[str, Any]
) -> dict[str, Request] | None:
    """None if the project is Compose's to start. It keeps the containers that it has made."""
    if not all(_hash_of(found).startswith(_OURS) for found in existing.values()):
        return None
    try:
        return {name: _request(project, name, service) for name, service in services.items()}
    except _Unknown:
        return None


def up(
    engine: Engine,
    wanted: Mapping[str, Request],
    services: Mapping[str, Any],
    existing: Mapping[str, Any],
    wait_for: Callable[[Collection[str]], None],
    *,
    recreate: bool,
) -> None:
    """Start each once those that it depends on are as it needs them."""

    def start(name: str) -> None:
        needs = services[name].get("depends_on", {})
        if awaited := [each for each in needs if needs[each]["condition"] != "service_started"]:
            wait_for(awaited)
        request, found = wanted[name], existing.get(name)
        own_name = f"{request['Labels']['com.docker.compose.project']}-{name}-1"
        if found and recreate and _hash_of(found) != request["Labels"][_HASH_LABEL]:
            engine.api("POST", f"/containers/{found['Id']}/stop", timeout=3600)
            container.delete(engine, found["Id"])
            found = None
        if not found:
            engine.api("POST", f"/containers/create?name={own_name}", request, timeout=300)
        if engine.api("POST", f"/containers/{own_name}/start", timeout=300) is None:
            raise EngineError(f"the service {name}, or something that it needs, is gone")

    order = TopologicalSorter({name: services[name].get("depends_on", ()) for name in wanted})
    order.prepare()
    while names := order.get_ready():
        threads.together(*(partial(start, name) for name in names))
        order.done(*names)


def _hash_of(found: Any) -> str:
    return str(found["Config"]["Labels"].get(_HASH_LABEL))


def _request(project: str, name: str, service: Mapping[str, Any]) -> Request:
    host: dict[str, Any] = {"NetworkMode": project}
    request: Request = {"HostConfig": host, "AttachStdout": True, "AttachStderr": True}
    for key, value in service.items():
        match key, value:
            case _ if key in _AS_THEY_ARE:
                request[_AS_THEY_ARE[key]] = value
            case _ if key in _OF_THE_HOST:
                host[_OF_THE_HOST[key]] = value
            case "environment", _:
                request["Env"] = [f"{variable}={text}" for variable, text in value.items()]
            case "healthcheck", _:
                request["Healthcheck"] = _health_check(value)
            case "volumes", _:
                host["Mounts"] = list(map(_mount, value))
            case "networks", {"default": {"aliases": aliases}}:
                endpoint = {"Aliases": [f"{project}-{name}-1", *aliases]}
                request["NetworkingConfig"] = {"EndpointsConfig": {project: endpoint}}
            case "network_mode", _ if value.startswith("container:"):
                host["NetworkMode"] = value
            case "restart", _ if said := re.fullmatch(r"(no|on-failure)(?::(\d+))?", value):
                host["RestartPolicy"] = {"Name": said[1], "MaximumRetryCount": int(said[2] or 0)}
            case "logging", {"driver": driver, "options": options}:
                host["LogConfig"] = {"Type": driver, "Config": options}
            case "expose", _ if all(str(port).isdecimal() for port in value):
                request["ExposedPorts"] = {f"{port}/tcp": {} for port in value}
            case "shm_size", _:
                host["ShmSize"] = int(value)
            case "stop_grace_period", _:
                request["StopTimeout"] = _nanoseconds(value) // 10**9
            case "depends_on", _ if all(map(_is_plain_dependency, value.values())):
                pass
            case "pull_policy", "never":
                pass
            case _:
                raise _Unknown
    labels = {"project": project, "service": name, "container-number": "1", "oneoff": "False"}
    labels["config-hash"] = _OURS + files.digest(msgspec.json.encode(request, order="sorted"))
    named = {f"com.docker.compose.{key}": value for key, value in labels.items()}
    return request | {"Labels": request["Labels"] | named}


def _is_plain_dependency(wait: Mapping[str, Any]) -> bool:
    return wait.get("required", True) and not wait.get("restart")


def _health_check(check: Mapping[str, Any]) -> dict[str, Any]:
    if check.keys() - {"test", "retries", "disable", *_TIMES}:
        raise _Unknown
    test = ["NONE"] if check.get("disable") else check.get("test")
    times = {_TIMES[key]: _nanoseconds(check[key]) for key in check.keys() & _TIMES}
    return {"Test": test, "Retries": check.get("retries", 0), **times}


def _mount(mount: Mapping[str, Any]) -> dict[str, Any]:
    more = mount.keys() - {"type", "source", "target", "read_only"}
    if mount["type"] not in ("bind", "volume") or any(mount[key] for key in more):
        raise _Unknown
    place = {"Type": mount["type"], "Source": mount["source"], "Target": mount["target"]}
    return place | {"ReadOnly": mount.get("read_only", False)}


def _nanoseconds(duration: str) -> int:
    """As Go prints one, such as 1m30s."""
    parts = re.findall(r"([\d.]+)([^\d.]+)", duration)
    return round(sum(float(count) * _NANOSECONDS[unit] for count, unit in parts))
