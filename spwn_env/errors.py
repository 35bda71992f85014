"""Every failure that a user can meet says what happened, then what to do."""

import errno
import subprocess
from typing import Literal, NamedTuple

COULD_NOT_ENTER = 125


class SpwnEnvError(Exception):
    """An environment could not be made, entered or removed."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class UsageError(SpwnEnvError):
    """A bad argument or config."""

    exit_code = 2


class Unreachable(SpwnEnvError):
    """The engine, machine or cluster does not answer: no reason to create again, or to forget."""


class SetupFailed(SpwnEnvError):
    """The environment runs, but a setup step or a service failed. A terminal can still enter."""


class Lost(SpwnEnvError):
    """A stopped environment will never start again, so a new one takes its place."""


class CopyFailed(SpwnEnvError):
    """A fork could not get its parent's environment, so it starts clean."""


# What can go wrong through no bug of ours, and so gets no traceback.
FAILURES = (SpwnEnvError, OSError, subprocess.TimeoutExpired)


def explain(error: SpwnEnvError | OSError | subprocess.TimeoutExpired) -> SpwnEnvError:
    if isinstance(error, SpwnEnvError):
        return error
    if isinstance(error, subprocess.TimeoutExpired):
        return SpwnEnvError(
            f"{error.cmd[0]} did not finish within {error.timeout:.0f} s.",
            "Try again with --verbose to see the command.",
        )
    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SpwnEnvError(
            f"The disk is full{where}.", "Free some space (`spwn-env gc` may help) and try again."
        )
    return SpwnEnvError(f"{error.strerror or error}{where}.", "Fix that, then try again.")


class Finding(NamedTuple):
    """One line of a diagnosis."""

    check: str
    status: Literal["ok", "warning", "error"]
    message: str
    remedy: str | None = None


def failed(check: str, error: SpwnEnvError) -> Finding:
    return Finding(check, "error", error.cause, error.remedy)
