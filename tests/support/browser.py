"""Chromium, driven over its debugging pipe. It resolves no name but those under .localhost."""

import json
import socket
import subprocess
from itertools import count

from tests.support import lab

_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *.localhost",
)


class Browser:
    def __init__(self, user):
        self._link, far = socket.socketpair()
        self._link.settimeout(60)
        self._unread, self._numbers = b"", count(1)
        argv = [lab.value("chromium", "LAB_CHROMIUM"), *_FLAGS, f"--user-data-dir={user.root}/web"]
        with far:
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null >/dev/null 2>&1', "sh", *argv],
                stdin=far,
                env={"PATH": "/usr/bin:/bin", "HOME": str(user.home)},
            )

    def open(self, url):
        """Returns a function that evaluates JavaScript in the new tab."""
        tab = self._call("Target.createTarget", {"url": url})
        own = self._call("Target.attachToTarget", tab | {"flatten": True})

        def evaluate(expression):
            asked = {"expression": expression, "awaitPromise": True}
            return self._call("Runtime.evaluate", asked, **own).get("result", {}).get("value")

        return evaluate

    def _call(self, method, params, **more):
        request = {"id": next(self._numbers), "method": method, "params": params, **more}
        self._link.sendall(json.dumps(request).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                chunk = self._link.recv(1 << 16)
                assert chunk, "the browser has ended"
                self._unread += chunk
            message, _, self._unread = self._unread.partition(b"\0")
            if (reply := json.loads(message)).get("id") == request["id"]:
                return reply.get("result", {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._link.close()  # which ends it
        try:
            self._process.wait(30)
        finally:
            self._process.kill()
