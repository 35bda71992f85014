"""Puts together one session's provider, features, workspace and entry.

Each part is imported only when the Spec uses it, because imports are much of the time of `up`.
"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spwn_env import planning
from spwn_env.entry import supervisor_client
from spwn_env.entry.launcher import Entry
from spwn_env.errors import Lost, UsageError
from spwn_env.features.base import Feature
from spwn_env.features.secrets import Secrets, share
from spwn_env.model import copies
from spwn_env.model.plan import Facts, Plan
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import time_zone
from spwn_env.providers import registry, support
from spwn_env.providers.base import Keep, Observation, Resolution
from spwn_env.util import output
from spwn_env.workspaces.base import Workspace
from spwn_env.workspaces.git.check import GitCheck

if TYPE_CHECKING:
    from spwn_env.features.setup_cache import SetupCache


class Environment:
    workspace: Workspace
    entry: Entry
    setup_cache: "SetupCache | None" = None

    def __init__(self, session: Session, spec: Spec | None = None) -> None:
        self.session, self.spec = session, spec or session.spec
        self.support = support.of(self.spec)
        self.provider = provider = registry.provider_of(session, self.spec)
        self.features = list(self._features())
        if self.support.workspace == "sync":
            from spwn_env.entry.supervised import SupervisedEntry
            from spwn_env.workspaces.sync.workspace import SyncWorkspace

            self.workspace = SyncWorkspace(provider)
            self.entry = SupervisedEntry(provider, self.features)
        else:
            from spwn_env.entry.direct import DirectEntry
            from spwn_env.workspaces.bind import BindWorkspace

            self.workspace = BindWorkspace(provider)
            self.entry = DirectEntry(provider, self.features)
        self.features += GitCheck(self.workspace), self.workspace

    def _features(self) -> Iterator[Feature]:
        spec, provider, record = self.spec, self.provider, self.session.record
        is_synced = self.support.workspace == "sync"
        yield Secrets(provider)
        if support.uses(spec, "ports") or record.ports:
            from spwn_env.features.ports import Ports

            yield Ports(provider)
        if self.support.has_own_home:
            from spwn_env.features.access.feature import Access
            from spwn_env.features.agents.feature import Agents
            from spwn_env.features.files import Files
            from spwn_env.features.tools import Registries

            yield from (Registries(provider), Agents(provider), Access(provider), Files(provider))
        if provider.root:
            from spwn_env.features.tools import Tools

            yield Tools(provider)
        if support.uses(spec, "setup.inputs"):
            from spwn_env.features.setup_cache import BoundSetupCache, SyncedSetupCache

            self.setup_cache = (SyncedSetupCache if is_synced else BoundSetupCache)(provider)
            yield self.setup_cache
        if record.state.sync.left_bind:
            from spwn_env.workspaces.leaving_bind import LeavingBind

            yield LeavingBind(provider)
        if sys.platform == "darwin" and self.support.has_container and not is_synced:
            from spwn_env.features.host_builds import HostBuilds

            yield HostBuilds(provider)

    def resolve(self) -> Resolution:
        support.require(self.spec)
        return self._with_features(self.provider.resolve())

    def look(self) -> Resolution:
        """Do as `resolve`, but fetch and build nothing."""
        updating = self.provider.updating
        return self._with_features(updating.look() if updating else Resolution())

    def _with_features(self, resolution: Resolution) -> Resolution:
        fingerprints, metadata = resolution
        for feature in self.features:
            fingerprints = {**fingerprints, **feature.fingerprints()}
        return Resolution(fingerprints, metadata)

    def check(self, *, with_provider: bool = True, is_new: bool = True) -> None:
        """Raise what a new environment would refuse, or else the present one."""
        spec = self.spec
        planning.check(spec, self.provider.machine)
        is_a_service = support.uses(spec, "services") and spec.services and spec.services.main
        for mount in spec.mounts if is_a_service else ():
            source = Path(mount.source)
            if mount.kind == "bind" and source.is_relative_to(self.session.repo.worktree):
                with suppress(FileExistsError):
                    source.mkdir(parents=True)  # as Compose would
        describe = self.provider.check if is_new else self.provider.system
        system = describe() if with_provider else None
        for feature in self.features:
            feature.check(system)

    def plan(self, *, for_setup: bool = False) -> Plan:
        """Describe the environment. This only reads."""
        session, state = self.session, self.session.state
        facts = Facts(
            repo=session.repo,
            system=self.provider.system(),
            paths=session.paths,
            image=state.engine.image.tag if state.engine.image else "",
            for_setup=for_setup,
            ports=session.record.host_ports,
            time_zone=time_zone(),
            former_worktrees=state.snapshot.former_worktrees,
        )
        for feature in self.features:
            feature.gather(facts)
        return planning.build_plan(self.spec, facts)

    def prepared_plan(self, *, for_setup: bool = False) -> Plan:
        """Return the Plan for the provider, with all that it needs in place on the host."""
        for feature in () if for_setup else self.features:
            feature.before_plan()
        plan = self.plan(for_setup=for_setup)
        for feature in self.features:
            feature.after_plan(plan)
        self.session.state.env = plan.env | plan.command_env
        return plan

    def inspect(self) -> Observation:
        return self.workspace.inspect(self.provider.inspect())

    def refresh(self) -> Observation:
        """Repair a running environment, or say that it needs a restart."""
        mounting = self.provider.mounting
        for feature in self.features:
            if (why := feature.refresh()) and not (mounting and mounting.restarts_unnoticed):
                return Observation("stopped", why, needs_restart=True)
            if why:
                self.provider.start(self.prepared_plan, restart=True)
                self.session.save()
        self._note_variables()
        self.entry.resume()
        return Observation("running")

    def start(self, *, restart: bool = False) -> None:
        with self.entry.paused():
            if self.provider.control:  # services that start again need the values
                share(self.provider)
            self.provider.start(self.prepared_plan, restart=restart)
            if (seen := self.inspect()).status == "missing":
                raise Lost(f"it {seen.why}", "Try again.")
            self.install()
            self.session.save()
        if self.refresh().needs_restart and not restart:  # a paused one has kept its dead mounts
            self.start(restart=True)

    def update(self) -> None:
        """Give a running environment the keys that the record lists as unapplied."""
        session, spec, keys = self.session, self.spec, self.session.record.unapplied
        for warning in support.warnings(spec, keys):
            output.warn(warning)
        if "copy" in keys:
            copies.copy_from_main(session.repo, spec.copy)
        if "shell" in keys:
            session.record.shell = spec.shell or self.provider.system().shell
        # A supervisor chooses at its start whether it forwards ports, or a sandbox has a channel.
        forwards = (spec.ssh or self.support.is_remote) and {"ports", "services"}.intersection(keys)
        with self.entry.paused() if forwards or spec.provider == "local" else nullcontext():
            for feature in self.features:
                feature.reconfigure(keys)
            plan = self.prepared_plan()
            if self.provider.updating:
                self.provider.updating.update(plan, keys)
            self.install()
            session.record.unapplied = []
            session.save()
        supervisor_client.reload(session)

    def save_home(self) -> None:
        """End the commands of an environment that is being replaced, and keep its home folder."""
        if self.provider.home:
            self.session.tell_panes("its session got a new environment, for a changed config")
            self.provider.home.save()

    def stop(self, *, if_idle: bool = False) -> None:
        if not self.provider.control:
            raise UsageError(
                f"The {self.spec.provider} provider cannot stop a session and keep its files.",
                "Close its panes to end its commands, or remove it with `spwn-env down`.",
            )
        self.workspace.sync()
        # A launcher opens its pipe and then looks for this file, so one of us sees the other.
        self.session.stopped.touch()
        if if_idle and self.session.open_panes():
            self.session.stopped.unlink()
            return
        self.session.tell_panes("its session was stopped")
        with self.entry.paused(for_good=True):
            self.provider.control.stop()

    def after_steps(self) -> None:
        self.provider.setup.finish()
        self.install()

    def install(self) -> None:
        """Write the scripts that start a command inside."""
        self._note_variables()
        self.entry.install()
        if self.provider.mounting:
            self.provider.mounting.refresh()

    def after_setup(self) -> None:
        self.session.note_use()
        self.session.stopped.unlink(missing_ok=True)
        for feature in self.features:
            feature.after_setup()

    def destroy(self, keep: Keep) -> None:
        self.session.tell_panes("spwn-env removed its environment, or replaced it with a new one")
        with self.entry.paused(for_good=True):
            self.workspace.save_work(keep)
            self.provider.destroy(keep)
            for feature in reversed(self.features):
                feature.remove(keep)

    def _note_variables(self) -> None:
        """Adopt today's Plan for a record that has none."""
        if self.session.state.env is None:
            self.prepared_plan()
