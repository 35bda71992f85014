"""Hosts turn a hook's input into a session, and a result into their own reply."""
