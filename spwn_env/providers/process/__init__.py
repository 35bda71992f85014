"""Environments that are plain processes: on this machine, in a sandbox, or over SSH."""
