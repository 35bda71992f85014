"""How the worktree's files reach an environment: bound at the same path, or synced."""
