"""The tokens of each tool, as the API counts them."""

import asyncio
from typing import Any

from ...errors import APIError, ToolturnError
from ...wire.definitions import check_definition
from ...wire.json import JSON, decode, encode, without
from ...wire.request import VERSION, Request, with_betas
from .review import Entry

_BASELINE = {"name": "toolturn_baseline", "input_schema": {"type": "object"}}


async def count_tokens(transport: Any, model: str, betas: list[str], entries: list[Entry]) -> None:
    """Each tool is counted beside another, so that the system prompt that any tool brings is not taken for its own."""
    headers = {"anthropic-version": VERSION} | (with_betas({}, betas) if betas else {})

    async def count(*tools: JSON, attempt: int = 0) -> int:
        loaded = [without(tool, "defer_loading") for tool in tools]
        body = {"model": model, "tools": [_BASELINE, *loaded], "messages": [{"role": "user", "content": "."}]}
        try:
            answer = await transport.fetch(Request(encode(body), headers, model, "/v1/messages/count_tokens"), 60)
            return int(decode(answer)["input_tokens"])
        except APIError as error:
            if not error.retryable or attempt == 3:
                raise
            await asyncio.sleep(min(60, 0.25 * 2**attempt if error.retry_after is None else error.retry_after))
            return await count(*tools, attempt=attempt + 1)
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, ToolturnError):
                raise
            raise ToolturnError("The server's answer holds no token count; check --base-url.") from None

    baseline = await count()
    for entry in entries:
        refused = check_definition(entry.sent, "") or entry.sent.get("type") == "mcp_toolset"  # Counts take no servers.
        entry.facts["tokens"] = None if refused else await count(entry.sent) - baseline
