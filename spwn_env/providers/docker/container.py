"""A container to be made: each part of the provider adds what it needs, then it is run."""

from binascii import b2a_base64
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker import direct
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files

NAME_LABEL = "spwn-env.name"
RECORD_LABEL = "spwn-env.record"
CACHE_LABEL = "spwn-env.cache"
WORKSPACE_LABEL = "spwn-env.workspace"  # on a volume that may hold unsynced work
# It outlives a `pkill sleep`.
_IDLE = "while :; do sleep 86400; done"


class Container(msgspec.Struct):
    image: str
    env: dict[str, str] = {}  # no secret: these are in an argv
    mounts: list[Mount] = []
    args: list[str] = []  # of `docker run`
    entrypoints: list[str] = []  # shell lines, run in the background at each start, as root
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
        args = [*self.args, "--user=0"] if self.entrypoints else self.args
        script = _IDLE
        if self.entrypoints or self.command:
            lines = ['(eval "${SPWN_ENV_VALUES-}"', *self.entrypoints, '"$@") &', _IDLE]
            script = "\n".join(lines)
        command = ["-c", script, "sh", *self.command]

        config = direct.settings(args, self.mounts)
        if config and direct.command_adds_nothing(engine):
            labels = session.labels | ({RECORD_LABEL: self.record} if self.record else {})
            config |= {"Image": self.image, "Labels": labels}
            config |= {"Entrypoint": ["/bin/sh"], "Cmd": command}
            direct.run(engine, name, config, self.env | self.secret_env)
            return

        args = ["run", "--detach", "--init", "--pull=never", *args, f"--name={name}"]
        args += [f"--label={key}={value}" for key, value in session.labels.items()]
        if self.record:
            files.write_atomically(session.folder / "labels", f"{RECORD_LABEL}={self.record}\n")
            args.append(f"--label-file={session.folder / 'labels'}")
        args += [f"--env={key}={value}" for key, value in self.env.items()]
        args += [f"--env={key}" for key in self.secret_env]
        args += map(mount_flag, self.mounts)
        engine.run(*args, "--entrypoint=/bin/sh", self.image, *command, env=self.secret_env)


def mount_flag(mount: Mount, *options: str) -> str:
    fields = [f"type={mount.kind}", f"target={mount.target}", *options]
    fields += [f"source={mount.source}"] if mount.source and mount.kind != "tmpfs" else []
    fields += ["readonly"] if mount.read_only else []
    return "--mount=" + ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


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
    for found in engine.labelled("containers", label):
        delete(engine, found["Id"])
    for kind, key in (("networks", "Id"), ("volumes", "Name")):
        for found in engine.labelled(kind, label):
            engine.api("DELETE", f"/{kind}/{found[key]}")


def delete(engine: Engine, container_id: str) -> None:
    """Remove a container, with its image's anonymous volumes."""
    try:
        engine.api("DELETE", f"/containers/{container_id}?force=1&v=1")
    except EngineError as error:
        if "in progress" not in error.cause:
            raise
        engine.api("POST", f"/containers/{container_id}/wait?condition=removed")


def commit(
    engine: Engine, session: Session, name: str, tag: str, labels: Mapping[str, str]
) -> None:
    """Make an image of a container. It is shared, so it loses the session's labels."""
    labels = {**dict.fromkeys([*session.labels, RECORD_LABEL], "none"), **labels}
    repository, _, version = tag.rpartition(":")
    query = [("container", name), ("repo", repository), ("tag", version)]
    query += [("changes", f"LABEL {key}={value}") for key, value in labels.items()]
    if engine.api("POST", f"/commit?{urlencode(query)}", {}, timeout=3600) is None:
        raise EngineError(f"the container {name} was removed while we worked on it")


def as_label(value: object) -> str:
    return b2a_base64(msgspec.json.encode(value), newline=False).decode()
