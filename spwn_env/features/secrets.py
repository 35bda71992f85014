"""The host's variables that a session is given: `pass_env`, ${localEnv:…} and agents' tokens.

A revival starts from a pane, which lacks the hook's variables, and no secret may reach the disk.
So they are kept in memory (/dev/shm), until `down` or a reboot. macOS has no such place.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.config import variables
from spwn_env.environment import Feature
from spwn_env.features.agents import agents_in_use
from spwn_env.model.plan import Plan
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.util import files, output

VARIABLE = "SPWN_ENV_VALUES"  # carries them all, as shell text, by name and never in an argv
KEPT_VARIABLE = "SPWN_ENV_KEPT"
STORE = Path(f"/dev/shm/spwn-env-{os.getuid()}")
_without_store: dict[str, dict[str, str]] = {}


class Secrets(Feature):
    def contribute(self, plan: Plan) -> None:
        if not plan.for_setup:
            plan.secret_env = {VARIABLE: scripts.exports(resolve(self.session))}
            plan.secret_env[KEPT_VARIABLE] = packed(self.session)

    def created(self, plan: Plan) -> None:
        host = known(self.session, self.spec)
        for name in self.spec.pass_env:
            if name not in host:
                remedy = "Set it, then run `up --rebuild`."
                output.warn(f"{name} is in pass_env, but is not set. {remedy}")
        self.refresh()

    def refresh(self) -> None:
        """Let the launcher give the values to each new command, so a new token needs no rebuild."""
        self.provider.share_secrets()
        path = script_path(self.session)
        if values := resolve(self.session):
            _write(path, f"export {VARIABLE}={quote(scripts.exports(values))}\n")
        else:
            _remove(path)


def remember(session: Session, spec: Spec | None) -> None:
    """Keep the present values. One that is not set now keeps what it had."""
    present = {name: os.environ[name] for name in _names(spec) if name in os.environ}
    _keep(session, {**_recall(session), **present})


def packed(session: Session) -> str:
    """For a container to hold, as its copy outlasts a reboot: only what the session may read."""
    granted = _names(replace(session.spec, host_names=()))
    return _pack({name: value for name, value in _recall(session).items() if name in granted}).hex()


def restore(session: Session, from_engine: str) -> None:
    _keep(session, {**_unpack(bytes.fromhex(from_engine)), **_recall(session)})


def known(session: Session, spec: Spec) -> dict[str, str]:
    """The host's variables, as `up` last saw those that `spec` reads."""
    host = {**os.environ, **_recall(session)}
    if spec.env_files:
        from spwn_env.config import env_files

        host |= env_files.values(spec.env_files)
    output.hide(
        host[name] for name in _names(spec) if name in host and _looks_secret(name, host[name])
    )
    return host


def resolve(
    session: Session, container: Mapping[str, str] | None = None, *, agents: bool = True
) -> dict[str, str]:
    """The variables to set inside whose values come from the host."""
    spec = session.spec
    host = known(session, spec)
    inside = session.state.container_env if container is None else container
    passed = (*(_names(None) if agents else ()), *spec.pass_env)
    values = {name: host[name] for name in passed if name in host and name not in spec.env}
    for name, text in spec.late_env.items():
        if variables.host_names(text):
            values[name] = variables.expand(text, host, inside)
    return values


def literal(spec: Spec, container: Mapping[str, str]) -> dict[str, str]:
    """The rest of the config's variables, which may be written down."""
    inside = {**container, **spec.env}
    late = {name: text for name, text in spec.late_env.items() if not variables.host_names(text)}
    return {**spec.env, **{name: variables.expand(text, {}, inside) for name, text in late.items()}}


def secrets(session: Session) -> list[str]:
    """The values that setup is given, and that must not be found in a snapshot."""
    host, spec = known(session, session.spec), session.spec
    given = (name for name in _names(spec) if name in spec.pass_env or name not in _names(None))
    lines = ((name, line) for name in given for line in host.get(name, "").splitlines())
    return [line for name, line in lines if _looks_secret(name, line)]


def script_path(session: Session) -> Path:
    return STORE / f"{session.name}.sh"


def forget(session: Session) -> None:
    _without_store.pop(session.name, None)
    _remove(STORE / session.name)
    _remove(script_path(session))


def _names(spec: Spec | None) -> list[str]:
    agents = [name for agent in agents_in_use() for name in agent.variables]
    if spec is None:
        return agents
    late = (name for text in spec.late_env.values() for name in variables.host_names(text))
    return [*agents, *spec.pass_env, *late, *spec.host_names]


def _looks_secret(name: str, value: str) -> bool:
    """Regions, words such as "production", bare addresses and paths turn up everywhere."""
    if name.endswith(("_MODEL", "_REGION")) or re.fullmatch(r"https?://[\w.:-]+/?", value):
        return False
    is_word = value.isalpha() and value.islower() and len(value) < 12
    return len(value) >= 6 and not is_word and not (value[0] == "/" and os.path.exists(value))


def _store_is_ours() -> bool:
    try:
        found = STORE.lstat()
    except OSError:
        return False
    return found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700


def _recall(session: Session) -> dict[str, str]:
    path = STORE / session.name
    if not _store_is_ours():
        return _without_store.get(session.name, {})
    return _unpack(path.read_bytes()) if path.exists() else {}


def _keep(session: Session, values: dict[str, str]) -> None:
    if values != _recall(session):
        _without_store[session.name] = values
        _write(STORE / session.name, _pack(values))


def _pack(values: Mapping[str, str]) -> bytes:
    return os.fsencode("\0".join(f"{name}={value}" for name, value in values.items()))


def _unpack(stored: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in os.fsdecode(stored).split("\0") if entry)
    return {name: value for name, _, value in entries}


def _write(path: Path, text: str | bytes) -> None:
    with suppress(OSError):
        STORE.mkdir(mode=0o700)
    if _store_is_ours():
        files.write_atomically(path, text)


def _remove(path: Path) -> None:
    if _store_is_ours():
        path.unlink(missing_ok=True)
