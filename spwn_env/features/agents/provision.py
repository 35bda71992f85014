"""Giving a session its agents: their programs, and a private folder for each."""

import os
from collections.abc import Iterator
from shlex import quote

from spwn_env.environment import Feature
from spwn_env.features import secrets
from spwn_env.features.agents import CLAUDE, agents_in_use, claude, login, mounted, programs
from spwn_env.model.plan import Plan
from spwn_env.model.session import BIN_INSIDE
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Keep, SyncProvider
from spwn_env.util import output


class Agents(Feature):
    """With a bound worktree the folders are mounted too. With a synced one they are uploaded."""

    def contribute(self, plan: Plan) -> None:
        if plan.for_setup:
            return
        carried = programs.lacking(plan.system)
        if carried and plan.system.machine:
            plan.command_env["DISABLE_AUTOUPDATER"] = "1"
        for name, path in carried.items() if self.provider.machine.can_mount else ():
            plan.mount(Mount(str(path), f"{BIN_INSIDE}/{name}", read_only=True))
        if paths := self.session.state.paths:
            home = plan.command_env["GEMINI_CLI_HOME"] = f"{paths.root}/home"
        else:
            home = plan.system.home
            plan.mount(*mounted.provision(self.session, home, secrets.resolve(self.session)))
            plan.command_env["CLAUDE_SECURESTORAGE_CONFIG_DIR"] = f"{mounted.LOGIN_INSIDE}/claude"
        for agent in agents_in_use():
            if agent.folder_variable:
                plan.command_env[agent.folder_variable] = os.path.join(home, f".{agent.name}")

    def created(self, plan: Plan) -> None:
        values = secrets.resolve(self.session)
        if self.session.state.paths:
            from spwn_env.features.agents import uploaded

            assert isinstance(self.provider, SyncProvider)
            is_ours = self.environment.support.has_container
            uploaded.provision(self.provider, plan.system, values, links_home=is_ours)
        problem = claude.login_problem(values)
        if problem and ("keychain" in problem or claude.is_used()):
            output.warn(problem)
        for path in claude.hooks_left_behind():
            output.warn(
                f"Your Claude hook {path} is not in the session, so it will not run there.\n"
                f"Move it to {CLAUDE.host_folder / 'hooks'}, or add it to `mounts`."
            )
        if plan.system.machine and "bash" not in plan.system.programs and claude.is_used():
            output.warn("The image has no bash, which Claude's Bash tool needs. Install it there.")

    def refresh(self) -> None:
        if self._is_mounted:
            login.share_all()
            if not all(map(os.path.exists, mounted.markers(self.session))):
                home = self.provider.system().home
                mounted.provision(self.session, home, secrets.resolve(self.session))

    def conditions(self) -> Iterator[str]:
        return (f"[ -e {quote(str(path))} ]" for path in mounted.markers(self.session))

    def remove(self, keep: Keep) -> None:
        if self._is_mounted and keep != "all":
            mounted.remove(self.session)

    @property
    def _is_mounted(self) -> bool:
        return self.environment.support.workspace == "bind"
