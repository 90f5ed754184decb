"""What the API would refuse in a file, by the rules that the loop and FakeAPI keep."""

from collections.abc import Iterator
from typing import Any

from ...params import THE_LOOPS, Params
from ...wire.definitions import check_tools
from ...wire.history import check_history
from ...wire.json import JSON, clean, encode, plain
from ...wire.models import traits
from ...wire.request import SAMPLING_VERSION
from ...wire.rules import check_request
from ...wire.usage import estimate
from .review import Entry, Finding

_KNOWN = (*Params.__annotations__, *THE_LOOPS, "anthropic_version", "anthropic_beta", "fallback_credit_token")


def refusals(body: JSON, entries: list[Entry], model: str | None, betas: list[str]) -> list[Finding]:
    if "messages" not in body:
        given: list[Any] = [entry.given for entry in entries]
        found = [Finding("error", problem.path, problem.message) for problem in check_tools(given, model)]
    elif body.keys() & {"model", "tools", "max_tokens"}:
        # A cloud has the model in its address, and a conversation that was saved with its tools has no parameters.
        lacking = {} if "model" in body else {"model": "", "max_tokens": 1}
        found = list(_in_request(plain(lacking | body | ({"model": model} if model else {})), betas))
    else:
        found = [Finding("error", problem.path, problem.message) for problem in check_history(body["messages"])]
    found += [Finding("error", path, "half of a surrogate pair, as when an emoji is cut") for path in _halves(body, "")]
    refused = {".".join(finding.path.split(".")[:2]) for finding in found}
    failed = [entry for entry in entries if entry.failure and entry.path not in refused]
    return found + [Finding("warning", entry.path, f"toolturn cannot run it: {entry.failure}") for entry in failed]


def _in_request(request: JSON, betas: list[str]) -> Iterator[Finding]:
    """A file has no headers, so what another version or a beta would allow is only a warning."""
    certain = check_request(request, version=SAMPLING_VERSION, betas=[*betas, "inline-tools-"])
    yield from (Finding("error", problem.path, problem.message) for problem in certain)
    known = {problem.path for problem in certain}
    for problem in check_request(request, betas=betas):
        if problem.path not in known:
            yield Finding("warning", problem.path, f"{problem.message.rstrip('.')}. This depends on the headers.")
    for name in request:
        if name not in (*_KNOWN, *known):
            yield Finding("warning", name, "toolturn knows no such parameter. Unless it is new, the API refuses it.")
    window, size = traits(str(request["model"])).context_window, estimate(encode(request["messages"]))
    if window and size > window:
        yield Finding(
            "warning", "messages", f"about {size:,} tokens, for a context window of {window:,}. Shorten them."
        )


def _halves(value: Any, path: str) -> Iterator[str]:
    """Where text is not Unicode. The rules cannot see that, since toolturn mends it as it encodes."""
    if isinstance(value, str) and clean(value) != value:
        yield path[1:]
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _halves(inner, f"{path}.{key}")
