"""What is stored about a session. All of it is a stored format, and holds no secret value:
add fields with a default, and change anything else only with a step in migrations.py."""

import os
from typing import Literal, NamedTuple

from msgspec import Struct, field

from spwn_env.model.repo import Repo
from spwn_env.model.spec import Frozen, Spec
from spwn_env.model.system import System

RECORD_VERSION = 2


class Request(Frozen, frozen=True):
    """What `up` was asked for: enough to try again when it failed before it had a Spec."""

    folder: str
    project: str | None = None
    provider: str | None = None
    image: str | None = None
    base: str | None = None  # the branch that the session's own started from
    is_routed: bool = False  # by a host that moves only shell commands, and edits files here


class Parent(NamedTuple):
    """The session that a new one is to be a copy of."""

    id: str
    how: Literal["asked", "found"]


class Endpoint(Frozen, frozen=True):
    """How to reach a container engine."""

    host: str
    config_dir: str
    tls_dir: str | None = None
    tls_verify: bool = False


class ClusterAddress(Frozen, frozen=True):
    kubectl: str
    kubeconfig: str  # absolute paths, as KUBECONFIG lists them
    context: str
    namespace: str
    server: str


class Image(Struct):
    tag: str
    system: System = field(name="facts")


class PortMapping(NamedTuple):
    name: str  # "3000", or "db:5432"
    outside: int  # on the engine's machine
    inside: int  # the container's port that `outside` leads to


class Paths(Frozen, frozen=True):
    """Where a session's things are inside its environment. All are absolute."""

    root: str  # ours alone: scripts/, run/, store/ and home/, which holds the agents' folders
    work: str  # the worktree, or its copy
    cache: str  # for agents' programs; it may outlive the session
    # Set where these two are the host's folders, and so are not in `root`.
    host_scripts: str = ""
    host_run: str = ""

    @property
    def scripts(self) -> str:
        return self.host_scripts or f"{self.root}/scripts"

    @property
    def run(self) -> str:
        return self.host_run or f"{self.root}/run"

    @property
    def data(self) -> str:
        """A folder that the session can write to, and that outlives a rebuild."""
        return self.host_run or f"{self.root}/home"

    def agent_folder(self, name: str) -> str:
        return f"{self.root}/home/.{name}"

    def path_of(self, path: str, *worktrees: str | None) -> str:
        """Where a path below one of `worktrees` is. Any other is taken to be the remote's."""
        for worktree in filter(None, worktrees):
            if os.path.join(path, "").startswith(os.path.join(worktree, "")):
                return os.path.normpath(os.path.join(self.work, os.path.relpath(path, worktree)))
        return path


class EngineState(Struct):
    """What the Docker provider notes."""

    # Pinned at the first `up`, so that a later change of context or of PATH moves no session.
    endpoint: Endpoint | None = None
    client: str | None = None  # the engine's command
    socket: str = ""  # the engine's, on another machine

    image: Image | None = None
    built_from: dict[str, str] = {}  # a digest of the files of each image that we built
    ports: list[PortMapping] = []
    ports_work: bool = False
    relay: str | None = None  # the program inside that leads them to localhost
    has_sidecar: bool = False  # a container that publishes the ports that came later
    loopback_closed: str = ""  # the start time of the container whose way to the host we closed
    loopback_problem: str = ""  # why that failed

    def pinned(self) -> "EngineState":
        """Return what a new environment on the same engine takes over."""
        return EngineState(self.endpoint, self.client, self.socket, ports_work=self.ports_work)


class PodState(Struct):
    """What the Kubernetes provider notes."""

    cluster: ClusterAddress | None = None
    name: str = ""
    restarts: int | None = None  # of the pod's container, when we last set it up
    user: dict[str, str] = {}  # the pod's USER and HOME


class BindState(Struct):
    """What is noted about the host's folders that are mounted."""

    folders: list[int] = []  # the inodes of the bound worktree and of our own mounted folders
    sources: dict[str, int] = {}  # each mounted path -> its inode; 0 for a file
    empty_folders: list[str] = []  # mount points that we made in the worktree
    has_private_git: bool = False
    private_folders: list[str] = []  # the protected ones, which the session has a copy of
    mount_points: dict[str, int] = {}  # each folder of the worktree under a mount -> its inode
    mount_points_changed: int = 0  # the latest ctime with which they were known to be mounted


class SyncState(Struct):
    """What the `sync` workspace notes."""

    paths: Paths | None = None  # None while there is no copy
    left_bind: bool = False  # from a move to `sync`, until its ignored files and stashes are in
    stashes: list[str] = []  # the ids of those


class SnapshotState(Struct):
    """What is noted about the cached setup, or the parent, that the environment started from."""

    tag: str = ""  # of the cached setup's image
    outputs: list[str] = []  # its folders that are mounts
    # The key of the cached setup that the services' data has been through, or "part" of one.
    rows_key: str = ""
    former_worktrees: list[str] = []  # paths that copied files may name, which show the worktree


class State(Struct):
    """What is noted about the present environment, by whoever notes it."""

    engine: EngineState = field(default_factory=EngineState)
    pod: PodState = field(default_factory=PodState)
    bind: BindState = field(default_factory=BindState)
    sync: SyncState = field(default_factory=SyncState)
    snapshot: SnapshotState = field(default_factory=SnapshotState)
    ssh: str | None = None  # the command, pinned at the first `up`
    sandbox: list[str] = []  # the words that run a command in it
    env: dict[str, str] | None = None  # the Plan's variables
    stale_variables: list[str] = []  # the container has them, and the config may not
    lost: str = ""  # what went with the last environment, for the agent
    container_env: dict[str, str] = {}  # those inside that a passed value's text refers to
    agents_home: str | None = None  # of their folders, if not the usual
    # By agent, each program that the image lacks -> its source, and the file to run in that.
    agent_programs: dict[str, dict[str, tuple[str, str]]] = {}
    missing_agents: dict[str, str] = {}  # one whose program could not be had -> why
    git_is_unchecked: bool = False  # until setup has run, and the hooks have been tried
    # What failed since the last start -> its cause and remedy: "setup", "services" or a step.
    failures: dict[str, tuple[str, str]] = {}


class Record(Struct, kw_only=True):
    """It is saved before anything is created."""

    version: int = RECORD_VERSION
    id: str
    request: Request
    created: float
    repo: Repo | None = None
    spec: Spec | None = None  # the approved config, which a revival uses
    # What it was made from, such as the image's id. A changed one makes a new environment.
    fingerprints: dict[str, str] = field(default_factory=dict, name="made_from")
    stage: Literal["planned", "creating", "created"] = "planned"
    was_ready: bool = False  # until then, a retry reads the config again: it may have been fixed
    done: list[str] = []  # the steps that have succeeded in this environment
    forked_from: str | None = None  # the id of its parent
    fork: Literal["asked", "found"] | None = None  # how we know that, until it has been copied
    shell: str = "/bin/sh"
    ports: dict[str, str] = {}  # a port inside -> its URL on the host
    state: State = field(default_factory=State)
    unapplied: list[str] = []  # keys of the Spec that the running environment has yet to take
    replaced: "Record | None" = None  # of the old environment, while a new one is made beside it

    def adopt(self, wanted: "Record") -> None:
        """Take the config of another record, and keep what is noted about the environment."""
        self.request, self.repo, self.spec = wanted.request, wanted.repo, wanted.spec
        self.fingerprints = dict(wanted.fingerprints)
        self.state.engine.built_from = wanted.state.engine.built_from

    @property
    def host_ports(self) -> dict[str, int]:
        return {name: int(url.rpartition(":")[2]) for name, url in self.ports.items()}
