"""The entry point of `spwn-env-claude`."""

from spwn_env.integrations.sdk import main

__all__ = ["main"]
