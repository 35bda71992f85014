"""The `sh` script that a host's prefix names, and the Entry that writes it and the scripts inside.

A launcher is whole in itself, so it outlives upgrades; it calls Python only to repair something.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from shlex import join, quote

from spwn_env import scripts
from spwn_env.config import variables
from spwn_env.entry import supervisor_client
from spwn_env.features import secrets
from spwn_env.features.agents import AGENTS, CLAUDE
from spwn_env.features.base import Feature, Part
from spwn_env.model.session import Session
from spwn_env.providers.base import Provider
from spwn_env.scripts import exports
from spwn_env.util import process

LAUNCHER_VERSION = 1

# Panes are started by a daemon whose environment is not the hook's.
_CONTEXT = (
    *("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "KUBECONFIG"),
    *("DOCKER_CERT_PATH", "DOCKER_CONFIG", "DOCKER_CONTEXT", "DOCKER_HOST", "DOCKER_TLS_VERIFY"),
    *(agent.folder_variable for agent in AGENTS),
    *("XDG_DATA_HOME", "SPWN_ENV_IMAGE", "SPWN_ENV_PROVIDER"),
    "DOCKER_DEFAULT_PLATFORM",
)
_SETSID_IN_PYTHON = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


class Entry(Part, ABC):
    """The way that commands get into an environment."""

    def __init__(self, provider: Provider, features: Sequence[Feature]) -> None:
        super().__init__(provider)
        self.features = features

    @abstractmethod
    def install(self) -> None:
        """Write the scripts that start a command inside."""

    @abstractmethod
    def launcher(self) -> str:
        """Return the text of the script that the prefix names."""

    def paused(self, *, for_good: bool = False) -> AbstractContextManager[None]:
        """Hold off the supervisor while the environment changes."""
        return supervisor_client.paused(self.session, for_good=for_good)

    def connected(self) -> AbstractContextManager[object]:
        """Share one login among all features, while they fill a new environment."""
        return nullcontext()

    @abstractmethod
    def resume(self) -> None:
        """Start the supervisor of a running environment, if it needs one now."""


def prefix(session: Session, *, tty: bool) -> list[str]:
    return [str(session.launcher), "--tty" if tty else "--pipe"]


def session_of(stored_prefix: list[str]) -> Session | None:
    """Find the session that a prefix of ours enters."""
    path = Path(stored_prefix[0] if stored_prefix else "")
    session = Session(path.parent)
    ours = path.is_absolute() and ".." not in path.parts and path == session.launcher
    return session if ours and path.parts[-4:-2] == ("spwn-env", "sessions") else None


def script(session: Session, *parts: str, **extra: str) -> str:
    """Join files of scripts/ into a launcher. Each variable is there as `$spwn_<name>`."""
    path = _search_path(session)
    context = {name: os.environ[name] for name in _CONTEXT if name in os.environ}
    restore = [f"unset {' '.join(_CONTEXT)}", exports({**context, "PATH": path})]
    if agent := os.environ.get("SSH_AUTH_SOCK"):
        restore.append(f"[ ! -S {quote(agent)} ] || export SSH_AUTH_SOCK={quote(agent)}")
    python, _, main = process.own_command()
    values = {
        "folder": str(session.folder),
        "python": python,
        "main": main,
        "path": path,
        "transcripts": str(CLAUDE.host_folder / "projects"),
        "context": "\n".join(restore),
        **extra,
    }
    return "\n".join(
        [
            "#!/bin/sh",
            f"# spwn-env launcher, format {LAUNCHER_VERSION}. `spwn-env up` writes it again.",
            *(f"spwn_{name}={quote(value)}" for name, value in values.items()),
            *map(scripts.source, ("host/launcher.sh", *parts)),
        ]
    )


def hold_panes(session: Session) -> None:
    """Make each new command wait for the session's lock, and then finish the environment."""
    session.write_launcher(script(session, "host/pending.sh"))


def detach_command() -> str:
    """Return words that run a program in a session of its own. macOS has no `setsid`."""
    setsid = process.find("setsid")
    return join([setsid] if setsid else [sys.executable, "-I", "-S", "-c", _SETSID_IN_PYTHON])


def inside_scripts(entry: Entry, path_suffix: str) -> dict[str, str]:
    """Return, by name, the files of the folder from which commands start inside. The last is
    env.sh, which holds no secret: those arrive in SPWN_ENV_VALUES; see features/secrets.py."""
    session, spec, control = entry.session, entry.spec, entry.provider.control
    system, run_dir = entry.provider.system(), session.paths.run
    env = system.login_env | (session.state.env or {})
    there = system.plain_env | env
    # The others may be secrets of the machine's own, and the record holds none.
    used = " ".join(text for text in spec.late_env.values() if variables.host_names(text))
    session.state.container_env = {k: v for k, v in (there | spec.env).items() if f":{k}" in used}
    plain, paths = variables.split_paths(spec.env, session.paths.work)
    own = {k: v for k, v in secrets.literal(spec, there).items() if k in plain or k not in spec.env}
    env |= own | {"SPWN_ENV_SESSION": session.id, "SPWN_ENV_RUN": run_dir}
    ours = session.state.env or {}  # a config's value would lead an agent away from its set-up
    env |= {a.folder_variable: ours[a.folder_variable] for a in AGENTS if a.folder_variable in ours}
    remedy = "Raise limits.memory." if spec.limits.memory else ""
    values = {"worktree": session.paths.work, "path_suffix": path_suffix}
    values["memory_remedy"] = control.memory_remedy() if control else remedy
    named = scripts.assignments(**{f"spwn_{name}": value for name, value in values.items()})
    texts: dict[str, str] = {}
    gone = (n for n in session.state.stale_variables if n.isidentifier() and n not in env)
    start = f"{named}{exports(env)}\n" + "".join(f"unset {name}\n" for name in gone)
    for feature in entry.features:
        texts |= feature.inside_files()
        start += texts.pop("env.sh", "")
    return texts | {
        "inside.sh": scripts.source("inside/inside.sh"),
        "reap.sh": scripts.source("inside/reap.sh"),
        "env.sh": start + paths,
    }


def _search_path(session: Session) -> str:
    """Return our PATH, less the folders that the session can write to."""
    worktree = os.path.join(session.record.request.folder, "")
    folders = (*os.get_exec_path(), "/usr/bin", "/bin")
    safe = (path for path in folders if os.path.isabs(path) and not path.startswith(worktree))
    return ":".join(dict.fromkeys(safe))
