"""Where environments run. base.py says what a provider does, and support.py what each can do."""
