"""What a devcontainer.json, a Compose file or an image's label adds up to, while it is read."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from spwn_env.config import permissions, values, variables
from spwn_env.config.layers import Layer, Settings
from spwn_env.errors import UsageError
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Build, Command, Features, Mount, Services, Spec, Step, WorkspaceKind


class Template(str):
    """A variable's value that still holds ${localEnv:…} or ${containerEnv:…}."""


class SpecBuilder(Struct):
    repo: Repo
    workspace: WorkspaceKind
    preview: bool = False
    uninitialized: bool = False
    path: str | None = None  # of the devcontainer.json
    text: str = ""  # as written, before any variable is filled in
    settings: dict[str, Any] = {}  # what env.toml can say too, by the same keys
    build: Build | None = None
    features: Features | None = None
    services: Services | None = None
    mounts: dict[str, Mount] = {}  # by target
    ports: list[int] = []
    service_ports: list[str] = []
    steps: list[Step] = []
    run_args: list[str] = []
    entrypoints: list[str] = []
    workspace_folder: str | None = None
    override_command: bool = True
    entrypoint: Command | None = None
    command: Command | None = None
    container_user: str | None = None
    working_dir: str | None = None
    other_folders: list[str] = []
    sources: list[str] = []
    first_asks: tuple[str, ...] = ()
    is_whole: bool = True
    env_files: list[str] = []
    host_names: list[str] = []
    asks: list[str] = []
    ignored: list[str] = []
    warnings: list[str] = []

    def ignore(self, what: str, why: str, *, warn: bool = False) -> None:
        self.ignored.append(f"{what}: {why}")
        if warn:
            self.warnings.append(f"{what} is ignored: {why}.")

    def cannot_read(self, error: UsageError) -> None:
        """Report a missing file or program that `up` needs. `config` can still show the rest."""
        if not (self.preview or self.awaits_initializing):
            raise error
        self.is_whole = False
        remedy = "initializeCommand may mend that." if self.awaits_initializing else error.remedy
        self.warnings.append(f"{error.cause} {remedy}")

    @property
    def awaits_initializing(self) -> bool:
        is_early = self.preview or self.uninitialized
        return is_early and any(step.phase == "initialize" for step in self.steps)

    def ask_to_read(self, path: str) -> None:
        self.asks.extend(permissions.read(self.repo, path))

    def read_host(self, names: Iterable[str]) -> None:
        for name in names:
            self.host_names.append(name)
            if not variables.is_alias(name):
                self.asks.append(permissions.VARIABLE.format(name))

    def expand(self, text: str) -> str:
        """Fill in the host's variables, in a path or a name: no place for a secret."""
        self.asks.extend(map(permissions.VARIABLE.format, variables.host_names(text)))
        return variables.expand_host(text, os.environ)

    def word(self, value: object) -> str:
        return self.expand(values.word(value))

    @property
    def env(self) -> dict[str, str]:
        return {key[4:]: text for key, text in self.settings.items() if key.startswith("env.")}

    def set_env(self, name: str, text: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", name):
            self.ignore(f"the variable {name}", "this is no variable's name", warn=True)
            return
        text = variables.expand_known(text, self.env)
        self.read_host(variables.host_names(text))
        self.settings[f"env.{name}"] = Template(text) if variables.is_late(text) else text

    def pass_host_values(self, command: Command) -> Command:
        """Pass each argument that reads a host variable as a variable, so that no record has it."""
        for argument in filter(variables.host_names, command):
            self.set_env(variables.carrier(argument), argument)
        return variables.with_carriers(command)

    def add_env_file(self, path: str) -> int:
        """Add an env file, and return its number, which its aliases have."""
        self.ask_to_read(path)
        if (real := os.path.realpath(path)) not in self.env_files:
            self.env_files.append(real)
        return self.env_files.index(real)

    def add_mount(self, mount: Mount) -> None:
        self.mounts[mount.target] = mount

    def add_port(self, host: str, port: int) -> None:
        if host in ("", "localhost", "127.0.0.1") or host.isdigit():
            self.ports.append(port)
        else:
            self.service_ports.append(f"{host}:{port}")

    def merge_config(self, spec: Spec, settings: Settings, layer: Layer) -> Spec:
        """Complete `spec`, which has what the builder's settings (`layer`) share with env.toml."""
        source = settings.layer_of("image", "dockerfile")
        if self.build and source is layer:
            spec = replace(spec, build=self.build)
            self.asks.extend(permissions.build(self.repo, self.build))
        if self.features and source and source.kind == "override":
            self.ignore("features", f"{source.origin} gives the finished image", warn=True)
        else:
            spec = replace(spec, features=self.features)
        if self.services:
            ports = tuple(dict.fromkeys(self.service_ports))
            spec = replace(spec, services=replace(self.services, ports=ports))
        else:
            for port in self.service_ports:
                self.ignore(f"port {port}", "there is no such service", warn=True)
        folder = self.workspace_folder
        if spec.cache:  # it must give the same files at any path, so it runs at the worktree's
            self.steps = [replace(s, cwd=None) if s.cwd == folder else s for s in self.steps]
        env = {
            name: text
            for name, text in spec.env.items()
            if name not in spec.pass_env or settings.layer_of(f"env.{name}") is not layer
        }
        return replace(
            self.merge_under(spec, env),
            devcontainer=self.path,
            host_names=tuple(dict.fromkeys(self.host_names)),
            env_files=tuple(self.env_files),
            workspace_folder=None if folder == self.repo.worktree else folder,
            other_folders=tuple(self.other_folders),
            override_command=self.override_command,
            entrypoint=self.entrypoint,
            command=self.command,
            working_dir=self.working_dir,
            edition=1,
        )

    def merge_under(self, spec: Spec, env: Mapping[str, str], prefix: str = "") -> Spec:
        """Add to `spec`, which wins where the two differ. `prefix` starts each new permission."""
        aliases = sorted(filter(None, (self.workspace_folder, *self.other_folders)))
        mounts, stronger = {}, {mount.target: mount for mount in spec.mounts}
        for target, mount in self.mounts.items():  # one in the workspace moves to the worktree
            if around := [alias for alias in aliases if target.startswith(f"{alias}/")]:
                target = os.path.join(self.repo.worktree, os.path.relpath(target, around[-1]))
            mounts[target] = replace(mount, target=target)
        for mount in mounts.values():
            if mount.target not in stronger:
                self.asks.extend(permissions.mount(self.repo, mount, self.workspace))
        asks = (prefix + line for line in self.asks if line not in spec.asks)
        late = {name: str(text) for name, text in env.items() if isinstance(text, Template)}
        return replace(
            spec,
            container_user=spec.container_user or self.container_user,
            env={name: text for name, text in env.items() if name not in late},
            late_env=late | spec.late_env,
            mounts=tuple((mounts | stronger).values()),
            ports=tuple(dict.fromkeys([*spec.ports, *self.ports])),
            steps=(*self.steps, *spec.steps),
            run_args=tuple(dict.fromkeys([*self.run_args, *spec.run_args])),
            entrypoints=(*self.entrypoints, *spec.entrypoints),
            asks=tuple(dict.fromkeys([*spec.asks, *asks])),
        )

    def origins(self) -> dict[str, str]:
        described = {
            "features": self.features,
            "ports": self.ports,
            "mounts": self.mounts,
            "run_args": self.run_args,
            "services.compose": self.services,
            "workspace_folder": self.workspace_folder,
            **{step.name: True for step in self.steps},
        }
        return {key: self.path for key, value in described.items() if value and self.path}
