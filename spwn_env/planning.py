"""Turns a Spec and the facts about a session into a Plan. Nothing here reads or writes a file."""

from copy import deepcopy

from msgspec.structs import replace

from spwn_env.errors import UsageError
from spwn_env.model.plan import (
    PROXY_HOST,
    Facts,
    MainCommand,
    Plan,
    host_ports_in,
    outline,
    port_variables,
)
from spwn_env.model.spec import JOB_LABEL, NETWORK_KEYS, Services, Spec
from spwn_env.model.system import Machine
from spwn_env.providers import support

_PROXY_URL = f"http://{PROXY_HOST}:3128"


def check(spec: Spec, machine: Machine) -> None:
    """Raise for services that cannot run as the config has them."""
    if not (spec.services and support.uses(spec, "services")):
        return
    if (needed := spec.services.host_files()) and not machine.is_local:
        raise UsageError(
            f"A service mounts {needed[0]}, but the engine is on another machine.",
            "Put those files in the service's image, with `build:` and COPY.",
        )
    # A service with a way out would be the session's way out too.
    for name, service in spec.service_models.items() if spec.allow is not None else ():
        if service.get("network_mode", "none").partition(":")[0] not in ("none", "service"):
            raise UsageError(
                f"Service {name} has a network_mode that gets round `[network] allow`.",
                "Take one of them out.",
            )


def build_plan(spec: Spec, facts: Facts) -> Plan:
    plan = replace(
        outline(spec, facts.paths),
        system=facts.system,
        image=facts.image,
        for_setup=facts.for_setup,
        main_command=_main_command(spec),
        env=port_variables(facts.ports),
        command_env=facts.command_env | _shell_settings(spec, facts) | _programs(spec, facts),
        secret_env=dict(facts.secret_env),
        files=list(facts.files),
        copy=facts.copy,
        worktree=facts.worktree,
        former_worktrees=tuple(facts.former_worktrees),
        outputs=list(facts.outputs),
        ports=dict(facts.ports),
        granted_ports=(*spec.access.ports, *sorted(facts.passed_ports)),
        named_ports={
            name: ports
            for name, text in (spec.env | spec.late_env).items()
            if (ports := host_ports_in(text))
        },
        host_values=facts.host_values,
    )
    configured = spec.mounts_inside(facts.repo.worktree, facts.paths.work, facts.system.home)
    plan.mount(*facts.mounts, *configured, *facts.workspace_mounts)
    if spec.services and support.uses(spec, "services"):
        _add_services(plan, spec.services)
    if spec.allow is not None:
        _add_allow_list(plan, spec.allow)
    return plan


def _main_command(spec: Spec) -> MainCommand | None:
    if spec.override_command and not spec.entrypoints:
        return None
    return MainCommand(
        entrypoints=spec.entrypoints,
        is_overridden=spec.override_command,
        entrypoint=spec.entrypoint,
        command=spec.command,
        user=spec.container_user,
        working_dir=spec.working_dir,
        env=spec.env,
        late_names=tuple(spec.late_env),
    )


def _shell_settings(spec: Spec, facts: Facts) -> dict[str, str]:
    """Give a shell inside the user's time zone, and a history that outlives a rebuild."""
    if facts.for_setup or not support.of(spec).has_own_home:
        return {}
    # bash would save its history only as it exits, which a rebuild denies.
    env = {"HISTFILE": f"{facts.paths.data}/shell-history", "PROMPT_COMMAND": "history -a"}
    return env | ({"SPWN_ENV_ZONE": facts.time_zone} if facts.time_zone else {})  # see inside.sh


def _programs(spec: Spec, facts: Facts) -> dict[str, str]:
    """Put a detected virtualenv on PATH, behind the agents' wrappers."""
    name, work = "SPWN_ENV_PATH_FIRST", facts.paths.work
    folders = [facts.command_env.get(name), *(f"{work}/{each}" for each in spec.detected.path)]
    return {name: ":".join(filter(None, folders))} if spec.detected.path else {}


def _add_services(plan: Plan, project: Services) -> None:
    plan.compose, plan.services = project, deepcopy(project.model["services"])
    for name, service in plan.services.items():
        for other, wait in service.get("depends_on", {}).items():
            if wait["condition"] == "service_completed_successfully":
                plan.services[other]["labels"][JOB_LABEL] = "true"
        for key in NETWORK_KEYS if name in project.attached else ():
            service.pop(key, None)


def _add_allow_list(plan: Plan, allow: tuple[str, ...]) -> None:
    """Send the session and its services through the proxy, for all but each other's names."""
    local = ["localhost", "127.0.0.1", "::1", *(plan.compose.aliases if plan.compose else ())]
    for service in plan.services.values():
        local += service.get("networks", {}).get("default", {}).get("aliases", [])
    env = {"http_proxy": _PROXY_URL, "https_proxy": _PROXY_URL, "no_proxy": ",".join(local)}
    env |= {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}
    plan.allow = allow
    plan.env |= env
    for service in plan.services.values():
        service["environment"] |= env
