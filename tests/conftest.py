import contextlib
import gzip
import json
import os
import sqlite3
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from toolturn import Journal

for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
    del os.environ[name]

os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests also wait on sockets and other processes."""
    return min((os.cpu_count() or 1) + 1, 8)


@pytest.fixture(scope="session")
def corpus():
    """Reads a file of the outside corpus by name, or skips the test."""
    folder = os.environ.get("TOOLTURN_CORPUS")
    if not folder:
        pytest.skip("TOOLTURN_CORPUS is not set")

    def read(name):
        with gzip.open(Path(folder) / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return read


def sdk_client(kind, url):
    """A client of the official SDK for a loopback server, with dummy credentials."""
    import anthropic

    flavour, _, platform = kind.partition("-")
    name, credentials = {
        "anthropic": ("Anthropic", {"api_key": "dummy"}),
        "bedrock": (
            "AnthropicBedrock",
            {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"},
        ),
        "vertex": ("AnthropicVertex", {"access_token": "dummy", "project_id": "project", "region": "us-east5"}),
        "foundry": ("AnthropicFoundry", {"api_key": "dummy"}),
    }[platform]
    return getattr(anthropic, ("Async" if flavour == "async" else "") + name)(base_url=url, **credentials)


@pytest.fixture
async def make_agent(request):
    """`make_agent(api, tools=...)` gives an agent for a loopback server, over the test's transport."""
    from toolturn import Agent

    kind, clients = getattr(request, "param", "direct"), []

    def make(api, model="claude-sonnet-5-6", **settings):
        if kind == "direct":
            return Agent(model, base_url=api.url, api_key="dummy", **settings)
        clients.append(sdk_client(kind, api.url))
        return Agent(model, client=clients[-1], **settings)

    make.kind = kind
    yield make
    for client in clients:
        if closing := client.close():
            await closing


def pytest_generate_tests(metafunc):
    clouds = [
        f"{flavour}-{name}" for name in ("anthropic", "bedrock", "vertex", "foundry") for flavour in ("async", "sync")
    ]
    if metafunc.definition.get_closest_marker("every_transport"):
        metafunc.parametrize("make_agent", ["direct", *clouds], indirect=True)
    elif metafunc.definition.get_closest_marker("both_transports"):
        metafunc.parametrize("make_agent", ["direct", "async-anthropic"], indirect=True)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("toolturn.loop.asking.FIRST_DELAY", 0.001)


def shown(events):
    """The text on the screen of a listener that takes back what it is told to."""
    text = ""
    for event in events:
        if event.type == "text":
            text += event.text
        elif event.type == "retract":
            assert text.endswith(event.text)
            text = text.removesuffix(event.text)
    return text


def connect(where):
    if "://" not in where:
        return contextlib.closing(sqlite3.connect(where, isolation_level=None))
    import psycopg

    return psycopg.connect(where, autocommit=True)


def sql(where, statement):
    with connect(where) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def path(tmp_path):
    """A SQLite journal that does not exist yet."""
    yield str(tmp_path / "runs.db")
    Journal(tmp_path / "runs.db").close()


@pytest.fixture
def url():
    """A PostgreSQL journal in a schema of its own."""
    server = os.environ.get("TOOLTURN_POSTGRES_URL")
    if not server:
        pytest.skip("TOOLTURN_POSTGRES_URL is not set")
    schema = f"test_{uuid.uuid4().hex}"
    sql(server, f"CREATE SCHEMA {schema}")
    url = f"{server}{'&' if '?' in server else '?'}options=-csearch_path%3D{schema}"
    yield url
    Journal(url).close()
    sql(server, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgres"])
def where(request):
    return request.getfixturevalue("path" if request.param == "sqlite" else "url")
