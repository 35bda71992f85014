"""Pausing another session's containers, so that they are resumed even if we are killed."""

import fcntl
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.model.session import Session
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import output, process


class Pauser:
    """While it is entered, a watchdog runs, which also removes the container `helper` after a kill.
    That shares our lock, so the next copy waits until it has cleared up. `image` has a shell."""

    def __init__(self, engine: Engine, source: Session, helper: str, image: str) -> None:
        self._engine, self._source, self._helper, self._image = engine, source, helper, image
        self._one_at_a_time = threading.Lock()

    def __enter__(self) -> None:
        with open(self._source.copy_lock, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._watchdog = subprocess.Popen(
                self._script(self._helper),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self._engine.environment(),
                start_new_session=True,
                pass_fds=[lock.fileno()],
            )

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(subprocess.TimeoutExpired):  # the engine hangs
            self._watchdog.communicate(b"" if failure else b"done\n", timeout=30)

    @contextmanager
    def paused(self, ids: Sequence[str]) -> Iterator[None]:
        if not ids:
            yield
            return
        with self._one_at_a_time:
            wanted, began = self._running(ids), 0.0
            self._tell(" ".join(wanted))
            with ExitStack() as stack:
                for id in wanted:
                    stack.callback(self._resume, id)
                    self._engine.inspect("containers", id)  # waits for an exec that is starting
                    began = began or time.monotonic()
                    self._engine.api("POST", f"/containers/{id}/pause")
                yield
                if self._running(ids):
                    raise SpwnEnvError("Its container was started during the copy.", "Try again.")
            self._tell("")
        if began:
            output.trace("the source was paused", time.monotonic() - began)

    def _running(self, ids: Sequence[str]) -> list[str]:
        listed = self._engine.api("GET", "/containers/json") or ()
        return [each["Id"] for each in listed if each["Id"] in ids and each["State"] == "running"]

    def _resume(self, id: str) -> None:
        try:
            with suppress(EngineError):  # it has ended, or somebody else has done it
                self._engine.api("POST", f"/containers/{id}/unpause", timeout=2)
        except Unreachable:  # see the script
            env, line = self._engine.environment(), f"{id}\n".encode()
            process.run(self._script(""), input=line, env=env, timeout=60)
            self._engine.inspect("containers", id)  # raises if it is stuck still

    def _script(self, helper: str) -> list[str]:
        path = str(scripts.FOLDER / "host/resume.sh")
        return ["/bin/sh", path, helper, self._image, *self._engine.argv()]

    def _tell(self, line: str) -> None:
        assert self._watchdog.stdin
        self._watchdog.stdin.write(f"{line}\n".encode())
