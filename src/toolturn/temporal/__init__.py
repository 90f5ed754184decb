"""Runs on a fleet of Temporal workers. Only ids and statuses cross Temporal: the journal stays the one record."""

try:
    import temporalio as _  # noqa: F401
except ImportError as error:
    raise ImportError("toolturn.temporal needs the temporalio package: pip install 'toolturn[temporal]'") from error

from .activity import worker
from .remote import Remote

__all__ = ["Remote", "worker"]
