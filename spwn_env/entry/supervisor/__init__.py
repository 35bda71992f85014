"""The background process of a synced session, and its client."""
