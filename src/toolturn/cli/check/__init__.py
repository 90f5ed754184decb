"""`check`."""

import asyncio
import json as jsonlib
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from ...errors import ToolturnError, UsageError
from ...transport.choose import choose
from ...wire.definitions import check_definition
from ...wire.history import check_history
from ...wire.json import JSON, plain
from ...wire.repair import repair_history
from ..files import replacing
from ..target import DEFAULT_MODEL, BaseUrlOption, ModelOption
from ..terminal import JsonOption, line, out, out_json, say
from .counting import count_tokens
from .document import body_of, entries_of, listed, load_tools, read_json
from .refusals import refusals
from .review import Entry, Finding, advise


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
    if fix != bool(output) or (fix and not is_json) or str(output) == "-":
        raise UsageError("--fix and -o go together, on a JSON file: toolturn check FILE.json --fix -o OUT.json.")
    if output and output.exists() and not (output.is_file() and (force or not output.samefile(file))):
        raise UsageError(f"{output} is the input, or no file. Give -o another, or add --force to replace the input.")
    document, agent = (read_json(file), None) if is_json else load_tools(file)
    body = body_of(document, file)
    model = model or (agent.model if agent else None)
    betas = [
        *(beta or ()),
        *(b for key in ("betas", "anthropic_beta") for b in listed(body.get(key)) if type(b) is str),
    ]
    entries = entries_of(body)
    deferred = {tool.get("name") for tool in agent._plan.prefix.tools if tool.get("defer_loading")} if agent else set()
    for entry in entries:
        entry.facts["deferred"] |= entry.facts["name"] in deferred or bool(entry.tool and entry.tool.defer)
    findings = [*refusals(body, entries, model, betas), *advise(entries)]
    if exact and entries:
        transport = agent._plan.transport if agent and not base_url else choose(base_url, None, None)
        asyncio.run(count_tokens(transport, model or str(body.get("model") or DEFAULT_MODEL), betas, entries))
    _print(findings, entries, exact, json)
    if output:
        findings = _fix(document, body, entries, output, model, betas)
    raise typer.Exit(any(level == "error" or (pedantic and level == "warning") for level, _, _ in findings) + 0)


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
    entries = entries_of(mended)
    left = [*refusals(mended, entries, model, betas), *advise(entries)]
    errors = [f"  {finding.path}: {line(finding.message, 500)}" for finding in left if finding.level == "error"]
    say("\n".join([f"Wrote {path}. " + ("These need your hand:" if errors else "It has no errors."), *errors]))
    return left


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
