"""The Python runtime for Claude tool use.

Names are imported when first used, so that the command line and `Toolbox` do not pay for the loop.
"""

from typing import TYPE_CHECKING

from .lazy import export as _export

if TYPE_CHECKING:
    from .agent import Agent
    from .errors import (
        APIError,
        DefinitionError,
        JournalError,
        RunBusy,
        RunIncomplete,
        ToolError,
        ToolturnError,
        UsageError,
    )
    from .limits import Limits
    from .loop.events import Event
    from .loop.journal import Journal
    from .loop.run import Run
    from .tools.call import Answer, Approve, Call, Deny, Retry
    from .tools.context import Context
    from .tools.paging import read_result
    from .tools.results import Blocks, Document, Image, SearchResult
    from .tools.tool import Tool, tool
    from .tools.toolbox import Toolbox
    from .wire.history import check_history
    from .wire.repair import repair_history

__all__ = [
    "APIError", "Agent", "Answer", "Approve", "Blocks", "Call", "Context", "DefinitionError", "Deny", "Document",
    "Event", "Image", "Journal", "JournalError", "Limits", "Retry", "Run", "RunBusy", "RunIncomplete", "SearchResult",
    "Tool", "ToolError", "Toolbox", "ToolturnError", "UsageError", "check_history", "read_result", "repair_history",
    "tool",
]  # fmt: skip

_HOMES = {
    "agent": "Agent",
    "errors": "APIError DefinitionError JournalError RunBusy RunIncomplete ToolError ToolturnError UsageError",
    "limits": "Limits",
    "loop.events": "Event",
    "loop.journal": "Journal",
    "loop.run": "Run",
    "tools.call": "Answer Approve Call Deny Retry",
    "tools.context": "Context",
    "tools.paging": "read_result",
    "tools.results": "Blocks Document Image SearchResult",
    "tools.tool": "Tool tool",
    "tools.toolbox": "Toolbox",
    "wire.history": "check_history",
    "wire.repair": "repair_history",
}
_export(__name__, _HOMES)
