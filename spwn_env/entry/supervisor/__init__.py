"""A session's background process on the host, and its client."""
