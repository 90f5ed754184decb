"""`runs`, `show` and `delete`: the commands that need only the journal, and load no code of the user's."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from . import report
from .journals import JournalOption, RunArgument, find_id, find_run, open_journal
from .terminal import JsonOption, exact, line, out, out_json, say


def runs(
    status: Annotated[str | None, typer.Option(metavar="STATUS", help="Only these: waiting, done, ...")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only the newest N.")] = None,
    journal: JournalOption = None,
    json: JsonOption = False,
) -> None:
    """List the runs in the journal, newest first.

    Example:
      toolturn runs --status waiting --json
    """
    stored = open_journal(journal)
    entries = stored.list(status, limit=limit)  # type: ignore[arg-type]
    if json:
        out_json([asdict(e) | {"created": e.created.isoformat(), "updated": e.updated.isoformat()} for e in entries])
    elif entries:
        rows = [(e.id, e.status, f"{e.created.astimezone():%Y-%m-%d %H:%M:%S}") for e in entries]
        width = max(len(entry.id) for entry in entries)
        out("\n".join(f"{id:{width}}  {state:9}  {time}" for id, state, time in [("ID", "STATUS", "STARTED"), *rows]))
    else:
        say(f"No {status + ' ' if status else ''}runs in {stored._store.name}.")


def show(run: RunArgument, journal: JournalOption = None, json: JsonOption = False) -> None:
    """Print a run: its conversation, its cost and what it waits for.

    Example:
      toolturn show 3f9c
    """
    stored = open_journal(journal)
    found = find_run(stored, run)
    if json:
        out_json(report.as_json(found) | {"messages": found.messages})
        return
    for message in found.messages:
        out(f"{message['role']}:\n" + _indented(_content(message.get("content", ""))) + "\n")
    out("\n".join([report.summary(found), found.id, *report.next_steps(found, stored)]))


def delete(
    ids: Annotated[list[str], typer.Argument(metavar="RUN...", help="Ids, or enough of each to be unique.")],
    journal: JournalOption = None,
) -> None:
    """Remove runs from the journal. Later runs of the same chat keep their history.

    Example:
      toolturn delete 3f9c
    """
    stored = open_journal(journal)
    for id in dict.fromkeys(find_id(stored, given) for given in ids):
        stored.delete(id)
        say(f"Deleted {id}.")


def _content(content: Any) -> str:
    return "\n".join(map(_block, content)) if isinstance(content, list) else str(content)


def _block(block: dict[str, Any]) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"name": name, "input": input, "id": id}:
            return f"[call {line(id)}] {line(name)} {exact(input)}"
        case {"type": "tool_result", "tool_use_id": id}:
            kind = "error" if block.get("is_error") else "result"
            return f"[{kind} {line(id)}]\n{_indented(_content(block.get('content', '')))}"
    return f"[{line(block.get('type'))}]"


def _indented(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")
