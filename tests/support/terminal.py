"""A program on a real pseudo-terminal, with the screen that a person would see."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pyte

# Takes the terminal as its controlling one. A preexec_fn is not safe beside the tests' threads.
_TAKE_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
for name in ("SIGPIPE", "SIGXFSZ", "SIGHUP", "SIGINT", "SIGQUIT"):
    signal.signal(getattr(signal, name), signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class _Screen(pyte.Screen):
    def report_device_status(self, *args, **options):
        """pyte rejects the private form of this query, which agents send."""

    def select_graphic_rendition(self, *args, **options):
        """Colours do not matter here."""


class Terminal:
    def __init__(self, argv, *, env, cwd, rows=40, columns=120):
        self.received = b""
        self._read_to = 0
        self._screen = _Screen(columns, rows)
        self._stream, self._shown_to = pyte.ByteStream(self._screen), 0
        self._master, slave = os.openpty()
        self.resize(rows, columns)
        self.process = subprocess.Popen(
            [sys.executable, "-ISc", _TAKE_TERMINAL, *map(os.fspath, argv)],
            env=env,
            cwd=cwd,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
        )
        os.close(slave)

    @property
    def text(self):
        """All output so far, with plain line ends."""
        return os.fsdecode(self.received).replace("\r\n", "\n")

    @property
    def screen(self):
        self._stream.feed(self.received[self._shown_to :])
        self._shown_to = len(self.received)
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._screen.resize(rows, columns)

    def type(self, keys):
        os.write(self._master, os.fsencode(keys))

    def expect(self, pattern, timeout=60):
        """The next match of a regular expression in the output."""
        search = re.compile(pattern).search
        match = self._until(lambda: search(self.text, self._read_to), repr(pattern), timeout)
        self._read_to = match.end()
        return match

    def expect_screen(self, pattern, timeout=60):
        return self._until(lambda: re.search(pattern, self.screen), repr(pattern), timeout)

    def shows(self, text):
        while self._read(0.05) and text not in self.screen:
            if not select.select([self._master], [], [], 0)[0]:
                break
        return text in self.screen

    def wait(self, timeout=60):
        """Read to the end, and return the exit code."""
        self._until(lambda: self.process.poll() is not None, "the end", timeout)
        while self._read(0):
            pass
        return self.process.returncode

    def close(self):
        """As a terminal multiplexer kills a pane: hang up, then insist."""
        if self._master is None:
            return
        os.close(self._master)
        self._master = None
        try:
            self.process.wait(3)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _until(self, condition, what, timeout):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            if not self._read(0.05) and ended:
                raise AssertionError(
                    f"exit {self.process.returncode} before {what}:\n{self.screen}"
                )
            assert time.monotonic() < deadline, f"gave up waiting for {what}:\n{self.screen}"

    def _read(self, timeout):
        chunk = b""
        if select.select([self._master], [], [], timeout)[0]:
            with suppress(OSError):  # Linux reports the far end's closing as EIO
                chunk = os.read(self._master, 1 << 16)
            if not chunk:
                time.sleep(min(timeout, 0.01))
        self.received += chunk
        return bool(chunk)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
