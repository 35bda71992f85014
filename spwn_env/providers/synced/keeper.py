"""A synced session's one background process on the host.

It holds the link, so that a command pays for no start of Python and no login. It syncs before and
after each command and while any is open, ends the command of a pane that has died, and keeps
ports forwarded. It holds no state of its own: when it is killed, the next one carries on.
"""

import fcntl
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from spwn_env import files, host_values
from spwn_env.cli import explain
from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.providers.synced import SyncedProvider, control, notices
from spwn_env.providers.synced.link import Link, Lost
from spwn_env.providers.synced.pace import Pace
from spwn_env.providers.synced.pane import Pane
from spwn_env.transports.shell import Shell

T = TypeVar("T")
LINK_LOST = 255  # as ssh has it; 125 would say that the command did not run
_LINGER_SECONDS = 600
_FAILURES = (SpwnEnvError, OSError, subprocess.TimeoutExpired)


def start(provider: SyncedProvider) -> None:
    """Return once a keeper listens, leaving one in the background if there was none."""
    folder = files.private_dir(control.folder_of(provider.session))
    os.closerange(3, 256)
    lock = os.open(folder, os.O_RDONLY)
    for _ in range(20):  # `is_running` holds it for a moment
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        time.sleep(0.01)
    else:
        return
    for name in ("pid", "bell"):
        (folder / name).unlink(missing_ok=True)
    os.mkfifo(folder / "bell", 0o600)
    bell = os.open(folder / "bell", os.O_RDWR)
    if child := os.fork():
        files.write_atomically(folder / "pid", f"{child}\n")
        return
    os.setsid()
    os.chdir("/")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Keeper(provider).serve(bell)


class Keeper:
    def __init__(self, provider: SyncedProvider) -> None:
        self._provider, self._session = provider, provider.session
        self._panes: dict[str, Pane] = {}
        self._pace = Pace()
        self._woken = threading.Event()
        self._turn = threading.RLock()  # for the link, and what follows
        self._link: Link | None = None
        self._synced_from = 0.0  # when the last whole sync began
        self._failure: tuple[float, Exception] | None = None
        self._complaint = ""
        self._forwarder: subprocess.Popen[bytes] | None = None

    def serve(self, bell: int) -> NoReturn:
        session = self._session
        # Without /dev/shm, the hook's secrets live on only in our environment.
        holds_secrets = host_values.resolve(session) and not host_values.STORE.exists()
        stays, last_used = bool(self._provider.ports or holds_secrets), time.monotonic()
        try:
            for pipe in session.panes_dir.glob("*x"):
                self._attend(pipe.name)
            watcher = threading.Thread(target=self._watch)
            watcher.start()
            while session.record_path.exists() and watcher.is_alive():
                if select.select([bell], [], [], 5)[0]:
                    for token in os.read(bell, 1 << 16).decode().split():
                        self._attend(token)
                elif not (stays or self._panes) and time.monotonic() > last_used + _LINGER_SECONDS:
                    break
                if self._panes:
                    last_used = time.monotonic()
        finally:
            os.killpg(0, signal.SIGTERM)
            os._exit(0)

    def _attend(self, token: str) -> None:
        with suppress(FileNotFoundError):
            known = self._panes.get(token)
            pane = self._panes[token] = known or Pane(self._session.panes_dir / token)
            pane.greet()
            if not known:
                threading.Thread(target=self._follow, args=[pane]).start()

    def _follow(self, pane: Pane) -> None:
        settled = False
        try:
            while request := pane.receive():
                self._pace.stir()
                if request[0] == "enter":
                    verdict = self._enter(pane, *request[1:])
                    self._woken.set()
                else:
                    verdict, settled = self._leave(pane)
                for notice in notices.take(self._session):
                    pane.say(f"warning: {notice}")
                pane.send(verdict)
            if not settled:
                self._end_command_of(pane)
            with self._turn, suppress(Unreachable):
                if self._link:
                    self._link.forget(pane.token)
        finally:
            del self._panes[pane.token]
            pane.close()

    def _enter(self, pane: Pane, terminal: str, cwd: str, size: str, *command: str) -> str:
        pane.terminal = terminal
        provider = self._provider
        try:
            if provider.inspects_quickly and provider.inspect_machine().status != "running":
                raise Lost
            self._sync_since(time.monotonic())
            self._use(lambda link: link.stage(pane.token, cwd, size, command))
        except Lost:
            return "revive"
        except _FAILURES as error:
            pane.say(str(explain(error)))
            return "refuse"
        return "go"

    def _leave(self, pane: Pane) -> tuple[str, bool]:
        """The launcher's verdict, and whether the command is known to have ended."""
        asked, outcome = time.monotonic(), None
        try:
            outcome = self._use(lambda link: link.finish(pane.token))
            if outcome == "unstarted":
                return "revive", True
            self._sync_since(asked)
        except Lost:
            outcome = outcome or "lost"
        except _FAILURES as error:
            pane.say(f"{explain(error).cause}\nIts work stays there, and comes with the next sync.")
        if outcome and outcome.isdigit():
            return f"exit {outcome}", True
        pane.say(f"The link to {self._provider.transport.name} ended before the command did.")
        return f"exit {LINK_LOST}", outcome is not None

    def _end_command_of(self, pane: Pane) -> None:
        """If the link stays down, vigil.sh does it there."""
        from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

        retrying = Retrying(
            retry=retry_if_exception_type(Unreachable),
            wait=wait_exponential(0.5, max=60),
            stop=stop_after_delay(24 * 3600),
            reraise=True,
        )
        with suppress(Lost, *_FAILURES):
            retrying(self._use, lambda link: link.finish(pane.token))
            self._sync_since(time.monotonic())

    def _watch(self) -> NoReturn:
        while True:
            pause = 5.0
            try:
                pause = self._look() if self._panes else pause
                self._keep_forwarding()
                self._pace.reached()
            except (Lost, *_FAILURES):
                pause = self._pace.after_failure()
            if self._woken.wait(pause):
                self._woken.clear()
                time.sleep(self._pace.QUICK)

    def _look(self) -> float:
        if any(time.time() - pane.last_typed() < 10 for pane in list(self._panes.values())):
            self._pace.stir()
        with self._turn:
            started = time.monotonic()
            whole = started - self._synced_from > self._pace.between_looks_at_the_host()
            changed = self._sync(only_for_news=not whole)
            spent = time.monotonic() - started - 2 * (self._link.round_trip if self._link else 0)
        return self._pace.after_look(None if whole or changed else spent)

    def _sync_since(self, moment: float) -> None:
        """Commands that come together share a sync."""
        with self._turn:
            if self._synced_from < moment:
                self._sync(only_for_news=False, asked=moment)

    def _sync(self, *, only_for_news: bool, asked: float | None = None) -> bool:
        started = time.monotonic()
        try:
            changed = self._use(lambda link: link.sync(only_for_news=only_for_news), asked)
        except Unreachable:
            raise
        except _FAILURES as error:
            # Commands still run: mending this may take a shell there.
            complaint = f"The files are out of step. {explain(error)}"
            if asked or complaint != self._complaint:
                notices.post(self._session, complaint)
            self._complaint = complaint
            return False
        self._complaint = ""
        if not only_for_news:
            self._synced_from = started
        if changed:
            self._pace.stir()
        return changed

    def _use(self, action: Callable[[Link], T], asked: float | None = None) -> T:
        """Run `action` on the link, and on a new one if the old one turns out to be dead."""
        asked = asked or time.monotonic()
        with self._turn:
            if not self._session.record_path.exists():
                raise Lost
            if self._failure and self._failure[0] > asked:
                raise self._failure[1]  # those who queued behind a time-out need not repeat it
            try:
                if self._link:
                    try:
                        return action(self._link)
                    except Unreachable:
                        self._link.close()
                        self._link = None
                if self._provider.inspect_machine().status != "running":
                    raise Lost
                self._link = Link(self._session, Shell(self._provider.transport))
                if self._forwarder and self._forwarder.poll() is not None:
                    self._forwarder = None
                return action(self._link)
            except Unreachable as error:
                self._failure = time.monotonic(), error
                raise

    def _keep_forwarding(self) -> None:
        if not self._provider.ports:
            return
        self._use(lambda link: link.shell.run("beat"))
        failed = self._forwarder and self._forwarder.poll()
        if failed and self._complaint != "ports":
            self._complaint = "ports"
            notices.post(self._session, "The ports could not be forwarded. Trying again.")
        if failed or not self._forwarder:
            self._forwarder = subprocess.Popen(
                self._provider.forwarder(),
                stdout=subprocess.DEVNULL,
                env=self._provider.transport.environment(),
            )
