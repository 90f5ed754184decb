import asyncio
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from test_cli import COMMAND, cli, folder, paid, posix  # noqa: F401

from toolturn.testing import FakeAPI, call, error

OUT = Path("out.jsonl")
PROMPTS = ["Héllo, there; you", 'Say "two"\nlines']


def prompt_of(body):
    content = body["messages"][0]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def model(body):
    prompt = prompt_of(body)
    return call("refund", cents=5) if prompt == "refund" and len(body["messages"]) == 1 else f"Re: {prompt}"


def lines(path=OUT):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def answers():
    return [(line["index"], line["prompt"], line["output"]) for line in lines()]


def answered(*prompts):
    return [(index, prompt, f"Re: {prompt}") for index, prompt in enumerate(prompts)]


@pytest.fixture
def api():
    with FakeAPI(model) as api:
        yield api


@pytest.fixture
def run_map(cli, api):  # noqa: F811
    def run(text, *options, name="in.txt", url=api.url):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("map", "shop.py", name, "-o", str(OUT), "--base-url", url, *options)

    return run


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"Héllo, there; you"\n2,"Say ""two""\nlines"\n',
        '\ufeffID;Prompt \r\n1;"Héllo, there; you"\r\n;\r\n\r\n2;"Say ""two""\r\nlines"\r\n;\r\n',
        'Questions for May,,\n,,\nid, PROMPT,\n1, "Héllo, there; you",\n  \n2,"Say ""two""\nlines",',
        'sep=\t\rprompt\tid\rHéllo, there; you\t1\r"Say ""two""\rlines"\t2\r',
    ],
)
def test_a_table_as_spreadsheets_save_it(run_map, text):
    assert run_map(text, name="in.CSV").code == 0
    assert answers() == answered(*PROMPTS)
    assert [[*line["columns"].values()] for line in lines()] == [["1"], ["2"]]


@pytest.mark.parametrize("title", ["", "Questions, for May\n\n"])
def test_one_column_has_no_separator(run_map, title):
    assert run_map(f'{title}Prompt\nHéllo, there; you\n\n"Say ""two""\nlines"\n', name="in.csv").code == 0
    assert answers() == answered(*PROMPTS)


def test_json_lines_keep_their_other_keys_and_may_hold_blocks(run_map):
    blocks = [{"type": "text", "text": "b"}]
    rows = [{"Body": "a\u2028\x85z", "status": [1], "index": 9}, "plain", {"body": blocks}]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert run_map(text, "--column", "body", name="in.jsonl").code == 0
    assert answers() == [*answered("a\u2028\x85z", "plain"), (2, blocks, "Re: b")]
    assert (lines()[0]["columns"], lines()[0]["status"]) == ({"status": [1], "index": 9}, "done")


def test_the_same_prompt_in_another_spelling_is_a_run_of_its_own(run_map, api):
    block = {"type": "text", "text": "a"}
    rows = [{"prompt": prompt} for prompt in ("a", [block], [dict(reversed(block.items()))], "a")]
    assert run_map("\n".join(map(json.dumps, rows)), name="in.jsonl").code == 0
    assert len({line["id"] for line in lines()}) == len(api.requests) == 4


def test_columns_with_no_name_or_the_same_one_are_kept(run_map):
    assert run_map(",prompt,x,x\n0,a,1,2\n", name="in.csv").code == 0
    assert lines()[0]["columns"] == {"column 1": "0", "x": "1", "x 4": "2"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", 'prompt,id\n"a\nb",1\nc, d,2\n', "line 4: the header names 2 columns, and this row has 3"),
        ("in.csv", "prompt,id\na\nb,1\n", "line 2: the header names 2"),
        ("in.csv", "id,prompt\n1,a\n2,\n", "line 3: its 'prompt' is empty"),
        ("in.csv", 'prompt\na\n"b\nc\n', "line 3: a quoted cell"),
        ("in.csv", 'prompt\n"Hello" in French?\n', "line 2: a quoted cell"),
        ("in.csv", "id,prompt\n1,a\nid,prompt\n", "line 3: it looks like a second header"),
        ("in.csv", "Prompt\n\nid,prompt\n1,a\n", "lines 1 and 3 could each be the header"),
        ("in.txt", "id\tPrompt\r\n1\ta\r\n", "line 1 looks like a table's header"),
        ("in.txt", "Questions for May\n\nprompt\na\n", "line 3 looks like a table's header"),
        ("in.csv", "Prompt,,\n,,\nid,prompt,note\n1,a,b\n", "lines 1 and 3 could each be the header"),
        ("in.csv", "text,kind\na,prompt\nb,reply\n", "line 1 is no title"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("in.csv", "id,question\n1,a\n", "'id,question'; add a header, or give --column"),
        ("in.csv", "prompt\n", "no prompts"),
        ("in.csv", "prompt\na\ncafé\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("in.txt", "a\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("in.jsonl", '"a"\n\n{"prompt": "b",]\n', "line 3, column 16"),
        ("in.jsonl", '"a"\n{"text": "b"}\n', "line 2: it needs one 'prompt'"),
        ("in.jsonl", '"a"\n{"prompt": 7}\n', "line 2: The prompt must be text"),
        ("in.jsonl", '[{"prompt": "a"}]\n', "JSON array"),
        ("in.xlsx", "PK", "save it as"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_spent(run_map, api, name, text, cause):
    ran = run_map(text, name=name)
    assert (ran.code, api.requests, OUT.exists()) == (2, [], False)
    assert cause in ran.err


def test_a_failed_run_stops_no_other_and_is_tried_again(run_map, api):
    with FakeAPI(lambda body: error(400, message="No.") if prompt_of(body) == "b" else model(body)) as failing:
        ran = run_map("a\nb\nc", url=failing.url)
    assert (ran.code, ran.out, [line["status"] for line in lines()]) == (1, "", ["done", "failed", "done"])
    assert "Index 1: failed" in ran.err and "No." in ran.err and "No." in lines()[1]["error"]
    ran = run_map("a\nb\nc", "--json")
    summary = json.loads(ran.out)
    assert (ran.code, answers(), [*map(prompt_of, api.requests)]) == (0, answered(*"abc"), ["b"])
    assert (summary["skipped"], summary["statuses"]) == (2, {"done": 3})
    assert summary["cost"] == pytest.approx(sum(line["cost"] for line in lines())) != 0


@pytest.mark.parametrize("lost", ["nothing", "journal", "output", "half a line", "its encoding"])
def test_what_is_done_is_not_asked_again(run_map, api, lost):
    run_map("a\nb\na")
    whole = OUT.read_bytes()
    if lost == "output":
        OUT.unlink()
    elif lost == "half a line":
        OUT.write_bytes(whole[:-40])
    elif lost == "its encoding":
        OUT.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert run_map("a\nb\na", *["--journal", "new.db"] * (lost == "journal")).code == 0
    assert (OUT.read_bytes(), len(api.requests)) == (whole, 3)


def test_answers_follow_their_prompts_through_an_edit_and_none_is_lost(run_map, api):
    run_map("prompt,n\na,1\nb,2\nc,3", name="in.csv")
    OUT.chmod(0o600)
    mode, ran = OUT.stat().st_mode, run_map("prompt,n\nnew,4\nc,5\na,6", name="in.csv")
    [old] = Path().glob("out.old-*.jsonl")
    assert (answers(), len(api.requests)) == (answered("new", "c", "a"), 4)
    assert [line["columns"]["n"] for line in lines()] == ["4", "5", "6"]
    assert ([line["output"] for line in lines(old)], old.name in ran.err) == (["Re: b"], True)
    assert OUT.stat().st_mode == old.stat().st_mode == mode


@pytest.mark.parametrize("content", [b"notes", b'{"index": 0, "prompt": "a"}\n', b'{"index":0}', b"\x00\xff\n", b"{"])
def test_another_file_is_never_overwritten(run_map, api, content):
    OUT.write_bytes(content)
    assert (run_map("a").code, OUT.read_bytes(), api.requests) == (2, content, [])


def test_the_input_the_journal_and_other_results_are_no_output(run_map):
    assert "is the input" in run_map('"a"', name=str(OUT)).err
    OUT.unlink()
    assert "is the journal" in run_map("a", "--journal", str(OUT)).err
    assert "JSON Lines" in run_map("a", "-o", "answers.CSV").err
    assert run_map("a", "-o", ".").code == run_map("a", "-o", "no/out.jsonl").code == 2
    run_map("a")
    assert ("other prompts" in run_map("x\ny").err, answers()) == (True, answered("a"))


def test_a_changed_agent_is_refused_and_another_output_starts_anew(run_map, api):
    run_map("a")
    ran = run_map("a\nb", "--model", "claude-haiku-5-5")
    assert (ran.code, "another model" in ran.err, "-o" in ran.err, answers()) == (2, True, True, answered("a"))
    assert (run_map("a", "-o", "other.jsonl").code, len(api.requests)) == (0, 2)


def test_a_waiting_run_is_approved_by_its_id(run_map, cli):  # noqa: F811
    ran = run_map("a\nrefund")
    assert (ran.code, paid(), f"toolturn approve {lines()[1]['id']}" in ran.err) == (3, [], True)
    assert cli("approve", lines()[1]["id"]).code == 0
    assert (run_map("a\nrefund").code, answers(), paid()) == (0, answered("a", "refund"), ["5"])


def test_an_unfinished_run_with_effects_does_not_begin_anew_when_its_row_moves(run_map, cli, api):  # noqa: F811
    run_map("a\nrefund")
    waiting = lines()[1]["id"]
    assert (run_map("refund\na").code, lines()[0]["id"], len(api.requests)) == (3, waiting, 2)
    cli("approve", waiting)
    assert (run_map("new\na\nrefund").code, answers(), paid()) == (0, answered("new", "a", "refund"), ["5"])
    assert (run_map("refund\na\nrefund").code, paid()) == (3, ["5"])  # A second refund is a run of its own.
    assert [(line["repeat"], line["id"] == waiting) for line in lines()] == [(0, True), (0, False), (1, False)]


def test_the_cost_cap_holds_over_every_go(run_map, api):
    prompts = [f"p{n}" for n in range(30)]
    for _ in range(2):
        ran = run_map("\n".join(prompts), "--max-cost", "0.01", "--concurrency", "2")
        assert (ran.code, "not started" in ran.err) == (4, True)
        assert 0 < sum(line["cost"] for line in lines()) <= 0.01
    assert (run_map("\n".join(prompts)).code, answers()) == (0, answered(*prompts))


def test_a_batch_job_can_be_extended(run_map):
    assert run_map("a", "--batch").code == run_map("a\nb", "--batch").code == 0
    assert run_map("a", "-o", "full.jsonl").code == 0
    assert answers() == answered("a", "b")
    assert lines()[0]["cost"] < lines(Path("full.jsonl"))[0]["cost"]


@posix
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (getattr(signal, "SIGKILL", 9), -9)])
def test_a_job_that_is_stopped_loses_nothing(run_map, api, number, code):
    asked = threading.Event()

    async def stalling(body):
        if prompt_of(body) == "b":
            asked.set()
            await asyncio.sleep(60)
        return model(body)

    Path("in.txt").write_text("a\nb\nc")
    with FakeAPI(stalling) as slow:
        words = [*COMMAND, "map", "shop.py", "in.txt", "-o", str(OUT), "--base-url", slow.url]
        with subprocess.Popen(words, stderr=subprocess.PIPE) as process:
            try:
                while process.poll() is None and not (asked.is_set() and OUT.read_bytes().count(b"\n") == 2):
                    time.sleep(0.02)
                assert "Another `toolturn map`" in run_map("a\nb\nc").err
            finally:
                process.send_signal(number)
            assert (b"Traceback" in process.communicate()[1], process.returncode) == (False, code)
    assert sorted(answers()) == answered(*"abc")[::2]
    assert (run_map("a\nb\nc").code, answers(), len(api.requests)) == (0, answered(*"abc"), 1)
    assert not [name for name in os.listdir() if name.startswith(".out")]


@posix
def test_a_pipe_is_no_output(run_map, api):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):
        ran = run_map("a", "-o", f"/dev/fd/{writing}")
    assert (ran.code, "is no file" in ran.err, api.requests) == (2, True, [])


def test_a_job_goes_on_after_its_output_has_moved(run_map, cli, api):  # noqa: F811
    assert run_map("refund\nb").code == 3
    waiting, sent = lines()[0], len(api.requests)
    assert cli("approve", waiting["id"]).code == 0
    OUT.rename(moved := Path("moved.jsonl"))
    assert cli("map", "shop.py", "in.txt", "-o", str(moved), "--base-url", api.url).code == 0
    assert (lines(moved)[0]["id"], lines(moved)[0]["status"]) == (waiting["id"], "done")
    assert len(api.requests) == sent + 1


def test_a_job_is_not_begun_again_in_another_journal(run_map, api):
    assert run_map("refund").code == 3
    result = run_map("refund", "--journal", "other.db")
    assert (result.code, len(api.requests), lines()[0]["status"]) == (2, 1, "waiting")
    assert "another journal" in result.err


def test_utf_16_with_no_mark_is_refused(run_map, api):
    result = run_map("a\nb\n".encode("utf-16-le"))
    assert (result.code, api.requests) == (2, [])
    assert "line 1 is not UTF-8" in result.err


def test_a_spent_cap_still_gives_every_answer_that_the_journal_has(run_map, api):
    old, new = ([f"{name} {number}" for number in range(40)] for name in ("old", "new"))
    assert run_map("\n".join(old)).code == 0
    OUT.unlink()
    assert run_map("\n".join(new + old), "--max-cost", "0").code == 4
    assert [line["prompt"] for line in lines() if line["status"] == "done"] == old
    assert len(api.requests) == 40


def test_an_output_with_only_waiting_runs_of_other_prompts_is_left_as_it_is(run_map):
    assert run_map("refund").code == 3
    before = OUT.read_bytes()
    assert (run_map("other").code, OUT.read_bytes()) == (2, before)
