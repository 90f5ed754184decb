"""A question about a small SQLite shop. The tools and the loop are real; the model is a script unless one is named."""

import contextlib
import json
import os
import re
import sqlite3
import sys
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Any

from rich.text import Text

from ..agent import Agent
from ..testing import FakeAPI, call, pause
from ..tools.context import Context
from ..tools.tool import tool
from .session import Session
from .target import DEFAULT_MODEL, BaseUrlOption, ModelOption
from .terminal import safe

QUESTION = "Which of our products have been selling since 1 March 2026, and will any run out before its next delivery?"
SHOP = """
CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT, in_stock INTEGER, days_to_delivery INTEGER);
CREATE TABLE sales (sku TEXT, day TEXT, units INTEGER);
INSERT INTO products VALUES ('KET', 'kettle', 40, 14), ('MUG', 'mug', 12, 10), ('POT', 'teapot', 25, 21),
    ('TRY', 'tray', 9, 30);
INSERT INTO sales VALUES ('TRY', '2026-02-11', 3), ('MUG', '2026-03-02', 50), ('KET', '2026-03-09', 30),
    ('POT', '2026-03-17', 15), ('MUG', '2026-03-30', 40);
"""
TODAY = date(2026, 3, 31)


def _query(shop: Path, sql: str, *values: Any) -> list[dict[str, Any]]:
    time.sleep(0.4)  # As if the database were far away, so that the calls can be seen to overlap.
    with contextlib.closing(sqlite3.connect(shop)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(sql, values)]


@tool(read_only=True)
def daily_sales(since: date, ctx: Context[Path]) -> dict[str, float]:
    """The units sold a day, by SKU, for each product that has sold.

    Args:
        since: The first day to count.
    """
    sql = "SELECT sku, sum(units) AS units FROM sales WHERE day >= ? GROUP BY sku"
    return {row["sku"]: round(row["units"] / (TODAY - since).days, 2) for row in _query(ctx.deps, sql, str(since))}


@tool(read_only=True)
def stock(sku: str, ctx: Context[Path]) -> list[dict[str, Any]]:
    """A product's name, the units in stock and the days until more arrive.

    Args:
        sku: As given by daily_sales.
    """
    return _query(ctx.deps, "SELECT name, in_stock, days_to_delivery FROM products WHERE sku = ?", sku)


def _results(body: dict[str, Any], message: int = -1) -> list[Any]:
    contents = [block["content"] for block in body["messages"][message]["content"]]
    return [json.loads(content if isinstance(content, str) else content[0]["text"]) for content in contents]


def _typed(text: str, *calls: Any) -> list[Any]:
    """A turn, at a pace that can be read if someone is watching."""
    delay = pause(0.04 if sys.stderr.isatty() else 0)
    return [block for piece in (*re.findall(r"\S+\s*", text), *calls) for block in (piece, delay)]


def _check_stock(body: dict[str, Any]) -> list[Any]:
    [rates] = _results(body)
    return _typed(
        f"{len(rates)} products have sold. I'll check them all at once.", *(call("stock", sku=s) for s in rates)
    )


def _answer(body: dict[str, Any]) -> list[Any]:
    [rates], names, warnings = _results(body, -3), [], []
    for rate, [product] in zip(rates.values(), _results(body), strict=True):
        names.append(product["name"])
        if (days := product["in_stock"] / rate) < product["days_to_delivery"]:
            warnings.append(
                f"The {product['name']} will run out in {days:.0f} days ({product['in_stock']} left, {rate:g} sold a "
                f"day), and its delivery is {product['days_to_delivery']} days away."
            )
    return _typed("\n".join([f"Selling: {', '.join(names)}.", *warnings]))


def command(model: ModelOption = None, base_url: BaseUrlOption = None) -> None:
    """Watch the tool loop answer a question about a small SQLite shop.

    The model is a script, and nothing leaves this machine, unless --model or --base-url is given.

    Examples:
      toolturn demo
      toolturn demo --model claude-sonnet-5-6
    """
    with contextlib.ExitStack() as stack:
        shop = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shop.db")
        with contextlib.closing(sqlite3.connect(shop)) as db:
            db.executescript(SHOP)
        note, api_key = f"The model is {model or DEFAULT_MODEL}{f' at {base_url}' if base_url else ''}.", None
        if model is None and base_url is None:
            script: list[Any] = [
                _typed("I'll start with the sales.", call("daily_sales", since="1 March")),
                _typed("That date was in the wrong form.", call("daily_sales", since="2026-03-01")),
                _check_stock,
                _answer,
            ]
            base_url, api_key = stack.enter_context(FakeAPI(script)).url, "none"
            os.environ["no_proxy"] = "127.0.0.1"  # No proxy can reach this machine's loopback.
            note = "The model is scripted and nothing is billed; the tools and loop are real. For Claude: --model NAME"
        agent: Agent[str] = Agent(
            model or DEFAULT_MODEL, tools=[daily_sales, stock], base_url=base_url, api_key=api_key
        )
        session = stack.enter_context(Session(agent, shop))
        session.console.print(Text.assemble((safe(note), "dim"), (f"\n\n> {QUESTION}\n", "bold")))
        session.finish(prompt=QUESTION)
