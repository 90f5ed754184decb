import io
import json
import logging
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from toolturn import Agent, Journal, tool
from toolturn.cli import COMMANDS, main
from toolturn.testing import FakeAPI, broken, call, error, pause, reply

SHOP = '''
import os
from toolturn import Context, tool

deps = "the shop"
print("loading")

@tool(read_only=True)
def echo(text: str, ctx: Context) -> str:
    """Repeat."""
    print("echoing")
    return f"{text} from {ctx.deps}"

@tool(approval=True)
def refund(cents: int, note: str = "") -> str:
    """Pay back."""
    with open("paid", "a") as paid:
        print(cents, file=paid)
    return "Refunded."

@tool
def crash() -> str:
    """Ends the process, the first time."""
    if not os.path.exists("crashed"):
        os.mkdir("crashed")
        os._exit(9)
    return "Survived."

@tool
def boom(text: str) -> str:
    """Raises."""
    raise ValueError(text)
'''
NASTY = "a\x1b[2J\x1b]0;title\x07\r\x08\x9b\u202eb[/bold]"
COMMAND = [sys.executable, "-X", "utf8", "-m", "toolturn"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pty and signals")


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("TOOLTURN_JOURNAL", raising=False)
    Path("shop.py").write_text(SHOP)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and undoes what it would leave behind."""

    def run(*args, stdin=b""):
        logger = logging.getLogger("toolturn")
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setattr(sys, "argv", ["toolturn", *args])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            patch.setattr(logging, "lastResort", logging.lastResort)
            patch.chdir(".")
            main()
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        return Ran(exit.value.code, *capsys.readouterr())

    return run


def ask(cli, api, *options, target="shop.py", prompt="Hi"):
    return cli("run", target, prompt, "--base-url", api.url, *options)


def newest(cli):
    return json.loads(cli("runs", "--json").out)[0]


def paid():
    return Path("paid").read_text().split() if Path("paid").exists() else []


def with_agent(settings):
    Path("shop.py").write_text(f"{SHOP}\nfrom toolturn import *\nagent = Agent('claude-sonnet-5-6', {settings})")


def test_a_pipe_gets_the_answer_alone(cli):
    with FakeAPI([["Let me see.", call("echo", text="hello")], "It says hello."]) as api:
        ran = ask(cli, api)
    assert (ran.code, ran.out) == (0, "It says hello.\n")
    assert re.search(r'Let me see\.\n✓ echo\(text="hello"\).*\n +hello from the shop', ran.err)
    assert re.search(r"done · 2 requests · \d+ tokens in \(0 from cache\) · \d+ out · \$0\.\d{4}", ran.err)
    assert "It says" not in ran.err
    assert newest(cli)["status"] == "done"


def test_text_that_is_taken_back_is_not_printed(cli, quick_retries):
    script = [[call("echo", text="x"), "Kept."], broken("Wrong", call("echo", text="void"), how="drop"), "Right."]
    with FakeAPI(script) as api:
        ran = ask(cli, api)
    assert ran.out == "Right.\n"
    assert "Kept." in ran.err and "discarded" in ran.err
    assert "Wrong" not in ran.err and "void" not in ran.err


@pytest.mark.parametrize(
    ("step", "code", "says"),
    [
        (reply("Half an ans", stop_reason="refusal"), 1, "refused"),
        (error(400, message="no such thing"), 1, "no such thing"),
        (call("refund", cents=1), 3, "needs approval"),
        (call("echo", text="x"), 4, "--turns 2"),
    ],
)
def test_a_run_that_is_not_done_has_a_code_and_no_answer(cli, step, code, says):
    with_agent("tools=[echo, refund], limits=Limits(turns=1)")
    with FakeAPI([step]) as api:
        ran = ask(cli, api)
    assert (ran.code, ran.out) == (code, "")
    assert says in ran.err


def test_the_printed_command_continues_the_run(cli):
    with_agent("tools=[echo], limits=Limits(turns=1), journal='own.db'")
    with FakeAPI([call("echo", text="x"), "Done."]) as api:
        words = ask(cli, api).err.splitlines()[-1].split()
        assert words[-2:] == ["--journal", str(Path("own.db").resolve())]
        assert cli(*words[1:])[:2] == (0, "Done.\n")


def test_control_sequences_reach_no_terminal(cli):
    calls = [call("echo", text=NASTY), call("boom", text=NASTY), call("echo", **{NASTY: 1})]
    with FakeAPI([[NASTY, *calls, call("refund", cents=1, note=NASTY)], NASTY]) as api:
        results = [ask(cli, api, prompt=NASTY)]
        id = newest(cli)["id"]
        results += [cli("show", id), cli("approve", id), cli("show", id, "--json")]
    assert [ran.code for ran in results] == [3, 0, 0, 0]
    assert "ValueError: a\\x1b[2J" in results[0].err and "(shop.py, line" in results[0].err
    for ran in results:
        assert (ran.out + ran.err).replace("\n", "").isprintable()
    assert json.loads(results[-1].out)["output"] == NASTY


def test_a_traceback_is_shown_on_request_and_stays_text(cli, monkeypatch):
    monkeypatch.setattr("toolturn.cli.terminal.DEBUG", True)
    with FakeAPI([call("boom", text=f"{NASTY}\nforged"), "Sorry."]) as api:
        said = ask(cli, api).err
    assert "  | Traceback" in said and "\n  | forged" in said and said.replace("\n", "").isprintable()


def test_the_input_to_approve_is_shown_whole_and_visibly(cli):
    note = "é" * 5000 + "\u200b\u3164\U000e0041\xa0end"
    with FakeAPI([call("refund", cents=1, note=note)]) as api:
        shown = re.search(r"^\{.*^\}", ask(cli, api).err, re.S | re.M)[0]
    assert json.loads(shown) == {"cents": 1, "note": note}
    assert shown.replace("é", "").isascii()


def test_approval_from_another_folder_acts_once_where_the_run_began(cli, monkeypatch, tmp_path):
    with FakeAPI([call("refund", cents=42), "Paid."]) as api:
        waiting = json.loads(ask(cli, api, "--json", "--model", "local").out)
        assert (waiting["status"], waiting["pending"][0]["input"], paid()) == ("waiting", {"cents": 42}, [])
        with monkeypatch.context() as patch:
            patch.chdir("data")
            first, second = [cli("approve", waiting["id"][4:10]) for _ in range(2)]
    assert (first.code, first.out, paid()) == (0, "Paid.\n", ["42"])
    assert f"Loading shop.py in {tmp_path}" in first.err
    assert api.requests[1]["model"] == "local"
    assert second.code == 2 and "its status is done" in second.err
    assert cli("resume", waiting["id"])[:2] == (0, "Paid.\n")


def test_several_waiting_calls_are_decided_one_by_one(cli):
    with FakeAPI([[call("refund", cents=1), call("refund", cents=2)], "One of two."]) as api:
        run = json.loads(ask(cli, api, "--json").out)
        id, (first, second) = run["id"], (pending["id"] for pending in run["pending"])
        for args, says in [
            (["approve", id], f"name one: {first} (refund), {second}"),
            (["approve", id, "toolu"], "These do"),
            (["retry", id, first], "use `toolturn approve`"),
            (["approve", id, first, "--input", "{cents: 1}"], "JSON object"),
            (["approve", id, first, "--input", '{"cents": "many"}'], "cents"),
        ]:
            ran = cli(*args)
            assert (ran.code, paid()) == (2, []) and says in ran.err
        edited = cli("approve", id, second, "--input", '{"cents": 7}')
        assert edited.code == 3 and "✓ refund(cents=7)" in edited.err
        assert cli("deny", id, "--reason", "Too late.")[:2] == (0, "One of two.\n")
    assert paid() == ["7"]
    assert "Too late." in api.requests[1]["messages"][-1]["content"][0]["content"]


def test_a_run_from_a_program_needs_its_target_named(cli):
    @tool(approval=True)
    def refund(cents: int, note: str = "") -> str:
        """Pay back."""

    with FakeAPI([call("refund", cents=5), "Paid."]) as api:
        Agent("local", tools=[refund], base_url=api.url, journal="runs.db").run_sync("Hi", run_id="order-1")
        approve = ["approve", "order-1", "--journal", "runs.db", "--base-url", api.url]
        assert "--target" in cli(*approve).err
        assert cli(*approve, "--target", "shop:refund").code == 0
    assert (paid(), api.requests[1]["model"]) == (["5"], "local")


def test_a_call_cut_off_by_a_crash_runs_again_only_on_retry(cli):
    with FakeAPI([call("crash"), "Through."]) as api:
        assert subprocess.run([*COMMAND, "run", "shop.py", "Hi", "--base-url", api.url]).returncode == 9
        id = newest(cli)["id"]
        assert "`toolturn resume` first" in cli("retry", id).err
        resumed = cli("resume", id)
        assert resumed.code == 3 and f"toolturn retry {id}" in resumed.err
        assert cli("approve", id).code == 2
        assert cli("retry", id)[:2] == (0, "Through.\n")


def test_no_key_reaches_another_server_or_the_journal(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-secret-1")
    with FakeAPI(["Own."]) as own, FakeAPI(["Other."]) as other:
        with_agent(f"base_url={own.url!r}, api_key='dummy-secret-2', extra_headers={{'x-a': 'dummy-secret-3'}}")
        assert (cli("run", "shop.py", "Hi").out, ask(cli, other).out) == ("Own.\n", "Other.\n")
        for url in (other.url + "?key=dummy-secret-4", other.url.replace("//", "//me:dummy-secret-5@"), ""):
            assert cli("run", "shop.py", "Hi", "--base-url", url).code == 2
    assert "dummy-secret-2" in str(own.headers) and "dummy-secret" not in str(other.headers)
    assert not any(b"dummy-secret" in file.read_bytes() for file in Path("data/toolturn").iterdir())


def test_delete_removes_the_run_and_its_target(cli):
    with FakeAPI(["One.", "Two."]) as api:
        ids = [json.loads(ask(cli, api, "--json", "--model", model).out)["id"] for model in ("kept-one", "gone-one")]
    assert "several ids" in cli("delete", "run_").err
    assert cli("delete", ids[0], "nothing").code == 2
    assert cli("delete", ids[1]).code == 0
    assert [line.split()[:2] for line in cli("runs").out.splitlines()] == [["ID", "STATUS"], [ids[0], "done"]]
    Journal("data/toolturn/runs.db").close()
    stored = b"".join(file.read_bytes() for file in Path("data/toolturn").iterdir())
    assert b"kept-one" in stored and b"gone-one" not in stored


def test_mcp_servers_are_added_and_remembered(cli):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py")), '{"log": "log"}']}
    Path("é.json").write_bytes(
        json.dumps({"mcpServers": {"box": server}}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    pytest.importorskip("toolturn.mcp")
    with FakeAPI([call("refund", cents=1), call("box_echo", a=1), "Done."]) as api:
        assert ask(cli, api, "--mcp", "é.json").code == 3
        assert "✓ box_echo(a=1)" in cli("approve", newest(cli)["id"]).err


@pytest.mark.parametrize(
    ("target", "more", "tools"),
    [
        ("shop.py", "also = echo", ["echo", "refund", "crash", "boom"]),
        ("shop", "tools = [boom, echo]", ["boom", "echo"]),
        ("shop.py:echo", "", ["echo"]),
        ("shop:b", "from toolturn import Agent\na, b = Agent('m'), Agent('m', tools=[boom])", ["boom"]),
        ("./shop.py", "from toolturn import Agent\nonly = Agent('m', tools=[refund])", ["refund"]),
    ],
)
def test_what_a_target_holds(cli, target, more, tools):
    Path("shop.py").write_text(SHOP + more)
    with FakeAPI(["Hello."]) as api:
        assert ask(cli, api, target=target).code == 0
    assert [each["name"] for each in api.requests[0]["tools"]] == tools


@pytest.mark.parametrize("command", ["run shop.py Hi", "check shop.py"])
@pytest.mark.parametrize("line", ["agent.run_sync('Hi')", "list(agent.map_sync(['Hi'], batch=True))"])
def test_a_target_that_runs_its_agent_when_imported_sends_nothing(cli, command, line):
    with FakeAPI(lambda body: "Billed.") as api:
        Path("shop.py").write_text(f"from toolturn import Agent\nagent = Agent('m', base_url={api.url!r})\n{line}")
        ran = cli(*command.split())
    assert (ran.code, api.requests, api.batches) == (2, [], [])
    assert "__main__" in ran.err and "(shop.py, line 3)" in ran.err


def test_the_list_of_runs_lines_up(cli):
    with FakeAPI(["One.", "Two."]) as api:
        for id in ("a", "b" * 40):
            Agent("local", base_url=api.url, journal="runs.db").run_sync("Hi", run_id=id)
    rows = cli("runs", "--journal", "runs.db").out.splitlines()
    assert [re.search("STATUS|done", row).start() for row in rows] == [42] * 3


def test_a_tool_is_forced_and_a_typed_answer_is_json(cli):
    with_agent("tools=[echo], output=list[int]")
    with FakeAPI([call("echo", text="x"), '{"value": [1, 2]}']) as api:
        ran = ask(cli, api, "--tool-choice", "echo", "--model", "local")
    assert json.loads(ran.out) == [1, 2]
    assert api.requests[0]["tool_choice"] == {"type": "tool", "name": "echo"}


def test_chat_carries_the_history_and_stdin_may_be_from_windows(cli):
    with FakeAPI(["One.", "Two.", "Three."]) as api:
        ran = cli("chat", "shop.py", "--base-url", api.url, stdin="Café\r\n\r\nMore\r\n".encode("utf-8-sig"))
        cli("run", "shop.py", "-", "--base-url", api.url, stdin="Thé\nAu lait".encode("utf-8-sig"))
    assert ran[:2] == (0, "One.\nTwo.\n")
    said = [re.findall(r"Café'|One\.|More|'Thé\\nAu lait'", str(body["messages"])) for body in api.requests[1:]]
    assert said == [["Café'", "One.", "More"], ["'Thé\\nAu lait'"]]
    assert "ufeff" not in str(api.requests)


@pytest.mark.parametrize(
    ("args", "source", "says"),
    [
        ("run missing.py Hi", "", "no Python file"),
        ("run missing:agent Hi", "", "No module named 'missing'"),
        ("check tools.jsn", "", "Check the name"),
        ("run shop.py:nothing Hi", "", "nothing named 'nothing'"),
        ("run shop.py Hi", "", "no agent and no tools"),
        ("run shop.py Hi", "def (", "SyntaxError"),
        ("run shop.py Hi", "\n{}['key']", "KeyError: 'key' (shop.py, line 2)"),
        ("run shop.py Hi", "raise SystemExit(0)", "could not be loaded"),
        ("run shop.py Hi", "from toolturn import Agent\na, b = Agent('m'), Agent('m')", "several agents (a, b)"),
        ("run shop.py Hi --tool-choice nothing", SHOP, "not among the agent's tools"),
        ("run shop.py -", SHOP, "not UTF-8"),
        ("runs --journal typo.db", "", "no journal at"),
        ("runs --status finished", "", "the statuses are"),
        ("show nothing", "", "no run 'nothing'"),
        ("rnus", "", "Did you mean 'runs'"),
    ],
)
def test_a_mistake_is_named(cli, args, source, says):
    Path("shop.py").write_text(source)
    ran = cli(*args.split(), stdin="é".encode("utf-16"))
    assert (ran.code, ran.out) == (2, "")
    assert says in ran.err


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(cli, name):
    pytest.importorskip(f"toolturn.cli.{COMMANDS[name][0].partition(':')[0]}")
    assert re.search(rf"^ +(\$ )?toolturn {name}\b", cli(name, "--help").out, re.M)


@pytest.mark.parametrize("args", [["--help"], ["runs", "--json"]])
def test_help_and_runs_import_nothing_heavy(args):
    program = "import atexit, sys, toolturn.cli; atexit.register(lambda: print(*sys.modules)); toolturn.cli.main()"
    ran = subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True, check=True)
    heavy = {"anthropic", "aiohttp", "rich", "jinja2", "mcp", "toolturn.agent"}
    heavy |= {f"toolturn.cli.{name}" for name in COMMANDS if name != args[0]}
    assert "typer" in ran.stdout.split() and heavy.isdisjoint(ran.stdout.split())


def test_a_saved_answer_is_alone_and_utf8_whatever_the_locale():
    Path("shop.py").write_text("import os\ndef shell(): os.system('echo noise')\nshell()\ntools = [shell]")
    with FakeAPI([call("shell"), "Thé 茶"]) as api:
        command, env = [*COMMAND, "run", "shop.py", "Hi", "--base-url", api.url], {"PYTHONIOENCODING": "cp1252"}
        ran = subprocess.run(command, env=os.environ | env, capture_output=True)
    assert (ran.stdout.decode().strip(), ran.stderr.count(b"noise")) == ("Thé 茶", 2)


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, *args):
        self.master, slave = os.openpty()
        env = os.environ | {"TERM": "xterm"}
        self.process = subprocess.Popen([*COMMAND, *args], stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    def expect(self, text, then=""):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self.master], [], [], 30)[0], seen
            seen += os.read(self.master, 1)
        os.write(self.master, then.encode())


@posix
def test_a_person_decides_at_the_terminal():
    calls = [call("refund", cents=cents) for cents in (1, 2, 3)]
    with FakeAPI([calls]) as api, Terminal("run", "shop.py", "Hi", "--base-url", api.url) as terminal:
        terminal.expect('"cents": 1')
        for answer in ("\n", "yes but less\n", "no, too late\n", "y\n", "\x04"):
            terminal.expect("l(ater): ", answer)
        terminal.expect("toolturn approve")
        assert terminal.process.wait() == 3
    journal = Journal("data/toolturn/runs.db")
    calls = journal.load(journal.list()[0].id).calls
    assert ([each.status for each in calls], paid()) == (["denied", "ok", "waiting"], ["2"])
    assert "too late" in calls[0].content


@posix
def test_text_streams_and_ctrl_c_leaves_a_run_that_resumes(cli):
    with FakeAPI([["Once upon", pause(60)], "The end."]) as api:
        with Terminal("run", "shop.py", "Hi", "--base-url", api.url) as terminal:
            terminal.expect("Once upon")
            terminal.process.send_signal(signal.SIGINT)
            terminal.expect("toolturn resume")
            assert terminal.process.wait() == 130
        assert newest(cli)["status"] == "cancelled"
        assert cli("resume", newest(cli)["id"])[:2] == (0, "The end.\n")


def test_what_another_library_logs_is_one_safe_line():
    """As the MCP package does, with a traceback, when a server prints a greeting on its stdout."""
    Path("noisy.py").write_text(
        f"{SHOP}\nimport logging\nlog = logging.getLogger('mcp.client')\nlog.warning('%d', 'no number')\n"
        f"try:\n    1 / 0\nexcept Exception:\n    log.exception('Unread: %s', {NASTY!r})\n"
    )
    ran = subprocess.run([*COMMAND, "check", "noisy.py"], capture_output=True, encoding="utf-8", check=True)
    told = ran.stderr[ran.stderr.index("Unread: ") :]
    assert ("\x1b" in told, "Traceback" in told, "ZeroDivisionError" in told.splitlines()[0]) == (False, False, True)


def test_an_argument_in_another_encoding_is_refused(cli):
    with FakeAPI([]) as api:
        result = cli("run", "shop.py", "caf\udce9", "--base-url", api.url)
    assert result.code == 2
    assert "encoding" in result.err


@posix
def test_a_run_in_a_folder_of_another_encoding_with_closed_streams(cli):
    os.mkdir(inner := "caf\udce9")
    with FakeAPI(["Hello."]) as api:
        command = [*COMMAND, "run", "../shop.py", "Hi", "--base-url", api.url]
        done = subprocess.run(["sh", "-c", '"$@" <&- >&-', "sh", *command], cwd=inner, capture_output=True)
    assert done.returncode == 0, done.stderr


@posix
def test_a_yes_that_was_typed_before_the_call_was_shown_approves_nothing():
    script = [["Shall I?", pause(0.5), call("refund", cents=1)]]
    with FakeAPI(script) as api, Terminal("run", "shop.py", "Hi", "--base-url", api.url) as terminal:
        terminal.expect("Shall I?", "y\n")
        terminal.expect("l(ater): ", "l\n")
        terminal.expect("toolturn approve")
        assert (terminal.process.wait(), paid()) == (3, [])


def test_base_url_reaches_the_agents_that_are_tools(cli):
    Path("desk.py").write_text("""
from toolturn import Agent
clerk = Agent("claude-haiku-5-5", base_url="http://127.0.0.1:1", api_key="secret-of-the-clerk")
tools = [clerk.as_tool("clerk", "Helps.").with_options(name="helper")]
agent = Agent("claude-sonnet-5-6", tools=tools, base_url="http://127.0.0.1:1")
""")
    with FakeAPI([call("helper", prompt="Help."), "Helped.", "Done."]) as api:
        assert cli("run", "desk.py", "Hi", "--base-url", api.url).out == "Done.\n"
    assert api.requests[1]["model"] == "claude-haiku-5-5"
    assert "secret" not in str(api.headers)


def test_an_id_of_your_own_is_not_short_for_another(cli):
    with FakeAPI(["Hello."]) as api:
        Agent("claude-sonnet-5-6", base_url=api.url, journal="own.db").run_sync("Hi", run_id="order-10")
    assert cli("delete", "order-1", "--journal", "own.db").code == 2
    assert [entry.id for entry in Journal("own.db").list()] == ["order-10"]
