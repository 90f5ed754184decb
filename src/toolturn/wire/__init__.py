"""The Messages API as data. Nothing here does I/O."""
