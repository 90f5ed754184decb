"""A scripted Messages API on loopback, for tests that need no key and no network."""

from .api import FakeAPI
from .script import Step, broken, call, error, pause, raw, raw_call, reply, thinking

__all__ = ["FakeAPI", "Step", "broken", "call", "error", "pause", "raw", "raw_call", "reply", "thinking"]
