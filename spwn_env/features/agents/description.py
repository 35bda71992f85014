"""The description of a coding agent, and the files that a session gets of its set-up."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from spwn_env.features.settings_files import parse, serialized, table_in
from spwn_env.model.plan import File
from spwn_env.model.repo import Repo
from spwn_env.util.files import xdg_dir

PLACEHOLDER = "spwn-env-placeholder-"  # starts what a session has in place of an API key
OUR_SUBFOLDER = ".spwn-env"  # in an agent's folder inside
# Remedies for what an agent keeps beside its settings.
SIGN_IN_INSIDE = "It holds sign-ins to servers. Sign in again inside, or use `access.mcp`."
MANAGED = "To apply its rules in sessions, ask your administrator for them as a managed file."


class Build(NamedTuple):
    """An npm package that holds a program for one platform."""

    package: str
    version: str
    entry: str  # the program in it, as a glob
    installed_as: str = ""  # its name in node_modules, if that differs
    is_one_file: bool = False


class Cloud(NamedTuple):
    """A cloud account that an agent can use in place of its maker's."""

    name: str
    switches: tuple[str, ...]  # any of these variables chooses it
    variables: tuple[str, ...]  # passed only then
    keys: tuple[str, ...]  # any of these variables is a login by itself
    folder: str  # else the login is here


class Renewal(NamedTuple):
    """How to have an agent renew a login whose refresh token works only once."""

    expiry: tuple[str, str]  # the keys, in its login file, of milliseconds or of a JWT
    expired: int | str  # a value for them that has passed
    command: str  # which renews an expired login, and calls no model


class Agent(NamedTuple):
    """A coding agent. File names are relative to its folder, and those in tuples may be globs."""

    name: str  # of its program; its folder inside is ~/.<name>
    title: str
    folder_variable: str  # moves its folder
    package: str  # on npm
    build: Callable[[str, str, str], Build]  # from a version, "x64" or "arm64", and a C library
    login: str  # the file whose token rotates, so that its copies must be kept in step
    how_to_log_in: str
    keys: tuple[str, ...]  # variables that are a login by themselves
    other_variables: tuple[str, ...]  # passed too, when the host has them
    instructions: str  # the file that it reads by itself, which gets our briefing
    settings: tuple[str, ...]  # files that the session starts with, and may change for itself
    servers: tuple[tuple[str, ...], str]  # the files that name its MCP servers, and their table
    read_only: tuple[str, ...]  # folders that it can read
    policy: tuple[str, str]  # the folder of an administrator's rules on Linux, and on macOS
    adapt: Callable[["AgentFiles"], None]  # whatever else it needs
    writable: tuple[str, ...] = ()  # folders that it gets a copy of
    state: tuple[str, ...] = ()  # folders that it shares with the host, where spwn watches
    programs_in_state: tuple[str, ...] = ()  # the host's agent runs what is in these
    login_entries: str = ""  # if its login file has several tables: a pattern for the logins'
    renewal: Renewal | None = None
    # What it reads and a session lacks, which collecting.py names.
    above: tuple[str, ...] = ()  # in each folder above the worktree
    left_out: tuple[tuple[str, str], ...] = ()  # a path, and the remedy unless that is a mount
    left_out_variables: tuple[str, ...] = ()
    in_repo: tuple[str, ...] = ()  # the settings that come with a repo, and may name servers
    clouds: tuple[Cloud, ...] = ()
    named_variables: Callable[[], list[str]] = list  # those that its settings ask for
    # The keys that lead to its login in its settings, such as that of the provider in use.
    login_settings: Callable[["AgentFiles"], set[tuple[str, ...]]] = lambda _: set()
    backups: tuple[str, ...] = ()  # what it makes of its settings, secrets and all
    start: str = ""  # shell text to run before it, which may change "$@"
    needs_node: int = 0  # the oldest version that will do
    variable_names_home: bool = False  # `folder_variable` is the folder above its own
    xdg: bool = False  # on the host it is in ~/.config, and its login in ~/.local/share

    @property
    def variables(self) -> tuple[str, ...]:
        return *self.keys, *self.other_variables

    @property
    def host_folder(self) -> Path:
        if moved := os.environ.get(self.folder_variable):
            return Path(os.path.abspath(moved), f".{self.name}" if self.variable_names_home else "")
        if self.xdg:
            return xdg_dir("XDG_CONFIG_HOME", ".config").with_name(self.name)
        return Path(os.path.abspath(os.path.expanduser(f"~/.{self.name}")))

    @property
    def host_login(self) -> Path:
        if self.xdg:
            return xdg_dir("XDG_DATA_HOME", ".local/share").with_name(self.name) / self.login
        return self.host_folder / self.login

    @property
    def host_policy(self) -> Path:
        return Path(self.policy[sys.platform == "darwin"])


class Note(NamedTuple):
    """Something that the user should know of an agent's set-up in sessions."""

    message: str
    remedy: str


class AgentFiles(msgspec.Struct):
    """What a session gets of the user's set-up of one agent. Keys are absolute paths inside."""

    agent: Agent
    folder: str  # the agent's
    repo: Repo
    work: str  # the worktree
    values: Mapping[str, str]  # the variables that the session has
    isolates: bool
    has_login: bool
    has_main: bool  # a private folder stands at the main checkout's path
    mounted: list[str]  # the host's paths that the session has at the same place
    instructions: str = ""
    moved: dict[str, str] = {}  # a path on the host -> where it is inside
    proxied: list[str] = []  # base URLs that lead to the host's proxy for API keys
    withheld: dict[str, str] = {}  # what holds a secret -> its name for `access.mcp`, if any
    env: dict[str, str] = {}
    settings: dict[str, bytes] = {}
    scripts: dict[str, bytes] = {}
    policy: dict[str, bytes] = {}
    read_only: dict[str, Path] = {}
    writable: dict[str, Path] = {}
    needs: dict[str, str] = {}  # a program that must be there -> the setting that runs it
    absent: dict[str, str] = {}  # a path on the host that stays there -> who wants it
    notes: list[Note] = []

    def note(self, message: str, remedy: str) -> None:
        self.notes.append(Note(message, remedy))

    def table(self, name: str) -> dict[str, Any]:
        return parse(name, self.settings.get(os.path.join(self.folder, name), b""))

    def is_damaged(self, name: str) -> bool:
        content = self.settings.get(os.path.join(self.folder, name), b"")
        return bool(content.strip(b"{} \r\n\xef\xbb\xbf")) and not self.table(name)

    def put(self, name: str, content: bytes | dict[str, Any]) -> None:
        whole = content if isinstance(content, bytes) else serialized(name, content)
        self.settings[os.path.join(self.folder, name)] = whole

    def variables(self) -> dict[str, str]:
        """Return the agent's variables: the session's, and those that its settings add."""
        env = dict(self.values)
        for target, content in {**self.settings, **self.policy}.items():
            if target.endswith("/.env"):
                text = content.decode("utf-8-sig", "replace")
                env |= re.findall(r"""(?m)^(?:export )?(\w+)=["']?([^"'\r\n]*)""", text)
            elif "settings" in os.path.basename(target):
                env |= {k: str(v) for k, v in table_in(parse(target, content), "env").items()}
        return env

    def entries(self, briefing: str) -> Iterator[File]:
        """Describe the set-up for a Plan, with `briefing` at the end of the instructions."""
        if self.withheld:  # an earlier environment of the session may have been given the secrets
            yield from (File(f"{self.folder}/{name}", None) for name in self.agent.backups)
            yield File(f"{self.folder}/carried", None, "read-only")
        baseline = f"{self.folder}/{OUR_SUBFOLDER}/seeded"
        for target, source in ({self.instructions: b""} | self.settings | self.writable).items():
            footer = briefing.encode() if target == self.instructions else b""
            yield File(target, source, baseline=baseline, footer=footer)
        yield from (File(target, text, permissions=0o700) for target, text in self.scripts.items())
        yield from (File(target, text, "root", 0o755) for target, text in self.policy.items())
        for target, folder in self.read_only.items():
            # The scripts of hooks and plugins may spell out the host's path.
            name = os.path.relpath(target, self.folder)
            alias = f"{self.agent.host_folder}/{name}" * name.startswith(("hooks", "plugins"))
            yield File(target, folder, "read-only", alias=alias, moved=self.moved)
