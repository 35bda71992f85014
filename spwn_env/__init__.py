"""A container, a remote machine or a pod for each coding-agent session."""

__version__ = "0.1.0"
