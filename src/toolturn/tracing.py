"""OpenTelemetry spans by the GenAI conventions, and a log that text cannot forge. Spans cost nothing with no provider.

Spans leave out prompts, inputs and results unless OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT asks for them, and
always the text of exceptions, which can hold any of those.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from .wire.content import as_blocks, blocks_of
from .wire.json import JSON, clean, decode, encode
from .wire.usage import Usage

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


def spelt_out(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _stays_text(record: logging.LogRecord) -> bool:
    """A message is one line, and its traceback is indented: an exception can repeat whatever a model wrote."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = spelt_out(message), ()
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(f"  | {spelt_out(line)}" for line in lines)
    return True


for _name in ("toolturn", "toolturn.mcp"):  # A logger's filters do not see its children's records.
    logging.getLogger(_name).addFilter(_stays_text)


class Span:
    def __init__(self, span: Any) -> None:
        self.span = span
        asked = os.environ.get(_CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")
        self.captures = asked and span.is_recording()

    def set(self, attributes: JSON) -> None:
        self.span.set_attributes({f"gen_ai.{key}": value for key, value in attributes.items() if value is not None})

    def content(self, key: str, value: Any) -> None:
        if self.captures and value is not None:
            value = _without_media(value) if key == "tool.call.result" else value
            self.set({key: clean(value) if isinstance(value, str) else encode(value).decode()})

    def messages(self, key: str, messages: list[JSON]) -> None:
        if self.captures:
            self.content(key, [_message(message) for message in messages])

    def request(self, body: bytes) -> None:
        """From the bytes, since a request for a summary is not the run's history."""
        if self.captures:
            sent = decode(body)
            self.messages("input.messages", sent["messages"])
            self.content("system_instructions", list(map(_part, as_blocks(sent.get("system")))) or None)

    def usage(self, usage: Usage) -> None:
        written, read = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        self.set({"usage.input_tokens": usage.input_tokens + written + read})
        self.set({"usage.output_tokens": usage.output_tokens})
        self.set({"usage.cache_write.input_tokens": written, "usage.cache_read.input_tokens": read})

    def fail(self, kind: str) -> None:
        self.span.set_attribute("error.type", kind)
        self.span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


def provider(platform: str) -> str:
    return _PROVIDERS.get(platform, "anthropic")


def span(
    operation: str, name: str, parent: Span | None = None, *, platform: str | None = None, model: str | None = None
) -> contextlib.AbstractContextManager[Span | None]:
    """The current span for the block, or None if nobody is tracing. Samplers see the platform and the model."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    # Another thread may be half way through importing it.
    if not hasattr(trace, "get_tracer_provider") or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _OFF
    known = {"operation.name": operation, "provider.name": platform and provider(platform), "request.model": model}
    return _span(trace, f"{operation} {name}".strip(), parent, {f"gen_ai.{k}": v for k, v in known.items() if v})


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
