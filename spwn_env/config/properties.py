"""The properties that a devcontainer.json shares with an image's `devcontainer.metadata` label."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from spwn_env.config import permissions, reading, run_args, values, variables
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.config.values import Invalid, many
from spwn_env.model.spec import Command, Phase, Step
from spwn_env.util import files


class Document:
    """One JSON object, which knows where it is written and which of its keys were used."""

    def __init__(self, content: object, origin: str, text: str = "") -> None:
        if not isinstance(content, dict):
            raise reading.malformed(origin, 1 if text else None, "this must be one JSON object.")
        self.content: dict[str, Any] = values.table(content)
        self.origin = origin
        self.text = text
        self.used: set[str] = set()

    def take(self, key: str, read: Callable[[Any], Any] = lambda value: value) -> Any:
        """None when the key is absent, null or empty text."""
        self.used.add(key)
        with self.blaming(key):
            return None if self.content.get(key) in (None, "") else read(self.content[key])

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            line = reading.line_of(self.text, key)
            raise reading.malformed(self.origin, line, f"`{key}` {error}.") from None

    def fill(self, known: Mapping[str, str]) -> None:
        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: walk(each) for key, each in value.items()}
            if isinstance(value, list):
                return [walk(each) for each in value]
            return variables.expand_plain(value, known) if isinstance(value, str) else value

        self.content = walk(self.content)


def local_variables(builder: SpecBuilder) -> dict[str, str]:
    return {
        **folder_variables("local", builder.repo.worktree),
        "devcontainerId": files.digest(builder.repo.worktree),
    }


def folder_variables(side: str, folder: str) -> dict[str, str]:
    name = f"{side}WorkspaceFolder"
    return {name: folder, f"{name}Basename": os.path.basename(folder)}


def read(builder: SpecBuilder, document: Document, cwd: str | None, by: str = "") -> None:
    """`by` names the image or the feature that the document is from."""
    if user := document.take("containerUser", values.word):
        with document.blaming("containerUser"):
            run_args.set_container_user(builder, builder.now(user))
    document.take("remoteUser", lambda v: run_args.set_user(builder, builder.now(values.word(v))))
    read_env(builder, document)
    document.take("mounts", many(lambda m: run_args.add_mount(builder, run_args.mount_fields(m))))
    document.take("forwardPorts", many(partial(_forward, builder)))
    if document.take("privileged", values.flag):
        run_args.add(builder, "privileged")
    for key, flag in (("capAdd", "cap-add"), ("securityOpt", "security-opt")):
        for value in document.take(key, many(values.word)) or ():
            run_args.add(builder, flag, value)
    if (override := document.take("overrideCommand", values.flag)) is not None:
        builder.override_command = override
    document.take("init")  # there always is one
    for key, phase in _LIFECYCLE.items():
        if commands := document.take(key, commands_of):
            deferred = tuple(pass_late_values(builder, command) for command in commands)
            builder.steps.append(Step(phase, f"{key} of {by}" if by else key, deferred, cwd))


def read_env(builder: SpecBuilder, document: Document) -> None:
    for key in ("containerEnv", "remoteEnv"):
        with document.blaming(key):
            for name, value in (document.take(key, values.table) or {}).items():
                if value is None:
                    builder.settings.pop(f"env.{name}", None)
                else:
                    builder.set_env(name, values.text(value))


_LIFECYCLE: dict[str, Phase] = {
    "onCreateCommand": "on_create",
    "updateContentCommand": "update_content",
    "postCreateCommand": "post_create",
    "postStartCommand": "post_start",
    "postAttachCommand": "post_attach",
}


def commands_of(value: object) -> tuple[Command, ...]:
    """A string is for a shell, an array is not, and an object's values run in parallel."""
    commands: list[Command] = []
    for each in value.values() if isinstance(value, dict) else [value]:
        if isinstance(each, str):
            commands.append(("/bin/sh", "-c", values.text(each)) if each.strip() else ())
        elif isinstance(each, list):
            commands.append(many(values.text)(each))
        elif each is not None:
            raise values.expected("a string, an array of strings, or an object of those", each)
    return tuple(filter(None, commands))


def initialize(builder: SpecBuilder, value: object) -> None:
    commands = []
    for command in commands_of(value):
        builder.permissions.append(permissions.host_command(builder.repo, command))
        if any(map(variables.host_names, command)):  # the record must not hold their values
            command = ("/bin/sh", "-c", f"exec {' '.join(map(variables.as_shell_word, command))}")
        commands.append(command)
    if commands:
        builder.steps.append(Step("initialize", "initializeCommand", tuple(commands)))
        builder.first_asks = tuple(builder.permissions)


def pass_late_values(builder: SpecBuilder, command: Command) -> Command:
    """An argument that reads a host variable travels as a variable, and so in no record."""
    for argument in filter(variables.host_names, command):
        builder.set_env(variables.carrier(argument), argument)
    return variables.with_carriers(command)


def _forward(builder: SpecBuilder, value: object) -> None:
    host, _, port = builder.now(values.word(value)).rpartition(":")
    if "-" in port and not host:
        run_args.publish(builder, port)
    else:
        builder.add_port(host and values.host_name(host), values.port(port))
