"""A container, a remote machine or a pod for each coding-agent session."""

from typing import TYPE_CHECKING

from spwn_env.errors import SpwnEnvError

if TYPE_CHECKING:
    from spwn_env.api import Environment, down, up

__version__ = "0.1.0"
__all__ = ["Environment", "SpwnEnvError", "down", "up"]


def __getattr__(name: str) -> object:
    # Lazily: a hook that has nothing to do should not pay for the lifecycle's imports.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from spwn_env import api

    return getattr(api, name)
