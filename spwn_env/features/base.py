"""The interface of a feature: one part of an environment, such as its ports or its agents."""

from collections.abc import Collection, Iterator

from spwn_env.model.plan import Facts, Plan
from spwn_env.model.system import System
from spwn_env.providers import support
from spwn_env.providers.base import Keep, Provider
from spwn_env.util import output


class Part:
    """Works on one session, through its provider."""

    def __init__(self, provider: Provider) -> None:
        self.provider, self.session, self.spec = provider, provider.session, provider.spec
        self.support = support.of(self.spec)

    def during_create(self) -> None:
        """Work in a thread while the provider makes a new environment. Do not save the record."""


class Feature(Part):
    """Its methods are called in this order, on the features in the order of `Environment`."""

    def fingerprints(self) -> dict[str, str]:
        """Name what the feature is made from. A changed value makes a new environment."""
        return {}

    def check(self, system: System | None) -> None:
        """Raise what could not be honoured, before the last environment is destroyed."""

    def prepare(self) -> None:
        """Make the choices for a new environment, and note them in the record."""

    def before_plan(self) -> None:
        """Fetch or renew what `gather` will read. Also called for a restart and a live change, but
        not for a cached setup's environment."""

    def gather(self, facts: Facts) -> None:
        """Add what the Plan needs from the host. Only read: write no file and no state."""

    def after_plan(self, plan: Plan) -> None:
        """Make the folders and files that the Plan mounts, before the provider is given it."""

    def inside_files(self) -> dict[str, str]:
        """Return texts by name, for the folder from which commands start. One in a subfolder is
        a program, and "env.sh" is shell text to run before each command."""
        return {}

    def started(self, plan: Plan) -> None:
        """Called once a new environment runs, and commands can enter it."""

    def after_copy(self, plan: Plan) -> None:
        """Called after the files are copied in, before the container's entrypoint starts."""

    def refresh(self) -> str | None:
        """Quickly repair what can go wrong while the environment runs. If that takes a restart,
        return why, to complete "the environment …"."""
        return None

    def reconfigure(self, keys: Collection[str]) -> None:
        """Take these changed keys of the config while the environment runs."""

    def after_setup(self) -> None:
        """Called at the end of every `up`, when `state.failures` is up to date: be quick."""

    def conditions(self) -> Iterator[str]:
        """Yield shell tests for a launcher, which hold while `refresh` has nothing to do."""
        return iter(())

    def remove(self, keep: Keep) -> None:
        """Clean up after the environment is gone."""

    def restart_for(self, folder: str) -> str | None:
        """Answer `refresh` for a deleted mount source: restart if idle, and otherwise warn."""
        control = self.provider.control
        if not self.session.open_panes() and (not control or control.is_idle()):
            return f"lost {folder}, which was deleted on the host"
        output.warn(
            f"{folder} was deleted on the host, so the session has an empty, dead folder.\n"
            "It comes back at the first command after all else inside has ended."
        )
        return None
