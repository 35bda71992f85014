"""What an environment is to be made of, and the facts that decide it. Both are plain data."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from spwn_env.model.record import Paths
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Command, Kubernetes, Limits, Mount, Services, Spec
from spwn_env.model.system import System

CHANNEL_PROCESS = "spwn-env-channel"  # in the command line of the channel's end inside
KEPT_VARIABLE = "SPWN_ENV_KEPT"  # in `secret_env`: the copy that outlasts the host's reboot
PROXY_HOST = "spwn-env-proxy"  # of the allow-list, on the session's network
_HOST_PORT = r"\.(?:docker|containers|lima|orb)\.internal:(\d{1,5})\b"
_WEB_PORTS = r"80|[358]00\d|8\d\d\d|4200|5173|9200|15672"
# SMTP, MQTT, SQL Server, MySQL, NATS, PostgreSQL, AMQP, Redis, Kafka, Memcached and MongoDB.
_DATA_PORTS = r"1025|1883|1433|3306|4222|5432|5672|6379|9092|11211|27017"

HostValues = Mapping[str, str | None]  # the host's variables that services read; None if unset
Mode = Literal[
    "copy",  # the session may change it
    "read-only",  # mounted, or copied where that cannot be done
    "shared",  # a host folder that is mounted, or else left to the sync
    "program",  # mounted, or uploaded once per machine
    "root",  # a copy that only root can change
]


class File(NamedTuple):
    """A file or folder that an environment gets from the host; features/files.py delivers it."""

    target: str
    source: bytes | Path | str | None  # a str is where a link leads; None removes an old copy
    mode: Mode = "copy"
    permissions: int = 0o600
    # To keep the session's changes to a copy: the file inside that records what it was last given.
    baseline: str = ""
    footer: bytes = b""  # text of ours at the end of such a copy
    alias: str = ""  # a second target, if the source is mounted
    moved: Mapping[str, str] = {}  # host paths to replace in its scripts, if it is uploaded


class Facts(Struct):
    """What the provider and the features have found out. With a Spec, it decides the Plan."""

    repo: Repo
    system: System
    paths: Paths
    image: str = ""
    for_setup: bool = False  # of a short-lived environment whose files all sessions will share
    ports: dict[str, int] = {}
    time_zone: str = ""
    former_worktrees: list[str] = []
    command_env: dict[str, str] = {}
    secret_env: dict[str, str] = {}
    host_values: HostValues = {}
    passed_ports: set[int] = set()  # the host's, which a value that the user passes names
    files: list[File] = []
    mounts: list[Mount] = []  # a mount of the config's replaces one of these
    workspace_mounts: list[Mount] = []  # and these replace the config's
    copy: Paths | None = None
    worktree: str = ""
    outputs: list[str] = []


class MainCommand(Struct):
    """What a container runs by itself. None stands for the image's own value."""

    entrypoints: tuple[str, ...]  # shell lines of devcontainer features, run as root
    is_overridden: bool  # if so, only those run
    entrypoint: Command | None
    command: Command | None
    user: str | None
    working_dir: str | None
    env: dict[str, str]
    late_names: tuple[str, ...]  # variables whose values come from the host


class Plan(Struct):
    """All that a provider needs to make an environment; see planning.py."""

    system: System
    paths: Paths
    image: str = ""  # the tag of the derived image; in an outline, the config's image
    for_setup: bool = False
    platform: str | None = None
    user: str | None = None  # as the config names it
    has_steps: bool = False
    limits: Limits = Limits()
    run_args: tuple[str, ...] = ()  # as the user wrote them
    main_command: MainCommand | None = None
    env: dict[str, str] = {}  # of every process
    command_env: dict[str, str] = {}  # of commands alone
    secret_env: dict[str, str] = {}  # never in an argument list or a file
    mounts: list[Mount] = []
    files: list[File] = []
    copy: Paths | None = None  # where to keep a synced copy of the worktree
    worktree: str = ""  # a path inside that leads to the worktree
    second_paths: tuple[str, ...] = ()  # where a devcontainer expects the worktree
    former_worktrees: tuple[str, ...] = ()  # where copied files say that it is
    outputs: list[str] = []  # folders of the worktree that a cached setup fills
    ports: dict[str, int] = {}  # "3000" or "db:5432" -> its port on the host's loopback
    granted_ports: tuple[int, ...] = ()  # the host's, which the session may reach
    named_ports: dict[str, set[int]] = {}  # the host's, by the config's variable that names them
    host_values: HostValues = {}
    services: dict[str, Any] = {}  # by name, in Compose's JSON
    compose: Services | None = None  # the project that they are part of
    allow: tuple[str, ...] | None = None  # None: the network is open
    open_loopback: bool = False  # whether a VM may lead the session to the host's loopback
    kubernetes: Kubernetes = Kubernetes()

    @property
    def has_mounts_in_copy(self) -> bool:
        tops = (f"{self.copy.work}/", f"{self.copy.root}/") if self.copy else ()
        return any(mount.target.startswith(tops) for mount in self.mounts)

    def mount(self, *mounts: Mount) -> None:
        """Keep one mount per target, the last one given, and each after those that it lies in."""
        by_target = {mount.target: mount for mount in (*self.mounts, *mounts)}
        self.mounts = sorted(by_target.values(), key=lambda mount: mount.target.count("/"))


def outline(spec: Spec, paths: Paths) -> Plan:
    """Return the first Plan, which has only the config's settings. A pod is made of it, because
    only a running pod can tell its system."""
    return Plan(
        system=System(user="", home=""),
        paths=paths,
        image=spec.image or "",
        platform=spec.platform,
        user=spec.user,
        has_steps=spec.has_steps,
        limits=spec.limits,
        run_args=spec.run_args,
        second_paths=(spec.workspace_folder, *spec.other_folders) if spec.workspace_folder else (),
        open_loopback=spec.open_loopback,
        kubernetes=spec.kubernetes,
    )


def host_ports_in(text: str) -> set[int]:
    """Return the host's ports that a text names, as in host.docker.internal:5432."""
    return set(map(int, re.findall(_HOST_PORT, text)))


def port_url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def port_address(name: str, url: str) -> str:
    """Return a port's URL for a message, with no scheme where a web server is unlikely."""
    service, _, port = name.rpartition(":")
    is_web = re.fullmatch(_WEB_PORTS, port) if service else not re.fullmatch(_DATA_PORTS, port)
    return url if is_web else url.removeprefix("http://")


def describe_ports(urls: Mapping[str, str]) -> str:
    return ", ".join(f"{name} at {port_address(name, url)}" for name, url in urls.items())


def port_variables(ports: dict[str, int]) -> dict[str, str]:
    env: dict[str, str] = {}
    for name, port in ports.items():
        suffix = re.sub(r"\W", "_", name).upper()
        env |= {f"SPWN_ENV_PORT_{suffix}": str(port), f"SPWN_ENV_URL_{suffix}": port_url(port)}
    return env
