"""Ways to run a command somewhere else. Everything above them needs only an `sh` there."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from spwn_env import output
from spwn_env.errors import SpwnEnvError, Unreachable

UPLOAD_SECONDS = 1800


class Transport(ABC):
    name: str  # the place, as the user knows it: "devbox"

    @abstractmethod
    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        """The host command that runs `command` there, with our standard streams.

        It works in any environment, and a word of letters and digits may be appended to it.
        `command` is ours, never a user's: other text travels over standard input.
        """

    def connect(self) -> None:  # noqa: B027
        """Get ready for `argv`, or raise Unreachable."""

    def disconnect(self) -> None:  # noqa: B027
        """End whatever `connect` left running."""

    def unreachable(self, why: str) -> Unreachable:
        return Unreachable(
            f"{self.name} does not answer: {why}", "Try again when it is back. Nothing is lost."
        )

    def put(self, source: Path, target: str) -> None:
        """Copy a large file there."""
        with source.open("rb") as content:
            copied = subprocess.run(
                self.argv(["sh", "-c", 'cat >"$0"', target]),
                stdin=content,
                capture_output=True,
                timeout=UPLOAD_SECONDS,
            )
        if copied.returncode:
            raise SpwnEnvError(
                f"Could not copy {source} to {self.name}: {output.harmless(copied.stderr).strip()}",
                "Check the free space there, then try again.",
            )
