"""What an environment has besides a worktree. Each is written once for all providers."""
