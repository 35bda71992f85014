"""Coding agents inside a session: which are in use, and which of the host's variables they need.
Each has a module here that describes it; see description.py.

A session has a private copy of an agent's folder. Sharing the user's would let sessions collide,
and let an agent write settings and hooks that the host's agent runs.
"""

import os
import re
from collections.abc import Mapping
from functools import cache

from spwn_env.features.agents import claude, codex, gemini, opencode
from spwn_env.features.agents.description import Agent as Agent
from spwn_env.features.agents.description import Cloud
from spwn_env.features.settings_files import read_table, table_in
from spwn_env.model.spec import Spec
from spwn_env.providers import support
from spwn_env.util import process

CLAUDE = claude.AGENT
AGENTS = (CLAUDE, codex.AGENT, gemini.AGENT, opencode.AGENT)
PROXIES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
_LOOPBACK = r"(\w+://)?([^/@]*@)?(localhost|127\.[\d.]+|\[::1\]|0\.0\.0\.0)(:|/|$)"


def agents_in_use() -> list[Agent]:
    """List Claude, and each other agent that is installed or has been run on this machine."""
    path = os.environ.get("PATH", "")
    return [a for a in AGENTS if a is CLAUDE or a.host_folder.is_dir() or _is_on(path, a.name)]


@cache
def _is_on(_path: str, program: str) -> bool:
    return bool(process.find(program))


def passed_variables(host: Mapping[str, str], spec: Spec | None) -> list[str]:
    """List the variables to pass if `host` has them. A cloud's go only if an agent uses it."""
    names: list[str] = []
    for agent in agents_in_use():
        names += (*agent.variables, *agent.named_variables())
        for cloud in agent.clouds:
            of_cloud = (*cloud.variables, *cloud.keys)
            is_wanted = any(name in host for name in of_cloud) and cloud in chosen_clouds(
                agent, host
            )
            names += (*cloud.switches, *(of_cloud if is_wanted else ()))
    proxies = [name for name in PROXIES if spec and _can_use_proxy(name, host.get(name), spec)]
    return [*names, *proxies, *(("NO_PROXY", "no_proxy") if proxies else ())]


def chosen_clouds(agent: Agent, host: Mapping[str, str]) -> list[Cloud]:
    env = {**host, **table_in(read_table(agent.host_folder / "settings.json"), "env")}
    is_on = {name for name, value in env.items() if str(value).lower() in ("1", "true", "yes")}
    return [cloud for cloud in agent.clouds if is_on & set(cloud.switches)]


def is_loopback(address: str) -> bool:
    return bool(re.match(_LOOPBACK, address))


def _can_use_proxy(name: str, address: str | None, spec: Spec) -> bool:
    """Say whether to pass the host's proxy. Another machine and an allow-list have their own,
    and http_proxy would also catch requests to services."""
    if not address or spec.allow is not None or spec.ssh or support.of(spec).is_remote:
        return False
    is_reachable = spec.provider == "local" or not is_loopback(address)
    return is_reachable and not (spec.services and name.lower() == "http_proxy")
