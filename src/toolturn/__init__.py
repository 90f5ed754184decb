"""The Python runtime for Claude tool use."""
