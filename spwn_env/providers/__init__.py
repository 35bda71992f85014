"""Where an environment runs. The lifecycle knows the order of things; a provider does each one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Literal, NamedTuple

from spwn_env.model.session import Session, Status
from spwn_env.model.spec import Spec

# Each module has `provider(session) -> Provider`.
MODULES = {
    "docker": "docker.provider",
    "docker-sync": "docker_sync",
    "local": "process.local",
    "ssh": "process.ssh",
    "kubernetes": "kubernetes",
}


# What outlives an environment: its services' and private volumes, and with "all" a synced copy too.
Keep = Literal["nothing", "volumes", "all"]


class Observation(NamedTuple):
    status: Status
    why: str = ""  # completes "the environment …", such as "was killed for lack of memory"


class Plan(NamedTuple):
    spec: Spec  # its `asks` are approved before anything is created
    fingerprints: Mapping[
        str, str
    ]  # such as {"image": id}; a changed value makes a new environment
    image_metadata: str = ""  # the image's devcontainer.metadata label, to merge into the Spec


class Provider(ABC):
    """Works on `session.record`, under the session's lock but for `inspect`.

    Any method may be killed half-way and called again. One that cannot reach the engine or the
    machine raises Unreachable within ten seconds.
    """

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def pin(self) -> None:
        """Write where the environment is to live into `record.place`, unless it is there."""

    @abstractmethod
    def plan(self, spec: Spec) -> Plan:
        """Refuse, or warn of, what cannot be honoured here, and get the image. A revival does
        not call this. The environment of the last plan may still be running."""

    @abstractmethod
    def inspect(self) -> Observation:
        """Anything that `start` would repair, a lost service too, counts as `stopped`."""

    @abstractmethod
    def create(self) -> None:
        """Make and start the environment of `record.spec`; set `record.shell` and `.ports`."""

    @abstractmethod
    def start(self) -> None:
        """Bring back a `stopped` environment, or raise Lost."""

    @abstractmethod
    def destroy(self, keep: Keep) -> None:
        """Remove whatever exists."""

    @abstractmethod
    def launcher(self) -> str:
        """The text of the script that enters the environment; see launcher.py."""

    def check(self) -> None:  # noqa: B027
        """Raise what `create` would refuse. Called before the last environment is destroyed, on
        a record that must not be saved."""

    def volumes(self) -> list[str]:
        """The names of the session's data that no other provider can take over."""
        return []

    def logs(self) -> str:
        """What runs beside the environment has printed."""
        return ""

    def refresh(self) -> str | None:
        """Repair what can go wrong while the environment runs. Called on a healthy one: be quick.
        Returns a `why` when that takes a `start`."""
        return None

    def ping(self) -> None:  # noqa: B027
        """Called while a step is silent. Raises Unreachable if that is the engine's doing."""

    def after_steps(self) -> None:  # noqa: B027
        """Called when setup steps have run, whether or not they passed."""


def kind_of(spec: Spec) -> str:
    synced = spec.workspace == "sync" or spec.ssh is not None
    return "docker-sync" if spec.provider == "docker" and synced else spec.provider


def provider_for(session: Session, spec: Spec | None = None) -> Provider:
    module = import_module(f"{__name__}.{MODULES[kind_of(spec or session.spec)]}")
    provider: Provider = module.provider(session)
    return provider
