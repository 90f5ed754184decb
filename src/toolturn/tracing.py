"""OpenTelemetry spans, by the GenAI conventions. They cost nothing until a program sets a tracer provider.

Prompts, inputs and results are left out unless OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT asks for them, and
so is the text of exceptions, which can hold any of those.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .wire.json import JSON, encode

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {"bedrock": "aws.bedrock", "mantle": "aws.bedrock", "vertex": "gcp.vertex_ai"}
_OFF = contextlib.nullcontext()


class Span:
    def __init__(self, span: Any) -> None:
        self.span = span
        self.captures = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")

    def set(self, attributes: JSON) -> None:
        self.span.set_attributes({f"gen_ai.{key}": value for key, value in attributes.items() if value is not None})

    def content(self, key: str, value: Any) -> None:
        if self.captures and value is not None:
            self.set({key: value if isinstance(value, str) else encode(value).decode()})

    def messages(self, key: str, messages: list[JSON]) -> None:
        if self.captures:
            self.content(key, [message_parts(message) for message in messages])

    def usage(self, usage: Any) -> None:
        written, read = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        self.set(
            {"usage.input_tokens": usage.input_tokens + written + read, "usage.output_tokens": usage.output_tokens}
        )
        self.set({"usage.cache_creation.input_tokens": written, "usage.cache_read.input_tokens": read})

    def fail(self, kind: str) -> None:
        self.span.set_attribute("error.type", kind)
        self.span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


def provider(platform: str) -> str:
    return _PROVIDERS.get(platform, "anthropic")


def span(operation: str, name: str, parent: Span | None = None) -> contextlib.AbstractContextManager[Span | None]:
    """The current span for the block, or None if nobody is tracing."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _OFF
    return _span(trace, operation, name, parent)


@contextlib.contextmanager
def _span(trace: Any, operation: str, name: str, parent: Span | None) -> Iterator[Span]:
    with trace.get_tracer("toolturn").start_as_current_span(
        f"{operation} {name}".strip(),
        context=parent and trace.set_span_in_context(parent.span),
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation},
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        opened = Span(current)
        try:
            yield opened
        except Exception as error:
            opened.fail(getattr(error, "type", None) or type(error).__name__)
            raise


def message_parts(message: JSON) -> JSON:
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    ending = {"finish_reason": message["stop_reason"]} if message.get("stop_reason") else {}
    return {"role": message.get("role", "assistant"), "parts": list(map(_part, blocks)), **ending}


def _part(block: JSON) -> JSON:
    match block["type"]:
        case "text":
            return {"type": "text", "content": block["text"]}
        case "thinking":
            return {"type": "reasoning", "content": block["thinking"]}
        case "tool_use":
            return {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block.get("input")}
        case "tool_result":
            return {"type": "tool_call_response", "id": block["tool_use_id"], "response": block.get("content")}
    return {"type": block["type"]}
