"""What a provider does. The lifecycle knows the order of things; a provider does each one."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from spwn_env.model.finding import Finding
from spwn_env.model.plan import Plan
from spwn_env.model.record import RemotePaths
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.model.system import REMOTE, Machine, System
from spwn_env.transports import Transport

if TYPE_CHECKING:
    from spwn_env.transports.shell import Shell

Status = Literal["running", "stopped", "missing", "unreachable"]
# What outlives an environment: its services' and private volumes, and with "all" a synced copy too.
Keep = Literal["nothing", "volumes", "all"]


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


class Written(NamedTuple):
    """What a setup has written in the worktree."""

    outputs: list[str]
    unlisted: list[str]


class SetupResult(NamedTuple):
    outputs: dict[str, Path]  # by name in the worktree: the folder or the file in the cache
    unlisted: tuple[str, ...]
    is_whole: bool = True  # False: the session has data of its own, which this setup has not seen


class Leftover(NamedTuple):
    what: str
    remove: Callable[[], object]  # returns False, or raises, if it turns out to be needed
    is_cache: bool = False


class Copier(ABC):
    """Gives a new environment what its parent's has. The caller holds the parent's lock."""

    @abstractmethod
    def begin(self, *, with_container: bool) -> None:
        """Before `create`: copy what it and its services need from their first moment."""

    @abstractmethod
    def carry_on(self) -> None:
        """Beside `create`, in another thread: end what `begin` has left under way."""

    @abstractmethod
    def finish(self) -> None:
        """It runs: fill what was made with it."""

    @abstractmethod
    def undo(self) -> None:
        """After a failure: put the worktree back as it was."""


class Provider(ABC):
    """Works on `session.record`, under the session's lock but for `inspect`.

    Any method may be killed half-way and called again. One that cannot reach the engine or the
    machine raises Unreachable within ten seconds.
    """

    can_stop = can_fork = False

    def __init__(self, session: Session, spec: Spec) -> None:
        self.session, self.spec = session, spec
        self._of_thread = threading.local()

    @property
    def machine(self) -> Machine:
        return REMOTE

    @property
    def transport(self) -> Transport:
        """How to run our own scripts there, as the session's user."""
        raise NotImplementedError

    @contextmanager
    def shell(self) -> "Iterator[Shell]":
        """One over `transport`. Inside another such block of this thread, it is the same one."""
        from spwn_env.transports.shell import Shell

        if (outer := getattr(self._of_thread, "shell", None)) and outer.alive:
            yield outer
            return
        with Shell(self.transport) as self._of_thread.shell:
            yield self._of_thread.shell

    @abstractmethod
    def resolve(self) -> Resolution:
        """Pin where the environment is to live, and get its image. It destroys nothing: the last
        environment may still be running. A revival does not call this."""

    def check(self) -> None:  # noqa: B027
        """Raise what `prepare` or `create` would refuse, without saving the record."""

    def prepare(self) -> None:  # noqa: B027
        """Do what it takes to know `system`."""

    @abstractmethod
    def system(self) -> System: ...

    def next_system(self) -> System | None:
        """For a check: what `system` will be after `prepare`. None if only that can tell."""
        return None

    def copier(self, parent: Session) -> Copier:
        raise NotImplementedError

    def create(self, plan: Plan) -> None:  # noqa: B027
        """Make and start the environment."""

    def created(self, plan: Plan) -> None:  # noqa: B027
        """The features have filled the new environment."""

    @abstractmethod
    def inspect(self) -> Observation:
        """Anything that `start` would repair, a lost service too, counts as `stopped`."""

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:  # noqa: B027
        """Bring back a `stopped` environment, or raise Lost."""

    def stop(self) -> None:
        """End all of its processes, and keep its files for `start`."""
        raise NotImplementedError

    @abstractmethod
    def destroy(self, keep: Keep) -> None:
        """Remove whatever exists."""

    def files_changed(self, *paths: str) -> None:  # noqa: B027
        """The host has replaced files that the environment mounts: these, or those directly in a
        mounted folder of ours. A VM would go on showing the old ones."""

    def after_steps(self) -> None:  # noqa: B027
        """Setup has run. It may have changed `system`, and left files of root's."""

    def ping(self) -> None:  # noqa: B027
        """Called while a step is silent. Raises Unreachable if that is the engine's doing."""

    def variables(self) -> dict[str, str]:
        """To set for each command, over those of a login shell."""
        return {}

    def plain_env(self) -> dict[str, str]:
        """The variables that a process there starts with."""
        return {}

    def memory_remedy(self) -> str:
        """For a command that was killed for lack of it. Empty where that cannot be told."""
        return "Raise limits.memory." if self.spec.limits.memory else ""

    def is_idle(self) -> bool:
        """Whether no process of the user's runs there."""
        return True

    def share_secrets(self) -> None:  # noqa: B027
        """Where a copy of the secrets can outlast the host's reboot, read it and renew it."""

    def reachable_ports(self, names: list[str]) -> list[str] | None:
        """Those that a port on the host can lead to. None if they are the host's own ports."""
        return names

    def forwarder(self) -> list[str]:
        """A command that forwards the record's ports, if they need one. It may run for good, or
        exit 0 if the connection does the rest."""
        return []

    def stop_forwarding(self) -> None:  # noqa: B027
        """Free the ports that a connection still forwards once `forwarder` has ended."""

    def volumes(self) -> list[str]:
        """The names of the session's data that no other provider can take over."""
        return []

    def logs(self) -> str:
        """What runs beside the environment has printed."""
        return ""

    def log_followers(self) -> dict[str, list[str]]:
        """For each thing that runs beside the environment, a command that prints its new output."""
        return {}

    @property
    def root_transport(self) -> Transport | None:
        """Runs commands there as root, where we may. Never for a pane."""
        return None

    def after_root(self) -> None:  # noqa: B027
        """Give the user what root has made in the worktree."""

    def usage(self) -> Usage | None:
        return None

    @classmethod
    @abstractmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        """For `doctor`: whether such a session could be made. It changes nothing."""

    @classmethod
    def advise(cls, spec: Spec) -> Iterator[Finding]:
        """For `init`: the warnings of `diagnose` that bear on what to put in the config."""
        return iter(())

    @classmethod
    def leftovers(cls, spec: Spec | None, down: Callable[[Session], bool]) -> Iterator[Leftover]:
        """For `gc`: what is ours and has no session. `spec` is this repo's, if it is approved."""
        return iter(())

    @classmethod  # noqa: B027
    def correct(cls, session: Session) -> None:
        """The record was recovered from a copy, which may claim what is no longer so."""

    @classmethod
    def recover(cls, session: Session) -> bool:
        """Set a lost record from a copy that the environment carries."""
        return False


class BindProvider(Provider):
    """One that can show the host's own worktree."""

    # Each command gets new mounts, so a restart ends no process.
    restarts_unnoticed = False

    @abstractmethod
    def direct_entry(self) -> tuple[str, dict[str, str]]:
        """Its part of a launcher, and that part's variables; see scripts/host/direct.sh."""

    def is_running(self) -> bool:
        """Whether `transport` works, whatever has become of its services."""
        return self.inspect().status == "running"

    def run_bare(self, mounts: list[Mount]) -> None:
        """In place of one that is not running, start one that has only these, for `transport`."""

    def use_snapshot(self, key: str) -> SetupResult | None:
        """Have `create` start from the cached setup of this key, if there is one."""
        return None

    def replay_git_changes(self) -> None:
        """After `create`: do to the session's git what that setup did to its own."""

    def make_snapshot(
        self, key: str, plan: Plan, set_up: Callable[[], Written], secrets: Sequence[str]
    ) -> str | None:
        """Call `set_up` in an environment of `plan`, and cache the result. If a file then holds
        one of `secrets`, nothing is cached, and its path is returned."""
        raise NotImplementedError

    def snapshot_markers(self) -> list[str]:
        """Files in the cache that are there for as long as what the environment needs of it."""
        return []


class SyncProvider(Provider):
    """One that can hold a copy of the worktree."""

    copy_outlives_rebuild = True
    # Whether `inspect` is cheap enough to come before every command.
    inspects_quickly = False

    @property
    def step_transport(self) -> Transport:
        return self.transport

    @property
    def cache_transport(self) -> Transport:
        """One that can write to `RemotePaths.cache`."""
        return self.transport

    @abstractmethod
    def remote_paths(self) -> RemotePaths:
        """Where things go. The user must be able to make them."""

    def reach_copy(self, status: Status) -> bool:
        """For a last sync with one that is not running. False if its copy is gone."""
        return False

    def is_copy_new(self) -> bool:
        """Before `create`: whether no earlier environment has left a copy."""
        raise NotImplementedError

    def take_snapshot(
        self, key: str, plan: Plan, set_up: Callable[[], None], secrets: Sequence[str]
    ) -> tuple[str | None, tuple[str, ...]]:
        """Call `set_up`, and cache the new environment as that leaves it. Returns the file that
        holds one of `secrets`, in which case nothing is cached, and what `outputs` leaves out."""
        raise NotImplementedError

    def snapshot_mounts(self) -> list[Mount]:
        """What `fill_from_snapshot` needs to have in the Plan."""
        return []

    def fill_from_snapshot(self, plan: Plan) -> None:
        """Put in the copy the outputs of the cached setup that it started from."""

    def has_ended(self) -> bool:
        """Whether it was being removed by others, and now has been."""
        return False

    def describe_copy(self, paths: RemotePaths) -> str:
        return f"{paths.work} on {self.transport.name}"

    def disconnect(self) -> None:
        self.transport.disconnect()
