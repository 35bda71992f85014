"""Describing what a session gets of its agents: programs, private folders and a briefing."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import join, quote

from spwn_env.errors import SpwnEnvError
from spwn_env.features import secrets
from spwn_env.features.agents import (
    AGENTS,
    CLAUDE,
    agents_in_use,
    briefing,
    claude,
    login,
    transcripts,
)
from spwn_env.features.agents.description import OUR_SUBFOLDER, AgentFiles, Note
from spwn_env.features.base import Feature
from spwn_env.features.files import Files, can_mount, home_folder, program
from spwn_env.model.plan import Facts, File, Plan
from spwn_env.providers.base import Keep
from spwn_env.util import files, output

_SPARE_HOME = "/run/spwn-env/home"


class Agents(Feature):
    _collected: list[AgentFiles] | None = None  # by `gather`
    _briefing = ""  # as `gather` described it
    _is_new = False

    def prepare(self) -> None:
        """Put the agents' folders elsewhere if one of the config's mounts would hide them."""
        home = self.provider.system().home
        targets = {mount.in_home(home).target for mount in self.spec.mounts}
        is_taken = any(os.path.join(home, f".{agent.name}") in targets for agent in AGENTS)
        self.session.state.agents_home = _SPARE_HOME if is_taken else ""

    def before_plan(self) -> None:
        """Get the programs that the image lacks to run each agent."""
        from spwn_env.features.agents import programs

        state, system = self.session.state, self.provider.system()
        login.share(self.session)  # a login that was made inside counts as one
        state.agent_programs, state.missing_agents = {}, {}
        for agent in agents_in_use():
            try:
                found = programs.lacking(agent, system, partial(can_mount, self.provider))
            except SpwnEnvError as error:
                state.missing_agents[agent.name] = str(error)
            else:
                state.agent_programs[agent.name] = {n: (str(p), e) for n, (p, e) in found.items()}

    def gather(self, facts: Facts) -> None:
        if facts.for_setup:
            return
        session, wrappers = self.session, []
        self._collected, self._briefing = self._collect(), briefing.for_agent_inside(session)
        for given in self._collected:
            agent, folder = given.agent, given.folder
            facts.command_env |= given.env
            facts.files.append(File(folder, login.private_folder(session, agent), "shared"))
            facts.files += transcripts.entries(session, agent, folder)
            wrappers += self._add_programs(facts, given)
            facts.files += given.entries(self._briefing)
        facts.command_env["SPWN_ENV_PATH_FIRST"] = ":".join(wrappers)

    def after_plan(self, plan: Plan) -> None:
        if not (plan.for_setup or self._was_told(self._briefing)):
            self.session.briefing.unlink(missing_ok=True)  # a restart may not deliver this one

    def during_create(self) -> None:
        """Give the folders that have just been made their login and their markers."""
        login.share(self.session)
        transcripts.make_markers(self.session)

    def started(self, plan: Plan) -> None:
        self._is_new = True
        files.write_atomically(self.session.briefing, self._briefing)
        notes = [note for given in self._collected or () for note in given.notes]
        if plan.system.machine and "bash" not in plan.system.programs and claude.is_used():
            notes.append(Note("The image has no bash, which Claude's Bash tool needs.", "Add it."))
        _warn(*notes)

    def refresh(self) -> None:
        if (copies := login.share(self.session)) and self.provider.mounting:
            self.provider.mounting.refresh(*copies)
        transcripts.make_markers(self.session)

    def after_setup(self) -> None:
        # The next `up` tries again, and a failure of its own says more.
        with suppress(SpwnEnvError):
            self._report_missing_agents()
            if self._is_new:
                self._is_new = False
                _warn(*self.missing_programs())
            if not self._was_told(text := briefing.for_agent_inside(self.session)):
                self._update(text)

    def conditions(self) -> Iterator[str]:
        return (f"[ -e {quote(str(path))} ]" for path in transcripts.markers(self.session))

    def remove(self, keep: Keep) -> None:
        if keep != "all":
            transcripts.release(self.session)
            login.remove_private_folders(self.session)

    def missing_programs(self) -> Iterator[Note]:
        """Name the programs that hooks and servers run, and that are not inside after setup."""
        collected = self._collected or self._collect()
        needs = {name: (g.agent, why) for g in collected for name, why in g.needs.items()}
        if not needs or self.spec.provider == "local":  # a sandbox has the host's programs
            return
        for name in self._lacking(needs):
            agent, origin = needs[name]
            yield Note(
                f"{name} is not in the session, so {agent.title}'s {origin} cannot run there.",
                "Install it in the image. If that is a guard, it does not guard until then.",
            )

    def _report_missing_agents(self) -> None:
        """Warn of each agent that could not be had, unless it has been installed inside since."""
        state = self.session.state
        if missing := state.missing_agents:
            state.missing_agents = {name: missing[name] for name in self._lacking(missing)}
            self.session.save()
        for problem in state.missing_agents.values():
            output.warn(problem)

    def _lacking(self, names: Collection[str]) -> list[str]:
        envs = self.session.state.env or {}, self.provider.system().login_env
        path = quote(":".join(env["PATH"] for env in envs if "PATH" in env))
        test = f'for name in {join(names)}; do command -v "$name" >/dev/null || echo "$name"; done'
        with self.provider.shell() as shell:
            lacking = os.fsdecode(shell.run(f"PATH={path}:$PATH; {test}")).splitlines()
        return [name for name in names if name in lacking]

    def _was_told(self, text: str) -> bool:
        return login.read(self.session.briefing) == os.fsencode(text)

    def _update(self, text: str) -> None:
        """Replace the briefing and the settings of a running environment."""
        from spwn_env.features.agents import withheld

        collected = self._collect()
        Files(self.provider).update([file for given in collected for file in given.entries(text)])
        files.write_atomically(self.session.briefing, text)
        _warn(*(note for given in collected for note in withheld.notes(given, self.spec)))

    def _add_programs(self, facts: Facts, given: AgentFiles) -> list[str]:
        """Add what the image lacks to run an agent. Returns the folder of its wrapper, if any."""
        from spwn_env.features.agents import programs

        agent, inside = given.agent, {}
        found = self.session.state.agent_programs.get(agent.name, {})
        for name, (source, entry) in found.items():
            on_path = not entry and name == agent.name
            new = program(self.provider, name, Path(source), on_path=on_path)
            inside[name] = os.path.join(new[0].target, entry).rstrip("/")
            facts.files += new
        if not (agent.start or any(entry for _, entry in found.values())):
            return []
        entry, node = inside.get(agent.name, ""), inside.get("node", "")
        script = programs.wrapper(agent, entry, node, isolates=given.isolates)
        folder = f"{given.folder}/{OUR_SUBFOLDER}/bin"
        given.scripts[f"{folder}/{agent.name}"] = os.fsencode(script)
        return [folder]

    def _collect(self) -> list[AgentFiles]:
        from spwn_env.features.agents import collecting

        session, repo = self.session, self.session.repo
        routes = secrets.proxy_routes(session)
        collect = partial(
            collecting.collect,
            repo=repo,
            spec=self.spec,
            values=secrets.resolve(session),
            home=home_folder(self.provider),
            work=session.paths.work,
            has_main=repo.main != repo.worktree and session.state.bind.has_private_git,
            rewrite=routes.rewrite if routes else None,
            session=session,
        )
        collected = [collect(agent) for agent in agents_in_use()]
        for given in collected:
            problem = collecting.login_problem(given, self.spec)
            if problem and (collecting.is_used(given.agent) or "keychain" in problem.message):
                given.notes.append(problem)
                if problem.remedy == CLAUDE.how_to_log_in:
                    claude.show_how_to_log_in(given)
        return collected


def _warn(*notes: Note) -> None:
    for note in dict.fromkeys(notes):
        output.warn("\n".join(note))
