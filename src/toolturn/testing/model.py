"""The model's side of a request, free of I/O: what it refuses, and the whole message that a scripted reply becomes."""

import contextlib
import itertools
import threading

from ..wire.content import blocks_of
from ..wire.json import JSON, decode
from ..wire.models import traits
from ..wire.rules import check_request
from .compaction import Prefix, check_compaction
from .platforms import Request
from .prompt import conversation
from .script import Call, Error, Pause, Reply, error
from .usage import Cache, positions, tokens


class _Paused(threading.local):
    """The last text of each paused reply: sending one back is no prefill. Each fake has a thread, and so its own."""

    def __init__(self) -> None:
        self.texts: set[str] = set()


_paused = _Paused()


class Refused(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


class Prompt:
    """A request that the API would accept. Making one of any other raises `Refused`."""

    def __init__(self, request: Request, context_window: int | None) -> None:
        self.body = body = request.body
        if body.get("thread"):  # A client answers this code by sending whole histories, which tests can then read.
            message = "thread: FakeAPI holds no threads. Send the whole conversation without `thread`."
            raise Refused(error(400, message=message, code="thread_unsupported_request"))
        checked = _with_max_tokens(body) if request.counting else body
        compacts = body.get("compaction") is not None and not request.counting
        if compacts:  # Nothing is sampled, so the messages may end with the model's turn, as when one is resumed.
            checked = checked | {"resumption": True}
        problems = check_request(checked, version=request.version, betas=request.betas)
        if (
            len(problems) == 1
            and "prefill" in problems[0].message
            and _last_text(body["messages"][-1]) in _paused.texts
        ):
            problems = []
        for problem in problems or check_compaction(body if compacts else body | {"compaction": None}, request.betas):
            raise Refused(error(400, message=str(problem), code=problem.code))
        self.prefix = Prefix(body, request.betas)
        if self.prefix.refusal:
            raise Refused(self.prefix.refusal)
        self.positions = positions(body)
        self.tokens = self.positions[-1].tokens
        if context_window is not None and self.tokens > context_window and not request.counting:
            raise Refused(error(400, message=f"prompt is too long: {self.tokens} tokens > {context_window} maximum"))
        self.summary = self.prefix.summary(body, self.tokens) if compacts else None
        """The reply to a request for compaction, which takes no step of the script."""


class Model:
    def __init__(self) -> None:
        self._cache = Cache()
        self._messages = itertools.count(1)
        self._calls = itertools.count(1)

    def message(self, prompt: Prompt, reply: Reply) -> JSON:
        # A history may have begun with another fake, which counted from one too.
        taken = {str(block.get("id")) for _, _, block in conversation(prompt.body)}
        content = [self._block(block, taken) for block in reply.blocks if not isinstance(block, Pause)]
        prompt.prefix.sign(content)
        if reply.fields.get("stop_reason") == "pause_turn":
            _paused.texts.add(_last_text({"content": content}))
        billed = self._cache.bill(prompt.body["model"], prompt.positions)
        written = {"output_tokens": max(1, sum(map(tokens, content)))}
        return {
            "id": f"msg_{next(self._messages):08}",
            "type": "message",
            "role": "assistant",
            "model": prompt.body["model"],
            "content": content,
            "stop_reason": _stop_reason(content),
            "stop_sequence": None,
            **({"input_transformations": prompt.prefix.dropped} if prompt.prefix.dropped else {}),
            **reply.fields,
            "usage": {"input_tokens": prompt.tokens} | written | reply.fields.get("usage", billed),
        }

    def _block(self, block: JSON | Call, taken: set[str]) -> JSON:
        if isinstance(block, Call):
            block = {"type": "tool_use", "id": block.id, "name": block.name, "input": _input(block.json_text)}
        if block["type"].endswith("tool_use") and block.get("id") is None:
            kind = "toolu" if block["type"] == "tool_use" else "srvtoolu"
            ids = (f"{kind}_{number:08}" for number in self._calls)
            return block | {"id": next(id for id in ids if id not in taken)}
        return dict(block)


def _with_max_tokens(body: JSON) -> JSON:
    """A count needs no `max_tokens`; it is held to every other rule."""
    return body | {"max_tokens": traits(str(body.get("model"))).max_tokens or 1}


def _last_text(message: JSON) -> str:
    texts = (block["text"].strip() for block in reversed(blocks_of(message)) if block["type"] == "text")
    return next(filter(None, texts), "")


def _input(json_text: str) -> JSON:
    """A message that is not streamed has no way to carry an input that is not an object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := decode(json_text), dict):
            return value
    return {}


def _stop_reason(content: list[JSON]) -> str:
    kinds = [block["type"] for block in content if block["type"] in ("tool_use", "fallback")]
    return "tool_use" if kinds[-1:] == ["tool_use"] else "end_turn"
