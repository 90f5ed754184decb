"""The Messages parameters that an agent passes through, under their API names."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from .errors import DefinitionError
from .transport.choose import check_headers
from .wire.json import JSON, plain
from .wire.request import with_betas

Object = Mapping[str, Any]


class Params(TypedDict, total=False):
    max_tokens: int | None
    thinking: Object | None
    output_config: Object | None
    stop_sequences: Sequence[str] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    metadata: Object | None
    service_tier: Literal["auto", "standard_only"] | None
    speed: Literal["standard", "fast"] | None
    inference_geo: str | None
    cache_control: Object | None
    container: str | Object | None
    context_management: Object | None
    mcp_servers: Sequence[Object] | None
    fallbacks: Sequence[Object] | Literal["default"] | None
    resumption: Object | None
    server_timeout_minutes: int | None
    billing_policy: Object | None
    diagnostics: Object | None
    betas: Sequence[str] | None
    user_profile_id: str | None
    workspace_id: str | None
    extra_body: Object | None
    extra_headers: Mapping[str, str] | None


_HEADERS = {"user_profile_id": "anthropic-user-profile-id", "workspace_id": "anthropic-workspace-id"}
THE_LOOPS = ("model", "messages", "stream", "system", "tools", "tool_choice", "thread", "compaction")


def split(params: Params) -> tuple[JSON, dict[str, str]]:
    """The fields of the body, and the headers."""
    for name in params.keys() - Params.__annotations__.keys():
        near = difflib.get_close_matches(name, [*Params.__annotations__, "tools", "system", "journal", "limits"], 1)
        hint = f"Did you mean {near[0]!r}?" if near else "A parameter that is newer than toolturn goes in extra_body."
        hint = "Use agent.stream(...) for events." if name == "stream" else hint
        raise TypeError(f"Agent() got an unexpected keyword argument {name!r}. {hint}")
    given: JSON = {name: value for name, value in params.items() if value is not None}
    for name, value in given.items():
        if Params.__annotations__[name] in (Object | None, Mapping[str, str] | None) and not isinstance(value, Mapping):
            raise DefinitionError(f"{name} must be a dict, in the form that the API takes, not {value!r:.100}.")
    headers = check_headers(dict(given.pop("extra_headers", {})))
    headers |= {header: given.pop(name) for name, header in _HEADERS.items() if name in given}
    if betas := given.pop("betas", None):
        headers = with_betas(headers, [betas] if isinstance(betas, str) else betas)
    if isinstance(given.get("stop_sequences"), str):
        given["stop_sequences"] = [given["stop_sequences"]]
    extra = given.pop("extra_body", {})
    for name in extra.keys() & THE_LOOPS:
        raise DefinitionError(f"extra_body cannot set {name!r}, which the loop depends on; remove it.")
    body: JSON = plain(given | dict(extra))
    if type(body.get("max_tokens", 1)) is not int or body.get("max_tokens", 1) < 1:
        raise DefinitionError(f"max_tokens must be a whole number above 0, not {body['max_tokens']!r}.")
    return body, check_headers(headers)
