"""`check`. The rules are those that the loop and FakeAPI keep; this finds which of them apply to a file."""

import asyncio
import json as jsonlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import jsonfile
from ..errors import APIError, DefinitionError, ToolturnError, UsageError
from ..tools.tool import as_tool
from ..transport.choose import choose
from ..wire.definitions import check_definition, check_tools
from ..wire.history import check_history
from ..wire.json import JSON, clean, decode, encode, nests_deeper, plain, without
from ..wire.models import traits
from ..wire.repair import repair_history
from ..wire.request import SAMPLING_VERSION, VERSION, Request, with_betas
from ..wire.rules import check_request
from ..wire.usage import estimate
from .files import replacing
from .review import Entry, Finding, advise, read_entry
from .target import DEFAULT_MODEL, BaseUrlOption, ModelOption, load
from .terminal import JsonOption, line, out, out_json, say

MAX_DEPTH = 200
_BASELINE = {"name": "toolturn_baseline", "input_schema": {"type": "object"}}


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON (tools, messages or a request), or a TARGET.")],
    fix: Annotated[bool, typer.Option("--fix", help="Write a mended copy to -o.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="For --fix.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let OUT be FILE itself.")] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Have the API count the tools' tokens. It is free.")] = False,
    pedantic: Annotated[bool, typer.Option("--pedantic", help="Exit with 1 on a warning too.")] = False,
    beta: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Sent with the request. Repeatable.")] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    json: JsonOption = False,
) -> None:
    """Find what the API would refuse in tools, a list of messages or a saved request, and where.

    Tools are Python, or JSON in Anthropic's, OpenAI's or MCP's form. It also tells which of them toolturn rewrites,
    which lack a description, are easy to confuse or unfit for strict mode, and the tokens that each adds to a request.
    Nothing is sent without --exact. The exit code is 1 if the API would refuse the file or, with --fix, the copy.

    Examples:
      toolturn check shop.py
      toolturn check request.json --fix -o mended.json
    """
    suffix = Path(file).suffix.lower()
    is_json = suffix == ".json" or (suffix != ".py" and os.path.exists(file) and not os.path.isdir(file))
    if fix != bool(output) or (fix and not is_json):
        raise UsageError("--fix and -o go together, on a JSON file: toolturn check FILE.json --fix -o OUT.json.")
    if output and output.exists() and not (output.is_file() and (force or not output.samefile(file))):
        raise UsageError(f"{output} is the input, or no file. Give -o another, or add --force to replace the input.")
    document, agent = (_read(file), None) if is_json else _load(file)
    body = _body(document, file)
    model = model or (agent.model if agent else None)
    betas = [*(beta or ()), *(b for key in ("betas", "anthropic_beta") for b in _list(body.get(key)) if type(b) is str)]
    entries = _entries(body)
    deferred = {tool.get("name") for tool in agent._plan.prefix.tools if tool.get("defer_loading")} if agent else set()
    for entry in entries:
        entry.facts["deferred"] |= entry.facts["name"] in deferred or bool(entry.tool and entry.tool.defer)
    findings = [*_refusals(body, entries, model, betas), *advise(entries)]
    if exact and entries:
        transport = agent._plan.transport if agent and not base_url else choose(base_url, None, None)
        asyncio.run(_count(transport, model or str(body.get("model") or DEFAULT_MODEL), betas, entries))
    _print(findings, entries, exact, json)
    if output:
        findings = _fix(document, body, entries, output, model, betas)
    raise typer.Exit(any(level == "error" or (pedantic and level == "warning") for level, _, _ in findings) + 0)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _entries(body: JSON) -> list[Entry]:
    return [read_entry(index, item) for index, item in enumerate(_list(body.get("tools")))]


def _read(file: str) -> Any:
    if nests_deeper(document := jsonfile.document(file), MAX_DEPTH):
        raise UsageError(f"{file}: it nests deeper than {MAX_DEPTH} levels; check that it is the right file.")
    return document


def _load(target: str) -> tuple[JSON, Any]:
    try:
        agent, tools, _ = load(target)
        return {"tools": [as_tool(tool) if callable(tool) else _as_json(tool) for tool in tools]}, agent
    except (UsageError, DefinitionError) as error:
        if isinstance(error, DefinitionError) or isinstance(error.__context__, DefinitionError):
            raise ToolturnError(str(error)) from None  # A finding, with the exit code of one.
        raise


def _as_json(tool: Any) -> Any:
    try:
        return plain(tool)
    except TypeError as error:
        raise DefinitionError(f"One of the tools is neither a function nor a definition: {error}.") from None


def _body(document: Any, file: str) -> JSON:
    """The file as a request, or as the part of one that it is."""
    match document:
        case {"messages": _} | {"tools": list()}:
            return document  # type: ignore[no-any-return]
        case {"result": {"tools": list(tools)}}:
            return {"tools": tools}
        case {"functions": list(items)}:
            return _functions(items)
        case [*items] if any(isinstance(item, dict) and "role" in item for item in items):
            return {"messages": items}
        case [*items] if any(isinstance(item, dict) and item.keys() & {"name", "type", "function"} for item in items):
            openai = any(isinstance(item, dict) and "parameters" in item for item in items)
            return _functions(items) if openai else {"tools": items}
        case dict() if document.keys() & {"input_schema", "inputSchema", "parameters", "function"}:
            return {"tools": [document]}
    raise UsageError(f'{file} holds no tools and no messages. Give a list of either, or a request with "messages".')


def _functions(items: list[Any]) -> JSON:
    """In OpenAI's older form, a function that takes nothing may have no `parameters`, and so no sign of its form."""
    signs = {"type", "function", "input_schema", "inputSchema", "parameters"}
    return {"tools": [f | {"parameters": {}} if isinstance(f, dict) and not signs & f.keys() else f for f in items]}


def _refusals(body: JSON, entries: list[Entry], model: str | None, betas: list[str]) -> list[Finding]:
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


def _fix(document: Any, body: JSON, entries: list[Entry], path: Path, model: Any, betas: list[str]) -> list[Finding]:
    """Write the copy, in which what is legal stays as it is. Returns what is still wrong with it."""
    mended = plain(body)
    if "messages" in body and check_history(body["messages"]):
        try:
            mended["messages"] = repair_history(body["messages"])
        except UsageError as error:
            raise ToolturnError(f"Nothing was written. {error}") from None
    if entries:
        mended["tools"] = [plain(e.sent if check_definition(e.given, "") else e.given) for e in entries]
    whole = mended if body is document else next(iter(mended.values()))
    with replacing(path) as copy:
        copy.write(jsonlib.dumps(whole, indent=2, ensure_ascii=False).encode() + b"\n")
    entries = _entries(mended)
    left = [*_refusals(mended, entries, model, betas), *advise(entries)]
    errors = [f"  {finding.path}: {line(finding.message, 500)}" for finding in left if finding.level == "error"]
    say("\n".join([f"Wrote {path}. " + ("These need your hand:" if errors else "It has no errors."), *errors]))
    return left


async def _count(transport: Any, model: str, betas: list[str], entries: list[Entry]) -> None:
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


def _print(findings: list[Finding], entries: list[Entry], exact: bool, json: bool) -> None:
    names, counts = {entry.path: entry.facts["name"] for entry in entries}, Counter(f.level for f in findings)
    named: list[JSON] = [f._asdict() | {"tool": names.get(".".join(f.path.split(".")[:2]))} for f in findings]
    named.sort(key=lambda finding: ("error", "warning", "note").index(finding["level"]))
    tools = [entry.facts for entry in entries]
    tokens = sum(tool["tokens"] or 0 for tool in tools if not tool["deferred"])
    if json:
        return out_json(
            {"ok": not counts["error"], "findings": named, "tools": tools, "tokens": tokens, "exact": exact}
        )
    if tools:
        width = max(len(line(tool["name"], 40)) for tool in [*tools, {"name": "tool"}])
        out(f"{'tool':{width}}  tokens  strict")
        for tool in tools:
            remarks = ["deferred"] * tool["deferred"] + [tool["strict_reason"]] * bool(tool["strict_reason"])
            remarks += [f"no description for {', '.join(tool['undescribed'])}"] * bool(tool["undescribed"])
            size = "-" if tool["tokens"] is None else f"{tool['tokens']:,}"
            name, strict = line(tool["name"], 130), tool["strict"] or "-"
            out(f"{name:{width}}  {size:>6}  {strict:6}  {line('; '.join(remarks))}".rstrip())
        how = "counted by the API" if exact else "an estimate; --exact has the API count them"
        out(f"The definitions add {tokens:,} tokens to every request ({how}).\n")
    for finding in named:
        whose = f" ({finding['tool']})" if finding["tool"] not in (None, finding["path"]) else ""
        out(f"{finding['level']}: {line(finding['path'] + whose)}: {line(finding['message'], 500)}")
    out(", ".join(f"{counts[level]} {level}{'s' * (counts[level] != 1)}" for level in ("error", "warning")) + ".")
    return None
