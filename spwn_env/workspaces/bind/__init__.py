"""The `bind` workspace: the environment sees the host's worktree, at its own path."""
