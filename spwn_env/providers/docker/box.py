"""A session's container, from image to removal, whatever is mounted in it."""

import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import msgspec

from spwn_env import scripts
from spwn_env.errors import Lost, SpwnEnvError, UsageError
from spwn_env.features import secrets, steps
from spwn_env.model.session import Session
from spwn_env.model.spec import DEFAULT_PIDS, Mount, Spec
from spwn_env.providers import Observation, Plan
from spwn_env.providers.docker import container, sources, user_image
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.providers.docker.user_image import Facts, Image
from spwn_env.workspaces import bind

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class Box:
    def __init__(self, engine: Engine, session: Session) -> None:
        self.engine = engine
        self.session = session
        self.name = session.name

    def plan(self, spec: Spec) -> Plan:
        if spec.sandbox:
            raise UsageError(
                "`local.sandbox` is set, but the provider is docker.",
                'Set provider = "local", or take it out.',
            )
        if spec.allow is not None and self.engine.is_podman():
            raise UsageError(
                "`network.allow` rests on a network option of Docker's, which Podman ignores.",
                "Use Docker, or take it out.",
            )
        base = self._fetch_base(spec)
        metadata = (base["Config"].get("Labels") or {}).get("devcontainer.metadata", "")
        fingerprints = {"image": base["Id"]}
        if spec.services:
            from spwn_env.providers.docker import sidecars

            fingerprints |= sidecars.plan(self.engine, self.session, spec)
        return Plan(spec, fingerprints, metadata)

    def check(self) -> Image:
        image = self.image()
        for mount in self.session.spec.mounts:
            bind.require_source(mount)
        if sidecars := self._sidecars():
            sidecars.check(self.session)
        return image

    def volumes(self) -> list[str]:
        found = self.engine.labelled("volumes", f"{container.NAME_LABEL}={self.name}")
        return [each["Name"] for each in found if each["Name"].startswith(f"{self.name}_")]

    def logs(self) -> str:
        sidecars = self._sidecars()
        return sidecars.logs(self.engine, self.session) if sidecars else ""

    def restore_values(self) -> Any:
        """After a reboot only the container has the host's values. Returns the container."""
        found = self.find()
        for entry in found["Config"]["Env"] if found else ():
            name, _, value = entry.partition("=")
            if name == secrets.KEPT_VARIABLE:
                secrets.restore(self.session, value)
        return found

    def image(self) -> Image:
        """The planned image, with the host's uid as a user."""
        spec, fingerprints = self.session.spec, self.session.record.fingerprints
        if found := user_image.find(
            self.engine, user_image.tag_for(fingerprints["image"], spec.user)
        ):
            return found
        base = self.engine.inspect("images", fingerprints["image"]) or self._fetch_base(spec)
        fingerprints["image"] = base["Id"]
        return user_image.derive(self.engine, self.session, base, spec.user)

    def describe(self, image: Image) -> Container:
        """The container that the config asks for, as yet with no mounts."""
        spec, facts, limits = self.session.spec, image.facts, self.session.spec.limits
        new = Container(image.tag, env={"HOME": facts.home}, args=list(spec.run_args))
        new.args.append(f"--pids-limit={limits.pids or DEFAULT_PIDS}")
        if limits.memory:
            new.args += [f"--memory={limits.memory}", f"--memory-swap={limits.memory}"]
        if limits.cpus:
            new.args.append(f"--cpus={limits.cpus}")
        if not (steps_may_use_sudo(spec, facts) or _keeps_privileges(spec)):
            new.args.append("--security-opt=no-new-privileges")
        if facts.selinux:  # the other way would relabel the user's files
            new.args.append("--security-opt=label=disable")
        # Docker 20.10 gives a later root no capabilities unless the main process is root too.
        new.args.append(f"--user={step_user(spec, facts)}")
        new.entrypoints = list(spec.entrypoints)
        if not spec.override_command:
            self._add_own_command(new)
        new.args += [] if new.command else ["--no-healthcheck"]
        if new.entrypoints or new.command:
            new.env |= spec.env
        return new

    def run(self, new: Container, *, recoverable: bool = True) -> None:
        if sidecars := self._sidecars():
            sidecars.attach(self.engine, self.session, new)
        if recoverable:
            record = msgspec.structs.replace(self.session.record, stage="created", was_ready=True)
            if len(label := container.as_label(record)) < 60_000:  # Docker's longest line
                new.record = label
        new.run(self.engine, self.session, self.name)
        sources.note(self.session, new.mounts)
        if sidecars:
            sidecars.started(self.engine, self.session)

    def find(self) -> Any:
        return container.find(self.engine, self.session, self.name)

    def inspect(self) -> Observation:
        found = self.find()
        state = found["State"] if found else {"Status": "dead"}
        if state["Status"] in ("dead", "removing"):
            return Observation("missing", "was removed")
        if state["Status"] == "paused":
            return Observation("stopped", "was paused")
        if state["Status"] != "running":
            starved = "was killed for lack of memory (raise limits.memory)"
            return Observation("stopped", starved if state.get("OOMKilled") else "was stopped")
        sidecars = self._sidecars()
        if problem := sidecars and sidecars.problem(self.engine, self.session, found):
            # A service that would not start waits for the next `up`, and commands do not.
            has_failed = "service" in problem and "services" in steps.failures(self.session)
            return Observation("running" if has_failed else "stopped", problem)
        return Observation("running")

    def start(self, mounts: Iterable[Mount] = (), *, restart: bool = False) -> bool:
        """Bring back what is down. True when the container started anew, with fresh mounts."""
        found = self.find()
        if not found:
            raise Lost("it was removed", "Try again.")
        state = found["State"]["Status"]
        if state == "paused":
            self.engine.api("POST", f"/containers/{self.name}/unpause")
        if sidecars := self._sidecars():
            sidecars.repair(self.engine, self.session)
        if is_fresh := restart or state not in ("running", "paused"):
            try:
                with sources.stand_ins(self.session, found, mounts):
                    if self.engine.api("POST", f"/containers/{self.name}/restart?t=1") is None:
                        raise Lost("something that it needs is gone", "Try again.")
            except EngineError as error:  # such as a port that is taken
                raise Lost(error.cause, error.remedy) from None
        if sidecars:
            sidecars.started(self.engine, self.session)
        return is_fresh

    def remove(self, *, keep_data: bool) -> None:
        for name in (self.name, user_image.helper_name(self.session)):
            container.remove(self.engine, self.session, name)
        if sidecars := self._sidecars():
            sidecars.remove(self.engine, self.session, keep_data)
        # An earlier config may have had services that this one lacks.
        if not keep_data:
            container.remove_all(self.engine, self.name)

    def sh(self, user: str, script: str, *args: str, input: bytes = b"") -> bytes:
        # The image's PATH may start with folders that the session can write to.
        command = ("/bin/sh", "-c", f"PATH={_SYSTEM_PATH}\n{script}", "sh", *args)
        return self.engine.run("exec", "-i", f"--user={user}", self.name, *command, input=input)

    def as_root(self, script: str, *args: str) -> bytes:
        return self.sh("0", script, *args)

    def link(self, path: str, worktree: str, user: str) -> None:
        """Make `path` lead to the worktree. A link, unlike a second mount, shares its guards."""
        script = scripts.source("inside/second-path.sh")
        repo, paths = self.session.repo, [path.rstrip("/")]
        if paths[0] == f"/workspaces/{os.path.basename(repo.worktree)}":
            paths.append(f"/workspaces/{os.path.basename(repo.main)}")  # as scripts spell it out
        for each in dict.fromkeys(paths):
            try:
                self.as_root(script, worktree, each)
            except EngineError:  # Docker 20.10's root cannot write in the user's folders
                self.sh(user, script, worktree, each)

    def is_idle(self) -> bool:
        """Whether nothing runs but init and the main process's shell and sleep."""
        rows = self.engine.api("GET", f"/containers/{self.name}/top")["Processes"]
        return sum("spwn-env-relay" not in row[-1] for row in rows) <= 3

    def environment(self, image: Image) -> dict[str, str]:
        """The variables of a command inside, less the secret ones."""
        spec, facts = self.session.spec, image.facts
        of_image = self._image_env(image) if spec.late_env else {}
        env = {"USER": facts.user, "SHELL": spec.shell or facts.shell, **facts.login_env}
        if facts.rootless or os.getuid() == 0:
            env["IS_SANDBOX"] = "1"  # or Claude refuses --dangerously-skip-permissions as root
        if spec.late_env:
            self.session.record.place["container_env"] = {**of_image, **env, **spec.env}
        return {**env, **secrets.literal(spec, {**of_image, **env})}

    def _image_env(self, image: Image) -> dict[str, str]:
        config = (self.engine.inspect("images", image.tag) or {}).get("Config", {})
        entries = (entry.partition("=") for entry in config.get("Env") or [])
        return {name: value for name, _, value in entries}

    def _base_config(self) -> Any:
        base = self.engine.inspect("images", self.session.record.fingerprints["image"])
        return base["Config"] if base else {}

    def _add_own_command(self, new: Container) -> None:
        spec, config = self.session.spec, self._base_config()
        entrypoint = config.get("Entrypoint") if spec.entrypoint is None else spec.entrypoint
        default = config.get("Cmd") if spec.entrypoint is None else None
        command = default if spec.command is None else spec.command
        new.command = [*(entrypoint or []), *(command or [])]
        new.args.append(f"--user={config.get('User') or '0'}")

    def _fetch_base(self, spec: Spec) -> Any:
        reference = spec.image
        if spec.features or not reference:
            from spwn_env.providers.docker.build import image_for

            reference = image_for(self.engine, self.session, spec)
        if found := self.engine.inspect("images", reference):
            return found
        from spwn_env.providers.docker.pull import pull

        pull(self.engine, reference)
        if found := self.engine.inspect("images", reference):
            return found
        raise SpwnEnvError(f"The image {reference} is gone after its pull.", "Try again.")

    def _sidecars(self) -> ModuleType | None:
        spec = self.session.spec
        has_more = "routes" in self.session.record.place or any(m.private for m in spec.mounts)
        if not (spec.ports or spec.services or spec.allow is not None or has_more):
            return None

        return sidecars


def step_user(spec: Spec, facts: Facts) -> str:
    """With `user = "root"`, setup is root. Panes never are: they would leave files of root's."""
    return "0" if spec.user == "root" and spec.steps else facts.user


def steps_may_use_sudo(spec: Spec, facts: Facts) -> bool:
    """Setup often has `sudo apt-get`. Then each pane gives up privileges, not the container."""
    has_tools = {"sudo", "setpriv"} <= set(facts.programs)
    return bool(spec.steps) and has_tools and not _keeps_privileges(spec)


def steps_can_be_root(spec: Spec, facts: Facts) -> bool:
    """Whether setup may leave files of root's."""
    return spec.user == "root" or ("sudo" in facts.programs and bool(spec.steps))


def _keeps_privileges(spec: Spec) -> bool:
    return any("no-new-privileges" in arg and arg.endswith("false") for arg in spec.run_args)
