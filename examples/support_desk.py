"""A support desk whose refunds wait for a person. It keeps shop.db and runs.db in the current folder.

python support_desk.py "Order A17 arrived broken"    # Asks, prints the ids to approve with, and exits.
python support_desk.py RUN_ID CALL_ID                # Approves the refund: in any process, on any day.
"""

import asyncio
import sqlite3
import sys
from contextlib import closing

from pydantic import BaseModel

from toolturn import Agent, Approve, Context, Limits, tool


class Outcome(BaseModel):
    message: str
    refunded_cents: int


@tool(read_only=True)
async def get_order(order_id: str, ctx: Context[sqlite3.Connection]) -> str:
    """How much of an order can still be refunded."""
    row = ctx.deps.execute("SELECT cents FROM orders WHERE id = ?", [order_id]).fetchone()
    return f"{row[0]} cents" if row else "There is no such order."


@tool(approval=True)
async def refund(order_id: str, cents: int, ctx: Context[sqlite3.Connection]) -> str:
    """Pay back part or all of an order."""
    update = "UPDATE orders SET cents = cents - :n WHERE id = :id AND :n BETWEEN 1 AND cents"
    return "Refunded." if ctx.deps.execute(update, {"id": order_id, "n": cents}).rowcount else "Not refundable."


async def desk(text, call_id=None, **settings):
    tools, cap = [get_order, refund], Limits(cost=0.50)
    agent = Agent("claude-sonnet-5-6", tools=tools, output=Outcome, limits=cap, journal="runs.db", **settings)
    task = {"resume": text, "decisions": {call_id: Approve()}} if call_id else {"prompt": text}
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS orders AS SELECT 'A17' AS id, 4200 AS cents")
        async with agent.stream(**task, deps=db) as stream:
            async for event in stream:
                print(event.text if event.type == "text" else "", end="", flush=True)
    for call in stream.run.pending:
        print(f"\n{call.name} {call.input} waits ({call.reason}): {stream.run.id} {call.id}")
    return stream.run


if __name__ == "__main__":
    run = asyncio.run(desk(*sys.argv[1:]))
    print(f"\n{run.output if run.status == 'done' else run!r}, ${run.cost:.4f}")
