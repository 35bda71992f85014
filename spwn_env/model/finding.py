"""One line of a diagnosis."""

from typing import Literal, NamedTuple

from spwn_env.errors import SpwnEnvError


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    message: str
    remedy: str | None = None


def failed(check: str, error: SpwnEnvError) -> Finding:
    return Finding(check, "error", error.cause, error.remedy)
