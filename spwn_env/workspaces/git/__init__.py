"""A session's own git folder, and carrying history between it and the host's."""
