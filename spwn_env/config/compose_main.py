"""The Compose service that a devcontainer.json names: the session's container takes its place."""

import os
from typing import Any

from spwn_env.config import run_args, variables
from spwn_env.config.approval import mount_source
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.model.spec import Build, Mount

# A service's key -> the flag of `docker run` that takes its value, or each of its values.
_FLAGS = {
    **{key: key.replace("_", "-") for key in ("cap_add", "cap_drop", "security_opt", "shm_size")},
    **{key: key.replace("_", "-") for key in ("group_add", "dns", "dns_search", "platform")},
    **{key: key for key in ("hostname", "domainname", "pid", "ipc", "uts", "runtime")},
    "network_mode": "network",
    "userns_mode": "userns",
    "cgroup": "cgroupns",
    "device_cgroup_rules": "device-cgroup-rule",
}
_LIMITS = {"mem_limit": "memory", "cpus": "cpus", "pids_limit": "pids-limit"}
_DEPLOY_LIMITS = {"memory": "memory", "cpus": "cpus", "pids": "pids-limit"}
# What every session's container has anyway.
_IMPLIED = ("depends_on", "init", "tty", "stdin_open", "restart", "expose")


def read(
    builder: SpecBuilder,
    name: str,
    service: dict[str, Any],
    model: dict[str, Any],
    build: Build | None,
) -> None:
    left = dict(service)
    builder.build = build
    if build:
        used = (each for text in build.args.values() for each in variables.host_names(text))
        builder.read_host(used)
    else:
        builder.settings["image"] = left.pop("image")
    run_args.set_user(builder, left.pop("user", ""))
    for variable, text in left.pop("environment").items():
        builder.set_env(variable, text)
    _mounts(builder, left, model)
    _options(builder, left)
    _command(builder, left)
    for key in (key for key, value in left.items() if value and key not in _IMPLIED):
        builder.ignore(f"{key} of {name}", "the session's container does not take it")


def _mounts(builder: SpecBuilder, left: dict[str, Any], model: dict[str, Any]) -> None:
    for volume in left.pop("volumes", []):
        source, target = volume.get("source", ""), os.path.normpath(volume["target"])
        read_only = volume.get("read_only", False)
        if volume["type"] == "bind":
            builder.add_mount(Mount(mount_source(source), target, read_only))
        elif volume["type"] == "volume":
            declared = model.get("volumes", {}).get(source) or {}
            shared = declared["name"] if declared.get("external") else None
            builder.add_mount(Mount(shared or source, target, read_only, "volume", not shared))
            if "driver_opts" in declared:
                builder.ignore(f"driver_opts of {source}", "it is a plain volume here", warn=True)
        else:
            builder.add_mount(Mount("", target, read_only, "tmpfs"))
    for written in left.pop("tmpfs", []):
        builder.add_mount(Mount("", written.partition(":")[0], kind="tmpfs"))
    for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in left.pop(kind, []):
            if path := model[kind][use["source"]].get("file"):
                target = os.path.join(folder, use.get("target", use["source"]))
                builder.add_mount(Mount(os.path.realpath(path), target, read_only=True))
            else:
                builder.ignore(f"{kind} {use['source']}", "only a file can be mounted", warn=True)


def _options(builder: SpecBuilder, left: dict[str, Any]) -> None:
    for key, flag in _FLAGS.items():
        value = left.pop(key, [])
        for each in value if isinstance(value, list) else [value]:
            run_args.add(builder, flag, str(each))
    if left.pop("privileged", False):
        run_args.add(builder, "privileged")
    for device in left.pop("devices", []):
        if isinstance(device, dict):
            device = ":".join(filter(None, map(device.get, ("source", "target", "permissions"))))
        run_args.add(builder, "device", device)
    hosts = left.pop("extra_hosts", [])
    for host in map("=".join, hosts.items()) if isinstance(hosts, dict) else hosts:
        run_args.add(builder, "add-host", host.replace("=", ":", 1))
    for each, value in left.pop("sysctls", {}).items():
        run_args.add(builder, "sysctl", f"{each}={value}")
    for each, value in left.pop("ulimits", {}).items():
        if isinstance(value, dict):  # Compose leaves out a 0
            value = f"{value.get('soft', 0)}:{value.get('hard', 0)}"
        run_args.add(builder, "ulimit", f"{each}={value}")
    resources = left.pop("deploy", {}).get("resources", {})
    for source, flags in ((resources.get("limits", {}), _DEPLOY_LIMITS), (left, _LIMITS)):
        for key in flags.keys() & source.keys():
            run_args.limit(builder, flags[key], source.pop(key))
    if left.pop("gpus", None) or resources.get("reservations", {}).get("devices"):
        run_args.add(builder, "gpus", "all")


def _command(builder: SpecBuilder, left: dict[str, Any]) -> None:
    entrypoint, command = left.pop("entrypoint", None), left.pop("command", None)
    words = [*(entrypoint or []), *(command or [])]
    if any(map(variables.host_names, words)):
        builder.ignore("the main service's command", "it holds a secret value", warn=True)
        builder.override_command = True
    else:
        builder.entrypoint = None if entrypoint is None else tuple(entrypoint)
        builder.command = None if command is None else tuple(command)
