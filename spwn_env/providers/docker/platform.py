"""The processor that an image is for, such as linux/amd64 on a Mac with an Arm one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import msgspec

from spwn_env.model.spec import Build, Spec
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import files

_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}


def default() -> str:
    """Empty for the engine's own."""
    return os.environ.get("DOCKER_DEFAULT_PLATFORM", "")


def of_session(spec: Spec) -> str:
    flags = [arg.partition("=")[2] for arg in spec.run_args if arg.startswith("--platform=")]
    return spec.platform or (flags[-1] if flags else default())


def of_service(spec: Spec, name: str) -> str:
    return spec.service_models[name].get("platform") or default()


def of_build(spec: Spec, build: Build) -> str:
    builds = spec.services.builds if spec.services else {}
    names = [name for name in spec.service_models if builds.get(name) is build]
    return of_service(spec, names[0]) if names else of_session(spec)


def find(engine: Engine, image: str, platform: str) -> Any:
    """The image's details, if the engine has it for that platform."""
    found = engine.inspect("images", image)
    if not (found and platform) or _is_for(found, platform):
        return found
    # The containerd store keeps several under one name. Other engines ignore the question.
    wanted = quote(msgspec.json.encode({"os": "linux", "architecture": _processor(platform)}))
    found = engine.api("GET", f"/images/{quote(image, safe='/:@')}/json?platform={wanted}")
    if found and _is_for(found, platform):
        return found
    return engine.inspect("images", _own_name(image, platform))


@contextmanager
def pulling(engine: Engine, image: str, platform: str) -> Iterator[None]:
    """A name holds one platform at a time, and other sessions go by it. So the image that a pull
    would displace keeps the name, and the new one gets a name of its own."""
    if not platform:
        yield
        return
    with files.named_lock(f"pull-{files.digest(image)}"):
        before = engine.inspect("images", image)
        yield
        if before and (after := engine.inspect("images", image)) and after["Id"] != before["Id"]:
            engine.run("tag", after["Id"], _own_name(image, platform))
            if "@" not in image:
                engine.run("tag", "--", before["Id"], image)


def _own_name(image: str, platform: str) -> str:
    return f"spwn-env/platform:{files.digest(image, _processor(platform))}"


def _is_for(found: Any, platform: str) -> bool:
    return found.get("Architecture") in (None, "", _processor(platform))


def _processor(platform: str) -> str:
    name = platform.lower().removeprefix("linux/").partition("/")[0]
    return _ALIASES.get(name, name)
