"""A scripted Messages API on loopback, for tests that need no key and no network.

Names are imported when first used, since pytest loads this package's plugin into every session.
"""

from typing import TYPE_CHECKING

from ..lazy import export as _export

if TYPE_CHECKING:
    from .api import FakeAPI
    from .difference import Divergence
    from .inventing import invent
    from .replaying import replay, replay_sync
    from .script import Step, broken, call, error, pause, raw, raw_call, reply, thinking

__all__ = [
    "Divergence", "FakeAPI", "Step", "broken", "call", "error", "invent", "pause", "raw", "raw_call", "replay",
    "replay_sync", "reply", "thinking",
]  # fmt: skip

_HOMES = {
    "api": "FakeAPI",
    "difference": "Divergence",
    "inventing": "invent",
    "replaying": "replay replay_sync",
    "script": "Step broken call error pause raw raw_call reply thinking",
}
_export(__name__, _HOMES)
