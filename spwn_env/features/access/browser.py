"""`access.browser`: open a web page on the host, and lead a login's callback back inside."""

import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from socket import socket
from urllib.parse import parse_qsl

from spwn_env.features.access.channel import Command, CommandHandler
from spwn_env.features.access.grant import Grant, Refused
from spwn_env.features.access.ports import listen, urls_of
from spwn_env.providers.base import Provider
from spwn_env.util import process

_NAMES = ("xdg-open", "sensible-browser", "x-www-browser")
_MOST_IN_A_MINUTE = 10
_MOST_CALLBACKS, _CALLBACK_SECONDS = 4, 600
_LOOPBACK = r"https?://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]):([0-9]{1,5})(?![^/?#])"
# A pane's variables may lack these, and it may be a pane that starts the supervisor.
_DESKTOP = (
    *("BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "DBUS_SESSION_BUS_ADDRESS"),
    *("XDG_CURRENT_DESKTOP", "XDG_RUNTIME_DIR"),
)


class Browser(Grant):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._opened: deque[float] = deque(maxlen=_MOST_IN_A_MINUTE)
        self._callbacks: set[int] = set()

    def host_names(self) -> Iterable[str]:
        return _DESKTOP

    def variables(self) -> dict[str, str]:
        return {"BROWSER": self.inside.command(_NAMES[0])}

    def commands(self) -> dict[str, CommandHandler]:
        return dict.fromkeys(_NAMES, self._open)

    def briefing(self) -> str:
        return "`xdg-open URL` opens a web page in the user's browser."

    def _open(self, command: Command) -> int:
        url = command.args[0] if len(command.args) == 1 else ""
        if not (re.fullmatch(r"(?i)https?://[^\s/\\]\S{0,8000}", url) and url.isprintable()):
            raise Refused(f"Only one http(s) link can be opened, not {' '.join(command.args)!r}.")
        if len(self._opened) == _MOST_IN_A_MINUTE and time.monotonic() < self._opened[0] + 60:
            raise Refused(f"At most {_MOST_IN_A_MINUTE} links are opened in a minute.")
        self._opened.append(time.monotonic())
        url = self._host_url(url)
        for name, value in parse_qsl(url.partition("?")[2].partition("#")[0])[:50]:
            if re.search("(?i)redirect|callback", name) and (back := re.match(_LOOPBACK, value)):
                self._forward_callback(command, int(back[1]))
                break
        command.log(f"opened {re.split('[?#]', url)[0]}")  # the rest may be a secret
        env, quiet = self.host_variables(), subprocess.DEVNULL
        browser = subprocess.Popen(
            _opener(url, env.get("BROWSER", "")),
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            env=env,
            cwd="/",
            start_new_session=True,  # it must outlive the supervisor
        )
        with suppress(subprocess.TimeoutExpired):  # some stay for as long as their window
            return int(browser.wait(2) != 0)
        return 0

    def _host_url(self, url: str) -> str:
        """Turn a link to the session's localhost into that server's URL on the host."""
        found = re.match(_LOOPBACK, url)
        if not found or self.inside.shares_our_loopback or int(found[1]) in self.spec.access.ports:
            return url
        for _ in range(30):
            if outer := urls_of(self.session, is_supervised=True).get(found[1]):
                return url.partition(":")[0] + outer.removeprefix("http") + url[found.end() :]
            time.sleep(0.1)
        raise Refused(f"Nothing in the session listens on port {found[1]}.")

    def _forward_callback(self, command: Command, port: int) -> None:
        """Lead the same port of the host inside: the login's server has registered that port."""
        if self.inside.shares_our_loopback or port in self._callbacks or not 1024 <= port < 65536:
            return
        if len(self._callbacks) < _MOST_CALLBACKS and (listener := listen(port)):
            command.log(f"port {port} leads inside, for a login")
            self._callbacks.add(port)
            command.call.channel.forward(listener, port)
            threading.Thread(target=self._release_callback, args=[command, port, listener]).start()
        else:
            said = f"Port {port} is taken on the user's machine, so the login cannot come back."
            command.log(f"failed: {said}")
            command.write_error(f"spwn-env: {said}\n".encode())

    def _release_callback(self, command: Command, port: int, listener: socket) -> None:
        """Free the port once the login has ended, since the user may want it."""
        deadline = time.monotonic() + _CALLBACK_SECONDS
        time.sleep(5)
        while str(port) in urls_of(self.session, is_supervised=True):
            if time.monotonic() > deadline or listener.fileno() < 0:
                break
            time.sleep(1)
        command.call.channel.withdraw(listener)
        self._callbacks.remove(port)


def _opener(url: str, chosen: str) -> list[str]:
    if words := shlex.split(chosen.partition(os.pathsep)[0]):
        return [word.replace("%s", url) for word in words] if "%s" in chosen else [*words, url]
    name = "open" if sys.platform == "darwin" else "xdg-open"
    return [process.require(name, "The user can set BROWSER, and run `spwn-env apply`."), url]
