"""Doing two things at once, where one of them is mostly waiting."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def beside(*tasks: Callable[[], object]) -> Iterator[None]:
    """Run each task in a thread during the block. Its end waits for them, and raises a failure."""
    with ExitStack() as running:
        for task in tasks:
            running.enter_context(_in_a_thread(task))
        yield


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
