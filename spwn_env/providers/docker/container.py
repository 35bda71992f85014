"""A session's containers: one to be made, and one that exists.

A plain one is started through the API, which saves the 40 ms of the `docker` command. Only the
flags that we add ourselves are translated, and all else is left to the command.
"""

import os
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Observation
from spwn_env.providers.docker import platform
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files

NAME_LABEL = "spwn-env.name"
RECORD_LABEL = "spwn-env.record"
BARE_LABEL = "spwn-env.bare"  # on one that stands in for the session's, to save its work
CACHE_LABEL = "spwn-env.cache"
READS_LABEL = "spwn-env.reads"  # on a helper that has mounted the volumes of this other session
WORKSPACE_LABEL = "spwn-env.workspace"  # on a volume that may hold unsynced work
RELAY = "spwn-env-relay"  # in the command line of each process of the ports' relay
ENDED = "spwn-env: the command exited with"
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# It outlives a `pkill sleep`.
_IDLE = "while :; do sleep 86400; done"


class ContainerSpec(msgspec.Struct):
    image: str
    env: dict[str, str] = {}  # no secret: these are in an argv
    mounts: list[Mount] = []
    args: list[str] = []  # of `docker run`
    entrypoints: list[str] = []  # shell lines, run in the background at each start
    command: list[str] = []  # run after them; the container outlives it
    secret_env: dict[str, str] = {}  # passed by name
    record: str = ""  # for RECORD_LABEL

    def run(self, engine: Engine, session: Session, name: str) -> None:
        try:
            self._run(engine, session, name)
        except EngineError as error:
            # A killed `up` can leave a request that finishes after we cleaned up.
            if "already in use" not in error.cause or not remove(engine, session, name):
                raise
            self._run(engine, session, name)

    def _run(self, engine: Engine, session: Session, name: str) -> None:
        args = self.args
        if session.record.spec and (wanted := platform.of_session(session.spec)):
            args = [*args, f"--platform={wanted}"]
        script = _IDLE
        if self.entrypoints or self.command:
            run = f'"$@" || echo "{ENDED} $?" >&2' if self.command else ":"
            lines = ['(eval "${SPWN_ENV_VALUES-}"', *self.entrypoints, f"{run}) &", _IDLE]
            script = "\n".join(lines)
        command = ["-c", script, "sh", *self.command]

        config = _api_settings(args, self.mounts)
        if config and command_adds_nothing(engine):
            labels = config.get("Labels", {}) | session.labels
            labels |= {RECORD_LABEL: self.record} if self.record else {}
            config |= {"Image": self.image, "Labels": labels}
            config |= {"Entrypoint": ["/bin/sh"], "Cmd": command}
            _run_through_api(engine, name, config, self.env | self.secret_env)
            return

        args = ["run", "--detach", "--init", "--pull=never", *args, f"--name={name}"]
        args += label_flags(session)
        if self.record:
            files.write_atomically(session.labels_file, f"{RECORD_LABEL}={self.record}\n")
            args.append(f"--label-file={session.labels_file}")
        args += [f"--env={key}={value}" for key, value in self.env.items()]
        args += [f"--env={key}" for key in self.secret_env]
        args += map(mount_flag, self.mounts)
        engine.run(*args, "--entrypoint=/bin/sh", self.image, *command, env=self.secret_env)


class Container:
    """The one in which a session's commands run."""

    def __init__(self, engine: Engine, session: Session) -> None:
        self.engine, self.session, self.name = engine, session, session.name

    def find(self) -> Any:
        return find(self.engine, self.session, self.name)

    def processes(self) -> list[str]:
        listed = self.engine.api("GET", f"/containers/{self.name}/top") or {}
        return [" ".join(row) for row in listed.get("Processes") or ()]

    def read_record(self) -> bool:
        """Set `session.record` from the copy in a label, if there is one."""
        found = self.find()
        label = found["Config"]["Labels"].get(RECORD_LABEL, "none") if found else "none"
        return label != "none" and self.session.adopt(a2b_base64(label))

    def sh(self, user: str, script: str, *args: str, input: bytes = b"") -> bytes:
        # The image's PATH may start with folders that the session can write to.
        command = ("/bin/sh", "-c", f"PATH={_SYSTEM_PATH}\n{script}", "sh", *args)
        return self.engine.run("exec", "-i", f"--user={user}", self.name, *command, input=input)


def observe(engine: Engine, found: Any) -> Observation:
    """`found` is a container as inspected, or None."""
    state = found["State"] if found else {"Status": "dead"}
    if state["Status"] in ("dead", "removing"):
        return Observation("missing", "was removed")
    if state["Status"] == "paused":
        return Observation("stopped", "was paused")
    if state["Status"] != "running":
        may_have_starved = state.get("OOMKilled") and state.get("ExitCode", 137) == 137
        if not may_have_starved or engine.was_killed_by_request(found["Id"]):
            return Observation("stopped", "was stopped")
        is_limited = (found.get("HostConfig") or {}).get("Memory")
        remedy = "raise limits.memory" if is_limited else "Docker's machine ran out of it"
        return Observation("stopped", f"was killed for lack of memory ({remedy})")
    return Observation("running")


def mount_flag(mount: Mount, *options: str) -> str:
    if mount.kind == "tmpfs" and mount.options:  # `--mount` takes few of these
        return f"--tmpfs={mount.target}:{','.join([*mount.options, *['ro'] * mount.read_only])}"
    fields = [f"type={mount.kind}", f"target={mount.target}", *mount.options, *options]
    fields += [f"source={mount.source}"] if mount.source and mount.kind != "tmpfs" else []
    fields += ["readonly"] if mount.read_only else []
    return "--mount=" + ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


def label_flags(session: Session) -> list[str]:
    """Every container needs these, even with `--rm`, or a kill can leave one that nobody finds."""
    return [f"--label={key}={value}" for key, value in session.labels.items()]


def find(engine: Engine, session: Session, name: str) -> Any:
    """The session's container of that name, or None."""
    found = engine.inspect("containers", name)
    if found and (found["Config"]["Labels"] or {}).get(NAME_LABEL) != session.name:
        raise SpwnEnvError(
            f"A container named {name} exists, and spwn-env did not make it.",
            "Rename it with `docker rename`, then try again.",
        )
    return found


def remove(engine: Engine, session: Session, name: str) -> bool:
    found = engine.inspect("containers", name)
    if not found or (found["Config"]["Labels"] or {}).get(NAME_LABEL) != session.name:
        return False
    delete(engine, found["Id"])
    return True


def remove_all(engine: Engine, name: str) -> None:
    """Remove every object of the session of that name."""
    label = f"{NAME_LABEL}={name}"
    for each in (label, f"{READS_LABEL}={name}"):
        for found in engine.labelled("containers", each):
            delete(engine, found["Id"])
    for found in engine.labelled("networks", label):
        engine.api("DELETE", f"/networks/{found['Id']}")
    # The engine lists them in any order, and a removal that stops partway should be repeatable.
    for volume in sorted(found["Name"] for found in engine.labelled("volumes", label)):
        remove_volume(engine, volume)


def remove_volume(engine: Engine, name: str) -> None:
    """Remove one of a session's. A `docker run --rm` that was killed before its container started
    leaves that container for good, and the engine counts it as using its volumes."""
    with suppress(EngineError):
        engine.api("DELETE", f"/volumes/{name}")
        return
    query = urlencode({"all": 1, "filters": msgspec.json.encode({"volume": [name]})})
    for listed in engine.api("GET", f"/containers/json?{query}") or ():
        found = listed["State"] == "created" and engine.inspect("containers", listed["Id"])
        mounted = [mount.get("Name") for mount in found["Mounts"]] if found else []
        if name in mounted and found["HostConfig"]["AutoRemove"]:
            delete(engine, found["Id"])
    engine.api("DELETE", f"/volumes/{name}")


def stop(engine: Engine, listed: Sequence[Any]) -> None:
    """Side by side, as each may take its time to shut down."""
    from concurrent.futures import ThreadPoolExecutor

    def stop_one(found: Any) -> None:
        if found["State"] == "paused":
            engine.api("POST", f"/containers/{found['Id']}/unpause")
        engine.api("POST", f"/containers/{found['Id']}/stop", timeout=3600)

    with ThreadPoolExecutor(len(listed) or 1) as pool:
        list(pool.map(stop_one, listed))


def delete(engine: Engine, container_id: str) -> None:
    """Remove a container, with its image's anonymous volumes."""
    try:
        engine.api("DELETE", f"/containers/{container_id}?force=1&v=1")
    except EngineError as error:
        if "in progress" not in error.cause:
            raise
        engine.api("POST", f"/containers/{container_id}/wait?condition=removed")


def commit(
    engine: Engine,
    session: Session,
    name: str,
    tag: str,
    labels: Mapping[str, str],
    *,
    env: Mapping[str, str] | None = None,
    pause: bool = True,
) -> None:
    """Make an image of a container. It is shared, so it loses the session's labels. It keeps
    the container's variables, but for those that `env` replaces."""
    labels = {**dict.fromkeys([*session.labels, RECORD_LABEL], "none"), **labels}
    repository, _, version = tag.rpartition(":")
    query = [("container", name), ("repo", repository), ("tag", version)]
    query += [("changes", f"LABEL {key}={value}") for key, value in labels.items()]
    query += [] if pause else [("pause", "false")]
    # Podman takes variables only as changes.
    query += [("changes", f'ENV {key}=""') for key in env or () if key.startswith("SPWN_ENV_")]
    config = {"Env": [f"{key}={value}" for key, value in env.items()]} if env else {}
    if engine.api("POST", f"/commit?{urlencode(query)}", config, timeout=3600) is None:
        raise EngineError(f"the container {name} was removed while we worked on it")


def as_label(value: object) -> str:
    return b2a_base64(msgspec.json.encode(value), newline=False).decode()


def _api_settings(args: Sequence[str], mounts: Sequence[Mount]) -> dict[str, Any] | None:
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
            case ["--security-opt", "no-new-privileges" | "label=disable" as option]:
                host.setdefault("SecurityOpt", []).append(option)
            case ["--label", label] if label.startswith("spwn-env."):
                config.setdefault("Labels", {}).update([label.partition("=")[::2]])
            case ["--network", name] if re.fullmatch(r"none|spwn-env-[\w-]+", name):
                host["NetworkMode"] = name
            case ["--dns", "127.0.0.1" as address]:
                host["Dns"] = [address]
            case ["--publish", ports] if re.fullmatch(r"127\.0\.0\.1:\d+:\d+", ports):
                publish(config, *ports.split(":")[1:])
            case _:
                return None
    host["Mounts"] = list(map(_api_mount, mounts))
    return config if all(host["Mounts"]) else None


def _api_mount(mount: Mount) -> dict[str, Any] | None:
    described: dict[str, Any] = {"Type": mount.kind, "ReadOnly": mount.read_only}
    described |= {"Source": _text(mount.source), "Target": _text(mount.target)}
    for option in mount.options if mount.kind == "volume" else ():
        options = described.setdefault("VolumeOptions", {})
        match option.split("=", 2):
            case ["volume-nocopy", "true"]:
                options["NoCopy"] = True
            case ["volume-label", key, value]:
                options.setdefault("Labels", {})[key] = _text(value)
            case ["volume-opt", key, value]:
                options.setdefault("DriverConfig", {"Options": {}})["Options"][key] = _text(value)
            case _:
                return None
    return None if mount.kind == "tmpfs" else described


def publish(config: dict[str, Any], outside: object, inside: object) -> None:
    """Add a port on the loopback of the engine's machine, to a request for a new container."""
    config.setdefault("ExposedPorts", {})[f"{inside}/tcp"] = {}
    bound = config["HostConfig"].setdefault("PortBindings", {}).setdefault(f"{inside}/tcp", [])
    bound.append({"HostIp": "127.0.0.1", "HostPort": str(outside)})


def command_adds_nothing(engine: Engine) -> bool:
    """It sets its config's proxies in each container, and a script in its place may do anything."""
    with suppress(OSError):
        if b'"proxies"' in Path(engine.endpoint.config_dir, "config.json").read_bytes().lower():
            return False
    with suppress(OSError), open(engine.argv()[0], "rb") as program:
        return engine.endpoint.host.startswith("unix://") and program.read(2) != b"#!"
    return False


def _run_through_api(
    engine: Engine, name: str, config: Mapping[str, Any], env: Mapping[str, str]
) -> None:
    body = {**config, "Env": [_text(f"{key}={value}") for key, value in env.items()]}
    if engine.api("POST", f"/containers/create?name={name}", body, timeout=300) is None:
        raise EngineError(f"No such image: {config['Image']}")
    if engine.api("POST", f"/containers/{name}/start", timeout=300) is None:
        raise EngineError(f"the container {name}, or something that it needs, is gone")


def _text(value: str) -> str:
    """JSON has no way to carry other bytes, and the command replaces them too."""
    return os.fsencode(value).decode(errors="replace")
