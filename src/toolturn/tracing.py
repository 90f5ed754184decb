"""OpenTelemetry spans by the GenAI conventions. They cost nothing with no provider.

Spans leave out prompts, inputs and results unless OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT asks for them, and
always the text of exceptions, which can hold any of those.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .wire.content import as_blocks, blocks_of
from .wire.json import JSON, clean, decode, encode
from .wire.request import Prefix, Request
from .wire.usage import Bill, total

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {"bedrock": "aws.bedrock", "mantle": "aws.bedrock", "vertex": "gcp.vertex_ai"}
_FINISHES = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_call",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    None: "error",
}
_OFF = contextlib.nullcontext()


class Span:
    def __init__(self, span: Any) -> None:
        self.span = span
        asked = os.environ.get(_CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")
        self.captures = asked and span.is_recording()

    def run(self, id: str, status: str, reason: str | None, bills: list[Bill]) -> None:
        self._set({"conversation.id": id})
        self._usage(bills)
        self.span.set_attribute("toolturn.run.status", status)
        if status == "failed":
            self.fail(reason or "failed")

    def request(self, run_id: str, request: Request, reply: JSON) -> None:
        self._set({"conversation.id": run_id, "request.stream": True})
        if self.captures:  # From the bytes, since a request for a summary is not the run's history.
            sent = decode(request.body)
            self._content("input.messages", list(map(_message, sent["messages"])))
            self._content("system_instructions", list(map(_part, as_blocks(sent.get("system")))) or None)
            self._content("output.messages", [_message(reply)] if reply else None)
        if reply:
            self._set({"response.id": reply.get("id"), "response.model": reply.get("model")})
            self._set({"response.finish_reasons": reply.get("stop_reason") and [reply["stop_reason"]]})
            self._usage([Bill(request.model, reply["usage"], 0)])

    def call(self, id: str, name: str, input: JSON, status: str, content: Any = None) -> None:
        self._set({"tool.name": name, "tool.call.id": id, "tool.type": "function"})
        self._content("tool.call.arguments", input)
        self._content("tool.call.result", _without_media(content))
        self.span.set_attribute("toolturn.call.status", status)

    def fail(self, kind: str) -> None:
        self.span.set_attribute("error.type", kind)
        self.span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)

    def _set(self, attributes: JSON) -> None:
        self.span.set_attributes({f"gen_ai.{key}": value for key, value in attributes.items() if value is not None})

    def _content(self, key: str, value: Any) -> None:
        if self.captures and value is not None:
            self._set({key: clean(value) if isinstance(value, str) else encode(value).decode()})

    def _usage(self, bills: list[Bill]) -> None:
        usage = total(bills)
        written, read = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        self._set(
            {"usage.input_tokens": usage.input_tokens + written + read, "usage.output_tokens": usage.output_tokens}
        )
        self._set({"usage.cache_write.input_tokens": written, "usage.cache_read.input_tokens": read})


def span(
    operation: str, name: str = "", parent: Span | None = None, *, of: Prefix | None = None
) -> contextlib.AbstractContextManager[Span | None]:
    """The current span for the block, or None if nobody is tracing. Samplers see the platform and the model."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    # Another thread may be half way through importing it.
    if not hasattr(trace, "get_tracer_provider") or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _OFF
    known = {"gen_ai.operation.name": operation}
    if of:
        known |= {"gen_ai.provider.name": _PROVIDERS.get(of.platform, "anthropic"), "gen_ai.request.model": of.model}
    return _span(trace, f"{operation} {name}".strip(), parent, known)


@contextlib.contextmanager
def _span(trace: Any, name: str, parent: Span | None, attributes: JSON) -> Iterator[Span]:
    with trace.get_tracer("toolturn").start_as_current_span(
        name,
        context=parent and trace.set_span_in_context(parent.span),
        kind=trace.SpanKind.CLIENT if attributes["gen_ai.operation.name"] == "chat" else trace.SpanKind.INTERNAL,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        opened = Span(current)
        try:
            yield opened
        except Exception as error:
            opened.fail(getattr(error, "type", None) or type(error).__name__)
            raise


def _message(message: JSON) -> JSON:
    parts = list(map(_part, blocks_of(message)))
    if "usage" not in message:
        return {"role": message["role"], "parts": parts}
    reason = message.get("stop_reason")
    return {"role": "assistant", "parts": parts, "finish_reason": _FINISHES.get(reason, reason)}


def _part(block: JSON) -> JSON:
    match block:
        case {"type": "text", "text": text}:
            return {"type": "text", "content": text}
        case {"type": "thinking", "thinking": text}:
            return {"type": "reasoning", "content": text}
        case {"type": "tool_use", "id": id, "name": name}:
            return {"type": "tool_call", "id": id, "name": name, "arguments": block.get("input")}
        case {"type": "tool_result", "tool_use_id": id}:
            return {"type": "tool_call_response", "id": id, "response": _without_media(block.get("content"))}
    return {"type": block.get("type")}


def _without_media(content: Any) -> Any:
    """An image or a PDF would be megabytes in every later span."""
    if not isinstance(content, list):
        return content
    return [{"type": block["type"]} if isinstance(block.get("source"), dict) else block for block in content]
