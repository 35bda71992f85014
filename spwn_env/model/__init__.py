"""The data that the rest shares: what is wanted, what is recorded, and what is to be made."""
