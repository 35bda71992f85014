"""Pulling an image, with progress, and again after a passing fault."""

import queue
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

import tenacity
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


def pull(engine: Engine, image: str) -> None:
    output.say(f"pulling {image}")
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, _Failed) and e.is_passing),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(0.5),
        before_sleep=lambda _: output.say("the pull was cut short; trying again"),
        reraise=True,
    )
    try:
        retrying(_pull_once, engine, image)
    except _Failed as failure:
        raise SpwnEnvError(
            f"The image {image} could not be pulled: {failure}",
            "Check your network, then try again."
            if failure.is_passing
            else "Check its name. For a private image, run `docker login` first.",
        ) from None


def _pull_once(engine: Engine, image: str) -> None:
    layers: dict[str, tuple[int, int]] = {}
    with progress.shown() as show:
        for event in _events(engine, image):
            if "error" in event:
                raise _Failed(event["error"])
            detail = event.get("progressDetail") or {}
            if event.get("status") == "Downloading" and detail.get("total"):
                layers[event["id"]] = detail.get("current", 0), detail["total"]
                done, total = map(sum, zip(*layers.values(), strict=True))
                show(done, total, f"{output.size(done)} of {output.size(total)}")


def _events(engine: Engine, image: str) -> Iterator[dict[str, Any]]:
    """The SDK waits for good on a silent engine, so it waits in a thread."""
    events: queue.Queue[dict[str, Any] | None] = queue.Queue()
    client = engine.sdk()

    def read() -> None:
        try:
            for event in client.pull(image, stream=True, decode=True):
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
