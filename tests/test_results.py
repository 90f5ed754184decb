import asyncio
import base64
import io
import itertools
import json
import random
import re
import sqlite3
import struct
import subprocess
import sys
import time
import zlib
from collections import deque, namedtuple
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import reduce
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import PIL.Image
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, computed_field, field_serializer

from toolturn import (
    Agent,
    Approve,
    Blocks,
    Document,
    Image,
    Limits,
    SearchResult,
    Toolbox,
    ToolError,
    check_history,
    read_result,
    tool,
)
from toolturn.testing import FakeAPI, call, error, pause, thinking

MODEL = "claude-sonnet-5-6"


def giving(values):
    @tool(read_only=True)
    def give(n: int):
        """Return a value."""
        return values[n]

    return give


def contents(*values, messages=()):
    """What each value becomes when one reply asks for them all. The history that results must be sendable."""
    uses = [{"type": "tool_use", "id": f"toolu_{n}", "name": "give", "input": {"n": n}} for n in range(len(values))]
    reply = {"role": "assistant", "content": uses}
    answer = Toolbox([giving(values)]).results_sync(reply | {"stop_reason": "tool_use"}, messages=messages)
    assert json.loads(json.dumps(answer, ensure_ascii=False, allow_nan=False).encode()) == answer
    assert check_history([{"role": "user", "content": "Go."}, reply, answer]) == []
    assert not any(result.get("is_error") for result in answer["content"])
    return [result["content"] for result in answer["content"]]


def content(value):
    return contents(value)[0]


def converse(script, tools, *, chars=100_000, model=MODEL, prompt="Go.", history=None):
    """The run, and the results in its last request."""
    with FakeAPI([*script, "Done."]) as api:
        agent = Agent(model, tools=tools, limits=Limits(result_chars=chars), base_url=api.url, api_key="test")
        run = agent.run_sync(prompt, history=history)
    assert (run.status, api.refused) == ("done", [])
    return run, results_in(api.requests[-1])


def results_in(request):
    blocks = [block for message in request["messages"] for block in message["content"]]
    return [block for block in blocks if isinstance(block, dict) and block["type"] == "tool_result"]


def sent(*values, **options):
    """What each value becomes in a run that asks for one after another."""
    _, results = converse([call("give", n=n) for n in range(len(values))], [giving(values)], **options)
    return [result["content"] for result in results]


def texts(part):
    if isinstance(part, str):
        return [part]
    if isinstance(part, list):
        return [text for block in part for text in texts(block)]
    if part["type"] == "text":
        return [part.get("text", part.get("data"))]
    return texts(part["source"] if part["type"] == "document" else part.get("content", []))


def kinds(blocks):
    return [block["type"] for block in blocks]


def picture(format="PNG", size=(40, 30), noise=False, **options):
    image = PIL.Image.new("RGB", size, "teal")
    if noise:
        image.frombytes(random.Random(0).randbytes(size[0] * size[1] * 3))
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def opened(block):
    image = PIL.Image.open(io.BytesIO(base64.b64decode(block["source"]["data"])))
    image.load()
    assert image.get_format_mimetype() == block["source"]["media_type"]
    return image


def image_block(data, media_type="image/png"):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def pdf(pages=1):
    return picture("PDF", (4, 4), save_all=True, append_images=[PIL.Image.new("1", (4, 4))] * (pages - 1))


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


PNG = picture()


@pytest.fixture(params=["with Pillow", "without Pillow"])
def pillow(request, monkeypatch):
    if request.param == "without Pillow":
        monkeypatch.setitem(sys.modules, "PIL", None)
    return request.param == "with Pillow"


# Data


class Color(Enum):
    RED = "red"


@dataclass
class Login:
    user: str
    password: str = field(repr=False)


class Box(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    item: Any = None
    other: Any = None


class Unprintable:
    def __repr__(self):
        raise RuntimeError("hunter2")


class Exits:
    def __str__(self):
        raise SystemExit


class Client:
    def __init__(self):
        self.key = "hunter2"


class Array:
    def tolist(self):
        return [[1.5, 2]]

    def __repr__(self):
        return "array([...])"


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("plain <b>text</b>\n", "plain <b>text</b>\n"),
        (None, "[no value returned]"),
        ("", "[empty text]"),
        (b"", "[empty text]"),
        (" \n", '[only whitespace: " \\n"]'),
        (0, "0"),
        (False, "false"),
        ([], "[]"),
        ({}, "{}"),
        ({"name": "Åse", "n": [1, 2.5, None, True]}, '{"name":"Åse","n":[1,2.5,null,true]}'),
        ("a\ud800b", "a\ufffdb"),
        ({"\udc00": ["\ud800"]}, '{"\ufffd":["\ufffd"]}'),
        ([float("nan"), float("inf"), -float("inf")], '["NaN","Infinity","-Infinity"]'),
        (2**70, str(2**70)),
        (Decimal("1.10"), "1.10"),
        ([date(2026, 1, 2), datetime(2026, 1, 2, 3, 4)], '["2026-01-02","2026-01-02T03:04:00"]'),
        ([Color.RED, PurePosixPath("a/b"), UUID(int=0)], f'["red","a/b","{UUID(int=0)}"]'),
        ({"pear", "fig", "apple", "kiwi"}, '["apple","fig","kiwi","pear"]'),
        (frozenset({10, "a", 9, None}), '["a",10,9,null]'),
        ({"b": 1, "a": 2}.keys(), '["b","a"]'),
        ({1: "int", "1": "str", (2, 3): 0, Color.RED: 0}, '{"1 (1)":"int","1":"str","[2,3]":0,"red":0}'),
        ([Point(1, 2), SimpleNamespace(a=deque([1]))], '[{"x":1,"y":2},{"a":[1]}]'),
        ("café".encode(), "café"),
        (b"\xff\x00", "[2 bytes of binary data, base64: /wA=]"),
        (bytes(2000), "[2,000 bytes of binary data]"),
        (Array(), "[[1.5,2]]"),
        (Box(item={"b", "c", "a", "d"}, other=float("nan")), '{"item":["a","b","c","d"],"other":"NaN"}'),
        (Box(item=b"\xff", other=Array()), '{"item":"[1 bytes of binary data, base64: /w==]","other":[[1.5,2]]}'),
        (Box(item=iter([1, 2]), other=b"\xff\xff"), '{"item":[1,2],"other":"[2 bytes of binary data, base64: //8=]"}'),
        (RootModel[list[bytes]]([b"a", b"\xff\xff"]), '["a","[2 bytes of binary data, base64: //8=]"]'),
        (RootModel[set[str]]({"b", "a", "c"}), '["a","b","c"]'),
        ([1, Unprintable(), 2], '[1,"[Unprintable could not be shown: RuntimeError]",2]'),
        ([Exits()], '["[Exits could not be shown: SystemExit]"]'),
        ([Client(), ValueError("hunter2"), ToolError("No stock.")], '["<Client object>","ValueError","No stock."]'),
        (giving, "<function giving>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_becomes_its_text(value, text):
    assert content(value) == text


def test_an_int_too_long_for_decimal_keeps_its_value():
    assert int(json.loads(content([10**5000]))[0], 16) == 10**5000


def test_a_numpy_number_that_python_has_no_type_for_is_its_text():
    assert content(pytest.importorskip("numpy").longdouble(1.5)) == "1.5"


def test_database_rows_keep_their_column_names():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    rows = database.execute("select 1 as id, 'a' as name").fetchall()
    database.close()
    assert content(rows) == '[{"id":1,"name":"a"}]'


@pytest.mark.parametrize("block", [{"type": "text", "text": "hi"}, image_block(PNG), {"type": "tool_use", "id": "x"}])
def test_data_that_looks_like_a_block_stays_data(block):
    assert [json.loads(text) for text in contents(block, [block])] == [block, [block]]
    assert json.loads(content([Image(PNG), block])[1]["text"]) == block


def test_a_cycle_is_marked_but_sharing_is_not():
    shared = [1]
    value = {"a": shared, "b": shared}
    value["self"] = value
    assert content(value) == '{"a":[1],"b":[1],"self":"[circular reference]"}'
    box = Box(other=1)
    box.item = box
    assert content(box) == '{"item":"[circular reference]","other":1}'


def test_vast_structures_end():
    deep = reduce(lambda inner, _: [inner], range(50_000), [])
    assert json.loads(content({"deep": deep, "after": 1}))["after"] == 1
    assert "[nested deeper than 100 levels]" in content(deep)
    assert "[repeats a value shown above]" in content(reduce(lambda inner, _: [inner, inner], range(80), [0]))
    assert content(itertools.count()).endswith('99999,"[incomplete: only 100,000 items are taken from iterators]"]')


def test_a_generator_gives_its_items_up_to_a_failure():
    def rows():
        yield 1
        raise OSError("hunter2")

    assert content({"rows": rows()}) == '{"rows":[1,"[incomplete: stopped by OSError]"]}'
    assert texts(content(item for item in [Image(PNG), {"rows": iter([1, 2])}])) == ['{"rows":[1,2]}']


class Account(BaseModel):
    name: str = "ann"
    key: SecretStr = SecretStr("hunter2")
    pin: str = Field("hunter2", repr=False)
    internal: str = Field("hunter2", exclude=True)
    card: str = "hunter2"
    logins: dict[int, list[Login]] = {1: [Login("ann", "hunter2")]}
    extra: Any = None

    @field_serializer("card", when_used="json")
    def mask(self, card):
        if self.extra == "fail":
            raise ValueError(card)
        return "****"

    @computed_field
    def initial(self) -> str:
        return self.name[0]


class Token:
    def __str__(self):
        return "hunter2"

    def __repr__(self):
        return "Token('*****')"


@pytest.mark.parametrize("extra", [None, b"\xff", "\ud800", "fail", Unprintable(), Client(), Token(), Account()])
def test_secrets_stay_out_whatever_else_goes_wrong(extra):
    text = content([Account(extra=extra), Box(item=Account(extra=extra)), Login("bo", "hunter2"), SecretStr("hunter2")])
    assert "hunter2" not in text
    account, box, login, _ = json.loads(text)
    assert (account["name"], account["initial"], account["logins"]) == ("ann", "a", {"1": [{"user": "ann"}]})
    assert (box["item"]["name"], login) == ("ann", {"user": "bo"})


def test_a_subclass_shows_no_more_when_pydantic_cannot_write_it():
    class User(BaseModel):
        avatar: bytes

    class StoredUser(User):
        password: str

    class Team(BaseModel):
        users: list[User]

    good, bad = contents(*(Team(users=[StoredUser(avatar=avatar, password="hunter2")]) for avatar in (b"a", b"\xff")))
    assert good == '{"users":[{"avatar":"a"}]}'
    assert bad == '{"users":[{"avatar":"[1 bytes of binary data, base64: /w==]"}]}'


def test_plain_results_import_nothing_heavy():
    code = """
import sys
from toolturn.tools.results import Media, to_content
to_content({"a": [{1}, b"x", object()]}, chars=99, media=Media(), call_id="t", readable=False)
print(*{"PIL", "pydantic", "anthropic"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


# Images and PDFs

FORMATS = {
    "png": PNG,
    "jpeg": picture("JPEG"),
    "progressive jpeg": picture("JPEG", progressive=True),
    "gif": picture("GIF"),
    "webp": picture("WEBP"),
    "lossless webp": picture("WEBP", lossless=True),
    "extended webp": picture("WEBP", xmp=b"<x/>"),
}
TOO_WIDE = picture(size=(9000, 90))
WIDE = picture(size=(3000, 30))


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_image_is_sent_untouched_and_a_truncated_one_is_not(name, pillow):
    data = FORMATS[name]
    expected = [image_block(data, f"image/{name.split()[-1]}")]
    assert contents(data, Image(data), io.BytesIO(data), Blocks([image_block(data, "image/bmp")])) == [expected] * 4
    for note in contents(*(Image(data[:end]) for end in (13, len(data) // 2, len(data) - 1))):
        assert texts(note) == ["[image left out: it is truncated or corrupt]"]


def test_bad_images_become_notes_that_say_why(pillow, tmp_path):
    flipped = PNG[:50] + bytes([PNG[50] ^ 1]) + PNG[51:]
    reasons = [
        (flipped, "corrupt"),
        (png_claiming(40, 31), "corrupt"),
        (png_claiming(0, 30), "0x30 pixels"),
        (png_claiming(60_000, 60_000), "60000x60000 pixels"),
        (Image(b""), "not a"),
        (Image(b"<svg/>"), "not a"),
        (Image(tmp_path / "missing.png"), "FileNotFoundError"),
        (Image(tmp_path), "not a regular file"),
    ]
    for (_, reason), [note] in zip(reasons, contents(*(value for value, _ in reasons)), strict=True):
        assert reason in note["text"]
        assert tmp_path.name not in note["text"]


def test_an_oversized_image_is_shrunk_or_left_out(pillow):
    blocks = content(TOO_WIDE)
    if pillow:
        assert opened(blocks[0]).size == (2000, 20)
        assert blocks[1]["text"] == "[image scaled from 9000x90 to 2000x20 pixels]"
    else:
        assert kinds(blocks) == ["text"]
        assert "toolturn[images]" in blocks[0]["text"]


def test_pillow_images_and_other_formats_are_converted(tmp_path):
    (tmp_path / "a.bmp").write_bytes(picture("BMP"))
    large = PIL.Image.new("RGBA", (4000, 2))
    deep = PIL.Image.new("I;16", (2, 1), 30_000)
    deep.putpixel((1, 0), 60_000)
    results = contents(Image(tmp_path / "a.bmp"), PIL.Image.new("CMYK", (3, 2)), large, deep)
    assert [opened(blocks[0]).size for blocks in results] == [(40, 30), (3, 2), (2000, 1), (2, 1)]
    assert opened(results[3][0]).getpixel((0, 0)) == (127, 127, 127)
    assert large.size == (4000, 2)
    assert "0x0 pixels" in content(PIL.Image.new("RGB", (0, 0)))[0]["text"]


def test_a_scaled_photo_stays_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert opened(content(picture("JPEG", (4000, 40), exif=exif))[0]).size == (20, 2000)


@pytest.mark.parametrize(("model", "most"), [("claude-haiku-4-5", 100), ("some-new-model", 100), (MODEL, 600)])
def test_images_are_counted_across_turns(model, most):
    first, second = sent([PNG] * (most - 1), [PNG] * 3, model=model)
    assert kinds(first + second) == ["image"] * most + ["text"] * 2


def test_no_large_image_stands_among_more_than_twenty(pillow):
    early = [block for blocks in sent(WIDE, [PNG] * 25) for block in blocks]
    late = [block for blocks in sent([PNG] * 20, WIDE) for block in blocks]
    assert (kinds(early).count("image"), kinds(late).count("image")) == ((26, 21) if pillow else (20, 20))


def test_images_already_in_the_history_count():
    history = [{"role": "user", "content": [image_block(WIDE)]}, {"role": "assistant", "content": "Seen."}]
    [blocks] = sent([PNG] * 20, history=history, prompt=[image_block(PNG)])
    assert kinds(blocks) == ["image"] * 18 + ["text"] * 2
    assert kinds(contents([PNG] * 20, messages=history)[0]) == ["image"] * 19 + ["text"]


HEAVY = picture(size=(1100, 1100), noise=True, compress_level=0)


def test_media_never_fills_the_smallest_request(pillow):
    [blocks] = sent([HEAVY] * 5)
    sizes = [len(block["source"]["data"]) for block in blocks if block["type"] == "image"]
    assert sum(sizes) <= 15_000_000
    assert len(sizes) > 3 if pillow else kinds(blocks) == ["image"] * 3 + ["text"] * 2


def test_one_image_is_within_the_smallest_limit():
    [block] = content(picture(size=(1200, 1200), noise=True, compress_level=0))
    assert len(block["source"]["data"]) <= 5_000_000
    assert opened(block).size == (1200, 1200)


def test_a_pdf_is_a_document(tmp_path):
    data = pdf(2)
    (tmp_path / "a.pdf").write_bytes(data)
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    assert contents(data, Document(tmp_path / "a.pdf", title="Report")) == [
        [{"type": "document", "source": source}],
        [{"type": "document", "source": source, "title": "Report"}],
    ]


def test_bad_pdfs_become_notes_that_say_why():
    data = pdf()
    packed = b"%%PDF-1.5\n1 0 obj\n<</Type/ObjStm/Filter/FlateDecode>>stream\n%b\nendstream\nendobj\n%%%%EOF"
    reasons = [
        (data[:-30], "truncated"),
        (b"%PDF-1.7\nhello\n%%EOF", "no pages"),
        (data.replace(b"/Root", b"/Encrypt 9 0 R /Root"), "encrypted"),
        (packed % zlib.compress(b"<</Type/Page>>" * 101), "101 pages"),
        (packed % zlib.compress(bytes(65_000_000), 1), "inflates"),
        (data + bytes(12_000_000), "no room"),
    ]
    for (_, reason), [note] in zip(reasons, contents(*(value for value, _ in reasons)), strict=True):
        assert reason in note["text"]


def test_pdf_pages_are_counted_across_turns():
    first, second, third = sent(pdf(60), pdf(41), pdf(40))
    assert kinds(first + second + third) == ["document", "text", "document"]
    assert "room for 40 more" in second[0]["text"]


def test_media_that_the_api_accepted_is_sent_untouched(corpus):
    def found(part):
        if isinstance(part, dict) and part.get("type") == "base64":
            yield part["data"]
        elif isinstance(part, dict | list):
            for inner in part.values() if isinstance(part, dict) else part:
                yield from found(inner)

    accepted = [turn["request"] for row in corpus("exchanges") for turn in row["exchanges"] if turn["status"] == 200]
    files = sorted(set(found(accepted)))
    assert files
    for data in files:
        assert content(base64.b64decode(data))[0]["source"]["data"] == data


# Explicit blocks


def test_a_mixed_list_keeps_its_order():
    blocks = content(["Before", Image(PNG), "", {"n": 1}, Document("Notes")])
    assert kinds(blocks) == ["text", "image", "text", "document"]
    assert texts(blocks) == ["Before", '{"n":1}', "Notes"]


@pytest.mark.parametrize("holder", [dict, Box])
def test_content_inside_data_is_attached(holder, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    blocks = content(holder(item=Image(tmp_path / "a.png"), other=[PNG]))
    assert kinds(blocks) == ["text", "text", "image", "text", "image"]
    assert texts(blocks) == ['{"item":"[attachment 1]","other":["[attachment 2]"]}', "[attachment 1]", "[attachment 2]"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_a_document_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "a.txt").write_text("café", encoding=encoding)
    [block] = content(Document(tmp_path / "a.txt"))
    assert block["source"] == {"type": "text", "media_type": "text/plain", "data": "café"}


def test_search_results_stand_alone_or_become_text():
    hit = SearchResult("https://example.com/a", "A", ["One.", " ", "Two."])
    alone, mixed = contents([hit, hit], ["Found:", hit])
    passages = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    assert alone == [{"type": "search_result", "source": hit.source, "title": "A", "content": passages}] * 2
    assert texts(mixed) == ["Found:", "title: A\nsource: https://example.com/a\nOne.\n\nTwo."]


@pytest.mark.parametrize("first", [True, False])
def test_citations_are_alike_throughout_a_conversation(first):
    results = sent(SearchResult("s", "t", "x", citations=first), SearchResult("s", "t", "y", citations=not first))
    assert ["citations" in block for [block] in results] == [first, first]


def test_tool_references_stand_alone_and_name_a_tool():
    known, unknown = ({"type": "tool_reference", "tool_name": name} for name in ("give", "gone"))
    alone, mixed, missing = sent(Blocks([known]), [Blocks([known]), "More"], Blocks([unknown]))
    assert (alone, texts(mixed)) == ([known], ["[tool: give]", "More"])
    assert texts(missing) == ["[tool_reference left out: there is no tool named gone]"]


def test_blocks_lose_what_could_break_a_request():
    marked = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}, "citations": [{}], "junk": 1}
    assert content(Blocks([marked] * 5)) == [{"type": "text", "text": "hi"}] * 5
    illegal = [
        {"type": "tool_use", "id": "x", "name": "y", "input": {}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "é"}},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "document", "source": {"type": "text", "data": " "}},
        {"type": "search_result", "title": "no source"},
        {"type": "browser_state", "tabs": []},
        {"type": "text"},
        7,
    ]
    assert kinds(content(Blocks(illegal))) == ["text"] * len(illegal)
    assert content(Blocks([{"type": "text", "text": ""}])) == "[no content]"


def test_sdk_blocks_are_explicit():
    from anthropic.types import TextBlock

    assert content([TextBlock(type="text", text="hi")]) == [{"type": "text", "text": "hi"}]


def test_content_shares_nothing_with_the_value():
    block = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "x" * 999}]}}
    before = json.dumps(block)
    [blocks] = sent(Blocks([block]), chars=500)
    assert "Result cut" in texts(blocks)[0]
    assert json.dumps(block) == before


# Long results

LONG = "".join(f"line {n}\n" for n in range(5000))


def test_a_long_result_keeps_its_head_and_tail():
    at_cap, cut = sent(LONG[:1000], LONG, chars=1000)
    head, size, start, end, tail = re.fullmatch(
        r"(?s)(.*)\n\[Result cut: (\d+)\D+(\d+) to (\d+).*?]\n(.*)", cut
    ).groups()
    assert (head, int(size), tail) == (LONG[: int(start)], len(LONG), LONG[int(end) :])
    assert at_cap == LONG[:1000]
    assert 990 < len(cut) <= 1000
    assert "read_result" not in cut


@pytest.mark.parametrize("chars", [1, 40, 100, 2000])
def test_the_cap_covers_the_text_of_all_blocks(chars):
    hits = [SearchResult(f"s{n}", "t", f"hit {n}") for n in range(3000)]
    mixed, found = sent(["first", LONG, Image(PNG), Document(LONG), "last"], hits, chars=chars)
    assert max(len("".join(texts(blocks))) for blocks in (mixed, found)) <= chars
    assert "image" in kinds(mixed)
    if chars == 2000:
        assert (texts(mixed)[0], texts(mixed)[-1]) == ("first", "last")
        assert (texts(found)[0], texts(found)[-1]) == ("hit 0", "hit 2999")
        assert sum(len(hit["source"] + hit["title"] + hit["content"][0]["text"]) for hit in found) <= chars


def test_the_whole_text_stays_on_the_run():
    values = [LONG, [Image(PNG), "a", Document(LONG, title="Log")], "short"]
    run, _ = converse([[call("give", n=n) for n in range(3)]], [giving(values)], chars=1000)
    assert [each.whole for each in run.calls] == [LONG, f"a\n\ntitle: Log\n{LONG}", None]


def test_a_long_error_is_cut_too():
    def fail():
        """Fail."""
        raise ToolError(LONG)

    _, [result] = converse([call("fail")], [fail], chars=500)
    assert result["is_error"]
    assert len(result["content"]) <= 500


def reading(**input):
    """A step that calls `read_result` on the first result, from where the latest answer says to go on."""

    def step(request):
        first, *answers = results_in(request)
        assert f'read_result with call_id "{first["tool_use_id"]}"' in "".join(texts(first["content"]))
        onward = answers and re.search(r"(?:next|more matches from) offset (\d+)", answers[-1]["content"])
        return call(
            "read_result", **{"call_id": first["tool_use_id"], "offset": int(onward[1]) if onward else 0} | input
        )

    return step


def read(value, steps, chars=1000):
    _, [_, *answers] = converse([call("give", n=0), *steps], [giving([value]), read_result], chars=chars)
    assert all(len(answer["content"]) <= chars and "Result cut" not in answer["content"] for answer in answers)
    return answers


def test_pages_add_up_to_the_whole():
    pages = [answer["content"].split("\n", 1) for answer in read(LONG[:4500], [reading()] * 5)]
    assert "".join(text for _, text in pages) == LONG[:4500]
    assert pages[-1][0].endswith("to 4500 of 4500 characters; end]")


def test_a_search_finds_every_place_by_plain_text():
    text = ("İ" * 500 + "Need(le).*") * 5
    answers = "".join(answer["content"] for answer in read(text, [reading(query="need(LE).*")] * 2))
    assert re.findall(r"match at offset (\d+)", answers) == [str(500 + 510 * n) for n in range(5)]
    assert answers.endswith("[no more matches]")


def test_read_result_says_what_it_cannot_do():
    steps = [reading(call_id="toolu_x"), reading(offset=10**6), reading(query="absent"), reading(offset=-10)]
    unknown, beyond, absent, end = read([Image(PNG), Document(LONG)], steps)
    assert (unknown["is_error"], beyond["is_error"]) == (True, True)
    assert str(len(LONG)) in beyond["content"]
    assert absent["content"] == "[no match from offset 0 on]"
    assert end["content"].endswith("]\nline 4999\n")


def test_fifty_megabytes_are_cut_and_searchable():
    text = "é" * 25_000_000 + "needle" + "x" * 25_000_000
    [answer] = read(text, [reading(query="needle")], chars=100_000)
    assert answer["content"].startswith("[match at offset 25000000]")


# Anything at all

any_text = st.text(st.characters(), max_size=8) | st.sampled_from(["", " ", "\ud800", "\0", "x" * 3000, " " * 3000])
hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    any_text,
    st.binary(),
    st.decimals(allow_nan=False),
    st.datetimes(),
    st.timedeltas(),
    st.uuids(),
    st.complex_numbers(),
    st.sampled_from([Color.RED, Color, Client(), Array(), OSError(), Decimal("NaN"), len, ...]),
    st.builds(lambda: 10**5000),
    st.builds(Unprintable),
)
files = st.sampled_from([*FORMATS.values(), WIDE, pdf()])
damaged = st.builds(
    lambda data, at, new: data[:at] + new + data[at + len(new) :], files, st.integers(0, 99), st.binary()
)
media = files | damaged | st.builds(lambda data, end: data[:end], files, st.integers(0, 300))
types = st.sampled_from(["text", "image", "document", "search_result", "tool_reference", "tool_result", "thinking"])


def circular(item):
    cycle = [item]
    cycle.append({"again": cycle})
    return cycle


def containers(inner):
    source = st.fixed_dictionaries(
        {"type": st.sampled_from(["base64", "text", "content", "file", "url"])},
        optional={"data": media.map(base64.b64encode) | hashable, "content": st.lists(inner, max_size=2)},
    )
    fields = {"text": inner, "title": hashable, "source": source | any_text, "content": st.lists(inner, max_size=2)}
    block = st.fixed_dictionaries({"type": types}, optional=fields | {"tool_name": any_text, "cache_control": hashable})
    return st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(iter),
        st.dictionaries(hashable, inner, max_size=4),
        st.builds(Box, item=inner, other=inner),
        st.builds(Login, inner, inner),
        st.builds(Point, inner, inner),
        st.builds(circular, inner),
        st.builds(SearchResult, hashable, hashable, inner, citations=st.booleans()),
        st.builds(Document, media | any_text, title=inner),
        st.builds(Blocks, st.lists(block | inner, max_size=4)),
        block,
    )


anything = st.recursive(hashable | media | st.builds(Image, media) | st.sets(hashable), containers, max_leaves=10)


def test_whatever_a_tool_returns_the_next_request_is_legal():
    def answer(request):
        return "Done." if results_in(request) else [call("give", n=n) for n in range(3)]

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.tuples(anything, anything, anything), st.sampled_from([30, 400, 100_000]))
    def check(values, chars):
        agent = Agent(
            MODEL, tools=[giving(values)], limits=Limits(result_chars=chars), base_url=api.url, api_key="test"
        )
        assert agent.run_sync("Go.").status == "done"
        request = api.requests.pop()
        assert (check_history(request["messages"]), api.refused) == ([], [])
        for result in results_in(request):
            assert not result.get("is_error")
            assert all(text.strip() for text in texts(result["content"]))
            assert len("".join(texts(result["content"]))) <= chars
            assert "the tool succeeded, but" not in str(result["content"])
            for block in result["content"]:
                if isinstance(block, dict) and block["type"] == "image":
                    assert max(opened(block).size) <= 2000

    with FakeAPI(answer) as api:
        check()


@pytest.mark.parametrize("kind", ["async tool", "after_call"])
async def test_a_cursor_gives_its_rows_whichever_thread_encodes_it(make_agent, kind):
    def query():
        database = sqlite3.connect(":memory:", factory=Closing)
        time.sleep(0.02)
        return database.execute("SELECT 1")

    class Closing(sqlite3.Connection):
        def __del__(self):
            pass  # Only its own thread could close it.

    async def async_query():
        return query()

    async def audit(call, value):
        await asyncio.sleep(0.02)

    tools = [tool(name="query")(async_query if kind == "async tool" else query)]
    with FakeAPI([[call("query")] * 8, "Done."]) as api:
        run = await make_agent(api, tools=tools, after_call=audit if kind == "after_call" else None).run("Go")
    assert [each.content for each in run.calls] == ["[[1]]"] * 8


async def test_results_that_wait_to_be_sent_count_toward_the_limits_after_a_resume(make_agent):
    scan = tool(lambda: [Image(picture()) for _ in range(70)], name="scan", approval=True)
    with FakeAPI([[call("scan"), call("scan")], "Seen."]) as api:
        agent = make_agent(api, "claude-haiku-4-5", tools=[scan])
        run = await agent.run("Go")
        while run.pending:
            run = await agent.resume(run, decisions={run.pending[0].id: Approve()})
    assert (run.output, str(run.messages).count("'image'")) == ("Seen.", 100)


async def test_an_output_type_turns_off_the_citations_in_its_history(make_agent):
    handbook = tool(lambda: Document("Leave is 25 days.", citations=True), name="handbook")
    with FakeAPI([call("handbook"), "25 days.", '{"value": 25}']) as api:
        first = await make_agent(api, tools=[handbook]).run("Leave?")
        run = await make_agent(api, tools=[handbook], output=int).run("As a number.", history=first)
    assert (run.output, ["citations" in str(body) for body in api.requests]) == (25, [False, True, False])


@pytest.mark.parametrize("read_only", [False, True])
async def test_the_pages_that_a_server_tool_fetched_count_too(make_agent, read_only):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(pdf(90)).decode()}
    found = {"type": "web_fetch_result", "content": {"type": "document", "source": source}}
    fetched = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
    ]
    stale = error(400, message="messages.1.content.0: Invalid `signature` in `thinking` block")
    steps = [[thinking("Hm."), call("scan")], stale, [*fetched, call("scan"), "Now", pause(0.1), "wait."], "Read."]
    with FakeAPI(steps) as api:
        scan = tool(lambda: Document(pdf(6)), name="scan", read_only=read_only)
        run = await make_agent(api, tools=[scan]).run("Go")
    assert [kinds(each.content) for each in run.calls] == [["document"], ["text"]]
    assert "room for 4 more" in run.calls[1].content[0]["text"]
