"""An MCP server on stdio that misbehaves on request. It does not use the mcp package, so it starts at once.

Its one argument is a JSON object of settings. Each call is noted in the file `log` before it is acted on.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

settings = json.loads(sys.argv[1])
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "act", "about")]
writing = threading.Lock()


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def note(text):
    with open(settings["log"], "a") as log:
        print(text, file=log)


def call(id, name, arguments, meta):
    def answer(value):
        send(id=id, result={"content": [{"type": "text", "text": json.dumps(value)}], "resultType": "complete"})

    note(f"call {name}")
    if arguments.get("child"):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        note(f"pid {child.pid}")
    match name == "act" and arguments:
        case _ if name == "about":
            answer({"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[2:]})
        case {"result": result}:
            send(id=id, result=result)
        case {"error": error}:
            send(id=id, error=error)
        case {"do": "die"}:
            os._exit(3)
        case {"do": "leave"}:
            answer("bye")
            os._exit(0)
        case {"do": "freeze"}:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(60)
        case {"do": "ignore"}:
            pass
        case {"block": seconds}:
            time.sleep(seconds)
            answer("done")
        case {"do": "progress"}:
            for step in (1, 2):
                params = {"progressToken": meta["progressToken"], "progress": step, "total": 2, "message": f"s{step}"}
                send(method="notifications/progress", params=params)
            answer("done")
        case _:
            answer(arguments)


def page(cursor):
    tools, start, size = settings.get("tools", TOOLS), int(cursor or 0), settings.get("page", 100)
    more = {"nextCursor": str(start + size)} if start + size < len(tools) else {}
    listing = {"tools": tools[start : start + size], "resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
    return listing | ({"nextCursor": "0"} if settings.get("circle") else more) | settings.get("listing", {})


note(f"pid {os.getpid()}")
if os.path.exists(settings["log"] + ".broken"):
    sys.exit("\x1b[31mno database at /data")
if settings.get("mute"):
    time.sleep(60)
print(settings.get("banner", ""), end="", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    id, params = request.get("id"), request.get("params", {})
    match request["method"], settings.get("modern", False):
        case "initialize", False:
            info = {"serverInfo": {"name": "test", "version": "1"}, "capabilities": {"tools": {}}}
            send(id=id, result={"protocolVersion": "2025-06-18", **info})
        case "server/discover", True:
            about = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, "resultType": "complete"}
            send(id=id, result={**about, "ttlMs": 0, "cacheScope": "public"})
        case "server/discover", False:
            sys.exit("unknown method")  # As early servers do.
        case "ping", False:
            send(id=id, result={})
        case "tools/list", _:
            send(id=id, result=page(params.get("cursor")))
        case "tools/call", _:
            call(id, params["name"], params.get("arguments", {}), params.get("_meta", {}))
        case "notifications/cancelled", _:
            note("cancelled")
        case _ if id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})
