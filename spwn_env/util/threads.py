"""Doing two things at once, where one of them is mostly waiting."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def beside(task: Callable[[], object]) -> Iterator[None]:
    """Run `task` in a thread during the block. Its end waits for it, and raises its failure."""
    failures: list[BaseException] = []

    def run() -> None:
        try:
            task()
        except BaseException as failure:
            failures.append(failure)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    except Exception:  # but Ctrl-C does not wait
        thread.join()
        raise
    thread.join()
    for failure in failures:
        raise failure


@contextmanager
def behind(seconds: float, task: Callable[[], object]) -> Iterator[None]:
    """Run `task` like `beside`, but give the block a head start."""
    is_over = threading.Event()
    with beside(lambda: (is_over.wait(seconds), task())):
        try:
            yield
        finally:
            is_over.set()
