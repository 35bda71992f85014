"""The progress of a pull or a build: a bar on a terminal, and a few plain lines anywhere else."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from spwn_env.util import output

Show = Callable[[int, int, str], None]  # how much is done, of how much, and that in words

_STEP = r"(?:#\d+ \[(?:\S+ +)? *|Step |STEP )(\d+)/(\d+)(?:\]| ?:) (.*)"
_SECONDS_BETWEEN_LINES = 5


def shown() -> AbstractContextManager[Show]:
    return _bar() if sys.stderr.isatty() else _lines()


@contextmanager
def of_build(what: str) -> Iterator[Callable[[str], None]]:
    """Yields what to call with each line of the builder's output."""
    output.say(f"building {what}")
    with shown() as show:

        def on_line(line: str) -> None:
            if step := re.match(_STEP, line):
                show(int(step[1]) - 1, int(step[2]), f"step {step[1]} of {step[2]}: {step[3][:60]}")

        yield on_line


@contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, text: bar.update(
            task, completed=done, total=total, description=text, refresh=True
        )


@contextmanager
def _lines() -> Iterator[Show]:
    last_line = time.monotonic()

    def show(done: int, total: int, text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            output.say(text)
            last_line = time.monotonic()

    yield show
