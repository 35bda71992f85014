"""A two-way sync between the worktree and a copy of it that has a git repository of its own."""
