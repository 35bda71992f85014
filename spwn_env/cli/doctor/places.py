"""Can the place where the config puts sessions be reached, and has it the image?"""

from collections.abc import Iterator
from importlib import import_module

from spwn_env.cli.doctor.finding import Finding, failed
from spwn_env.errors import SpwnEnvError
from spwn_env.model.spec import Spec
from spwn_env.providers.docker.engine import Engine


def check(spec: Spec) -> Iterator[Finding]:
    is_remote = spec.ssh or spec.provider == "kubernetes"
    try:
        if is_remote:
            module = import_module(
                f"spwn_env.providers.{'process.ssh' if spec.ssh else 'kubernetes'}"
            )
            yield Finding("remote", "ok", module.check(spec))
        elif spec.provider == "docker":
            yield from _docker(spec)
        elif spec.sandbox:
            from spwn_env.providers.process import sandbox

            yield Finding("engine", "ok", f"{sandbox.require()} works.")
        else:
            yield Finding("engine", "ok", "Sessions run on this machine, with no isolation.")
    except SpwnEnvError as error:
        yield failed("remote" if is_remote else "engine", error)


def _docker(spec: Spec) -> Iterator[Finding]:
    engine = Engine.current()
    engine.argv()
    version = engine.api("GET", "/version")
    name = "Podman" if engine.is_podman() else "Docker"
    yield Finding("engine", "ok", f"{name} {version['Version']} at {engine.endpoint.host}")
    if not spec.image:
        yield Finding("image", "ok", "It is built when a session needs it.")
    elif engine.inspect("images", spec.image):
        yield Finding("image", "ok", f"{spec.image} is here.")
    else:
        remedy = f"The first session pulls it. To do that now: docker pull {spec.image}"
        yield Finding("image", "warning", f"{spec.image} is not on the engine.", remedy)
