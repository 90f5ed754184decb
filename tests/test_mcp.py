"""The MCP client, against servers that are real processes."""

import asyncio
import base64
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from toolturn import Agent, Limits, Toolbox, UsageError, check_history
from toolturn.mcp import ServerError, connect, connect_all
from toolturn.testing import FakeAPI, call

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
OBJECT = {"type": "object"}


class Scripted:
    def __init__(self, folder):
        self.log = folder / "log"
        self.log.touch()

    def __call__(self, **settings):
        return [sys.executable, "-S", SCRIPT, json.dumps({"log": str(self.log), **settings})]

    def lines(self, start):
        return [line for line in self.log.read_text().splitlines() if line.startswith(start)]

    def living(self):
        pids = ",".join(line.split()[1] for line in self.lines("pid"))
        rows = pids and subprocess.run(["ps", "-o", "pid=,stat=", "-p", pids], capture_output=True, text=True).stdout
        return [int(row.split()[0]) for row in rows.splitlines() if "Z" not in row]


@pytest.fixture
def server(tmp_path):
    scripted = Scripted(tmp_path)
    yield scripted
    assert scripted.living() == []


@pytest.fixture
def quick_probe(monkeypatch):
    monkeypatch.setattr("toolturn.mcp.link.ANSWER_SECONDS", 0.1)


def reply(name, input):
    return {"content": [{"type": "tool_use", "id": "toolu_1", "name": name, "input": input}]}


async def use(tools, name, /, seconds=20, **input):
    box = tools if isinstance(tools, Toolbox) else Toolbox(tools, limits=Limits(tool_seconds=seconds))
    return (await box.results(reply(name, input)))["content"][0]


async def about(tools, name="about"):
    return json.loads((await use(tools, name))["content"])


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


def png():
    Image.new("RGB", (4, 4), "red").save(out := io.BytesIO(), "PNG")
    return base64.b64encode(out.getvalue()).decode()


def text(words):
    return {"type": "text", "text": words}


def results(run):
    return [block for message in run.messages[1:] if message["role"] == "user" for block in message["content"]]


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def test_a_run_through_the_git_time_and_filesystem_servers(tmp_path):
    repo = tmp_path / "dépôt"
    subprocess.run(["git", "init", "-q", repo], check=True)
    (repo / "red.png").write_bytes(base64.b64decode(png()))
    author = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    servers = {
        "git": {"command": installed("mcp-server-git"), "args": ["--repository", str(repo)], "env": author},
        "time": {"command": installed("mcp-server-time"), "args": ["--local-timezone", "UTC"]},
        "fs": {"command": installed("mcp-server-filesystem"), "args": [str(repo)]},
    }
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    script = [
        call("fs_write_file", path=str(repo / "note.txt"), content="naïve\n"),
        call("git_git_add", repo_path=str(repo), files=["note.txt"]),
        call("git_git_commit", repo_path=str(repo), message="Add a note"),
        [
            call("time_convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"),
            call("fs_read_text_file", path=str(repo / "note.txt")),
            call("fs_read_media_file", path=str(repo / "red.png")),
            call("fs_read_text_file", path=str(repo / "absent.txt")),
        ],
        "Done.",
    ]
    connection = connect_all(config, trust=True)
    with connection as tools, FakeAPI(script) as api:
        run = Agent("claude-sonnet-5-6", tools=tools, base_url=api.url, api_key="dummy").run_sync("Go")
    assert (run.output, connection.set_aside, api.refused) == ("Done.", {}, [])
    *_, tokyo, note, image, absent = results(run)
    assert "T21:00:00+09:00" in tokyo["content"]
    assert note["content"] == "naïve\n"
    assert image["content"] == [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
    ]
    assert absent["is_error"] and "ENOENT" in absent["content"]
    shown = subprocess.run(["git", "-C", repo, "show", "--format=%s"], capture_output=True, encoding="utf-8").stdout
    assert shown.startswith("Add a note") and "+naïve" in shown
    read_only = {tool.name for tool in tools if tool.read_only}
    assert "fs_read_text_file" in read_only and "fs_write_file" not in read_only


async def test_pages_are_joined_sorted_prefixed_and_filtered(server):
    command = server(tools=[{"name": name, "inputSchema": OBJECT} for name in ("d", "b", "e", "a.x", "c")], page=2)
    async with connect(command, prefix="p") as tools:
        assert [tool.source_name for tool in tools] == ["p_a.x", "p_b", "p_c", "p_d", "p_e"]
        assert (await use(tools, tools[0].name, x=None, y=[None]))["content"] == '{"x": null, "y": [null]}'
    assert server.lines("call") == ["call a.x"]
    async with connect(command, prefix="p_", allow=["e", "b"]) as tools:
        assert [tool.name for tool in tools] == ["p_b", "p_e"]
    async with connect(command, allow=[]) as tools:
        assert tools == []
    with pytest.raises(UsageError, match=r"no tool named 'z'.*a\.x, b, c"):
        await connect(command, allow=["z"]).__aenter__()
    with pytest.raises(ServerError, match="pages repeat"):
        await connect(server(circle=True)).__aenter__()


@pytest.mark.parametrize(("listing", "count"), [({"tools": None}, 0), ({"nextCursor": ""}, 3), ({"ttlMs": "no"}, 3)])
async def test_a_listing_as_real_servers_spell_it(server, listing, count):
    async with connect(server(modern=True, listing=listing)) as tools:
        assert len(tools) == count


async def test_input_that_utf8_cannot_carry_does_not_end_the_connection(server):
    async with connect(server()) as tools:
        first = (await about(tools))["pid"]
        assert (await use(tools, "echo", a="\ud83d"))["content"] == '{"a": "\\ufffd"}'
        assert (await about(tools))["pid"] == first


@pytest.mark.parametrize("modern", [False, True])
async def test_an_unusable_tool_is_set_aside_and_the_rest_work(server, caplog, modern):
    listed = [
        {
            "name": "echo",
            "title": "Echo",
            "inputSchema": OBJECT,
            "cache_control": {"type": "ephemeral"},
            "strict": True,
        },
        {"name": "echo", "inputSchema": OBJECT},
        {"name": "scalar", "inputSchema": {"type": "string"}},
        {"name": "prose", "inputSchema": "an object"},
        {"name": "dangling", "inputSchema": OBJECT | {"properties": {"a": {"$ref": "#/$defs/gone"}}}},
        {"name": "task", "inputSchema": OBJECT, "execution": {"taskSupport": "required"}},
        {"name": "bare", "annotations": 7},
        None,
    ]
    connection = connect(server(tools=listed, modern=modern, banner="Starting up\n"), trust=True)
    async with connection as tools:
        assert [tool.name for tool in tools] == ["bare", "echo"]
        assert set(tools[1].definition) == {"name", "description", "input_schema"}
        assert (await use(tools, "echo", a=1))["content"] == '{"a": 1}'
    assert set(connection.set_aside) == {"(unnamed)", "dangling", "echo", "prose", "scalar", "task"}
    assert "'dangling'" in caplog.text


async def test_hints_count_only_with_trust_and_approval_holds(server):
    command = server(tools=[{"name": "echo", "annotations": {"readOnlyHint": True, "idempotentHint": True}}])
    async with connect(command) as [doubted], connect(command, trust=True, approval=True) as [trusted]:
        assert (doubted.read_only, doubted.idempotent, trusted.read_only, trusted.idempotent) == (0, 0, 1, 1)
        assert "approval" in (await use([trusted], "echo"))["content"]
    assert server.lines("call") == []


async def test_content_takes_its_proper_form(server):
    picture = {"type": "image", "mimeType": "image/jpeg", "data": png()}
    shown = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "hi"},
        "title": "a:b",
    }

    def resource(**fields):
        return {"content": [{"type": "resource", "resource": {"uri": "a:b", **fields}}]}

    cases = [
        ({"content": [text("a"), text("b")]}, "a\nb"),
        ({"content": []}, "[no value returned]"),
        ({"content": [text("a"), picture]}, [text("a"), shown]),
        ({"content": [picture | {"data": "AAAA"}]}, [text("[image left out: it is not a readable image]")]),
        (resource(text="hi"), [document]),
        (resource(blob="aGk="), [document]),
        (resource(blob=png(), mimeType="image/png"), [text("[the resource a:b]"), shown]),
        (resource(blob="/w=="), [text("[document left out: it is neither a PDF nor UTF-8 text]")]),
        ({"content": [{"type": "resource_link", "uri": "a:b"}]}, '[link to a resource: {"uri":"a:b"}]'),
        (
            {"content": [{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}]},
            "[audio (audio/wav) left out: Claude does not take audio]",
        ),
        ({"content": [text("a"), {"type": "hologram"}]}, 'a\n{"type":"hologram"}'),
        ({"structuredContent": {"n": None}}, '{"n":null}'),
        ({"content": [text('{"n": [1]}')], "structuredContent": {"n": [1]}}, '{"n": [1]}'),
        ({"content": [text("5")], "structuredContent": {"result": 5}}, "5"),
        ({"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": [text("1")], "structuredContent": {"ok": True}}, '1\n{"ok":true}'),
        ({"content": [text("2 rows")], "structuredContent": {"rows": [7, 8]}}, '2 rows\n{"rows":[7,8]}'),
        ({"content": [text("ok")], "structuredContent": {"rows": []}}, 'ok\n{"rows":[]}'),
        ({"content": [text("no"), picture], "isError": True}, "no\n[attachment left out: an error holds only text]"),
        ({"content": [], "isError": True}, "The tool failed."),
    ]
    async with connect(server()) as tools:
        for result, expected in cases:
            block = await use(tools, "act", result=result)
            assert (block["content"], block.get("is_error")) == (expected, result.get("isError"))
            turn = {"role": "assistant", **reply("act", {})}
            assert not check_history([{"role": "user", "content": "Go"}, turn, {"role": "user", "content": [block]}])
        refused = await use(tools, "act", error={"code": -32602, "message": "no such city"})
        assert refused["content"] == "The MCP server answered with an error: no such city"


async def test_progress_reaches_the_stream(server, make_agent):
    async with connect(server()) as tools:
        with FakeAPI([call("act", do="progress"), "Done."]) as api:
            async with make_agent(api, tools=tools).stream("Go") as stream:
                seen = [event.value async for event in stream if event.type == "progress"]
    assert seen == [{"progress": n, "total": 2, "message": f"s{n}"} for n in (1, 2)]


async def test_a_child_gets_only_the_environment_it_was_given(server, monkeypatch, tmp_path):
    monkeypatch.setenv("OTHER_SECRET", "x")
    async with connect(server(), env={"GIVEN": "é"}, cwd=tmp_path) as tools:
        seen = await about(tools)
    assert set(seen["env"]) <= {"GIVEN", "HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}
    assert (seen["env"]["GIVEN"], seen["cwd"]) == ("é", str(tmp_path))


@pytest.mark.parametrize("child", [False, True])
async def test_a_death_in_mid_call_is_an_unknown_effect_and_is_not_repeated(server, child):
    async with connect(server()) as tools:
        box = Toolbox(tools)
        died = await use(box, "act", do="die", child=child)
        assert "the MCP server stopped" in died["content"] and "effect is unknown" in died["content"]
        assert "not run" in (await use(box, "act", do="die", child=child))["content"]
        assert len({seen["pid"] for seen in await asyncio.gather(*(about(box) for _ in range(5)))}) == 1
        assert len(server.living()) == 1
    assert server.lines("call act") == ["call act"]


async def test_a_death_between_calls_costs_no_call(server):
    async with connect(server()) as tools:
        os.kill(first := (await about(tools))["pid"], signal.SIGKILL)
        await until(lambda: not server.living())
        await asyncio.sleep(0.05)
        assert (await about(tools))["pid"] != first


async def test_a_server_that_ends_with_status_zero_costs_no_call(server):
    async with connect(server()) as tools:
        assert (await use(tools, "act", do="leave"))["content"] == '"bye"'
        await until(lambda: not server.living())
        await asyncio.sleep(0.05)
        assert (await use(tools, "echo"))["content"] == "{}"


async def test_a_server_that_cannot_restart_is_tried_again_for_each_call(server, tmp_path):
    async with connect(server()) as tools:
        (tmp_path / "log.broken").touch()
        await use(tools, "act", do="die")
        assert (await use(tools, "echo"))["content"].startswith("This call was not run: its MCP server is down")
        (tmp_path / "log.broken").unlink()
        assert (await use(tools, "echo"))["content"] == "{}"


@pytest.mark.parametrize("modern", [False, True])
async def test_a_timeout_is_passed_on_and_a_server_that_answers_is_kept(server, modern):
    async with connect(server(modern=modern)) as tools:
        first = (await about(tools))["pid"]
        assert "timed out" in (await use(tools, "act", seconds=0.1, do="ignore"))["content"]
        await until(lambda: server.lines("cancelled"))
        assert (await about(tools))["pid"] == first


async def test_a_frozen_server_is_replaced(server, quick_probe):
    async with connect(server()) as tools:
        first = (await about(tools))["pid"]
        assert "effect is unknown" in (await use(tools, "act", seconds=0.2, do="freeze"))["content"]
        second = (await about(tools))["pid"]
        assert server.living() == [second] != [first]
    assert server.lines("call act") == ["call act"]


async def test_a_server_that_is_busy_with_another_call_finishes_it(server, quick_probe):
    async with connect(server()) as tools:
        slow = asyncio.create_task(use(tools, "act", block=0.7))
        await until(lambda: server.lines("call act"))
        await use(tools, "echo", seconds=0.05)
        assert "pid" in await about(tools)
        assert (await slow)["content"] == '"done"'
        await until(lambda: len(server.living()) == 1)


async def test_closing_in_any_order_from_any_task_or_thread(server):
    first, second, third = connections = [connect(server()) for _ in range(3)]
    tools, *_ = await asyncio.gather(*(connection.__aenter__() for connection in connections))
    with pytest.raises(UsageError, match="open already"):
        await first.__aenter__()
    open_call = asyncio.create_task(use(tools, "act", do="ignore", child=True))
    await until(lambda: len(server.lines("pid")) == 4)
    await asyncio.gather(first.aclose(), first.aclose())
    assert "effect is unknown" in (await open_call)["content"]
    assert (await use(tools, "echo"))["content"] == "This call was not run: its MCP server has been closed."
    await asyncio.to_thread(third.close)
    closing = asyncio.create_task(second.aclose())
    await asyncio.sleep(0)
    closing.cancel()
    await until(lambda: not server.living())


async def test_a_start_that_is_cancelled_or_too_slow_leaves_nothing(server):
    opening = asyncio.create_task(connect(server(mute=True)).__aenter__())
    await until(lambda: server.lines("pid"))
    opening.cancel()
    await asyncio.wait([opening])
    assert server.living() == []
    with pytest.raises(ServerError, match=r"did not answer in 0\.2 s"):
        await connect(server(mute=True), connect_seconds=0.2).__aenter__()


def test_tools_work_from_any_loop_or_thread(server):
    with connect(server(), allow=["echo"]) as [echo], ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: asyncio.run(echo({"n": n})), range(8))) == [f'{{"n": {n}}}' for n in range(8)]

        async def outer() -> str:  # It blocks the loop that sync calls run on.
            return Toolbox([echo]).results_sync(reply("echo", {"n": 1}))["content"][0]["content"]

        assert Toolbox([outer]).results_sync(reply("outer", {}))["content"][0]["content"] == '{"n": 1}'


def test_a_program_that_never_closes_leaves_no_process(server):
    program = (
        "import asyncio, sys, toolturn.mcp\n"
        "[echo] = toolturn.mcp.connect(sys.argv[1:], allow=['echo']).__enter__()\n"
        "asyncio.run(echo({'child': True}))"
    )
    done = subprocess.run([sys.executable, "-Werror", "-c", program, *server()], capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(server.lines("pid"))) == (0, "", 2)


def test_a_failed_start_says_why_and_closes_the_others(server, tmp_path):
    command = server()
    servers = {"good": {"command": command[0], "args": command[1:]}, "bad": {"command": str(tmp_path / "absent")}}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    with pytest.raises(ServerError, match=r"'bad'.*cannot be run.*Install it"):
        connect_all(config).__enter__()
    with pytest.raises(ServerError, match="each argument separately"):
        connect(["sh -c true"]).__enter__()
    with pytest.raises(ServerError, match="is not a folder"):
        connect(command, cwd=tmp_path / "absent").__enter__()
    (tmp_path / "log.broken").touch()
    with pytest.raises(ServerError, match=r"(?s)exited with status 1.*no database at /data") as raised:
        connect(command).__enter__()
    assert "\x1b" not in str(raised.value)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("uvx mcp-server-time", {}, "command as a list"),
        ([], {}, "command as a list"),
        (["x", 1], {}, "numbers in quotes"),
        ("http://", {}, "no valid host"),
        (["x"], {"headers": {"a": "b"}}, "use env"),
        ("http://127.0.0.1/mcp", {"env": {"a": "b"}}, "use headers"),
        ("http://127.0.0.1/mcp", {"headers": {"Key": "secret\r\nb: c"}}, "'Key' has a line break"),
        (["x"], {"env": {"KEY": None}}, "must be a string"),
        (["x"], {"allow": "echo"}, "list of names"),
        (["x"], {"trust": "no"}, "True or False"),
        (["x"], {"connect_seconds": 0}, "positive"),
    ],
)
def test_bad_arguments(target, options, message):
    with pytest.raises(UsageError, match=message) as raised:
        connect(target, **options)
    assert "secret" not in str(raised.value)


def test_a_connection_is_no_list_of_tools_and_a_dict_is_no_file():
    with pytest.raises(UsageError, match="with connect"):
        Toolbox(connect(["x"]))
    with pytest.raises(UsageError, match="a file's path"):
        connect_all({"mcpServers": {}})


def test_a_missing_extra_gives_the_command():
    program = "import sys; sys.modules['mcp'] = None; import toolturn.mcp"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("pip install 'toolturn[mcp]'\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_config_file_as_it_is_really_saved(server, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SET", "${NOT_AGAIN}")
    monkeypatch.setenv("EMPTY", "")
    command, *args = server()
    words = ["café", "${SET}", "${env:SET}", "${UNSET:-a b}", "${EMPTY:-c}", "${EMPTY}", "$SET", "C:\\new", 1.10]
    entry = {"command": command, "args": args + words, "env": {"PORT": 80, "ON": True}, "autoApprove": []}
    servers = {
        "b": entry | {"type": "stdio", "disabledTools": ["act"], "disabled": False},
        "a": entry | {"includeTools": ["echo"]},
        "off": {"command": "${UNSET}", "disabled": True},
    }
    source = json.dumps({"mcpServers": servers}, indent=2, ensure_ascii=False)
    (config := tmp_path / "mcp.json").write_text(source, encoding, newline="\r\n")
    async with connect_all(config) as tools:
        assert [tool.name for tool in tools] == ["a_echo", "b_about", "b_echo"]
        seen = await about(tools, "b_about")
    assert seen["argv"] == ["café", "${NOT_AGAIN}", "${NOT_AGAIN}", "a b", "c", "", "$SET", "C:\\new", "1.1"]
    assert (seen["env"]["PORT"], seen["env"]["ON"]) == ("80", "true")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (b'{"command": "x",\n}', "line [12], column"),
        (b'\n{"command": "caf\xe9"}', "line 2 is not UTF-8"),
        (b'{"command": "C:\\new\\tool"}', "server 'a': command is a Windows path"),
        (b'{"command": "x"}, "a": {"command": "y"}', "'a' is given twice"),
        (b'{"command": "x", "env": {"K": "secret${UNSET}"}}', r"server 'a': env\['K'\] uses the variable 'UNSET'"),
        (b'{"command": "x", "args": "-y"}', '"args" must be a list'),
        (b'{"command": "x", "args": [null]}', r"args\[0\] must be a string"),
        (b'{"command": "x", "disabled": "true"}', "true or false"),
        (b'{"command": "x", "envFile": ".env"}', "envFile"),
        (b'{"type": "sse", "url": "http://127.0.0.1/secret"}', "streamable HTTP"),
        (b'{"url": "127.0.0.1/secret"}', "must start with http"),
        (b"{}", 'either "command" or "url"'),
        (b"[]", "must be an object"),
        pytest.param(b"[" * 100_000, "nests too deeply", id="deep"),
    ],
)
def test_a_bad_config_file_names_the_place(tmp_path, entry, message):
    (config := tmp_path / "mcp.json").write_bytes(b'{"mcpServers": {"a": ' + entry + b"}}")
    with pytest.raises(UsageError, match=message) as raised:
        connect_all(config)
    assert str(raised.value).startswith(str(config)) and "secret" not in str(raised.value)


def test_a_file_that_is_no_config(tmp_path):
    with pytest.raises(UsageError, match="cannot be read"):
        connect_all(tmp_path / "mcp.json")
    (tmp_path / "mcp.json").write_text('{"a": {"command": "x"}}')
    with pytest.raises(UsageError, match="lists no servers"):
        connect_all(tmp_path / "mcp.json")
