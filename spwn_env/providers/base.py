"""The interface of a provider, and of each ability that only some providers have."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar

from spwn_env.errors import Finding
from spwn_env.model.plan import Plan
from spwn_env.model.record import Paths
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.model.system import REMOTE, Machine, System
from spwn_env.transports import Transport

if TYPE_CHECKING:
    from spwn_env.model.copies import IgnoredFiles
    from spwn_env.transports.shell import Shell

Status = Literal["running", "stopped", "missing", "unreachable"]
# What outlives an environment: its services' and private volumes, and with "all" a synced copy too.
Keep = Literal["nothing", "volumes", "all"]
_P = TypeVar("_P", bound="Provider")


class Observation(NamedTuple):
    status: Status
    why: str = ""  # completes "the environment …", such as "was killed for lack of memory"
    needs_restart: bool = False  # even if it is running


class Resolution(NamedTuple):
    fingerprints: Mapping[str, str] = {}  # such as {"image": id}
    image_metadata: str = ""  # the image's devcontainer.metadata label, to merge into the Spec


class Usage(NamedTuple):
    cpu_percent: float
    memory_bytes: int


class Leftover(NamedTuple):
    what: str
    remove: Callable[[], object]  # returns False, or raises, if it turns out to be needed
    is_cache: bool = False


class Written(NamedTuple):
    """What a setup has written, besides the container's own files."""

    outputs: Sequence[str]
    unlisted: Sequence[str]  # what else is new in the worktree
    has_git_changes: bool  # see scripts/inside/setup-git.sh


class Restored(NamedTuple):
    written: Written
    on_host: dict[str, Path]  # each output's folder or file in the cache, if the host has it
    made_in: str  # the worktree whose path its files may name, if any
    is_whole: bool  # False if the session has data of its own, which this setup has not seen


class Ability(Generic[_P]):
    """The base of an ability that works through its provider."""

    def __init__(self, provider: _P) -> None:
        self._provider, self._session, self._spec = provider, provider.session, provider.spec


class Mounting(ABC):
    """Shows the host's own files in an environment."""

    restarts_unnoticed = False  # each command gets new mounts, so a restart ends no process

    @abstractmethod
    def direct_entry(self) -> tuple[str, dict[str, str]]:
        """Return the provider's part of a launcher, and its variables; see host/direct.sh."""

    def is_running(self) -> bool:
        """Tell whether the transport works, whatever has become of the services."""
        return True

    def run_bare(self, mounts: list[Mount]) -> None:  # noqa: B027
        """Replace an environment that is not running by one that has only these mounts."""

    def refresh(self, *paths: str) -> None:  # noqa: B027
        """Show mounted files that the host has replaced, which a VM would go on caching: these,
        or else those directly in our own folders."""


class Storage(ABC):
    """Holds a copy of the worktree in an environment."""

    outlives_rebuild = True
    inspects_quickly = False  # whether `Provider.inspect` is cheap enough for every command

    @abstractmethod
    def paths(self) -> Paths:
        """Choose where things go. The session's user must be able to make these folders."""

    @abstractmethod
    def describe(self) -> str:
        """Say where the copy is, for a user who has to rescue it."""

    @abstractmethod
    def cache_transport(self) -> AbstractContextManager[Transport]:
        """Open a transport that can write to `Paths.cache`."""

    @abstractmethod
    def disconnect(self) -> None: ...

    def reach(self, status: Status) -> bool:
        """Open the copy of an environment that is not running. False if the copy is gone."""
        return False

    def has_copy(self) -> bool:
        """Tell whether the copy has outlived its lost environment."""
        return False

    def has_ended(self) -> bool:
        """Tell whether others were removing the environment, and have now done so."""
        return False


class Forwarding:
    """Leads ports on the host's loopback to ports in an environment."""

    def reachable(self, names: list[str]) -> list[str] | None:
        """Return the ports that can be forwarded. None if they are the host's own ports."""
        return names

    def command(self) -> list[str]:
        """Return a command that forwards the record's ports, if they need one. It may run for
        good, or exit 0 if the connection does the rest."""
        return []

    def stop(self) -> None:
        """Free the ports that a connection still forwards after `command` has ended."""


class Setup:
    """Takes part in an environment's setup steps."""

    def transport(self) -> Transport | None:
        """Return the transport for steps, if they have more privileges than panes."""
        return None

    def release(self, plan: Plan) -> None:
        """Start what had to wait for the worktree's files, such as the image's entrypoint."""

    def ping(self) -> None:
        """Raise Unreachable if a step is silent because the engine has stopped answering."""

    def finish(self) -> None:
        """Probe the system again, and give the user the files that steps made as root."""


class Snapshots(Protocol):
    """Starts an environment from another: from a cached setup's, or a fork's parent's.

    Either `restore` or `fork` chooses the source. Then come `mount`, `Provider.create` and `fill`.
    """

    def can_take(self) -> bool:
        """Before a setup's environment is made: False if it would hold a session's earlier work."""

    def take(self, key: str, written: Written, secrets: Sequence[str]) -> str | None:
        """Keep the running environment as a snapshot, which ends it. If a file holds one of
        `secrets`, keep nothing and return that file's path."""

    def restore(self, key: str) -> Restored | None:
        """Start from the snapshot of this key, if there is one: use its image and its data."""

    def fork(self, parent: Session, ignored: "IgnoredFiles", *, with_container: bool) -> None:
        """Start from a copy of another session. Its lock is needed here, and for `fill`."""

    def mount(self, plan: Plan) -> None:
        """Add the mounts for a cached setup's outputs."""

    def fill(self, plan: Plan) -> None:
        """Copy the source's files into the new environment, which has the worktree by now."""

    def markers(self) -> list[Path]:
        """List files that exist for as long as the cache has what the environment needs of it."""


def lost_outputs_mark(session: Session) -> Path:
    """Name the file that says that setup is due again, because the cache was deleted. Unlike the
    record, it cannot be replaced by an older copy."""
    return session.outputs_dir / "lost"


class Control(Protocol):
    """Stops and measures an environment."""

    def stop(self) -> None:
        """End all processes, and keep the files for `Provider.start`."""

    def is_idle(self) -> bool:
        """Tell whether no process of the user's is running."""

    def usage(self) -> Usage | None: ...

    def volumes(self) -> list[str]:
        """Name the session's data that no other provider can take over."""

    def memory_remedy(self) -> str:
        """Say what to do about a command that was killed for lack of memory."""


class Updating(Protocol):
    """Changes an environment that goes on running. The provider has the new Spec."""

    def look(self) -> Resolution:
        """Do as `Provider.resolve`, with only what is at hand: fetch and build nothing."""

    def adapt(self, old: Spec) -> bool:
        """Make the changes that may turn out to need a new environment. False if one does."""

    def update(self, plan: Plan, keys: Collection[str]) -> None:
        """Make the other changes that these keys of the config call for."""


class Replacing(Protocol):
    """Keeps an old environment running beside the new one that is to take its place."""

    def set_aside(self) -> None:
        """Make room for the new one, whose provider this is."""

    def bring_back(self) -> None:
        """Remove the new one. This provider is the old one's, as in `remove`."""

    def remove(self) -> None: ...


class Home(Protocol):
    """Carries the home folder to the next environment; see home.py."""

    def save(self) -> None:
        """Write the session's archive. This may stop the environment."""

    def restore(self) -> None: ...


class Logs(Protocol):
    """Reads the output of what runs beside the session's commands, such as services."""

    def text(self) -> str: ...

    def followers(self) -> dict[str, list[str]]:
        """Return a command for each such program, which prints its new output."""


class Root(Protocol):
    """Runs commands as root, whether or not the session has sudo."""

    def transport(self) -> Transport: ...

    def give_back(self) -> None:
        """Give the user the files that root has made in the worktree."""

    def policy_transport(self) -> AbstractContextManager[Transport]:
        """Open a transport that can write the agents' managed policies, as sudo cannot."""

    def install(self, tools: Sequence[str], packages: Sequence[str]) -> None:
        """Add tools and packages to the running environment."""


class SecretCopy(Protocol):
    """Keeps the session's passed variables in the environment, where they outlast our reboot."""

    def renew(self, merge: Callable[[str], str]) -> None:
        """Call `merge` with the copy, and keep what it returns."""


class Provider(ABC):
    """Makes and removes one session's environment, under the session's lock but for `inspect`.

    Any method may be killed half-way and called again. One that cannot reach the engine or the
    machine raises Unreachable within ten seconds.
    """

    mounting: Mounting | None = None
    storage: Storage | None = None
    snapshots: Snapshots | None = None
    updating: Updating | None = None
    replacing: Replacing | None = None
    home: Home | None = None
    control: Control | None = None
    logs: Logs | None = None
    root: Root | None = None
    secrets: SecretCopy | None = None
    # By default, these two do nothing.
    forwarding = Forwarding()
    setup = Setup()

    def __init__(self, session: Session, spec: Spec) -> None:
        self.session, self.spec = session, spec
        self._of_thread = threading.local()
        # What `create` leaves at work while the files are copied in. Leaving it waits for that.
        self.unfinished = ExitStack()

    @property
    def machine(self) -> Machine:
        return REMOTE

    @property
    def transport(self) -> Transport:
        """The way to run our own scripts in the environment, as the session's user."""
        raise NotImplementedError

    @contextmanager
    def shell(self) -> "Iterator[Shell]":
        """Open a shell over `transport`. Nested blocks of one thread share it."""
        from spwn_env.transports.shell import Shell

        if (outer := getattr(self._of_thread, "shell", None)) and outer.alive:
            yield outer
            return
        with Shell(self.transport) as self._of_thread.shell:
            yield self._of_thread.shell

    @abstractmethod
    def resolve(self) -> Resolution:
        """Pin where the environment is to live, and get its image. Destroy nothing: the last
        environment may still be running. A revival does not call this."""

    @abstractmethod
    def check(self) -> System | None:
        """Raise what `prepare` or `create` would refuse, without saving the record. Return what
        `system` will be, unless only a new environment can tell."""

    def prepare(self) -> None:  # noqa: B027
        """Do what it takes to know `system`."""

    @abstractmethod
    def system(self) -> System:
        """Describe the image or the machine, as a command finds it."""

    def create(self, plan: Plan) -> None:  # noqa: B027
        """Make and start the environment."""

    @abstractmethod
    def inspect(self) -> Observation:
        """Report the status. Whatever `start` would repair, a lost service too, is `stopped`."""

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:  # noqa: B027
        """Bring back a `stopped` environment, or raise Lost."""

    @abstractmethod
    def destroy(self, keep: Keep) -> None:
        """Remove whatever exists."""

    @classmethod
    @abstractmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        """Tell `doctor` whether such a session could be made. Change nothing."""
