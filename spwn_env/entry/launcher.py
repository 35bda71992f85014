"""The `sh` script that a host's prefix names, and the scripts that it runs inside.

A launcher is whole in itself, so it outlives upgrades; it calls Python only to repair something.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote

from spwn_env import scripts
from spwn_env.model.session import Session
from spwn_env.scripts import exports
from spwn_env.util import files, process

LAUNCHER_VERSION = 1
# Where a container or a sandbox sees the session's scripts and its run folder.
SCRIPTS_INSIDE = "/run/spwn-env/session"
RUN_INSIDE = "/run/spwn-env/run"

# Panes are started by a daemon whose environment is not the hook's.
_CONTEXT = (
    *("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "KUBECONFIG"),
    *("DOCKER_CERT_PATH", "DOCKER_CONFIG", "DOCKER_CONTEXT", "DOCKER_HOST", "DOCKER_TLS_VERIFY"),
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "SPWN_ENV_IMAGE", "SPWN_ENV_PROVIDER"),
)
_SETSID_IN_PYTHON = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"


def prefix(session: Session, *, tty: bool) -> list[str]:
    return [str(session.launcher), "--tty" if tty else "--pipe"]


def session_of(stored_prefix: list[str]) -> Session | None:
    """The session that a prefix of ours enters."""
    path = Path(stored_prefix[0] if stored_prefix else "")
    session = Session(path.parent)
    ours = path.is_absolute() and ".." not in path.parts and path == session.launcher
    return session if ours and path.parts[-4:-2] == ("spwn-env", "sessions") else None


def script(session: Session, *parts: str, **variables: str) -> str:
    """A launcher made of files of shell/. Each variable is there as `$spwn_<name>`."""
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
        "context": "\n".join(restore),
        **variables,
    }
    return "\n".join(
        [
            "#!/bin/sh",
            f"# spwn-env launcher, format {LAUNCHER_VERSION}. `spwn-env up` writes it again.",
            *(f"spwn_{name}={quote(value)}" for name, value in values.items()),
            *map(scripts.source, ("host/launcher.sh", *parts)),
        ]
    )


def detach_command() -> str:
    """Words that run a program in a session of its own. macOS has no `setsid`."""
    setsid = process.find("setsid")
    return join([setsid] if setsid else [sys.executable, "-I", "-S", "-c", _SETSID_IN_PYTHON])


def inside_scripts(
    session: Session, env: Mapping[str, str], *, worktree: str, run_dir: str, **variables: str
) -> dict[str, str]:
    """The files, by name, of the folder from which commands are started inside.

    `env` holds no secret: those arrive in SPWN_ENV_VALUES; see host_values.py.
    """
    env = {**env, "SPWN_ENV_SESSION": session.id, "SPWN_ENV_RUN": run_dir}
    values = {"worktree": worktree, **variables}
    lines = [f"spwn_{name}={quote(value)}" for name, value in values.items()]
    return {
        "env.sh": "\n".join([*lines, exports(env), ""]),
        "inside.sh": scripts.source("inside/inside.sh"),
        "reap.sh": scripts.source("inside/reap.sh"),
    }


def install_scripts(session: Session, texts: Mapping[str, str]) -> None:
    """Prepare the session's folder for pane.sh."""
    for folder in (session.scripts_dir, session.run_dir, session.panes_dir):
        files.private_dir(folder)
    for name, text in texts.items():
        files.write_atomically(session.scripts_dir / name, text, 0o644)


def _search_path(session: Session) -> str:
    """Our PATH, less the folders that the session can write to."""
    worktree = os.path.join(session.record.request.folder, "")
    folders = (*os.get_exec_path(), "/usr/bin", "/bin")
    safe = (path for path in folders if os.path.isabs(path) and not path.startswith(worktree))
    return ":".join(dict.fromkeys(safe))
