"""Plumbing that knows nothing of sessions: files, messages and other programs."""
