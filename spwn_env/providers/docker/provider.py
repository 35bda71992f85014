"""A container on this machine, with the worktree bound at its own path."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from shlex import join

import msgspec

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.features import secrets, steps
from spwn_env.features.agents import claude, login, mounted
from spwn_env.features.agents.programs import Platform
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount, Spec
from spwn_env.providers import Keep, Observation, Plan, Provider, shared_files
from spwn_env.providers.docker import sources, user_image
from spwn_env.providers.docker.box import Box, step_user, steps_can_be_root, steps_may_use_sudo
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.user_image import Image
from spwn_env.util import files, output
from spwn_env.workspaces import bind, guards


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
        return plan._replace(fingerprints={**plan.fingerprints, "setup inputs": inputs})

    def check(self) -> None:
        self.box.check()

    def volumes(self) -> list[str]:
        return self.box.volumes()

    def logs(self) -> str:
        return self.box.logs()

    def inspect(self) -> Observation:
        seen = self.box.inspect()
        has_worktree = os.path.isdir(self.session.repo.worktree)
        if seen.status != "missing" and has_worktree and self._folders_were_replaced():
            return Observation("stopped", "had a folder that was deleted and made again")
        return seen

    def create(self) -> None:
        session, spec = self.session, self.session.spec
        guards.report_changes(session, guards.replaced(session))
        image = self.box.image()
        if steps.is_cached(spec):
            from spwn_env.providers.docker import cached_setup

            image = cached_setup.create(self, image)
        else:
            self.run(self.provision(image))
        mounted.warn_of_gaps(secrets.resolve(session))
        if "bash" not in image.facts.programs and claude.is_used():
            output.warn("The image has no bash, which Claude's Bash tool needs. Install it there.")

    def start(self) -> None:
        session, found = self.session, self.box.restore_values()
        is_running = bool(found and found["State"]["Running"])
        restart = self._folders_were_replaced() or bool(
            (guards.touched(session) or self._dead_folders())
            and self.box.inspect().status == "running"
            and self._is_idle()
        )
        mounts = []
        if restart or not is_running:
            guards.report_changes(session, guards.replaced(session))
            if self._lost_snapshot():
                from spwn_env.providers.docker import cached_setup

                cached_setup.do_without_snapshot(session)
            mounts = self.provision(self._image).mounts  # which makes our own sources again
            self._make_mounts([m for m in mounts if m.kind != "bind" or os.path.exists(m.source)])
        self.box.start(mounts, restart=restart)

    def refresh(self) -> str | None:
        session = self.session
        self.box.restore_values()
        secrets.publish(session, self._values())
        login.share_all()
        if not all(map(os.path.exists, mounted.markers(session))):
            mounted.provision(session, self._image.facts.home, secrets.resolve(session))
        if dead := self._dead_folders():
            if self._is_idle():
                return f"lost {dead[0]}, which was deleted on the host"
            output.warn(
                f"{dead[0]} was deleted on the host, so the session has an empty, dead folder.\n"
                "It comes back at the first command after all else inside has ended."
            )
        guards.forget_gone(session)
        exposed = guards.touched(session)
        if exposed:
            table = self.box.sh(self._image.facts.user, "cat /proc/self/mountinfo")
            exposed = guards.unmounted(exposed, os.fsdecode(table))
        guards.report_changes(session, exposed)
        if not exposed:
            guards.settle(session)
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

    def destroy(self, keep: Keep) -> None:
        from spwn_env.providers.docker.ownership import reclaim

        session = self.session
        self.box.remove(keep_data=keep != "nothing")
        if keep == "all":
            return
        tag = (
            session.record.place.get("image", {}).get("tag") or session.record.fingerprints["image"]
        )
        with suppress(OSError):
            files.remove_tree(session.folder / "outputs")
        ours = [str(session.run_dir), str(session.folder / "outputs")]
        reclaim(self.box.engine, session, tag, session.repo, *ours)
        shared_files.remove(session)

    def launcher(self) -> str:
        session, facts = self.session, self._image.facts
        may_sudo = steps_may_use_sudo(session.spec, facts)
        watched = [*map(str, mounted.markers(session)), *self._snapshot_folders()]
        test = "false" if self._dead_folders() else sources.shell_test(watched)
        session.record.place.setdefault("guards", {})["sources"] = test
        return shared_files.launcher_text(
            session,
            "host/docker.sh",
            engine=f"Docker at {self.box.engine.endpoint.host}",
            docker=join(self.box.engine.argv()),
            container=self.box.name,
            user=facts.user,
            step_user=step_user(session.spec, facts),
            setpriv=facts.programs["setpriv"] if may_sudo else "",
        )

    def provision(self, image: Image, *, with_agents: bool = True) -> Container:
        """Make all that is to be mounted, and describe the container."""
        session, facts = self.session, image.facts
        new = self.box.describe(image)
        new.mounts, env = shared_files.provision(session, facts.home, with_agents=with_agents)
        if with_agents:
            programs = mounted.program_mounts(Platform(facts.machine, facts.libc), facts.programs)
            new.mounts += programs
            env |= {"DISABLE_AUTOUPDATER": "1"} if programs else {}
        session.record.place["env"] = env
        session.record.place["folders"] = self._folder_ids()
        session.record.shell = session.spec.shell or facts.shell
        self._write_scripts(image)
        if with_agents:
            values = self._values()
            secrets.publish(session, values)
            new.secret_env[secrets.VARIABLE] = scripts.exports(values)
            new.secret_env[secrets.KEPT_VARIABLE] = secrets.packed(session)
        return new

    def run(self, new: Container, *extra: Mount, recoverable: bool = True) -> None:
        new.mounts = bind.merged(new.mounts, extra)
        self._make_mounts(new.mounts)
        self.box.run(new, recoverable=recoverable)
        folder = self.session.spec.workspace_folder
        if folder and not any(Path(mount.target).is_relative_to(folder) for mount in new.mounts):
            self.box.link(folder, shared_files.WORKTREE, self._image.facts.user)

    def _make_mounts(self, mounts: list[Mount]) -> None:
        bind.make_mount_points(mounts)
        guards.settle(self.session)

    def _write_scripts(self, image: Image) -> None:
        session = self.session
        session.record.place["image"] = msgspec.to_builtins(image)
        env = {**session.record.place["env"], **self.box.environment(image)}
        shared_files.write_scripts(session, env, inside=True)

    def _is_idle(self) -> bool:
        return not self.session.open_panes() and self.box.is_idle()

    def _dead_folders(self) -> list[str]:
        """What a restart would bring back. Guards have a test of their own."""
        repo, replaced = self.session.repo, sources.replaced(self.session)
        guarded = (f"{repo.worktree}/", f"{repo.common_dir}/")
        dead = [path for path in replaced if os.path.isdir(path) and not path.startswith(guarded)]
        return dead + self._lost_snapshot()

    def _snapshot_folders(self) -> list[str]:
        if not self.session.spec.cache:
            return []
        from spwn_env.providers.docker import cached_setup

        return cached_setup.folders_in_use(self.session)

    def _lost_snapshot(self) -> list[str]:
        return [folder for folder in self._snapshot_folders() if not os.path.isdir(folder)]

    def _values(self) -> dict[str, str]:
        return secrets.resolve(self.session, self.session.record.place.get("container_env"))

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
