"""Events, in the async and the sync view alike."""

import asyncio
import json
from itertools import groupby

import pytest
from conftest import shown

from toolturn import APIError, Context, Limits, UsageError, check_history, tool
from toolturn.testing import FakeAPI, broken, call, error, pause, raw, raw_call, reply, thinking


def note(text: str, ctx: Context) -> str:
    ctx.progress("halfway")
    return "Saved."


@pytest.fixture(params=["stream", "stream_sync"])
def watch(request):
    """The events of a run, and its stream. `react(stream, event)` sees each, and leaves the block by returning True."""

    async def watch(agent, react=lambda stream, event: False, **arguments):
        events = []
        if request.param == "stream":
            async with agent.stream("Go", **arguments) as stream:
                async for event in stream:
                    events.append(event)
                    if react(stream, event):
                        break
        else:
            with agent.stream_sync("Go", **arguments) as stream:
                for event in stream:
                    events.append(event)
                    if react(stream, event):
                        break
        return events, stream

    return watch


def of(events, type):
    return [event for event in events if event.type == type]


async def test_the_events_of_a_run(make_agent, watch):
    text = 'A long "note" with blåbær 🫐, in several pieces.\n' * 3
    with FakeAPI([[thinking("I should save it."), "Saving. ", call("note", text=text)], text]) as api:
        events, stream = await watch(make_agent(api, tools=[note]))
    kinds = [kind for kind, _ in groupby(event.type for event in events)]
    assert kinds == ["thinking", "text", "call", "input", "progress", "result", "text", "end"]
    assert "".join(event.text for event in of(events, "thinking")) == "I should save it."
    assert shown(events) == "Saving. " + text
    inputs, (made,) = of(events, "input"), stream.run.calls
    assert json.loads("".join(event.partial_json for event in inputs)) == inputs[-1].input == {"text": text}
    partial = [event.input.get("text", "") for event in inputs]
    assert len(set(partial)) > 2 and all(map(text.startswith, partial))
    assert {(event.id, event.name) for event in events if hasattr(event, "id")} == {(made.id, "note")}
    (result,), (progress,) = of(events, "result"), of(events, "progress")
    assert (progress.value, result.content, result.is_error) == ("halfway", "Saved.", False)
    assert events[-1].run.output == stream.run.output == text


@pytest.mark.every_transport
async def test_text_arrives_while_the_reply_is_still_open(make_agent):
    with FakeAPI([["Hello", pause(600)]]) as api:
        async with asyncio.timeout(20), make_agent(api).stream("Go") as stream:
            assert (await anext(stream)).type == "text" and stream.run.status == "running"
    assert stream.run.status == "cancelled"


async def test_every_call_has_one_result_or_is_retracted(make_agent, watch, quick_retries):
    def crash():
        raise KeyError("hunter2")

    twice = [raw_call("note", '{"text": "a"}', id="same")] * 2
    turn = [call("missing"), raw_call("note", "{oops"), call("crash"), *twice, raw_call("note", "{}", id="same")]
    with FakeAPI([broken(call("note", text="a")), turn, "Done."]) as api:
        events, stream = await watch(make_agent(api, tools=[note, crash]))
    names = {}
    for event in events:
        if event.type == "call":
            names[event.id] = event.name
        elif event.type == "retract":
            for id in event.calls:
                del names[id]
    assert sorted(names.items()) == sorted((event.id, event.name) for event in of(events, "result"))
    assert names.keys() == {c.id for c in stream.run.calls}
    assert [repr(event.error) for event in of(events, "result") if event.name == "crash"] == ["KeyError('hunter2')"]


@pytest.mark.parametrize(
    "void",
    [
        *(broken("Wrong", how=how) for how in ("error", "drop", "eof", "malformed")),
        reply("Wrong", stop_reason="schema_enforcement_failed"),
        reply("Wrong", raw_call("note", '{"text": "De'), stop_reason="max_tokens"),
    ],
)
async def test_a_void_reply_is_retracted_with_a_notice(make_agent, watch, quick_retries, void):
    with FakeAPI([["First. ", call("note", text="a")], void, "Right."]) as api:
        events, _ = await watch(make_agent(api, tools=[note]))
    assert shown(events) == "First. Right." and len(of(events, "notice")) == 1


async def test_a_refusal_takes_its_text_back(make_agent, watch):
    with FakeAPI([reply("Well", stop_reason="refusal")]) as api:
        events, stream = await watch(make_agent(api))
    assert (shown(events), of(events, "retract")[0].reason, stream.run.status) == ("", "refusal", "refused")


async def test_an_api_error_comes_after_the_end_event(make_agent, watch):
    seen = []
    with FakeAPI([call("note", text="a"), error(401)]) as api, pytest.raises(APIError) as raised:
        await watch(make_agent(api, tools=[note]), lambda stream, event: seen.append(event))
    assert seen[-1].run.status == raised.value.run.status == "failed"
    assert raised.value.run.calls[0].content == "Saved."


@pytest.mark.parametrize("how", ["cancel", "break", "raise"])
@pytest.mark.parametrize("when", ["call", "progress"])
async def test_any_exit_leaves_a_run_that_can_be_continued(make_agent, watch, how, when):
    streams, started = [], []

    @tool
    async def slow(ctx: Context) -> None:
        started.append(True)
        ctx.progress("begun")
        await asyncio.sleep(600)

    def react(stream, event):
        streams.append(stream)
        if event.type == when and how == "raise":
            raise ZeroDivisionError
        return event.type == when and (how == "break" or stream.cancel())

    with FakeAPI([[call("slow"), pause(600 if when == "call" else 0)], "Fine."]) as api:
        agent = make_agent(api, tools=[slow])
        if how == "raise":
            with pytest.raises(ZeroDivisionError):
                await watch(agent, react)
        else:
            events, _ = await watch(agent, react)
            assert events[-1].type == ("end" if how == "cancel" else when)
        run = streams[0].run
        assert (run.status, check_history(run.messages)) == ("cancelled", [])
        assert [c.status for c in run.calls] == ["unknown"] * len(started) == ["unknown"] * (when == "progress")
        assert (await agent.run("Never mind", history=run)).output == "Fine."


@pytest.mark.parametrize("first", [["A", pause(0.2), call("note", text="a")], ["A"]], ids=["calls", "answer"])
async def test_what_is_said_goes_in_at_the_next_safe_point(make_agent, watch, first):
    def react(stream, event):
        if event.type == "text" and event.text == "A":
            stream.say("In French.")

    with FakeAPI([first, "Bon."]) as api:
        _, stream = await watch(make_agent(api, tools=[note]), react)
    assert api.requests[1]["messages"][-1]["content"][-1] == {"type": "text", "text": "In French."}
    assert stream.run.output == "Bon."
    with pytest.raises(UsageError, match="history="):
        stream.say("Too late.")


async def test_a_stream_takes_runs_arguments_or_resumes(make_agent):
    with FakeAPI(["One.", error(400), "Two."]) as api:
        agent = make_agent(api)
        first = await agent.run("Hi")
        with pytest.raises(APIError) as raised:
            async with agent.stream("Again", history=first, run_id="mine") as stream:
                [event async for event in stream]
        async with agent.stream(resume=raised.value.run) as stream:
            assert shown([event async for event in stream]) == "Two."
    assert (stream.run.id, len(stream.run.messages)) == ("mine", 4)


async def test_misuse_names_the_remedy(make_agent):
    with FakeAPI([]) as api:
        agent = make_agent(api)
        for misuse, kind, remedy in [
            (lambda: aiter(agent.stream("Go")), UsageError, "async with"),
            (lambda: iter(agent.stream_sync("Go")), UsageError, "with agent.stream_sync"),
            (lambda: agent.stream("Go", resume="run_1"), UsageError, "without resume"),
            (lambda: agent.stream("Go", decisions={}), UsageError, "with resume"),
            (lambda: agent.stream("Go", histroy=[]), TypeError, "histroy"),
            (lambda: agent.stream_sync().__enter__(), UsageError, "prompt"),
        ]:
            with pytest.raises(kind, match=remedy):
                misuse()


async def test_a_stream_that_is_left_at_once_is_cancelled(make_agent):
    with FakeAPI(lambda body: [pause(600)]) as api:
        async with make_agent(api).stream("Go") as stream:
            pass
        with make_agent(api).stream_sync("Go") as blocking:
            pass
    assert stream.run.status == blocking.run.status == "cancelled"


async def test_each_look_at_the_run_so_far_stays_as_it_was(make_agent):
    looks = []
    with FakeAPI([call("step")] * 3 + ["Done."]) as api:
        async with make_agent(api, tools=[tool(lambda: "ok", name="step")]).stream("Go") as stream:
            async for _ in stream:
                run = stream.run
                looks.append((run, len(run._state.bills), len(run._state.messages), len(run._state.open)))
    assert len({look[1:] for look in looks}) > 3
    for run, requests, messages, running in looks:
        assert run.usage.requests == requests
        assert messages <= len(run.messages) <= messages + 1
        assert sum(not each.finished for each in run.calls) == running


async def test_voided_thinking_can_be_taken_back_exactly(make_agent, quick_retries):
    shown = ""
    with FakeAPI([broken(thinking("First try."), "Hm", how="eof"), [thinking("Second try."), "Done."]]) as api:
        async with make_agent(api).stream("Go") as stream:
            async for event in stream:
                if event.type == "thinking":
                    shown += event.text
                elif event.type == "retract":
                    shown = shown.removesuffix(event.thinking)
    assert shown == "Second try."


def streamed_texts(texts, stop_reason, cut=False):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 1}}}]
    for index, text in enumerate(texts):
        events += [
            {"type": "content_block_start", "index": index, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}},
            {"type": "content_block_stop", "index": index, "incomplete": cut and text is texts[-1]},
        ]
    details = {"resumption": {"type": "available", "token": "token"}} if cut else None
    events += [{"type": "message_delta", "delta": {"stop_reason": stop_reason, "stop_details": details}}]
    return raw("".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"type": "message_stop"}]))


@pytest.mark.parametrize("whole", [[], ["Well. "]])
@pytest.mark.parametrize("stop_reason", ["max_tokens", "server_timeout"])
async def test_a_resumed_reply_sends_its_token_and_shows_its_text_once(make_agent, whole, stop_reason):
    script = [streamed_texts([*whole, "It is"], stop_reason, cut=True), streamed_texts(["It is cold."], "end_turn")]
    shown = ""
    with FakeAPI(script) as api:
        async with make_agent(api, resumption={"type": "enabled"}).stream("Go") as stream:
            async for event in stream:
                if event.type in ("text", "retract"):
                    shown = shown + event.text if event.type == "text" else shown.removesuffix(event.text)
    assert shown == stream.run.output == "".join([*whole, "It is cold."])
    assert api.requests[1]["resumption"] == {"type": "enabled", "token": "token"}


@pytest.mark.timeout(10)
async def test_two_readers_share_the_events_and_both_see_the_stream_end(make_agent):
    async def read():
        return [event async for event in stream]

    with FakeAPI([["One ", pause(0.02), "two."]]) as api:
        async with make_agent(api).stream("Go") as stream:
            first, second = await asyncio.gather(read(), read())
    assert len(of(first + second, "end")) == 1


async def test_what_was_said_during_a_server_call_is_in_the_messages_of_a_run_that_stopped_there(make_agent):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    with FakeAPI([reply("Looking.", pause(0.05), search, stop_reason="pause_turn")]) as api:
        async with make_agent(api, limits=Limits(turns=1)).stream("Go") as stream:
            await anext(aiter(stream))
            stream.say("Only in Oslo.")
            async for _ in stream:
                pass
    assert (stream.run.status, check_history(stream.run.messages)) == ("limit", [])
    assert stream.run.messages[-1] == {"role": "user", "content": [{"type": "text", "text": "Only in Oslo."}]}
