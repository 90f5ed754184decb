"""On-demand compaction: its rules, and a summary that the fake writes itself.

A block's signature holds digests of the block and of what it stands for, so checking one needs no memory.
"""

import hashlib
import re
from collections.abc import Iterator

from ..wire.betas import COMPACTION
from ..wire.blocks import Problem
from ..wire.content import TOOL_CHANGES, is_running, open_server_calls
from ..wire.json import JSON, digest
from ..wire.models import traits
from . import signatures
from .prompt import conversation
from .script import Reply, reply
from .usage import tokens

_SIGNATURE = re.compile(r"fake\.(?P<content>\w+)\.(?P<tool_changes>\w+)\.(?P<before>\w+)\.(?P<after>\w+)")


class Prefix(signatures.Prefix):
    """Reads a signed block as the messages that it replaces, so the thinking in the turns kept after it stays valid."""

    before = ""
    """The digest of the tools and the system prompt."""
    after = ""
    """The chain's latest link."""

    def _content(self) -> str:
        unread, so_far = self._unread, self._hash.hexdigest()[:16]
        for role, block in unread:
            self.before = self.before or (role and so_far)
            signed = _signature(block)
            if signed and signed["before"] == so_far:
                link = signed["after"]
            else:
                self._unread = [(role, block)]
                if (link := super()._content()) == so_far:
                    continue
            # A chain of digests, as a running hash could not be taken up again from a signature.
            self._hash, self.after = hashlib.sha256(link.encode()), link
            so_far = self._hash.hexdigest()[:16]
        self._unread = []
        return so_far

    def summary(self, body: JSON, input_tokens: int) -> Reply:
        blocks = [block for _, role, block in conversation(body) if role]
        opening = next((block["text"] for block in blocks if block["type"] == "text"), "")
        text = next((b["content"] for b in blocks if b["type"] == "compaction" and b.get("content")), None)
        block: JSON = {"type": "compaction", "content": text or f"A summary. The conversation began: {opening:.200}"}
        if changes := [c for b in blocks for c in b.get("tool_changes") or [b] if c["type"] in TOOL_CHANGES]:
            block["tool_changes"] = changes
        self._content()
        digests = [digest(block.get(field)) for field in ("content", "tool_changes")]
        block["signature"] = ".".join(["fake", *digests, self.before, self.after])
        billed = {"type": "compaction", "input_tokens": input_tokens, "output_tokens": tokens(block)}
        usage = {"input_tokens": 0, "output_tokens": 0, "iterations": [billed]}
        return reply(block, stop_reason="compaction", usage=usage)


def _signature(block: JSON) -> re.Match[str] | None:
    return _SIGNATURE.fullmatch(block.get("signature") or "") if block["type"] == "compaction" else None


def check_compaction(body: JSON, betas: list[str]) -> Iterator[Problem]:
    """For a request that breaks no other rule."""
    blocks = [(path, block) for path, role, block in conversation(body) if role]
    if body.get("compaction") is not None:
        yield from _check_parameter(body, [block for _, block in blocks], betas)
    for index, (path, block) in enumerate(blocks):
        if block["type"] != "compaction" or not block.get("signature"):
            continue
        if COMPACTION not in betas:
            yield Problem(path, f"a signed `compaction` block needs the beta `{COMPACTION}`")
        if index:
            yield Problem(path, "the `compaction` block must be the first block", "compaction_block_misplaced")
        if any(edit["type"].startswith("compact_") for edit in (body.get("context_management") or {}).get("edits", ())):
            yield Problem(path, "a signed `compaction` block cannot be sent with a compaction edit")
        signed = _signature(block)
        for field in ("content", "tool_changes"):
            if signed and signed[field] != digest(block.get(field) or None):
                yield Problem(path, f"`{field}` is not as it was returned", f"compaction_{field}_mismatch")


def _check_parameter(body: JSON, blocks: list[JSON], betas: list[str]) -> Iterator[Problem]:
    if COMPACTION not in betas:
        yield Problem("compaction", f"this parameter needs the beta `{COMPACTION}`")
    if not isinstance(body["compaction"], dict) or body["compaction"].get("type") != "summarize":
        yield Problem("compaction.type", "Input should be 'summarize'")
    if (model := traits(body["model"])).claude and not model.compaction:
        yield Problem("compaction", "not supported on this model")
    excluded = {
        "`context_management`": body.get("context_management"),
        "`stop_sequences`": body.get("stop_sequences"),
        "`output_config.format`": (body.get("output_config") or {}).get("format"),
        "a forced `tool_choice`": (body.get("tool_choice") or {}).get("type") in ("any", "tool"),
        "a running or late result": any(map(is_running, blocks)),
    }
    yield from (Problem("compaction", f"cannot be combined with {name}") for name, given in excluded.items() if given)
    if open_server_calls(blocks):
        yield Problem("messages", "the last `assistant` turn is not finished", "compaction_incomplete_turn")
