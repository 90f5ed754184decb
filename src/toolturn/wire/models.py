"""What each model accepts, on each platform. A name that is not in the table gets the benefit of the doubt."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

_NAME = re.compile(
    r"claude-(?:(?P<family>[a-z]+)-(?P<major>\d)(?:[-.](?P<minor>\d))?(?!\d)"
    r"|(?P<old_major>\d)(?:[-.](?P<old_minor>\d))?-(?P<old_family>[a-z]+))"
)
_NEWEST = {"opus": (5, 6), "sonnet": (5, 6), "fable": (5, 2), "mythos": (5, 2), "haiku": (5, 5)}


@dataclass(frozen=True, slots=True)
class Traits:
    claude: bool = False
    """Whether the name is that of a Claude model."""
    forcing: bool = True
    """Accepts `tool_choice` `any` and `tool`."""
    sampling: bool = True
    """Accepts `temperature`, `top_p` and `top_k` (Claude models only under API version 2023-06-01)."""
    prefill: bool = True
    """Accepts a request that ends in an assistant message."""
    budget_thinking: bool = True
    """Accepts `thinking.type` `enabled`."""
    binds_prefix: bool = False
    """Refuses thinking that was written after a different prefix."""
    system_role: bool = False
    """Takes `role: "system"` messages."""
    async_tools: bool = False
    """Takes results with `status: "running"`."""
    compaction: bool = False
    """Has the API's compaction."""
    tool_search: bool = False
    """Takes `defer_loading` and `tool_reference`."""
    fast_is_beta: bool = False
    """Needs a beta for `speed: "fast"`."""
    wide_strict: bool = False
    """Takes 256 strict tools and has no caps on their parameters."""
    inline_tools: bool = True
    """Takes a tool's definition in a system message. Elsewhere an added tool must be declared in `tools`."""
    automatic_cache: bool = True
    """Takes a top-level `cache_control`."""
    max_tokens: int | None = None
    context_window: int | None = None


@lru_cache(maxsize=256)
def traits(model: str, platform: str = "anthropic") -> Traits:
    """`model` is its name on any platform. `platform` is as a transport gives it."""
    on_aws = platform in ("bedrock", "mantle")
    served = Traits(
        "claude" in model, inline_tools=not on_aws and platform != "vertex", automatic_cache=platform != "bedrock"
    )
    if not (name := _NAME.search(model.lower())):
        return served
    family = name["family"] or name["old_family"]
    version = int(name["major"] or name["old_major"]), int(name["minor"] or name["old_minor"] or 0)
    frontier = family in ("fable", "mythos")
    binds_prefix = version >= ((5, 1) if frontier else (5, 5))
    listed = version <= _NEWEST.get(family, (0, 0))
    return replace(
        served,
        claude=True,
        forcing=not (listed and binds_prefix and family != "haiku"),
        sampling=version <= (4, 6),
        prefill=version < (4, 6),
        budget_thinking=version < (4, 7),
        binds_prefix=binds_prefix,
        system_role=version >= (4, 8) and (family, version) != ("sonnet", (5, 0)),
        async_tools=version >= (4, 8) and not on_aws,
        compaction=version >= (4, 6) and not on_aws,
        tool_search=version >= (4, 5),
        fast_is_beta=version <= (5, 0),
        wide_strict=family in ("opus", "sonnet") and version >= (5, 6) and platform == "anthropic",
        max_tokens=_max_tokens(family, version),
        context_window=1_000_000 if version >= (4, 6) else 200_000,
    )


def _max_tokens(family: str, version: tuple[int, int]) -> int:
    if version >= (4, 6):
        return 128_000
    if version >= (3, 7):
        return 32_000 if family == "opus" and version < (4, 5) else 64_000
    return 8_192 if version == (3, 5) else 4_096
