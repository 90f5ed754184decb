"""The betas that a request's parameters and tools need. Without its beta, each of these is a 400."""

from collections.abc import Iterator, Sequence
from typing import Any

from .json import JSON
from .models import Traits

COMPACTION = "compact-2026-09-04"
COMPACTION_EDIT = "compact-2026-01-12"
INLINE_TOOLS = "inline-tools-2026-09-15"
TOOL_REFERENCES = "mid-conversation-tool-changes-2026-07-01"
THINKING_BINDING = "thinking-binding-controls-2026-08-01"

_OF_PARAMETER = {
    "billing_policy": "user-profiles-billing-2026-10-01",
    "fallbacks": "server-side-fallback-2026-07-01",
    "resumption": "resumption-2026-10-08",
    "server_timeout_minutes": "resumption-2026-10-08",
}
_OF_DISPLAY = {"updates": "thinking-display-updates-2026-08-18", "titles": "thinking-display-titles-2026-12-01"}
_OF_TOOL = {
    "advisor_20260301": "advisor-tool-2026-03-01",
    "computer_20250124": "computer-use-2025-01-24",
    "computer_20251124": "computer-use-2025-11-24",
}
_DATE = len("2026-01-01")


def missing(given: Sequence[str], params: JSON, tools: list[JSON], model: Traits) -> list[str]:
    """Another date of the same beta will do, except that the two of compaction are different features."""
    chosen = {beta.strip()[:-_DATE] for beta in given} - {"compact-"}
    return [beta for beta in _needed(params, tools, model) if beta and beta[:-_DATE] not in chosen]


def _needed(params: JSON, tools: list[JSON], model: Traits) -> Iterator[str | None]:
    kinds = [str(tool["type"]) for tool in tools if "type" in tool]
    yield from map(_OF_PARAMETER.get, params)
    yield from map(_OF_TOOL.get, kinds)
    if "context_management" in params:
        edits = _field(params["context_management"], "edits")
        for edit in edits if edits and isinstance(edits, list) else [None]:
            yield (COMPACTION_EDIT if _field(edit, "type") == "compact_20260112" else "context-management-2025-06-27")
    if params.get("mcp_servers"):  # The later betas want a toolset for each server.
        yield "mcp-client-2025-11-20" if "mcp_toolset" in kinds else "mcp-client-2025-04-04"
    if params.get("speed") == "fast" and model.fast_is_beta:
        yield "fast-mode-2026-02-01"
    yield _OF_DISPLAY.get(str(_field(params.get("thinking"), "display")))
    if _field(params.get("thinking"), "block_binding") is not None:
        yield THINKING_BINDING
    if _field(params.get("output_config"), "task_budget"):
        yield "task-budgets-2026-03-13"


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
