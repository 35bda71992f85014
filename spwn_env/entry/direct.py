"""Entering where the environment shares our files: the launcher starts a command by itself."""

from spwn_env.config import secret_store
from spwn_env.entry import launcher, supervisor_client
from spwn_env.entry.launcher import Entry
from spwn_env.features.access import feature
from spwn_env.features.agents import login
from spwn_env.model.session import BIN_INSIDE
from spwn_env.providers import support


class DirectEntry(Entry):
    def install(self) -> None:
        suffix = BIN_INSIDE if self.support.isolates else ""
        self.session.install_scripts(launcher.inside_scripts(self, suffix))

    def launcher(self) -> str:
        isolates = self.support.isolates
        assert self.provider.mounting
        part, variables = self.provider.mounting.direct_entry()
        conditions = (test for each in self.features for test in each.conditions())
        return launcher.script(
            self.session,
            part,
            "host/direct.sh",
            detach=launcher.detach_command(),
            values=str(secret_store.script_path(self.session)),
            needs_no_repair=" &&\n".join(conditions) or ":",
            in_step=str(self.session.in_step) if self.session.state.bind.has_private_git else "",
            is_supervised="yes" if self._is_supervised else "",
            login_is_shared=login.shell_test(self.session) if isolates else ":",
            has_agent_folders="yes" if isolates else "",
            keeps_credentials="" if isolates else "yes",
            **variables,
        )

    def resume(self) -> None:
        """Start a supervisor for grants, which setup needs, or to time an idle session.
        Otherwise a pane starts one."""
        if supervisor_client.is_outdated(self.session):
            supervisor_client.stop(self.session)
        if support.uses(self.spec, "access") or self.session.idle_timeout:
            supervisor_client.start(self.session)

    @property
    def _is_supervised(self) -> bool:
        return self.session.state.bind.has_private_git or feature.has_channel(self.session)
