"""A session's containers. Every one but a Compose service's is created here."""

import os
import socket
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from spwn_env.errors import SpwnEnvError
from spwn_env.model.session import Session
from spwn_env.providers.base import Observation
from spwn_env.providers.docker import replies
from spwn_env.providers.docker.container_spec import ContainerSpec, as_text
from spwn_env.providers.docker.engine import Engine, EngineError, Response, filters
from spwn_env.util import files, output, threads

NAME_LABEL = "spwn-env.name"
RECORD_LABEL = "spwn-env.record"
BARE_LABEL = "spwn-env.bare"  # on one that stands in for the session's, to save its work
CACHE_LABEL = "spwn-env.cache"
HOLDER_LABEL = "spwn-env.holds"  # on one that holds the network namespace of this service
MAKER_LABEL = "spwn-env.maker"  # on an image that any session may use: the owner that made it
READS_LABEL = "spwn-env.reads"  # on a helper that has mounted the volumes of this other session
WORKSPACE_LABEL = "spwn-env.workspace"  # on a volume that may hold unsynced work
RELAY = "spwn-env-relay"  # in the command line of each process of the ports' relay
_HELPER = "-helper"  # ends a helper's name. A label would pass into an image that is made of it.
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "tcp"}


class Container:
    """One of a session's containers. With no `name`, the one in which its commands run."""

    def __init__(self, engine: Engine, session: Session, name: str = "") -> None:
        self.engine, self.session, self.name = engine, session, name or session.container_name

    def find(self) -> Any:
        """Return the container as inspected, or None."""
        found = self.engine.inspect("containers", self.name)
        if found and not self._is_ours(found):
            raise SpwnEnvError(
                f"A container named {self.name} exists, and spwn-env did not make it.",
                "Rename it with `docker rename`, then try again.",
            )
        return found

    def run(self, spec: ContainerSpec) -> None:
        """Create the container, and start it."""
        try:
            self._run(spec)
        except EngineError as error:
            # A killed `up` can leave a request that finishes after we cleaned up.
            if "already in use" not in error.cause or not self.remove():
                raise
            self._run(spec)

    def create(self, spec: ContainerSpec) -> None:
        query = {"name": self.name} | ({"platform": spec.platform} if spec.platform else {})
        body = replace(spec, labels=spec.labels | self.session.labels).request()
        if (
            self.engine.api("POST", f"/containers/create?{urlencode(query)}", body, timeout=300)
            is None
        ):
            raise EngineError(f"No such image: {spec.image}")

    def start(self) -> None:
        if self.engine.api("POST", f"/containers/{self.name}/start", timeout=300) is None:
            raise EngineError(f"the container {self.name}, or something that it needs, is gone")

    def stop(self) -> None:
        listed = of_session(self.engine, self.session)
        stop(self.engine, [each for each in listed if each["Names"][0] == f"/{self.name}"])

    def remove(self) -> bool:
        """Remove the container if it is the session's, and tell whether it was."""
        found = self.engine.inspect("containers", self.name)
        if not (found and self._is_ours(found)):
            return False
        delete(self.engine, found["Id"])
        return True

    def processes(self) -> list[str]:
        listed = self.engine.api("GET", f"/containers/{self.name}/top") or {}
        return [" ".join(row) for row in listed.get("Processes") or ()]

    def logs(self, lines: int | str = "all") -> str:
        path = f"/containers/{self.name}/logs?stdout=1&stderr=1&tail={lines}"
        status, content = self.engine.fetch("GET", path, timeout=30)
        return output.harmless(b"".join(replies.outputs(content))).strip() if status == 200 else ""

    def read_record(self) -> bool:
        """Set `session.record` from the copy in a label, if there is one."""
        found = self.find()
        label = found["Config"]["Labels"].get(RECORD_LABEL, "none") if found else "none"
        return label != "none" and self.session.adopt(a2b_base64(label))

    def sh(self, user: str, script: str, *args: str, input: bytes = b"") -> bytes:
        """Return the output of a script of ours that must succeed."""
        # The image's PATH may start with folders that the session can write to.
        command = ("/bin/sh", "-c", f"PATH={SYSTEM_PATH}\n{script}", "sh", *args)
        return self.execute(user, command, input=input)

    def execute(
        self, user: str, command: Sequence[str], *, input: bytes = b"", **settings: object
    ) -> bytes:
        """Return the output of a command that must succeed. `settings` are the API's."""
        with (
            self.attach(user, command, 3600, AttachStdin=bool(input), **settings) as (path, reply),
            threads.beside(lambda: _send_input(reply.link, input)) if input else nullcontext(),
        ):
            printed, errors = replies.outputs(b"".join(reply.body))
        if (self.engine.api("GET", f"{path}/json") or {}).get("ExitCode", 1):
            raise EngineError((errors or printed).decode(errors="replace"))
        return printed

    @contextmanager
    def attach(
        self, user: str, command: Sequence[str], timeout: float, **settings: object
    ) -> Iterator[tuple[str, Response]]:
        """Start a command inside. Yield its path in the API, and the response that streams it."""
        wanted = {"AttachStdout": True, "AttachStderr": True, "User": user, **settings}
        wanted["Cmd"] = list(map(as_text, command))
        made = self.engine.api("POST", f"/containers/{self.name}/exec", wanted, timeout=timeout)
        if not made:
            raise EngineError(f"No such container: {self.name}")
        path = f"/exec/{made['Id']}"
        with self.engine.request(
            "POST", f"{path}/start", {"Tty": False}, timeout=timeout, headers=_UPGRADE
        ) as response:
            if response.status not in (101, 200):
                raise EngineError(f"the container {self.name} is not running")
            yield path, response

    def _run(self, spec: ContainerSpec) -> None:
        # A wrapper script and `proxies` are for containers that the user's programs run in.
        is_offline = spec.network.partition(":")[0] in ("none", "container")
        if not (spec.has_user_flags or (not is_offline and self.engine.command_is_customised())):
            self.create(spec)
            self.start()
            return
        labels, flags = spec.labels | self.session.labels, ["--detach", f"--name={self.name}"]
        if record := labels.pop(RECORD_LABEL, ""):
            files.write_atomically(self.session.labels_file, f"{RECORD_LABEL}={record}\n")
            flags.append(f"--label-file={self.session.labels_file}")
        self.engine.run(
            "run", *flags, *replace(spec, labels=labels).arguments(), env=spec.secret_env
        )

    def _is_ours(self, found: Any) -> bool:
        return (found["Config"]["Labels"] or {}).get(NAME_LABEL) == self.session.name


@contextmanager
def helper(
    engine: Engine, session: Session, spec: ContainerSpec, name: str = ""
) -> Iterator[Container]:
    """Run a container for the length of the block. It replaces any that a killed process left
    under its name, so helpers that may run at once need names of their own."""
    running = Container(engine, session, name or session.name + _HELPER)
    try:
        running.run(spec)
        yield running
    finally:
        running.remove()


def run_helper(
    engine: Engine, session: Session, spec: ContainerSpec, timeout: float = 3600
) -> None:
    """Run a helper whose own command does the work, and must succeed."""
    with helper(engine, session, spec, f"{session.name}-{os.urandom(4).hex()}{_HELPER}") as running:
        ended = engine.api("POST", f"/containers/{running.name}/wait", timeout=timeout)
        if not ended or ended["StatusCode"]:
            raise EngineError(running.logs(20) or f"the container {running.name} failed")


def remove_helpers(engine: Engine, session: Session) -> None:
    for found in of_session(engine, session):
        if found["Names"][0].endswith(_HELPER):
            delete(engine, found["Id"])


def proxy_name(session: Session) -> str:
    return f"{session.name}-proxy"


def of_session(engine: Engine, session: Session, *labels: str) -> Any:
    """List the session's containers that also have these labels."""
    return engine.labelled("containers", f"{NAME_LABEL}={session.name}", *labels)


def remove(engine: Engine, session: Session, name: str) -> bool:
    return Container(engine, session, name).remove()


def observe(engine: Engine, found: Any) -> Observation:
    """Tell what became of `found`, which is a container as inspected, or None."""
    state = found["State"] if found else {"Status": "dead"}
    if state["Status"] in ("dead", "removing"):
        return Observation("missing", "was removed")
    if state["Status"] == "paused":
        return Observation("stopped", "was paused")
    if state["Status"] != "running":
        may_have_starved = state.get("OOMKilled") and state.get("ExitCode", 137) == 137
        if not may_have_starved or _was_killed_by_request(engine, found["Id"]):
            return Observation("stopped", "was stopped")
        is_limited = (found.get("HostConfig") or {}).get("Memory")
        remedy = "raise limits.memory" if is_limited else "Docker's machine ran out of it"
        return Observation("stopped", f"was killed for lack of memory ({remedy})")
    return Observation("running")


def _was_killed_by_request(engine: Engine, container_id: str) -> bool:
    """Ask the events, because OOMKilled stays set once any process was killed for memory."""
    wanted = filters(container=[container_id], event=["oom", "kill"])
    with suppress(SpwnEnvError):
        path = f"/events?since=1&until={int(time.time()) + 1}&{wanted}"
        last = engine.fetch("GET", path, timeout=5)[1].strip().rpartition(b"\n")[2]
        return b'"Action":"kill"' in last
    return False


def remove_all(engine: Engine, name: str) -> None:
    """Remove every object of the session of that name."""
    label = f"{NAME_LABEL}={name}"
    for each in (label, f"{READS_LABEL}={name}"):
        listed = engine.labelled("containers", each)
        # Podman keeps a container while another uses its network.
        for found in sorted(listed, key=lambda one: HOLDER_LABEL in one["Labels"]):
            delete(engine, found["Id"])
    remove_networks(engine, name)
    # The engine lists them in any order, and a removal that stops partway should be repeatable.
    for volume in sorted(found["Name"] for found in engine.labelled("volumes", label)):
        remove_volume(engine, volume)


def remove_networks(engine: Engine, name: str) -> None:
    """Remove the network of the session of that name, whatever is connected to it."""
    for each in engine.labelled("networks", f"{NAME_LABEL}={name}"):
        path = f"/networks/{each['Id']}"
        for member in (engine.api("GET", path) or {}).get("Containers") or ():
            engine.api("POST", f"{path}/disconnect", {"Container": member, "Force": True})
        engine.api("DELETE", path)


def remove_volume(engine: Engine, name: str) -> None:
    """Remove a session's volume, and those of its containers that hold it."""
    with suppress(EngineError):
        engine.api("DELETE", f"/volumes/{name}")
        return
    for listed in engine.api("GET", f"/containers/json?all=1&{filters(volume=[name])}") or ():
        found = engine.inspect("containers", listed["Id"])
        if not (found and name in (mount.get("Name") for mount in found["Mounts"])):
            continue
        owner = (found["Config"]["Labels"] or {}).get(NAME_LABEL)
        # An earlier release's `docker run --rm`, killed before its start, stays and has no label.
        is_stray = listed["State"] == "created" and found["HostConfig"]["AutoRemove"]
        if is_stray or (owner and name.startswith(owner)):
            delete(engine, found["Id"])
    engine.api("DELETE", f"/volumes/{name}")


def stop(engine: Engine, listed: Sequence[Any]) -> None:
    """Stop containers side by side, as each may take its time to shut down."""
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
    labels[MAKER_LABEL] = session.owner
    repository, _, version = tag.rpartition(":")
    query = [("container", name), ("repo", repository), ("tag", version)]
    query += [("changes", f"LABEL {key}={value}") for key, value in labels.items()]
    query += [] if pause else [("pause", "false")]
    # Podman takes variables only as changes.
    query += [("changes", f'ENV {key}=""') for key in env or () if key.startswith("SPWN_ENV_")]
    config = {"Env": [f"{key}={value}" for key, value in env.items()]} if env else {}
    if engine.api("POST", f"/commit?{urlencode(query)}", config, timeout=3600) is None:
        raise EngineError(f"the container {name} was removed while we worked on it")


def port_bindings(found: Any) -> dict[str, list[Any]]:
    """Return a container's published ports. Podman also lists, as null, those only exposed."""
    return {port: to for port, to in (found["HostConfig"]["PortBindings"] or {}).items() if to}


def variables(inspected: Any) -> dict[str, str]:
    """Return the variables of a container or an image."""
    entries = (inspected["Config"].get("Env") if inspected else None) or ()
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def as_label(value: object) -> str:
    return b2a_base64(msgspec.json.encode(value), newline=False).decode()


def _send_input(link: socket.socket, content: bytes) -> None:
    with suppress(OSError), link.dup() as sender:  # the command need not read it all
        sender.settimeout(3600)
        sender.sendall(content)
        sender.shutdown(socket.SHUT_WR)
