"""A build's progress: a bar on a terminal, and a few plain lines anywhere else."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spwn_env import output

_STEP = r"(?:#\d+ \[(?:\S+ +)? *|Step )(\d+)/(\d+)(?:\]| :) (.*)"
_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress(what: str) -> Iterator[Callable[[str], None]]:
    """Yields what to call with each line of the builder's output."""
    output.say(f"building {what}")
    with (_bar if sys.stderr.isatty() else _lines)() as show:

        def on_line(line: str) -> None:
            if step := re.match(_STEP, line):
                show(int(step[1]), int(step[2]), step[3][:60])

        yield on_line


@contextmanager
def _bar() -> Iterator[Callable[[int, int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda step, steps, text: bar.update(
            task, completed=step - 1, total=steps, description=text, refresh=True
        )


@contextmanager
def _lines() -> Iterator[Callable[[int, int, str], None]]:
    last_line = time.monotonic()

    def show(step: int, steps: int, text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            output.say(f"step {step} of {steps}: {text}")
            last_line = time.monotonic()

    yield show
