"""The host's variables that a session is given: `pass_env`, ${localEnv:…} and agents' tokens.

config/secret_store.py keeps their values. Their names are on the disk, so that a pane can say
which were lost.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from shlex import quote
from typing import TYPE_CHECKING

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.config import secret_store, variables
from spwn_env.config.secret_store import known as known
from spwn_env.features.agents import passed_variables
from spwn_env.features.base import Feature
from spwn_env.model.plan import KEPT_VARIABLE, Facts, Plan, host_ports_in
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers.base import Provider
from spwn_env.util import files, output

if TYPE_CHECKING:
    from spwn_env.features.access.api_keys import Routes

VARIABLE = "SPWN_ENV_VALUES"  # carries them all, as shell text, by name and never in an argv


class Secrets(Feature):
    def gather(self, facts: Facts) -> None:
        values, host = resolve(self.session), known(self.session, self.spec)
        facts.host_values = {name: host.get(name) for name in self.spec.host_names}
        passed = (value for name, value in values.items() if name not in self.spec.late_env)
        facts.passed_ports = host_ports_in("\n".join(passed))
        if not facts.for_setup:
            facts.secret_env = {VARIABLE: scripts.exports(values)}
            facts.secret_env[KEPT_VARIABLE] = packed(self.session)

    def started(self, plan: Plan) -> None:
        self.reconfigure(["pass_env"])

    def reconfigure(self, keys: Collection[str]) -> None:
        host = known(self.session, self.spec)
        for name in self.spec.pass_env if "pass_env" in keys else ():
            if name not in host and name not in missing(self.session):
                remedy = "Set it, then run `spwn-env apply`."
                output.warn(f"{name} is in pass_env, but is not set. {remedy}")
        self.refresh()

    def refresh(self) -> None:
        """Let the launcher give the values to each new command, so a new token needs no rebuild."""
        share(self.provider)
        path = secret_store.script_path(self.session)
        # Without the file, a launcher calls `spwn-env values`.
        text = script(self.session)
        if not report_missing(self.session) and (text or _noted(self.session)):
            secret_store.write(path, text)
        else:
            secret_store.remove(path)


def remember(session: Session, spec: Spec | None) -> None:
    """Keep the present values. One that is not set now keeps what it had."""
    host = dict(os.environ)
    if spec and spec.env_files:  # a later command may delete the file
        host |= variables.file_values(spec.env_files)
    secret_store.keep(
        session,
        secret_store.recall(session)
        | {name: host[name] for name in _names(spec, host) if name in host},
    )
    if (names := {*_noted(session), *secret_store.recall(session)}) != set(_noted(session)):
        files.write_atomically(session.passed_names, "\n".join(sorted(names)))


def missing(session: Session) -> list[str]:
    """The names of those that the session was given, and whose values are lost."""
    if not (noted := _noted(session)):
        return []
    host = known(session, session.spec)
    # Which of the agents' variables are passed depends on which are set.
    granted = _names(replace(session.spec, host_names=()), dict.fromkeys(noted, "1") | host)
    return [name for name in noted if name in granted and name not in host]


def report_missing(session: Session) -> bool:
    if names := missing(session):
        output.warn(
            f"Missing from this session: {', '.join(names)}. Passed values are kept only in "
            "memory, which a restart of this computer clears.\nRun the session-created hook "
            "again, or `spwn-env apply` where they are set. `spwn-env up --rebuild` does without."
        )
    return bool(names)


def script(session: Session) -> str:
    """Shell text that hands the values to a launcher."""
    values = resolve(session)
    # With none left, this still hides those that the container was made with.
    text = scripts.exports(values) if values else ":" * bool(_noted(session))
    return f"export {VARIABLE}={quote(text)}\n" if text else ""


def packed(session: Session) -> str:
    """For a container to hold, as its copy outlasts a reboot: only what the session may read."""
    granted = _names(replace(session.spec, host_names=()), secret_store.recall(session))
    values = {
        name: value for name, value in secret_store.recall(session).items() if name in granted
    }
    routes = proxy_routes(session)
    return secret_store.pack(routes.without_keys(values) if routes else values).hex()


def share(provider: Provider) -> None:
    """Read and renew the environment's copy of the values, which outlasts the host's reboot."""
    session = provider.session

    def merge(kept: str) -> str:
        with suppress(ValueError):
            held = secret_store.unpack(bytes.fromhex(kept))
            secret_store.keep(session, held | secret_store.recall(session))
        return packed(session)

    if provider.secrets:
        provider.secrets.renew(merge)


def resolve(
    session: Session, container: Mapping[str, str] | None = None, *, agents: bool = True
) -> dict[str, str]:
    """The variables to set inside whose values come from the host."""
    spec = session.spec
    host = known(session, spec)
    inside = session.state.container_env if container is None else container
    passed = (*(passed_variables(host, spec) if agents else ()), *spec.pass_env)
    values = {name: host[name] for name in passed if name in host and name not in spec.env}
    for name, text in spec.late_env.items():
        if variables.host_names(text):
            values[name] = variables.expand(text, host, inside)
    if spec.access.mcp:
        from spwn_env.features.access.grant import bypassing_proxy

        values = bypassing_proxy(values)
    if routes := proxy_routes(session):
        return routes.variables(values) if agents else routes.without_keys(values)
    return values


def proxy_routes(session: Session) -> "Routes | None":
    """If the agents' API keys stay outside."""
    if session.spec.access.api_keys != "proxy":
        return None
    from spwn_env.features.access.api_keys import Routes

    return Routes(session, known(session, session.spec))


def literal(spec: Spec, container: Mapping[str, str]) -> dict[str, str]:
    """The rest of the config's variables, which may be written down."""
    inside = {**container, **spec.env}
    late = {name: text for name, text in spec.late_env.items() if not variables.host_names(text)}
    return {**spec.env, **{name: variables.expand(text, {}, inside) for name, text in late.items()}}


def secrets(session: Session) -> list[str]:
    """The values that setup is given, and that must not be found in a snapshot."""
    host, spec = known(session, session.spec), session.spec
    of_agents = passed_variables(host, spec)
    given = (name for name in _names(spec, host) if name in spec.pass_env or name not in of_agents)
    lines = ((name, line) for name in given for line in host.get(name, "").splitlines())
    return [line for name, line in lines if secret_store.looks_secret(name, line)]


def take_back(session: Session) -> None:
    """Forget them, and do not miss them."""
    secret_store.forget(session)
    session.passed_names.unlink(missing_ok=True)


def _noted(session: Session) -> list[str]:
    with suppress(FileNotFoundError):
        return os.fsdecode(session.passed_names.read_bytes()).splitlines()
    return []


def _names(spec: Spec | None, host: Mapping[str, str]) -> list[str]:
    return [*passed_variables(host, spec), *(secret_store.names_in(spec) if spec else ())]
