"""A run: its facts, the state derived from them, and the one driver."""
