"""The page of a run: written by the command, and read in Chromium where that is installed."""

import asyncio
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from PIL import Image

from toolturn import Agent, Answer, Approve, Context, Deny, Journal, Limits, Retry, Tool, ToolError, tool
from toolturn.cli import main
from toolturn.testing import FakeAPI, broken, call, error, pause, reply, thinking

MARKUP = (
    "</pre></title></style>\"'><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
    "<marquee>{{ 7 * 7 }}</marquee><meta http-equiv=refresh content=0;url=gone.html>&amp;<!--"
)


@tool(read_only=True)
async def echo(text: str) -> str:
    """Repeat."""
    return text


@tool(approval=True)
def refund(cents: int) -> str:
    """Pay back."""
    return f"Paid {cents}."


def fail(text: str) -> None:
    """Complain."""
    raise ToolError(text)


@pytest.fixture
def agent(path):
    def make(api, *tools, model="claude-sonnet-5-6", **settings):
        return Agent(model, tools=tools, base_url=api.url, api_key="dummy-key", journal=path, **settings)

    return make


@pytest.fixture
def view(path, tmp_path, monkeypatch):
    """Runs the command, and gives its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("toolturn"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("toolturn"), "propagate", True)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["toolturn", "view", *args, "--journal", path])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code

    return run


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_context(offline=True).new_page()
        browser.close()


@pytest.fixture
def show(browser, view):
    """Opens a run's page. Afterwards, checks that it asked for nothing else and broke no rule of its own policy."""
    stray = []
    listeners = {
        "request": lambda request: request.url.endswith("/run.html") or stray.append(request.url),
        "console": lambda message: stray.append(message.text),
    }

    def open_page(run, *, unfold=True, width=1000, scheme="light"):
        assert view(getattr(run, "id", run)) == 0
        browser.set_viewport_size({"width": width, "height": 800})
        browser.emulate_media(color_scheme=scheme)
        browser.goto(Path("run.html").absolute().as_uri())
        browser.evaluate("open => document.querySelectorAll('details').forEach(fold => fold.open ||= open)", unfold)
        return browser

    for event, listener in listeners.items():
        browser.on(event, listener)
    open_page.stray = stray
    yield open_page
    for event, listener in listeners.items():
        browser.remove_listener(event, listener)
    assert stray == []


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def spans(page, selector):
    boxes = [bar.bounding_box() for bar in page.locator(selector).all()]
    return [(box["x"], box["x"] + box["width"], box["y"]) for box in boxes]


def test_markup_stays_text_wherever_it_is(agent, show):
    source = {"type": "text", "media_type": "text/plain", "data": MARKUP}
    blocks = [MARKUP, {"type": "document", "title": MARKUP, "source": source}]
    schema = {"type": "object", "description": MARKUP}
    free = Tool.from_definition({"name": "free", "description": MARKUP, "input_schema": schema}, lambda _: blocks)
    calls = [call("echo", text=MARKUP), call("fail", text=MARKUP), call("free", **{MARKUP: [MARKUP]}), call(MARKUP)]
    script = [
        error(529, message=MARKUP, headers={"retry-after-ms": 1}),
        reply(thinking(MARKUP), MARKUP, {"type": "novel", "data": MARKUP}, *calls, model=MARKUP),
        reply(stop_reason="refusal", stop_details={"type": "refusal", "category": MARKUP}),
    ]
    history = [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": MARKUP}]
    with FakeAPI(script) as api:
        run = agent(api, echo, fail, free, system=MARKUP).run_sync(MARKUP, history=history, run_id=MARKUP)
    page = show(run)
    assert page.locator("script, marquee, img, body meta, [onerror]").count() == 0
    assert page.title().startswith("</pre></title>")
    assert page.locator(".call.ok .inside > pre").first.inner_text() == MARKUP
    assert page.locator(".call.error .inside > pre").inner_text() == MARKUP
    assert texts(page, "p").count(MARKUP) == 6  # System, two earlier messages, prompt, thinking and reply.
    assert page.locator("footer").is_visible()
    assert "dummy-key" not in page.content()


def test_the_policy_would_stop_markup_that_got_in(agent, show, tmp_path):
    with FakeAPI(["Hello."]) as api:
        page = show(agent(api).run_sync("Hi"))
    Image.new("RGB", (5, 5)).save("beside.png")
    injected = "<script>document.title = 'ran'</script><img src=beside.png><footer"
    Path("run.html").write_text(Path("run.html").read_text("utf-8").replace("<footer", injected), "utf-8")
    page.reload()
    assert (page.title(), page.evaluate("document.images[0].naturalWidth")) == ("Hi · toolturn", 0)
    assert sum("Content Security Policy" in text for text in show.stray) == 2
    show.stray.clear()


def test_text_is_shown_as_it_was_and_hidden_characters_are_spelt_out(agent, show):
    numbers = '{"big": 123456789012345678901234567890, "price": 1.10, "price": 2, "pad": "' + "x" * 50 + '"}'
    given = ["\n  Blåbær 日本語\n", "a\x1b[2J\x00\u202eb", numbers, "[" * 5000 + "]" * 5000]
    with FakeAPI([[call("echo", text=text) for text in given], "Done."]) as api:
        run = agent(api, echo).run_sync("Hi")
    plain, control, laid_out, deep = show(run).locator(".inside > pre").all_text_contents()
    assert (plain, deep) == (given[0], given[3])
    assert control.isprintable()
    assert r"\u202eb" in control
    assert laid_out.count("\n") == 5
    assert laid_out.split()[1:-1] == numbers[1:-1].split()


def test_images_are_shown_and_none_is_fetched(agent, show):
    def photo():
        """A photo."""
        return Image.new("RGB", (30, 20), "teal")

    linked = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/cat.png"}}
    with FakeAPI([call("photo"), "Done."]) as api:
        page = show(agent(api, photo).run_sync([linked, {"type": "text", "text": "Compare."}]))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [30]
    assert "http://127.0.0.1/cat.png" in page.locator(".user").inner_text()


def test_each_turn_has_its_tokens_and_cost(agent, show):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 9000, "output_tokens": 500}
    with FakeAPI([reply(call("echo", text="a"), usage=usage), reply("Done.", usage=usage)]) as api:
        run = agent(api, echo).run_sync("Hi")
    page = show(run)
    assert texts(page, ".turn > header span") == [f"10,000 in · 9,000 cached · 500 out · ${run.cost / 2:.4f}"] * 2
    figures = ["2turns", "1call", "20,000tokens in, 90% cached", "1,000tokens out", f"${run.cost:.4f}at list prices"]
    assert texts(page, ".figures li")[1:] == figures
    with FakeAPI(["Done."]) as api:
        assert "cost unknown" in show(agent(api, model="homemade").run_sync("Hi")).locator(".turn").inner_text()


def test_the_timeline_shows_what_overlapped(agent, show):
    finish = asyncio.Event()

    @tool(read_only=True)
    async def first() -> None:
        """Outlast the second."""
        await finish.wait()

    async def second() -> None:
        """Take a while."""
        await asyncio.sleep(0.05)
        finish.set()

    turn = [call("first"), pause(0.3), call("second")]
    with FakeAPI([turn, [pause(0.05), "Done."]]) as api:
        page = show(agent(api, first, second).run_sync("Hi"))
    (asking, answering), (early, late) = spans(page, "nav .model"), spans(page, "nav .ok")
    assert asking[0] <= early[0] < asking[1] <= late[0] + 1 < early[1] <= answering[0] + 1
    assert early[2] != late[2]


def test_retries_and_void_replies_are_shown(agent, show, quick_retries):
    cut = reply(call("echo", text="a"), stop_reason="max_tokens")
    with FakeAPI([error(529), broken("It is"), cut, [], "Done."]) as api:
        page = show(agent(api, echo).run_sync("Hi"))
    assert texts(page, ".turn h3") == ["Turn 1, failed attempt"] * 2 + ["Turn 1", "Turn 2", "Turn 3"]
    problems = texts(page, ".problem")
    assert "529 overloaded_error" in problems[0]
    assert problems[2:] == ["The reply was discarded (more tokens).", "The reply was discarded (empty)."]
    assert "Your reply was empty." in page.locator("main").inner_text()
    assert "3turns, 2 more failed" in texts(page, ".figures li")


def test_decisions_are_shown_and_a_wait_of_days_is_left_out_of_the_timeline(agent, show, monkeypatch):
    with FakeAPI([[call("refund", cents=cents) for cents in (100, 200, 300)], "Done."]) as api:
        run = agent(api, refund).run_sync("Hi")
        assert texts(show(run), ".pending dd") == ["100", "200", "300"]
        decisions = [Approve({"cents": 5}), Deny("Too much."), Answer("Paid by hand.")]
        run = agent(api, refund).resume_sync(
            run.id, decisions=dict(zip([c.id for c in run.pending], decisions, strict=True))
        )
    facts = run._facts
    stop = [type(fact).__name__ for fact in facts].index("Stopped") + 1
    run._log.facts[:stop] = [replace(fact, at=fact.at - 3 * 86400) for fact in facts[:stop]]
    monkeypatch.setattr(Journal, "load", lambda self, id: run)
    page = show(run)
    assert texts(page, ".call em") == ["input changed", "approved", "denied", "answered"]
    assert texts(page, ".call dd")[:2] == ["100", "5"]
    assert "Too much." in texts(page, ".inside > pre")[1]
    assert texts(page, ".note") == ["waiting approval", "Resumed 3.0 days later", "done"]
    assert re.match(r"[\d.]+ m?srunning", texts(page, ".figures li")[0])
    assert page.locator(".pending").count() == 0


def test_a_crash_and_its_retry_are_shown(agent, show, path):
    def send() -> str:
        """Send."""
        return "Sent."

    with FakeAPI([call("send"), "Done."]) as api:
        program = f"""
import os, toolturn
def send() -> str: os._exit(9)
toolturn.Agent("claude-sonnet-5-6", tools=[send], base_url={api.url!r}, journal={path!r}).run_sync("Hi", run_id="r")
"""
        assert subprocess.run([sys.executable, "-c", program]).returncode == 9
        assert texts(show("r"), "em") == ["running", "running"]
        run = agent(api, send).resume_sync("r")
        assert "may or may not" in show(run).locator(".pending").inner_text()
        page = show(agent(api, send).resume_sync("r", decisions={run.pending[0].id: Retry(1)}))
    assert texts(page, ".call em") == ["cut off", "retried"]
    assert texts(page, ".note")[0].startswith("The process died.")
    assert [page.locator(f".call i.{kind}").count() for kind in ("unknown", "ok")] == [1, 1]


def test_an_inner_agent_is_shown_inside_its_call(agent, show):
    with FakeAPI([call("billing", prompt="Refund."), call("refund", cents=5), "Refunded.", "Done."]) as api:
        desk = agent(api, agent(api, refund, model="claude-haiku-5-5").as_tool("billing", "Bills."))
        run = desk.run_sync("Hi")
        assert texts(show(run), ".pending h3") == ["refund needs approval"]
        page = show(desk.resume_sync(run.id, decisions={run.pending[0].id: Approve()}))
    assert texts(page, ".call .agent .turn > p") == ["Refunded."]
    assert texts(page, ".call em:not(.note em)") == ["agent", "approved"]
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(set(ids)) == len(ids) == 5


def test_a_background_call_spans_later_turns(agent, show):
    finish = asyncio.Event()

    @tool(background=True)
    async def build(ctx: Context) -> str:
        """Build."""
        ctx.progress("Half way.")
        await finish.wait()
        return "Built."

    async def release() -> None:
        """Let it end."""
        finish.set()

    script = [call("build"), call("echo", text="a"), [pause(0.05), call("release")], call("wait"), "Done."]
    with FakeAPI(script) as api:
        page = show(agent(api, build, echo, release).run_sync("Hi"))
    assert texts(page, "#request-1 :is(em, .inside > pre)") == ["background", "Half way.", "Built."]
    assert spans(page, "nav [title^=build]")[0][1] >= spans(page, "nav .model")[2][1] - 1


def test_what_was_compacted_or_cut_is_still_there(agent, show):
    script = [call("echo", text=f"Page {n}. " + "word " * 150 + "end") for n in range(12)]
    with FakeAPI([*script, "Done."], context_window=2500) as api:
        run = agent(api, echo, limits=Limits(result_chars=600)).run_sync("Hi")
    page = show(run)
    assert "Page 0." not in json.dumps(run.messages[1:])
    assert texts(page, ".call .fold pre") == [c.input["text"] for c in run.calls]
    assert any(title.startswith("Summary before turn") for title in texts(page, ".turn h3"))
    assert texts(page, ".turn h3")[-1] == "Turn 13"
    assert " ".join(run.messages[0]["content"][0]["content"].split()) in texts(page, "main > .fold > p")


def test_recorded_replies_are_shown_with_their_text(agent, show, corpus):
    exchanges = [e for recording in corpus("exchanges") for e in recording["exchanges"] if e["status"] == 200]
    messages = [e["response"] for e in exchanges if not e["stream"]]
    one_of_each = {block["type"]: message for message in messages for block in message["content"]}
    assert len(one_of_each) > 8
    for message in {id(message): message for message in one_of_each.values()}.values():
        with FakeAPI([message]) as api:
            run = agent(api, model="claude-sonnet-4-5", limits=Limits(turns=1)).run_sync("Hi")
        shown = show(run).locator(".turn").text_content()
        assert all(block["text"] in shown for block in message["content"] if block["type"] == "text")
        assert not re.search('"(signature|encrypted_content)"', shown)


def test_a_request_that_a_limit_forbade_is_not_shown(agent, show):
    with FakeAPI([]) as api:
        page = show(agent(api, limits=Limits(tokens=1)).run_sync("Hi"))
    assert (texts(page, ".turn"), texts(page, ".note")) == ([], ["limit tokens"])


def test_it_fits_a_phone_and_follows_the_colour_scheme(agent, show):
    long = "x" * 500
    with FakeAPI([[long, call("echo", text=long), call(long[:100], **{long: 1})], long]) as api:
        run = agent(api, echo, system=long).run_sync(long, run_id=long[:200])
    brightness = {}
    for scheme in ("light", "dark"):
        page = show(run, width=320, scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        colours = page.evaluate("(s => [s.color, s.backgroundColor])(getComputedStyle(document.body))")
        brightness[scheme] = [int(re.findall(r"\d+", colour)[0]) > 128 for colour in colours]
    assert brightness == {"light": [False, True], "dark": [True, False]}


def test_in_a_thousand_turns_the_timeline_leads_to_the_error(agent, show):
    script = [call("fail" if n == 700 else "echo", text="a") for n in range(1, 1000)]
    with FakeAPI([*script, "Done."], context_window=3000) as api:
        page = show(agent(api, echo, fail, limits=Limits(turns=1000), cache=False).run_sync("Hi"), unfold=False)
    assert "1,000turns" in texts(page, ".figures li")[1]
    page.click("nav .error")
    assert texts(page, ":target h3") == ["Turn 700"]
    assert 0 <= page.locator(":target").bounding_box()["y"] < 400
    page.click(":target summary")
    assert page.locator(":target .inside > pre").is_visible()


@pytest.fixture
def run_id(agent):
    with FakeAPI(["Blåbær."]) as api:
        return agent(api).run_sync("Hi").id


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_only_the_owner_can_read_the_file_even_if_it_was_there(view, run_id):
    Path("old.html").write_text("old")
    Path("old.html").chmod(0o666)
    Path("made-by-mktemp").touch()
    for name in ("new.html", "old.html", "made-by-mktemp"):
        assert view(run_id[:9], "-o", name) == 0
        assert Path(name).stat().st_mode & 0o777 == 0o600
        assert "Blåbær." in Path(name).read_text("utf-8")


def test_the_page_can_go_to_stdout(view, run_id, capsys):
    assert view(run_id, "-o", "-") == 0
    assert capsys.readouterr().out.startswith("<!doctype html>")
    assert not Path("-").exists()


@pytest.mark.parametrize(
    ("output", "message"),
    [(name, "no web page") for name in ("runs.db", "shop.py", ".")] + [("no/run.html", "cannot be written")],
)
def test_a_bad_place_is_refused(view, run_id, path, capsys, output, message):
    Path("shop.py").write_text("mine")
    assert (view(run_id, "-o", output), Path("shop.py").read_text()) == (2, "mine")
    assert message in capsys.readouterr().err
    assert Journal(path).load(run_id).status == "done"
    assert not list(Path().glob(".*"))


def test_an_unknown_run_writes_nothing(view, run_id, capsys):
    assert view("nothing") == 2
    assert "has no run 'nothing'" in capsys.readouterr().err
    assert not Path("run.html").exists()
