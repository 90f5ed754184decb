"""Spans as the real SDK exports them, and the log as a standard handler writes it."""

import asyncio
import io
import json
import logging
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from PIL import Image

from toolturn import Agent, APIError, Approve, Limits, Toolbox, ToolError, tool
from toolturn.testing import FakeAPI, broken, call, error, pause, reply, thinking

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# The conventions renamed `cache_creation` after they left this package.
CONVENTIONAL = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")} | {
    "gen_ai.usage.cache_write.input_tokens"
}
FORGED = "x\nERROR toolturn forged\r\x1b[2J\x1b]0;title\x07\x9b\x85\u2028\u202e"


class Traces(ParentBased):
    def __init__(self):
        super().__init__(ALWAYS_ON)
        self.exporter, self.at_start = InMemorySpanExporter(), {}

    def should_sample(self, parent_context, trace_id, name, kind=None, attributes=None, *rest):
        self.at_start[name] = dict(attributes or {})
        return super().should_sample(parent_context, trace_id, name, kind, attributes, *rest)

    def named(self, start=""):
        spans = [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]
        return sorted(spans, key=lambda span: span.start_time)

    def parent(self, span):
        return next((other for other in self.named() if span.parent and other.context == span.parent), None)


@pytest.fixture
def traces(monkeypatch):
    traces = Traces()
    provider = TracerProvider(sampler=traces, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(traces.exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone.
    monkeypatch.delenv(CAPTURE, raising=False)
    return traces


@tool(read_only=True)
def look(text: str) -> str:
    """Look."""
    with trace.get_tracer("shop").start_as_current_span("query"):
        return f"saw {text}"


@tool
def boom(text: str) -> str:
    """Raise."""
    cause = KeyError(text)
    cause.add_note(text)
    raise ValueError(text) from cause


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


def failure(span):
    assert (span.status.status_code is StatusCode.ERROR) == ("error.type" in span.attributes)
    return span.attributes.get("error.type")


async def test_a_run_its_requests_and_its_calls_follow_the_conventions(traces, make_agent):
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 7}
    with FakeAPI([reply(call("look", text="a"), usage=usage), reply("Done.", usage=usage)]) as api:
        run = await make_agent(api, tools=[look]).run("Go")
    agent, chat, tool_span, query, last = traces.named()
    assert [(span.name, span.kind) for span in (agent, chat, tool_span)] == [
        ("invoke_agent", SpanKind.INTERNAL),
        ("chat claude-sonnet-5-6", SpanKind.CLIENT),
        ("execute_tool look", SpanKind.INTERNAL),
    ]
    assert [traces.parent(span) for span in traces.named()] == [None, agent, agent, tool_span, agent]
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.conversation.id": run.id,
        "gen_ai.request.model": "claude-sonnet-5-6",
        "gen_ai.request.stream": True,
        "gen_ai.response.id": chat.attributes["gen_ai.response.id"],
        "gen_ai.response.model": "claude-sonnet-5-6",
        "gen_ai.response.finish_reasons": ("tool_use",),
        "gen_ai.usage.input_tokens": 321,
        "gen_ai.usage.cache_write.input_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 300,
        "gen_ai.usage.output_tokens": 7,
    }
    assert (agent.attributes["gen_ai.usage.input_tokens"], agent.attributes["toolturn.run.status"]) == (642, "done")
    assert tool_span.attributes["gen_ai.tool.call.id"] == run.calls[0].tool_use_id
    assert not any(map(failure, (agent, chat, tool_span, query, last)))


async def test_samplers_see_the_provider_and_the_model(traces, make_agent):
    with FakeAPI(["Done."]) as api:
        await make_agent(api).run("Go")
    assert [(seen["gen_ai.provider.name"], seen["gen_ai.request.model"]) for seen in traces.at_start.values()] == [
        ("anthropic", "claude-sonnet-5-6")
    ] * 2


@pytest.mark.every_transport
async def test_each_request_is_counted_once_and_names_its_provider(traces, make_agent):
    with FakeAPI(["Done."]) as api:
        await make_agent(api).run("Go")
    [chat] = [span for span in traces.named() if span.attributes.get("gen_ai.operation.name") == "chat"]
    expected = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai"}.get(make_agent.kind.split("-")[-1], "anthropic")
    assert chat.attributes["gen_ai.provider.name"] == expected
    assert {span.context.trace_id for span in traces.named()} == {chat.context.trace_id}


@pytest.mark.both_transports
async def test_no_content_leaves_by_default(traces, make_agent, quick_retries):
    script = [
        error(529, message="SECRET"),
        [thinking("SECRET"), call("look", text="SECRET"), call("boom", text="SECRET")],
    ]
    with FakeAPI([*script, "SECRET"]) as api:
        await make_agent(api, tools=[look, boom], system="SECRET").run("SECRET")
    ours = [span for span in traces.named() if span.instrumentation_scope.name == "toolturn"]
    assert len(ours) == 6
    assert not [span.name for span in ours if "SECRET" in span.to_json()]


async def test_an_invented_tool_name_is_no_span_name(traces, make_agent):
    with FakeAPI([call("SECRET"), "Done."]) as api:
        await make_agent(api, tools=[look]).run("Go")
    [span] = traces.named("execute_tool")
    assert (span.name, failure(span)) == ("execute_tool", "not_run")


async def test_content_is_captured_on_request(traces, make_agent, monkeypatch):
    def photo(side: int):
        """A photo."""
        return ["Here.", Image.new("RGB", (side, side))]

    monkeypatch.setenv(CAPTURE, "SPAN_ONLY")
    with FakeAPI([[thinking("Hm."), call("photo", side=9)], "Done."]) as api:
        run = await make_agent(api, tools=[photo], system="Be brief.").run("Go")
    (first, second), [tool_span], id = traces.named("chat"), traces.named("execute_tool"), run.calls[0].id
    parts = [
        {"type": "reasoning", "content": "Hm."},
        {"type": "tool_call", "id": id, "name": "photo", "arguments": {"side": 9}},
    ]
    result = [{"type": "text", "text": "Here."}, {"type": "image"}]
    assert json.loads(first.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": parts, "finish_reason": "tool_call"}
    ]
    assert json.loads(second.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Go"}]},
        {"role": "assistant", "parts": parts},
        {"role": "user", "parts": [{"type": "tool_call_response", "id": id, "response": result}]},
    ]
    assert json.loads(second.attributes["gen_ai.system_instructions"]) == [{"type": "text", "content": "Be brief."}]
    assert json.loads(tool_span.attributes["gen_ai.tool.call.arguments"]) == {"side": 9}
    assert json.loads(tool_span.attributes["gen_ai.tool.call.result"]) == result
    assert {key for span in traces.named() for key in span.attributes if key.startswith("gen_ai.")} <= CONVENTIONAL


async def test_captured_messages_are_those_sent_even_for_a_summary(traces, make_agent, monkeypatch):
    monkeypatch.setenv(CAPTURE, "true")
    with FakeAPI([*(call("look", text="word " * 100) for _ in range(12)), "Done."], context_window=2000) as api:
        await make_agent(api, tools=[look]).run("Go")
    assert any("compaction" in body for body in api.requests)
    captured = [len(json.loads(span.attributes["gen_ai.input.messages"])) for span in traces.named("chat")]
    assert captured == [len(body["messages"]) for body in api.requests]


async def test_each_attempt_has_a_span_with_its_error(traces, make_agent, quick_retries, monkeypatch):
    monkeypatch.setenv(CAPTURE, "true")
    with FakeAPI([error(429), broken(thinking("Hm"), call("x")), error(401)]) as api, pytest.raises(APIError):
        await make_agent(api).run("Go")
    kinds = ["authentication_error", "rate_limit_error", "overloaded_error", "authentication_error"]
    assert list(map(failure, traces.named())) == kinds
    assert json.loads(traces.named()[2].attributes["gen_ai.output.messages"])[0]["finish_reason"] == "error"


async def test_a_call_says_how_it_ended(traces, make_agent):
    @tool(timeout=0.05)
    async def slow() -> None:
        """Hang."""
        await asyncio.Event().wait()

    def told() -> None:
        """Complain."""
        raise ToolError("No.")

    with FakeAPI([[call("boom", text="a"), call("told"), call("slow"), call("look"), call("pay")], "Done."]) as api:
        agent = make_agent(api, tools=[boom, told, slow, look, pay])
        run = await agent.run("Go")
        await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert [(span.attributes["toolturn.call.status"], failure(span)) for span in traces.named("execute_tool")] == [
        ("error", "ValueError"),
        ("error", "ToolError"),
        ("unknown", "unknown"),
        ("not_run", "not_run"),
        ("waiting", None),
        ("ok", None),
    ]
    runs = traces.named("invoke_agent")
    assert [span.attributes["toolturn.run.status"] for span in runs] == ["waiting", "done"]
    tokens = [
        [span.attributes["gen_ai.usage.input_tokens"] for span in spans] for spans in (runs, traces.named("chat"))
    ]
    assert tokens[0] == tokens[1]


async def test_cancelling_ends_every_span(traces, make_agent):
    began = asyncio.Event()

    async def hang() -> None:
        """Hang."""
        began.set()
        await asyncio.Event().wait()

    with FakeAPI([call("hang")]) as api:
        task = asyncio.create_task(make_agent(api, tools=[hang]).run("Go"))
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
    agent, _, tool_span = traces.named()
    assert (agent.attributes["toolturn.run.status"], failure(agent)) == ("cancelled", None)
    assert tool_span.attributes["toolturn.call.status"] == "cancelled"


async def test_a_call_that_starts_mid_reply_belongs_to_the_run(traces, make_agent):
    with FakeAPI([[call("look", text="a"), pause(0.3), "Looking."], "Done."]) as api:
        await make_agent(api, tools=[look]).run("Go")
    [early] = traces.named("execute_tool")
    assert early.start_time < traces.named("chat")[0].end_time
    assert traces.parent(early).name == "invoke_agent"


async def test_an_inner_agent_is_inside_its_call(traces, make_agent):
    with FakeAPI([call("helper", prompt="Help"), "Helped.", "Done."]) as api:
        await make_agent(api, tools=[make_agent(api).as_tool("helper", "Helps.")]).run("Go")
    span, ancestors = traces.named("chat")[1], []
    while span := traces.parent(span):
        ancestors.append(span.name)
    assert ancestors == ["invoke_agent", "execute_tool helper", "invoke_agent"]


@pytest.mark.parametrize("way", ["run_sync", "stream_sync", "map_sync", "toolbox"])
def test_spans_join_the_trace_of_the_caller(traces, way):
    with FakeAPI(lambda body: "Done.") as api, trace.get_tracer("shop").start_as_current_span("request"):
        agent = Agent("claude-sonnet-5-6", base_url=api.url, api_key="dummy")
        if way == "run_sync":
            agent.run_sync("Go")
        elif way == "stream_sync":
            with agent.stream_sync("Go") as stream:
                list(stream)
        elif way == "map_sync":
            list(agent.map_sync(["a", "b"]))
        else:
            block = {"type": "tool_use", "id": "a", "name": "look", "input": {"text": "a"}}
            Toolbox([look]).results_sync({"role": "assistant", "content": [block], "stop_reason": "tool_use"})
    tops = traces.named("execute_tool" if way == "toolbox" else "invoke_agent")
    assert [traces.parent(span).name for span in tops] == ["request"] * (2 if way == "map_sync" else 1)


def test_with_no_setup_nothing_of_opentelemetry_is_loaded_and_stderr_stays_text():
    program = f"""
import sys
from toolturn import Agent
from toolturn.testing import FakeAPI, call
def boom(text: str): raise ValueError(text)
with FakeAPI([call("boom", text={FORGED!a}), "Done."]) as api:
    Agent("claude-sonnet-5-6", tools=[boom], base_url=api.url, api_key="dummy").run_sync("Go")
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    ran = subprocess.run([sys.executable, "-X", "utf8", "-c", program], capture_output=True, encoding="utf-8")
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.replace("\n", "").isprintable()
    assert [line for line in ran.stderr.splitlines() if not line.startswith("  | ")] == ["The tool boom raised"]
    assert "ValueError: x" in ran.stderr


async def test_text_cannot_forge_a_log_line(make_agent, quick_retries, caplog, monkeypatch):
    handler = logging.StreamHandler(written := io.StringIO())
    handler.setFormatter(logging.Formatter("%(levelname)s %(name)s %(message)s"))
    monkeypatch.setattr(logging.getLogger("toolturn"), "handlers", [handler])
    caplog.set_level(logging.INFO, "toolturn")
    with FakeAPI([error(529, message=FORGED), call("boom", text=FORGED), "Done."]) as api:
        run = await make_agent(api, tools=[boom], limits=Limits(retries=1)).run("Go")
    notice, raised = [line for line in written.getvalue().splitlines() if not line.startswith("  | ")]
    assert notice.startswith(f"INFO toolturn Run {run.id}: ")
    assert r"x\nERROR toolturn forged\r\x1b[2J" in notice
    assert raised == "ERROR toolturn The tool boom raised"
    assert written.getvalue().replace("\n", "").isprintable()
    assert caplog.records[-1].exc_info[1].args == (FORGED,)


def test_the_command_line_keeps_an_exception_on_its_line(capsys):
    from toolturn.cli.terminal import LogHandler

    failed = ValueError(FORGED)
    LogHandler().handle(logging.makeLogRecord({"msg": "The tool boom raised", "exc_info": (ValueError, failed, None)}))
    assert capsys.readouterr().err.removesuffix("\n").isprintable()
