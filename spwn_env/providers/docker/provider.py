"""A container on this machine, with the worktree bound at its own path."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from shlex import join
from typing import Any

import msgspec

from spwn_env import files, host_values, launcher, output, steps
from spwn_env.agents import claude, homes, login
from spwn_env.agents.binaries import Platform
from spwn_env.errors import SpwnEnvError
from spwn_env.providers import Observation, Plan, Provider, shared_files
from spwn_env.providers.docker import user_image
from spwn_env.providers.docker.box import Box, step_user, steps_can_be_root, steps_may_use_sudo
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.user_image import Image
from spwn_env.spec import Mount, Spec
from spwn_env.state import Session
from spwn_env.workspace import bind, tripwire


class DockerProvider(Provider):
    @cached_property
    def box(self) -> Box:
        return Box(Engine.of(self.session), self.session)

    def pin(self) -> None:
        if "endpoint" not in self.session.record.place:
            Engine.current().pin(self.session)

    def plan(self, spec: Spec) -> Plan:
        plan = self.box.plan(spec)
        if not spec.cache:
            return plan
        from spwn_env.providers.docker.cached_setup import inputs_digest

        inputs = inputs_digest(self.session.repo, spec.cache)
        return plan._replace(made_from={**plan.made_from, "setup inputs": inputs})

    def inspect(self) -> Observation:
        seen = self.box.inspect()
        if seen.status != "missing" and self._folders_were_replaced():
            return Observation("stopped", "had a folder that was deleted and made again")
        return seen

    def create(self) -> None:
        session, spec = self.session, self.session.spec
        tripwire.report_changes(session, tripwire.replaced(session))
        image = self.box.image()
        if steps.is_cached(spec):
            from spwn_env.providers.docker import cached_setup

            image = cached_setup.create(self, image)
        else:
            self.run(self.furnish(image))
        homes.warn_of_gaps(host_values.resolve(session))
        if "bash" not in image.facts.programs and claude.is_used():
            output.warn("The image has no bash, which Claude's Bash tool needs. Install it there.")

    def start(self) -> None:
        found = self._restore_values()
        restart = self._folders_were_replaced() or bool(
            tripwire.touched(self.session)
            and self.box.inspect().status == "running"
            and self._is_idle()
        )
        if restart or not (found and found["State"]["Running"]):
            tripwire.report_changes(self.session, tripwire.replaced(self.session))
            self._make_mounts(self.furnish(self._image))  # their sources may be gone
        self.box.start(restart=restart)

    def refresh(self) -> str | None:
        session = self.session
        self._restore_values()
        host_values.publish(session, self._values())
        login.share_all()
        exposed = tripwire.touched(session)
        if exposed:
            table = self.box.sh(self._image.facts.user, "cat /proc/self/mountinfo")
            exposed = tripwire.unmounted(exposed, os.fsdecode(table))
        tripwire.report_changes(session, exposed)
        if not exposed:
            tripwire.settle(session)
        elif self._is_idle():
            return f"lost its mount on {exposed[0]}, which the host replaced"
        elif session.record.place["guards"].get("exposed") != exposed:
            session.record.place["guards"]["exposed"] = exposed
            session.save()
            output.warn(
                f"The host replaced {', '.join(exposed)}, which ended our mount on it.\n"
                "Until that is back, the session sees the host's own and can change it. "
                "It comes back once nothing runs inside, or with `spwn-env up --rebuild`."
            )
        return None

    def ping(self) -> None:
        self.box.engine.ping()

    def after_steps(self) -> None:
        """Setup may have added to the login's PATH, and left files of root's."""
        image = self._image
        with suppress(SpwnEnvError):  # the step's own failure says more
            image.facts = user_image.probe(self.box.engine, self.box.name, image.facts)
            self._write_scripts(image)
        self.reclaim_after_steps()

    def reclaim_after_steps(self, *folders: str) -> None:
        from spwn_env.providers.docker.ownership import reclaim

        session, image = self.session, self._image
        if steps_can_be_root(session.spec, image.facts):
            reclaim(self.box.engine, session, image.tag, session.repo, *folders, only_roots=True)

    def destroy(self, *, keep_data: bool) -> None:
        from spwn_env.providers.docker.ownership import reclaim

        session = self.session
        self.box.remove(keep_data=keep_data)
        if keep_data:
            return
        tag = session.record.place.get("image", {}).get("tag") or session.record.made_from["image"]
        with suppress(OSError):
            files.remove_tree(session.folder / "outputs")
        ours = [str(session.run_dir), str(session.folder / "outputs")]
        reclaim(self.box.engine, session, tag, session.repo, *ours)
        shared_files.remove(session)

    def launcher(self) -> str:
        session, facts = self.session, self._image.facts
        may_sudo = steps_may_use_sudo(session.spec, facts)
        return shared_files.launcher_text(
            session,
            "docker.sh",
            engine=f"Docker at {self.box.engine.endpoint.host}",
            docker=join(self.box.engine.argv()),
            container=self.box.name,
            user=facts.user,
            step_user=step_user(session.spec, facts),
            setpriv=facts.programs["setpriv"] if may_sudo else "",
        )

    def furnish(self, image: Image, *, with_agents: bool = True) -> Container:
        """Make all that is to be mounted, and describe the container."""
        session, facts = self.session, image.facts
        new = self.box.describe(image)
        new.mounts, env = shared_files.furnish(session, facts.home, with_agents=with_agents)
        if with_agents:
            programs = homes.programs(Platform(facts.machine, facts.libc), facts.programs)
            new.mounts += programs
            env |= {"DISABLE_AUTOUPDATER": "1"} if programs else {}
        session.record.place["env"] = env
        session.record.place["folders"] = self._folder_ids()
        session.record.shell = session.spec.shell or facts.shell
        self._write_scripts(image)
        if with_agents:
            values = self._values()
            host_values.publish(session, values)
            new.secret_env[host_values.VARIABLE] = launcher.exports(values)
            new.secret_env[host_values.KEPT_VARIABLE] = host_values.packed(session)
        return new

    def run(self, new: Container, *extra: Mount, recoverable: bool = True) -> None:
        new.mounts = bind.merged(new.mounts, extra)
        self._make_mounts(new)
        self.box.run(new, recoverable=recoverable)
        folder = self.session.spec.workspace_folder
        if folder and not any(Path(mount.target).is_relative_to(folder) for mount in new.mounts):
            self.box.link(folder, shared_files.WORKTREE, self._image.facts.user)

    def _make_mounts(self, new: Container) -> None:
        bind.make_mount_points(new.mounts)
        tripwire.settle(self.session)

    def _write_scripts(self, image: Image) -> None:
        session = self.session
        session.record.place["image"] = msgspec.to_builtins(image)
        env = {**session.record.place["env"], **self.box.environment(image)}
        shared_files.write_scripts(session, env, inside=True)

    def _is_idle(self) -> bool:
        return not self.session.open_panes() and self.box.is_idle()

    def _restore_values(self) -> Any:
        """After a reboot only the container has the host's values. Returns the container."""
        found = self.box.find()
        for entry in found["Config"]["Env"] if found else ():
            name, _, value = entry.partition("=")
            if name == host_values.KEPT_VARIABLE:
                host_values.restore(self.session, value)
        return found

    def _values(self) -> dict[str, str]:
        return host_values.resolve(self.session, self.session.record.place.get("container_env"))

    @property
    def _image(self) -> Image:
        return msgspec.convert(self.session.record.place["image"], Image)

    def _folder_ids(self) -> list[int]:
        session, ids = self.session, []
        for folder in (Path(session.repo.worktree), session.run_dir, session.scripts_dir):
            with suppress(OSError):
                ids.append(os.stat(folder).st_ino)
        return ids

    def _folders_were_replaced(self) -> bool:
        return bool(self.session.record.place.get("folders") != self._folder_ids())


def provider(session: Session) -> Provider:
    return DockerProvider(session)
