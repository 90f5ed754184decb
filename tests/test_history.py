"""Each history rule fires at its place, and repair mends it or says why it cannot."""

import copy
import json
import random

import pytest
from anthropic.types import Message

from toolturn import UsageError, check_history, repair_history, tool
from toolturn.testing import FakeAPI, call
from toolturn.wire.content import strip_thinking
from toolturn.wire.repair import UNFINISHED, UNKNOWN


def text(words="words", **more):
    return {"type": "text", "text": words, **more}


def use(id="a", **more):
    return {"type": "tool_use", "id": id, "name": "f", "input": {}, **more}


def result(id="a", content="ok", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def closed(id="a", why=UNKNOWN):
    return result(id, why, is_error=True)


def speaker(role):
    return lambda *blocks: {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


user, assistant, system = map(speaker, ("user", "assistant", "system"))

ASK = {"role": "user", "content": "Hello"}
CALLED = [ASK, assistant(use())]
RUNNING = result(status="running")
THOUGHT = {"type": "thinking", "thinking": "", "signature": "sig"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
HIT = {"type": "search_result", "source": "s", "title": "t", "content": [text()]}
SEARCH = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
NOT_FOUND = FOUND | {"content": {"type": "web_search_tool_result_error", "error_code": "unavailable"}}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
SETTING = {"role": "system", "content": [], "output_config": {"effort": "low"}}
SHORT = text(cache_control={"type": "ephemeral"})
LONG = text(cache_control={"type": "ephemeral", "ttl": "1h"})

LEGAL = {
    "empty": [],
    "parallel": [ASK, assistant(THOUGHT, "so", use(), use("b")), user(result("b"), result(), "more"), assistant("bye")],
    "merged": [ASK, ASK, assistant(THOUGHT), assistant(use(), use("b")), user(result()), user(result("b")), ASK],
    "id reused": [*CALLED, user(result()), assistant(use()), user(result())],
    "late": [*CALLED, user(RUNNING), assistant("hm"), user(RUNNING), assistant("hm"), user(result(status="completed"))],
    "paused": [ASK, assistant(SEARCH)],
    "server call across turns": [ASK, assistant(SEARCH, use()), user(result()), assistant(FOUND, "so"), ASK],
    "system": [*CALLED, user(result()), system("rule"), system(REMOVAL), assistant(SEARCH, FOUND), system("rule")],
    "setting": [SETTING, ASK, assistant("hi"), SETTING, ASK],
    "unknown block": [ASK, assistant({"type": "novel", "x": 1}, text(novel=True)), ASK],
    "no content": [*CALLED, user({"type": "tool_result", "tool_use_id": "a"})],
    "markers": [user(LONG, SHORT), assistant(use()), user(result(content=[SHORT]), SHORT)],
}

MENDABLE = [
    (CALLED, "1", "without `tool_result` blocks immediately after: a"),
    ([ASK, assistant("so"), assistant(use()), ASK], "2", "without `tool_result` blocks"),
    ([*CALLED, ASK, user(result())], "3.content.0", "must come before"),
    ([user(result())], "0.content.0", "unexpected `tool_use_id`"),
    ([*CALLED, user(result(), result(content="again"))], "2.content.1", "a single result"),
    ([*CALLED, user(result()), assistant("so"), user(result(status="completed"))], "4.content.0", "unexpected"),
    ([ASK, assistant(use(), use()), user(result())], "1.content.1", "ids must be unique"),
    ([ASK, assistant(use("f:0")), user(result("f:0"))], "1.content.0.id", "should match pattern"),
    ([*CALLED, user(result(content="", is_error=True))], "2.content.0", "cannot be empty"),
    ([*CALLED, user(result(content=[IMAGE], status="failed"))], "2.content.0", "must be type `text`"),
    ([*CALLED, user(result(status="failed", is_error=True))], "2.content.0", "cannot be sent together"),
    ([*CALLED, user(result(content=[REFERENCE, text()]))], "2.content.0", "cannot be mixed"),
    ([*CALLED, user(result(content=[HIT, text()]))], "2.content.0", "cannot be mixed"),
    ([*CALLED, user(result(content={"degrees": 3}))], "2.content.0.content", "valid string or list"),
    ([*CALLED, user(result(content=[text("")]))], "2.content.0.content.0", "must be non-empty"),
    ([ASK, assistant(use(toolset_name="browser")), user(result())], "2.content.0.toolset_name", "must match"),
    ([user("hi", "")], "0.content.1", "must be non-empty"),
    ([ASK, assistant("hi"), user(" \n")], "2", "non-whitespace"),
    ([ASK, assistant(), ASK], "1", "must have non-empty content"),
    ([ASK, assistant("hi", THOUGHT), ASK], "1.content.1", "final block"),
    ([ASK, assistant({"type": "thinking", "thinking": "hm"}, "hi")], "1.content.0.signature", "Field required"),
    ([ASK, assistant(THOUGHT | {"cache_control": {"type": "ephemeral"}}, "hi")], "1.content.0.cache_control", "Extra"),
    ([ASK, assistant(SEARCH), ASK], "1.content.0", "was found without a corresponding"),
    ([ASK, assistant(FOUND)], "1.content.0", "unexpected `tool_use_id`"),
    ([user(text(citations=[{"type": "char_location"}]))], "0.content.0.citations", "not permitted"),
    ([ASK, system("rule"), ASK], "1", "precede an `assistant` turn"),
    ([ASK, assistant("hi"), system("rule"), ASK], "2", "must follow"),
    ([user(*[SHORT] * 5)], "0.content.4.cache_control", "A maximum of 4"),
    ([user(SHORT, LONG)], "0.content.1.cache_control.ttl", "must not come after"),
    ([user(text(cache_control=True))], "0.content.0.cache_control", "ephemeral"),
    ([ASK | {"timestamp": 1}], "0.timestamp", "Extra inputs"),
    ([{"role": "user", "content": ["bare"]}], "0.content.0", "valid dictionary"),
]

HOPELESS = [
    ([ASK, None], "1", "valid dictionary"),
    ([ASK, {"role": "user", "content": object()}], "1", "not JSON"),
    ([{"role": "tool", "content": "x"}], "0.role", "Input should be"),
    ([ASK, {"role": "assistant", "content": "x", "tool_calls": [{}]}], "1.tool_calls", "Extra inputs"),
    ([{"role": "user"}], "0.content", "Field required"),
    ([user({"text": "x"})], "0.content.0.type", "Field required"),
    ([user(use())], "0.content.0", "not permitted in `user`"),
    ([ASK, assistant({"type": "document", "source": {}})], "1.content.0", "not permitted in `assistant`"),
    ([ASK, assistant(use(input="{}"))], "1.content.0.input", "valid dictionary"),
    ([ASK, assistant(use(), use(name="g")), user(result())], "1.content.1", "must be unique"),
    ([*CALLED, user(result(status="completed", is_error=True))], "2.content.0", "together"),
    ([*CALLED, user(result(status="done"))], "2.content.0.status", "Input should be"),
    ([ASK, assistant(use(caller={"type": "code_execution_20260120"})), user(RUNNING)], "2.content.0.status", "direct"),
    ([user(IMAGE | {"source": IMAGE["source"] | {"media_type": "image/bmp"}})], "0.content.0.source.media_type", "png"),
    ([system("rule"), ASK], "0", "top-level `system`"),
    ([ASK, assistant(SEARCH, FOUND), system(REMOVAL)], "2.content.0", "paused"),
    ([ASK, assistant(SEARCH | {"name": "novel"}), ASK], "1.content.0", "without a corresponding"),
]


@pytest.mark.parametrize("name", LEGAL)
def test_a_legal_history_passes_and_comes_back_equal(name):
    assert check_history(LEGAL[name]) == []
    assert repair_history(LEGAL[name]) == LEGAL[name]


@pytest.mark.parametrize(("messages", "place", "words"), MENDABLE + HOPELESS)
def test_each_rule_fires_once_at_its_place(messages, place, words):
    (problem,) = check_history(messages)
    assert problem.path == f"messages.{place}"
    assert words in problem.message
    assert str(problem) == f"{problem.path}: {problem.message}"


@pytest.mark.parametrize("messages", [row[0] for row in MENDABLE])
def test_what_can_be_mended_is(messages):
    mended = repair_history(messages)
    assert mended
    assert check_history(mended) == []


@pytest.mark.parametrize(("messages", "place"), [row[:2] for row in HOPELESS])
def test_what_would_take_a_guess_is_refused_with_its_place(messages, place):
    with pytest.raises(UsageError, match=rf"messages\.{place[0]}\b"):
        repair_history(messages)


@pytest.mark.parametrize("messages", [None, "Hello", ASK])
def test_a_history_is_a_list(messages):
    assert [problem.path for problem in check_history(messages)] == ["messages"]
    with pytest.raises(UsageError, match="valid list"):
        repair_history(messages)


@pytest.mark.parametrize(
    ("damaged", "mended"),
    [
        ([*CALLED, ASK], [*CALLED, user(closed(), "Hello")]),
        ([*CALLED, ASK, assistant("so"), user(result())], [*CALLED, user(result(), "Hello"), assistant("so")]),
        ([*CALLED, user(), assistant("so")], [*CALLED, user(closed()), assistant("so")]),
        ([*CALLED, user(result(), result())], [*CALLED, user(result())]),
        ([ASK, assistant(use(), result(), "so")], [*CALLED, user(result()), assistant("so")]),
        ([*CALLED, system("rule"), user(result())], [*CALLED, user(result()), system("rule")]),
        (
            [*CALLED, user(RUNNING), assistant("so"), ASK],
            [*CALLED, user(RUNNING), assistant("so"), user(closed(why=UNFINISHED), "Hello")],
        ),
        (
            [ASK, assistant(SEARCH, use()), user(result(), "stop")],
            [ASK, assistant(SEARCH, use()), user(result()), assistant(NOT_FOUND), user("stop")],
        ),
        ([user(SHORT, LONG, SHORT)], [user(text(), LONG, SHORT)]),
    ],
)
def test_repair_changes_no_more_than_it_must(damaged, mended):
    assert repair_history(damaged) == mended


def test_output_that_cannot_stay_in_a_result_is_kept_beside_it():
    orphan = repair_history([user(result(content=[text("42"), IMAGE]), "And now?")])
    assert orphan[0]["content"][1:] == [text("42"), IMAGE, text("End of tool output.]"), text("And now?")]
    failed = repair_history([*CALLED, user(result(content=[text("no"), IMAGE], is_error=True))])[2]["content"]
    assert failed[0] == result(content=[text("no")], is_error=True)
    assert IMAGE in failed


def test_sdk_objects_become_the_dicts_that_the_api_sent():
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = Message.construct(id="m", type="message", stop_reason="tool_use", usage=usage, **assistant(THOUGHT, use()))
    expected = [ASK, assistant(THOUGHT, use()), user(result())]
    for given in (reply, {"role": "assistant", "content": reply.content}):
        assert check_history([ASK, given, user(result())]) == []
        assert repair_history([ASK, given, user(result())]) == expected
    assert repair_history([ASK, reply.to_dict(), user(result())]) == expected


def test_thinking_is_stripped_from_a_place_onward():
    messages = [ASK, assistant(THOUGHT, "a", THOUGHT, "b"), ASK, assistant(THOUGHT), assistant("c")]
    stripped = strip_thinking(messages, (1, 2))
    assert stripped == [ASK, assistant(THOUGHT, "a", "b"), ASK, assistant("c")]
    assert stripped[-1] is messages[-1]
    assert strip_thinking(messages)[1] == assistant("a", "b")


def test_histories_that_the_api_accepted_pass_unchanged(corpus):
    accepted = [e["request"]["messages"] for r in corpus("exchanges") for e in r["exchanges"] if e["status"] == 200]
    assert len(accepted) == 416
    for messages in accepted:
        assert check_history(messages) == []
        assert repair_history(messages) == messages


BLOCKS = [THOUGHT, IMAGE, SEARCH, FOUND, RUNNING, SHORT, LONG, text(""), text(" "), use(), use("b"), use("f:0")]
BLOCKS += [result(), result("b", [REFERENCE, text()]), result("f:0", [IMAGE], is_error=True), result(content=" ")]
JUNK = [None, 1, True, "", "x", [], [None], {}, {"type": []}, [{"type": "text"}], "user", "system", "tool_result"]


def damage(messages, rng):
    messages.insert(rng.randint(0, len(messages)), rng.choice([user, user, assistant, assistant, system])())
    blocks, other = (rng.choice([m["content"] for m in messages if isinstance(m["content"], list)]) for _ in range(2))
    match rng.randrange(5):
        case 0:
            messages.pop(rng.randrange(len(messages)))
        case 1:
            messages.insert(rng.randint(0, len(messages)), copy.deepcopy(rng.choice(messages)))
        case 2 if blocks:
            other.insert(rng.randint(0, len(other)), blocks.pop(rng.randrange(len(blocks))))
        case 3 if blocks:
            blocks.pop(rng.randrange(len(blocks)))
        case _:
            blocks.insert(rng.randint(0, len(blocks)), dict(rng.choice(BLOCKS)))


def spoil(value, rng):
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], dict | list) and rng.random() < 0.8:
        spoil(value[key], rng)
    else:
        value[key] = rng.choice(JUNK)


def test_any_damaged_history_is_mended_or_refused(rounds=4000):
    rng, refused = random.Random(1), 0
    for _ in range(rounds):
        messages = json.loads(json.dumps([m for part in rng.sample(list(LEGAL.values()), 2) for m in part]))
        for _ in range(rng.randint(1, 4)):
            damage(messages, rng)
        if rng.random() < 0.5:
            messages = [message for message in messages if message["content"]]
        messages = json.loads(json.dumps(messages))
        if messages and rng.random() < 0.2:
            spoil(messages, rng)
        before, problems = json.dumps(messages), check_history(messages)
        try:
            mended = repair_history(messages)
        except UsageError:
            assert problems, before
            refused += 1
            continue
        assert json.dumps(messages) == before
        assert check_history(mended) == [], before
        assert repair_history(mended) == mended, before
        assert problems or '"running"' in before or mended == messages, before
        assert check_history(strip_thinking(mended)) == [], before
        for kept in ('"Hello"', '"AAAA"', '"rule"'):
            assert kept not in before or kept in json.dumps(mended) or kept.replace('"', '\\"') in json.dumps(mended)
    assert 0 < refused < rounds / 2


def test_what_a_declining_model_began_is_dropped():
    handover = {"type": "fallback", "from": {"model": "claude-opus-5-6"}, "to": {"model": "claude-opus-4-8"}}
    kept = [{"type": "text", "text": "Let me"}, handover, {"type": "text", "text": "Done."}]
    void = {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {}}
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": [void, *kept]}]
    assert [problem.path for problem in check_history(history)] == ["messages.1.content.0"]
    assert repair_history(history) == [history[0], {"role": "assistant", "content": kept}]


def test_the_sdks_parsed_output_is_not_sent_back():
    answer = {"role": "assistant", "content": [{"type": "text", "text": "{}", "parsed_output": {}}]}
    assert [problem.path for problem in check_history([ASK, answer])] == ["messages.1.content.0.parsed_output"]
    assert repair_history([{"role": "user", "content": "Go"}, answer])[1]["content"] == [{"type": "text", "text": "{}"}]


async def test_a_system_message_with_no_content_stays_through_a_run_and_its_summary(make_agent):
    setting = {"role": "system", "output_config": {"effort": "low"}}
    history = [ASK, assistant("hi"), setting]
    script = [call("read")] * 12 + ["Done."]
    with FakeAPI(script, context_window=2000) as api:
        agent = make_agent(api, tools=[tool(lambda: "words " * 200, name="read")])
        run = await agent.run("Go on", history=history)
    assert api.requests[0]["messages"][:3] == history
    assert (run.output, run.messages[0]["content"][0]["type"]) == ("Done.", "compaction")
