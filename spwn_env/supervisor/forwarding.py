"""Keeps traffic flowing between the host and the session: the channel, and forwarded ports."""

import resource
import subprocess
import threading
import time
from contextlib import suppress
from typing import NoReturn

from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, explain
from spwn_env.features.access import channel
from spwn_env.features.access.channel import Broken
from spwn_env.features.access.router import Router
from spwn_env.features.ports import Ports
from spwn_env.providers.base import Provider
from spwn_env.supervisor import Task
from spwn_env.util import files
from spwn_env.workspaces.base import Gone
from spwn_env.workspaces.sync.connection import Connection

_SHORT_COMMAND_SECONDS = 0.5  # with no grant, one that ends sooner pays for no channel
_LONGEST_PAUSE = 15
_PORT_CHECK_SECONDS = 5
_FILES = 2048  # macOS allows 256


class ChannelHolder(Task):
    """Holds the channel open, for the session's grants and for the URLs of its servers."""

    def __init__(self, provider: Provider) -> None:
        self._session, self._router = provider.session, Router(provider)
        self._pane_opened = threading.Event()

    def pane_opened(self, token: str) -> None:
        self._pane_opened.set()

    def reload(self) -> None:
        self._router.reload()
        self._pane_opened.set()

    def is_needed(self) -> bool:
        return self._router.has_grants and self._session.open_panes() > 0

    def run(self) -> NoReturn:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _FILES and not 0 <= hard < _FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_FILES, hard))
        if self._router.has_grants:  # a setup step announces no pane
            self._keep_open()
        while True:
            self._pane_opened.wait()
            self._pane_opened.clear()
            if not self._router.has_grants:
                time.sleep(_SHORT_COMMAND_SECONDS)
            if self._router.has_grants or self._session.open_panes():
                self._keep_open()

    def _keep_open(self) -> None:
        """Serve the channel. A lost one is opened again for as long as a pane is open."""
        failures, complaint = 0, ""
        while True:
            self._pane_opened.clear()
            began = time.monotonic()
            try:
                self._router.serve()
            except Broken as error:
                why = str(error)
            except FAILURES as error:
                why = explain(error).cause
            has_worked = self._router.has_answered and time.monotonic() > began + 2
            failures = 0 if has_worked else failures + 1
            if why != complaint and self._router.has_grants:
                channel.log(self._session, "channel", f"lost: {why}")
            complaint = why
            self._pane_opened.wait(min(_LONGEST_PAUSE, 0.1 * 2 ** min(failures, 10)))
            if not self._session.open_panes():
                return


class PortForwarder(Task):
    """Runs the provider's command for forwarding ports, again after it or the link has failed."""

    def __init__(self, environment: Environment, connection: Connection) -> None:
        self._environment, self._connection = environment, connection
        self._provider, self._session = environment.provider, environment.session

    def is_needed(self) -> bool:
        return True

    def run(self) -> NoReturn:
        process: subprocess.Popen[bytes] | None = None
        connections, had_failed = 0, False
        while True:
            with suppress(Gone, *FAILURES):
                self._connection.run("beat")
                # A command that has exited 0 left the forwarding to the connection of that time.
                is_stale = connections != self._connection.connections
                if is_stale and process and process.poll() is not None:
                    process = None
                connections = self._connection.connections
                has_failed = bool(process and process.poll())
                if has_failed and not had_failed:
                    self._session.post_notice("The ports could not be forwarded. Trying again.")
                had_failed = has_failed
                if has_failed or not process:
                    process = self._start()
            time.sleep(_PORT_CHECK_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        # Whoever holds the session's lock has just reclaimed the ports.
        with suppress(BlockingIOError), files.locked(self._session.folder, wait=False):
            if self._session.load() and Ports(self._provider).reclaim():
                self._environment.install()
        command, env = self._provider.forwarding.command(), self._provider.transport.environment()
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env)
