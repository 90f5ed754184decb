"""The requests of one run, built from its state. Each message is encoded once."""

from ..wire.betas import COMPACTION, COMPACTION_EDIT, INLINE_TOOLS, TOOL_REFERENCES
from ..wire.content import blocks_of, is_direct
from ..wire.json import JSON, encode, without
from ..wire.markers import lifetimes
from ..wire.request import Prefix, Request, with_betas
from ..wire.usage import context_tokens, estimate
from . import choice
from .facts import Replied
from .outbox import is_tool_change
from .state import State


class Requests:
    def __init__(self, prefix: Prefix, state: State) -> None:
        self.state, self.prefix = state, prefix
        self.encoded: list[bytes] = []
        self.sizes: list[int] = []
        """About how many tokens each message takes in the prompt."""
        self.tokens = 0
        """About how many the next request will read."""
        self.measured = False
        """Whether that starts from the API's own count."""
        self._messages: list[JSON] | None = None
        self._marked: list[str] = []
        self._betas: dict[str, None] = {}
        self._from_code: set[str] = set()

    def catch_up(self) -> None:
        state, prefix = self.state, self.prefix
        # A run keeps the tools and system prompt that it began with: its thinking and cache are bound to them.
        if state.tools != prefix.tools or state.start.system != prefix.system:
            self.prefix = prefix.replace(system=state.start.system, tools=state.tools)
        if state.messages is not self._messages:
            self._messages, self.encoded, self.sizes, self._marked = state.messages, [], [], []
            self.tokens, self.measured = self.prefix.tokens, False
        for message in state.messages[len(self.encoded) :]:
            self.encoded.append(encoded := encode(message))
            self.sizes.append(self._size(message, encoded))
            if state.last and message.get("content") is state.last.content and (count := _context_after(state.last)):
                self.tokens, self.measured = count, True
                continue
            self.tokens += self.sizes[-1]
            if b'"cache_control"' in encoded:
                self._marked += lifetimes([message])
            if message["role"] != "user":
                self._note_betas(message)

    def _size(self, message: JSON, encoded: bytes) -> int:
        """Results for calls from code go to that code, and the model does not read them."""
        if message["role"] == "assistant":
            self._from_code = {block.get("id", "") for block in blocks_of(message) if not is_direct(block)}
        elif self._from_code:
            encoded = encode([b for b in blocks_of(message) if b.get("tool_use_id") not in self._from_code])
        return estimate(encoded)

    def next(self, max_tokens: int, forcing: bool) -> Request:
        state, params = self.state, self.prefix.params
        fields: JSON = {"max_tokens": max_tokens}
        if (asked := state.start.tool_choice) and self.prefix.tools:
            fields["tool_choice"] = asked if forcing else choice.relaxed(asked)
        container = params.get("container")
        if state.container and (state.server_calls or self.prefix.runs_code):
            container = container | {"id": state.container} if isinstance(container, dict) else state.container
        if container:
            fields["container"] = container
        if "resumption" in params:
            token = state.token if state.paused else None
            fields["resumption"] = params["resumption"] | ({"token": token} if token else {})
        messages = self.encoded
        if state.announced:
            self._note_betas(changes := {"role": "system", "content": state.announced})
            messages = [*messages, encode(changes)]
        return self._with_betas(self.prefix.request(messages, fields, self._marked))

    def summary(self, count: int, fields: JSON, last: JSON | None) -> Request:
        """For a summary of the first `count` messages, without the parameters that shape an answer."""
        params = without(self.prefix.params, "context_management", "stop_sequences")
        config = without(params.pop("output_config", {}), "format")
        prefix = self.prefix.replace(params=params | ({"output_config": config} if config else {}))
        while self.state.messages[count - 1]["role"] == "system":
            count -= 1
        messages = self.encoded[:count] + ([encode(last)] if last else [])
        request = self._with_betas(prefix.request(messages, fields, self._marked))
        return request if last else request._replace(headers=with_betas(request.headers, [COMPACTION]))

    def _note_betas(self, message: JSON) -> None:
        if is_tool_change(message):
            self._betas[INLINE_TOOLS if self.prefix.traits.inline_tools else TOOL_REFERENCES] = None
        for block in blocks_of(message):
            if block["type"] == "compaction":
                self._betas[COMPACTION if block.get("signature") else COMPACTION_EDIT] = None

    def _with_betas(self, request: Request) -> Request:
        return request._replace(headers=with_betas(request.headers, list(self._betas))) if self._betas else request


def _context_after(reply: Replied) -> int:
    """0 if the usage does not tell: with server tools it sums the passes, each of which read the whole context."""
    summed = not reply.usage.get("iterations") and any("tool_use_id" in block for block in reply.content)
    return 0 if summed else context_tokens(reply.usage)
