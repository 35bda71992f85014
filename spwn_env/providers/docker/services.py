"""A session's own copy of its Compose services, run from the recorded model."""

import os
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from spwn_env.errors import SetupFailed, SpwnEnvError
from spwn_env.model.plan import HostValues, Plan
from spwn_env.model.session import Session
from spwn_env.model.spec import JOB_LABEL, Spec
from spwn_env.providers.docker import build, container, images, network, volumes
from spwn_env.providers.docker.container import HOLDER_LABEL, Container
from spwn_env.providers.docker.engine import Engine
from spwn_env.providers.docker.loopback import Loopback
from spwn_env.providers.mounts import is_of_vm
from spwn_env.util import files, output

_SERVICE_LABEL = "com.docker.compose.service"
_HASH_LABEL = "com.docker.compose.config-hash"
_NETWORK_LABEL = "spwn-env.network"
_DIGEST_LABEL = "spwn-env.digest"
_PATIENCE = 600  # seconds; a health check fails by its own count of retries long before
# Seconds that a service with no health check must stay up, to count as started: at first, after a
# crash, and after _MOST_CRASHES of them.
_STABLE, _RECOVERED, _TRUSTED = 0.5, 5, 60
_MOST_CRASHES = 5
_LOGGING = {"driver": "json-file", "options": {"max-size": "10m"}}


def fingerprints(
    engine: Engine, session: Session, spec: Spec, known: Mapping[str, str]
) -> dict[str, str]:
    """Get each service's image, unless the engine still has the one in `known`. Return their ids,
    under names that read well in a message."""
    ids = {}
    for name, service in spec.service_models.items():
        what, recipe = _what(name), spec.services and spec.services.builds.get(name)
        if what in known and engine.inspect("images", known[what]):
            continue
        image, platform = service.get("image", ""), images.service_platform(service)
        if recipe:
            image = build.built(engine, session, spec, recipe, f"the {what}", platform)
        ids[what] = images.present(engine, image, "" if recipe else platform)["Id"]
    return ids


def worktree_mounts(services: Mapping[str, Any], worktree: str) -> list[dict[str, Any]]:
    """Return the services' mounts of the whole worktree."""
    mounts = (mount for each in services.values() for mount in each.get("volumes", []))
    return [mount for mount in mounts if mount["type"] == "bind" and mount["source"] == worktree]


def problem(main: Container, spec: Spec) -> str:
    """Say what is wrong with the services, to complete "the environment …"."""
    found, problems = _containers(main.engine, main.session), []
    stranded = _stranded(main.engine, found)
    for name in spec.service_models:
        if name not in found:
            problems.append(f"lost its service {name}")
        elif fault := _fault(found[name]) or (name in stranded and "cut off"):
            code = found[name]["State"]["ExitCode"]
            has_crashed = fault == "stopped" and code not in (0, 130, 137, 143)
            how = f"stopped with exit code {code}" if has_crashed else fault
            problems.append(f"had its service {name} {how}")
    return ", and ".join(problems)


def start(
    main: Container, plan: Plan, loopback: Loopback | None, *, is_repair: bool = False
) -> None:
    """Start what is not running as it should, wait until all is healthy, and note a failure."""
    with _noting_failure(main.session):
        _start(main, plan, loopback, is_repair)


def check_running(engine: Engine, session: Session) -> None:
    """Note a failure of a service since it started."""
    found = _containers(engine, session)
    if any(map(_fault, found.values())):
        with _noting_failure(session):
            _wait(engine, session, {each["State"]["StartedAt"] for each in found.values()})


def remove(engine: Engine, session: Session, *, spare: Collection[str]) -> None:
    for name, found in [*_containers(engine, session).items(), *_holders(engine, session).items()]:
        if name not in spare:
            container.delete(engine, found["Id"])


def stop_those_with_data(engine: Engine, session: Session) -> dict[str, str]:
    """Stop the services that hold data, until the next `start`. Return their volumes, by key."""
    data = volumes.of_data(engine, session)
    listed = container.of_session(engine, session, _NETWORK_LABEL)
    mounted = [
        {mount.get("Name") for mount in each["Mounts"]} & {*data.values()} for each in listed
    ]
    container.stop(engine, [each for each, names in zip(listed, mounted, strict=True) if names])
    return {key: name for key, name in data.items() if any(name in names for names in mounted)}


def logs(engine: Engine, session: Session) -> Iterator[str]:
    for name, found in _containers(engine, session).items():
        yield f"--- service {name}\n{Container(engine, session, found['Id']).logs(40)}\n"


@contextmanager
def _noting_failure(session: Session) -> Iterator[None]:
    """Keep a service's failure for `up` to report, because it blocks no command."""
    try:
        yield
    except SetupFailed as failure:
        session.note_failure("services", failure)


def _start(main: Container, plan: Plan, loopback: Loopback | None, is_repair: bool) -> None:
    engine, session = main.engine, main.session
    output.say(f"starting {', '.join(plan.services)}")
    project = _project(main, plan)
    values = _values(plan, project)
    _start_holders(main, plan, project, loopback)
    before = _containers(engine, session)
    stranded = _stranded(engine, before)
    for name, found in before.items():
        if _fault(found) == "paused":
            engine.api("POST", f"/containers/{found['Id']}/unpause")
        elif _fault(found) == "unhealthy" or _has_crashed_too_often(found) or name in stranded:
            engine.api("POST", f"/containers/{found['Id']}/stop")
    for name, service in project["services"].items():
        # Compose would replace a container that was made without the cap.
        if name not in before or _has_capped_log(before[name]):
            service.setdefault("logging", _LOGGING)
    earlier = {each["State"]["StartedAt"] for each in before.values()}
    proof = None if before or session.record.fork else _proof(session, plan, values)
    keep = is_repair and any(_was_made_without_compose(each, project) for each in before.values())
    with _health_checks(engine, session):
        _up(main, project, values, keep_containers=keep)
        _wait(engine, session, None if proof and proof.exists() else earlier)
    if proof and not any(each["RestartCount"] for each in _containers(engine, session).values()):
        files.private_dir(proof.parent)
        proof.touch()


def _start_holders(
    main: Container, plan: Plan, project: dict[str, Any], loopback: Loopback | None
) -> None:
    """Put the project's services in network namespaces to which the loopback is already closed."""
    engine, session, services = main.engine, main.session, project["services"]
    wanted = loopback.take_networks(services, plan) if loopback else {}
    # A holder's container is replaced with its service's, as Podman keeps one that is in use.
    digests = {}
    for holder in wanted.values():
        labels = holder["labels"]
        digest = files.digest(msgspec.json.encode(holder, order="sorted"))
        digests[labels[HOLDER_LABEL]] = labels[_DIGEST_LABEL] = digest
    had = {}
    for name, found in _holders(engine, session).items():
        had[name] = found["Labels"][_DIGEST_LABEL]
        if found["State"] == "paused":
            engine.api("POST", f"/containers/{found['Id']}/unpause")
    if had or digests:
        remove(engine, session, spare=[n for n in services if had.get(n) == digests.get(n)])
    if not (loopback and wanted):
        return
    holders = {"services": wanted, "networks": project["networks"]}
    _up(main, holders, _values(plan, holders), keep_containers=True)
    for name, found in _holders(engine, session).items():
        loopback.wait_for(Container(engine, session, found["Id"]))
        services[name]["network_mode"] = f"container:{found['Id']}"


def _what(name: str) -> str:
    return f"image for {name}"


def _project(main: Container, plan: Plan) -> dict[str, Any]:
    """Return the recorded model, with this session's names, and its copy of the worktree."""
    assert plan.compose
    engine, session, services = main.engine, main.session, deepcopy(plan.services)
    project: dict[str, Any] = {**plan.compose.model, "services": services, "volumes": {}}
    project["networks"] = {"default": {"name": session.name, "external": True}}
    # A changed label makes Compose replace a container, as it must when its network is new.
    joined = network.ensure(engine, session, is_closed=plan.allow is not None)
    for name, service in services.items():
        image = images.present(engine, session.record.fingerprints[_what(name)])
        if "image" not in service or images.service_platform(service):
            service["image"] = image["Id"]  # a name holds one platform at a time
        service["pull_policy"] = "never"
        service["labels"] |= {**session.labels, _NETWORK_LABEL: joined["Id"]}
        if name in plan.compose.attached:
            service["network_mode"] = f"container:{main.find()['Id']}"
        for key in ("ipc", "pid"):
            if service.get(key) == f"service:{plan.compose.main}":
                service[key] = f"container:{main.find()['Id']}"
        if plan.allow is not None and "network_mode" not in service:
            service["dns"] = [network.NO_DNS]
        _prepare_mounts(main, name, service, image, plan.compose.model["volumes"])
    for mount in worktree_mounts(services, session.repo.worktree) if plan.copy else ():
        mount.pop("bind", None)
        mount |= {"type": "volume", "source": f"{session.name}-work", "volume": {"nocopy": True}}
    for mount in (mount for service in services.values() for mount in service["volumes"]):
        if mount["type"] == "volume":
            project["volumes"][mount["source"]] = {"external": True}
    return project


def _prepare_mounts(
    main: Container, name: str, service: dict[str, Any], image: Any, declared: Mapping[str, Any]
) -> None:
    """Make what the service mounts, and give its volumes their names."""
    mounts = service.setdefault("volumes", [])
    # An image's own volumes would be anonymous: unlabelled, and lost with the container.
    covered = [*(each["target"] for each in mounts), *service.get("tmpfs", [])]
    taken = {os.path.normpath(each.partition(":")[0]) for each in covered}
    inherited = {*map(os.path.normpath, image["Config"].get("Volumes") or ())} - taken
    mounts += [{"type": "volume", "target": target} for target in sorted(inherited)]
    for mount in mounts:
        if mount["type"] == "volume":
            key = mount.get("source") or f"{name}:{mount['target']}"
            given = declared.get(key, {})
            mount["source"] = given.get("name") or volumes.ensure(
                main.engine, main.session, key, given.get("driver_opts"), given.get("driver")
            )
        elif mount["type"] == "bind" and not (
            os.path.lexists(mount["source"]) or is_of_vm(mount["source"])
        ):
            Path(mount["source"]).mkdir(parents=True)  # or the engine would, as root


def _proof(session: Session, plan: Plan, values: HostValues) -> Path | None:
    """Name a file that exists once services like these have started from nothing and stayed up."""
    if plan.compose and plan.compose.host_files():  # which may have changed
        return None
    inputs = [plan.services, session.record.fingerprints, values]
    return files.cache_dir() / "compose" / f"{files.digest(msgspec.json.encode(inputs))}.lasted"


def _values(plan: Plan, project: Mapping[str, Any]) -> HostValues:
    return {name: value for name, value in plan.host_values.items() if name in repr(project)}


def _up(
    main: Container, project: dict[str, Any], values: HostValues, *, keep_containers: bool
) -> None:
    """Run `docker compose up`, or raise SetupFailed."""
    engine, session = main.engine, main.session
    text = msgspec.json.encode(project).decode().replace("$", "$$")
    lacking = [name for name, value in values.items() if value is None and _late(name) in text]
    if lacking:  # the old containers still have them
        output.warn(f"{', '.join(lacking)} is not set here; a service that is made now lacks it.")
    for name in values:  # Compose fills these in, so the file holds no secret
        text = text.replace(f"${_late(name)}", f"${{{name}}}")
    files.write_atomically(path := session.compose_file, text)
    words = ["compose", f"--project-name={session.name}", f"--file={path}", "--ansi=never"]
    words += [f"--env-file={os.devnull}", "up", "--detach", "--no-build"]
    words += ["--no-recreate"] if keep_containers or lacking else []
    env = {name: value or "" for name, value in values.items()} | {"COMPOSE_IGNORE_ORPHANS": "1"}
    outcome = engine.stream(words, session.log, env=env)
    if not outcome.code:
        return
    for name, found in _containers(engine, session).items():
        is_broken = _fault(found) in ("unhealthy", "stopped", "crashing")
        if found["State"]["Status"] != "created" and is_broken:
            raise _failure(engine, session, name, found)
    remedy = "Fix the Compose file, then run `spwn-env apply`."
    raise SetupFailed(f"The services did not start. Compose's output ends:\n{outcome.tail}", remedy)


def _was_made_without_compose(found: Any, project: Mapping[str, Any]) -> bool:
    """Tell whether an earlier release made a container that still works. Compose would replace
    it for no other reason."""
    labels = found["Config"]["Labels"]
    wanted = project["services"].get(labels[_SERVICE_LABEL], {}).get("labels", {})
    has_network = labels[_NETWORK_LABEL] == wanted.get(_NETWORK_LABEL)
    return bool(has_network and labels[_HASH_LABEL].startswith("spwn-env-"))


def _late(name: str) -> str:
    return f"${{localEnv:{name}}}"


def _containers(engine: Engine, session: Session) -> dict[str, Any]:
    listed = container.of_session(engine, session, _NETWORK_LABEL)
    ids = (each["Id"] for each in listed if HOLDER_LABEL not in each["Labels"])
    found = filter(None, (engine.inspect("containers", each) for each in ids))
    return {each["Config"]["Labels"][_SERVICE_LABEL]: each for each in found}


def _holders(engine: Engine, session: Session) -> dict[str, Any]:
    """List the holders, by the names of their services; see loopback.py."""
    listed = container.of_session(engine, session, HOLDER_LABEL)
    return {each["Labels"][HOLDER_LABEL]: each for each in listed}


def _fault(found: Any) -> str | None:
    state, config = found["State"], found["Config"]
    health = (state.get("Health") or {}).get("Status")
    if health == "unhealthy" and not state["Health"].get("FailingStreak"):
        health = "healthy"  # Docker says so after a pause too, until the next check
    if state["Status"] == "restarting" or (state["Running"] and _has_just_crashed(found)):
        return "crashing"
    if state["Status"] == "running":
        health = "starting" if JOB_LABEL in config["Labels"] else health
        return {"starting": "starting", "unhealthy": "unhealthy"}.get(health or "")
    # A server that was stopped may exit with 0 too.
    is_job = JOB_LABEL in config["Labels"] or not (health or config.get("ExposedPorts"))
    if state["Status"] == "exited" and state["ExitCode"] == 0 and is_job:
        return None
    return "paused" if state["Status"] == "paused" else "stopped"


def _has_just_crashed(found: Any) -> bool:
    """Tell whether a running service is in a loop of crashes."""
    crashes, state = found.get("RestartCount"), found["State"]
    if not crashes or (state.get("Health") or {}).get("Status") == "healthy":
        return False
    age = time.time() - datetime.fromisoformat(state["StartedAt"]).timestamp()
    return abs(age) < (_TRUSTED if crashes >= _MOST_CRASHES else _RECOVERED)


def _has_crashed_too_often(found: Any) -> bool:
    return _fault(found) == "crashing" and found["RestartCount"] >= _MOST_CRASHES


def _has_capped_log(found: Any) -> bool:
    config = found["HostConfig"].get("LogConfig") or {}
    return bool(
        (config.get("Config") or {}).get("max-size") or config.get("Size") not in (None, "0B")
    )


def _stranded(engine: Engine, found: Mapping[str, Any]) -> set[str]:
    """Name the services that run in the network namespace of a container that has since stopped."""
    names = set()
    for name, each in found.items():
        kind, _, owner = each["HostConfig"]["NetworkMode"].partition(":")
        if kind == "container" and each["State"]["Running"]:
            state = (engine.inspect("containers", owner) or {}).get("State", {})
            if not state.get("Running") or state["StartedAt"] > each["State"]["StartedAt"]:
                names.add(name)
    return names


def _wait(engine: Engine, session: Session, earlier: set[str] | None) -> None:
    """Wait until each service is healthy, or has stayed up. Runs whose start time is in `earlier`
    need not show that they stay up, and with None, none does."""
    began = time.monotonic()
    while True:
        waited, is_ready = time.monotonic() - began, True
        for name, found in _containers(engine, session).items():
            state, fault = found["State"], _fault(found)
            if state["Status"] == "exited" and state["ExitCode"] == 0:
                continue
            may_recover = fault in ("starting", "crashing") and not _has_crashed_too_often(found)
            if fault and not (may_recover and waited < _PATIENCE):
                raise _failure(engine, session, name, found)
            is_unproven = not (state.get("Health") or {}).get("Status")
            is_young = earlier is not None and state["StartedAt"] not in earlier
            is_ready &= not (fault or (is_unproven and is_young and waited < _STABLE))
        if is_ready:
            return
        time.sleep(min(0.03 + waited / 20, 0.3))


@contextmanager
def _health_checks(engine: Engine, session: Session) -> Iterator[None]:
    """Run the health checks during the block on Podman, which leaves them to systemd's timers."""
    if not engine.is_podman():
        yield
        return
    done, due = threading.Event(), dict[str, float]()

    def run_those_due() -> None:
        while not done.wait(0.2):
            with suppress(SpwnEnvError):
                for found in _containers(engine, session).values():
                    check, id = found["Config"].get("Healthcheck"), found["Id"]
                    if check and _fault(found) == "starting" and time.monotonic() > due.get(id, 0):
                        engine.api("GET", f"/v4.0.0/libpod/containers/{id}/healthcheck")
                        due[id] = time.monotonic() + (check.get("Interval") or 30e9) / 1e9

    threading.Thread(target=run_those_due, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _failure(engine: Engine, session: Session, name: str, found: Any) -> SetupFailed:
    state = found["State"]
    unready = "has not finished" if JOB_LABEL in found["Config"]["Labels"] else "is not healthy"
    how = unready if state["Status"] == "running" else f"exited with {state['ExitCode']}"
    how = "keeps crashing" if _fault(found) == "crashing" else how
    checks = (state.get("Health") or {}).get("Log") or []
    said = [
        Container(engine, session, found["Id"]).logs(15),
        *(f"health check: {c['Output']}".strip() for c in checks[-1:]),
    ]
    return SetupFailed(
        f"Service {name} {how}. Its output ends:\n" + "\n".join(said).strip()[-2000:],
        "Fix the service, then run `spwn-env apply`. `spwn-env logs` has more.",
    )
