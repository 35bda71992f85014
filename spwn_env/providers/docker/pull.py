"""Pulling an image, with progress, and again after a passing fault."""

import os
import queue
import re
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import tenacity
from docker import auth
from docker.credentials.errors import StoreError
from docker.errors import DockerException

from spwn_env.errors import SpwnEnvError
from spwn_env.providers.docker import progress
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import output

_LASTING = "not found|[a-z] unknown|denied|unauthorized|auth|invalid|no matching|x509|no space"
_STALLED_SECONDS = 300


class _Failed(Exception):
    @property
    def is_passing(self) -> bool:
        words = re.sub(r'https?://[^\s"]+|"[^"]*"', "", str(self))  # a name may hold any word
        return not re.search(_LASTING, words, re.IGNORECASE)


def pull(engine: Engine, image: str, platform: str = "") -> None:
    output.say(f"pulling {image}{platform and f' for {platform}'}")
    login, no_login = _login(engine, image)
    if no_login:
        output.warn(f"{no_login} Trying without a login.")
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, _Failed) and e.is_passing),
        stop=tenacity.stop_after_attempt(1 if no_login else 4),
        wait=tenacity.wait_exponential(0.5),
        before_sleep=lambda _: output.say("the pull was cut short; trying again"),
        reraise=True,
    )
    try:
        retrying(_pull_once, engine, image, {"auth_config": login, "platform": platform or None})
    except _Failed as failure:
        remedy = "Check its name. For a private image, run `docker login` first."
        if no_login:
            remedy = f"{no_login} {helper_remedy(engine)}"
        elif failure.is_passing:
            remedy = "Check your network, then try again."
        elif platform and re.search("no matching|platform", str(failure)):
            remedy = f"It is not made for {platform}. Choose another image, or another `platform`."
        raise SpwnEnvError(f"The image {image} could not be pulled: {failure}", remedy) from None


def helper_remedy(engine: Engine) -> str:
    config = f"{engine.endpoint.config_dir}/config.json"
    return f"Install it, or take its `credsStore` or `credHelpers` entry out of {config}."


def _login(engine: Engine, image: str) -> tuple[dict[str, Any], str]:
    """What `docker login` stored for the image's registry, and why that could not be read."""
    path = os.path.join(engine.endpoint.config_dir, "config.json")
    if not os.path.exists(path):
        return {}, ""
    was, os.environ["PATH"] = os.environ.get("PATH", os.defpath), engine.search_path()
    try:  # the SDK looks for a helper on our own PATH
        with warnings.catch_warnings(action="ignore"):
            registry, _ = auth.resolve_repository_name(image)
            return auth.load_config(path).resolve_authconfig(registry) or {}, ""
    except (DockerException, StoreError, OSError, ValueError) as error:
        if not (helper := re.search(r"docker-credential-[\w.-]*\w", str(error))):
            return {}, ""  # the engine says what is wrong with the name, or that it needs a login
        how = "is not installed" if "not installed" in str(error) else f"failed ({error})"
        return {}, f"Docker's credential helper {helper[0]} {how}."
    finally:
        os.environ["PATH"] = was


def _pull_once(engine: Engine, image: str, options: dict[str, Any]) -> None:
    layers: dict[str, tuple[int, int]] = {}
    with progress.shown() as show:
        for event in _events(engine, image, options):
            if "error" in event:
                raise _Failed(event["error"])
            detail = event.get("progressDetail") or {}
            if event.get("status") == "Downloading" and detail.get("total"):
                layers[event["id"]] = detail.get("current", 0), detail["total"]
                done, total = map(sum, zip(*layers.values(), strict=True))
                show(done, total, f"{output.size(done)} of {output.size(total)}")


def _events(engine: Engine, image: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The SDK waits for good on a silent engine, so it waits in a thread."""
    events: queue.Queue[dict[str, Any] | None] = queue.Queue()
    client = engine.sdk()

    def read() -> None:
        try:
            for event in client.pull(image, stream=True, decode=True, **options):
                events.put(event)
        except Exception as error:  # the SDK lets its HTTP libraries' own errors through
            known = isinstance(error, DockerException) and getattr(error, "explanation", None)
            events.put({"error": str(known or error)})
        events.put(None)

    threading.Thread(target=read, daemon=True).start()
    last_heard = time.monotonic()
    while time.monotonic() - last_heard < _STALLED_SECONDS:
        try:
            event = events.get(timeout=3)
        except queue.Empty:
            engine.ping()
            continue
        if event is None:
            return
        last_heard = time.monotonic()
        yield event
    raise _Failed("it stalled")
