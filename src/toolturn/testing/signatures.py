"""Thinking signatures. Each holds digests of its text, of the content before it and of the thinking before it.

So checking needs no memory, and one fake accepts what another signed. Signatures from elsewhere are let through.
"""

import hashlib
import re

import msgspec

from ..wire.betas import THINKING_BINDING
from ..wire.content import THINKING, declined
from ..wire.json import JSON, digest
from ..wire.models import traits
from .prompt import bare, conversation, loaded_tools
from .script import Error, error

_SIGNATURE = re.compile(r"fake\.(?P<text>\w+)\.(?P<prefix>\w+)\.(?P<previous>\w*)")
_NAME = re.compile(rb'"(?:tool_)?name":"([^"]+)"')
_MODIFIED = (
    "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified. "
    "These blocks must remain as they were in the original response."
)
_UNBOUND = (
    "Invalid `signature` in `thinking` block. The block is bound to a different conversation. Remove the block, "
    'or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)

_sorted = msgspec.json.Encoder(order="sorted").encode


class Prefix:
    """Reads a request, then signs the thinking of the reply to it."""

    def __init__(self, body: JSON, betas: list[str]) -> None:
        self.refusal: Error | None = None
        self.dropped: list[JSON] = []
        self._hash = hashlib.sha256(_sorted([bare(tool) for tool in loaded_tools(body)]))
        self._deferred = {tool.get("name"): tool for tool in body.get("tools") or () if tool.get("defer_loading")}
        self._previous = ""
        self._unread: list[tuple[str, JSON]] = []  # Hashed only if thinking follows, which most tests never have.
        self._read(body, betas)

    def _read(self, body: JSON, betas: list[str]) -> None:
        binds = traits(body["model"]).binds_prefix
        binding = (body.get("thinking") or {}).get("block_binding")
        drops = THINKING_BINDING in betas and binding == {"prefix_mismatch_behavior": "drop_block"}
        for path, role, block in conversation(body):
            if block["type"] not in THINKING:
                self._unread.append((role, block))
            elif not (signed := _SIGNATURE.fullmatch(block.get("signature") or "")):
                continue
            elif signed["text"] != digest(block.get("thinking")):
                self.refusal = self.refusal or error(400, message=f"{path}: {_MODIFIED}")
            # With no thinking before it, a block may have followed any: thinking can be left out from the front.
            elif not binds or (signed["prefix"] == self._content() and self._previous in ("", signed["previous"])):
                self._previous = digest(signed[0])
            elif drops:
                self.dropped.append({"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"})
            else:
                self.refusal = self.refusal or error(400, message=f"{path}: {_UNBOUND}")

    def sign(self, content: list[JSON]) -> None:
        """Signs, in place, each thinking block that has no signature."""
        void = declined(content)
        for i, block in enumerate(content):
            kind, echoed = block["type"], i not in void
            if kind == "thinking" and "signature" not in block:
                block["signature"] = f"fake.{digest(block['thinking'])}.{self._content()}.{self._previous}"
                self._previous = digest(block["signature"]) if echoed else self._previous
            elif echoed and kind not in THINKING:
                self._unread.append(("assistant", block))

    def _content(self) -> str:
        for role, block in self._unread:
            if block["type"] == "text" and not block["text"].strip():
                continue  # A model may write it, but no client can send it back.
            data = _sorted([role, bare(block)])
            self._hash.update(data)
            if b'"tool_reference"' in data:
                for name in _NAME.findall(data):
                    self._hash.update(_sorted(self._deferred.get(name.decode())))
        self._unread.clear()
        return self._hash.hexdigest()[:16]
