"""Every failure that a user can meet says what happened, then what to do."""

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


class Lost(SpwnEnvError):
    """A stopped environment will never start again, so a new one takes its place."""
