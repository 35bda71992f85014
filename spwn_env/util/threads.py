"""Doing two things at once, where one of them is mostly waiting."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_HEAD_START = 0.08  # seconds


@contextmanager
def beside(*tasks: Callable[[], object]) -> Iterator[None]:
    """Run each task in a thread during the block. Its end waits for them, and raises a failure."""
    with ExitStack() as running:
        for task in tasks:
            running.enter_context(_in_a_thread(task))
        yield


@contextmanager
def behind(task: Callable[[], object]) -> Iterator[None]:
    """`beside`, with a head start for the block. A busy thread would hold up each of its calls,
    on its way to the long wait that the task is to fill."""
    is_over = threading.Event()
    with beside(lambda: (is_over.wait(_HEAD_START), task())):
        try:
            yield
        finally:
            is_over.set()


def together(first: Callable[[], object], *others: Callable[[], object]) -> None:
    with beside(*others):
        first()


@contextmanager
def _in_a_thread(task: Callable[[], object]) -> Iterator[None]:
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
