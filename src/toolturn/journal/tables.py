"""The journal's tables and all that is done to them, in SQL that both databases speak.

A run's row is read under a lock before anything of the run changes, and facts go in only while the row names their
writer as its holder. Doing any of this twice leaves what doing it once does, since a commit's answer can get lost.
"""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..errors import JournalError, RunBusy, ToolturnError, UsageError
from .database import Database, Unusable

_ROWS = 100  # In one statement. Each statement costs a round trip, or a wait for the GIL.
_CHARS = 50_000_000  # Of facts in one statement. PostgreSQL drops the connection at 1 GB.
_PAGE = 1000  # Facts read as one value, since in SQLite each row can cost such a wait too.


@dataclass(frozen=True, slots=True)
class Entry:
    """A stored run, as listed."""

    id: str
    status: str
    created: datetime
    updated: datetime
    parent: str | None


class Row(NamedTuple):
    id: str
    status: str
    created: float
    updated: float
    parent: str | None = None
    facts: int = 0
    hidden: int = 0
    holder: str | None = None
    expires: float | None = None


_COLUMNS = ", ".join(Row._fields)
_RUNS = f"toolturn_runs ({_COLUMNS})"
_UPDATE = """(id) DO UPDATE SET status = excluded.status, updated = excluded.updated, parent = excluded.parent,
    facts = excluded.facts, expires = excluded.expires"""


class Write(NamedTuple):
    """What one holder adds to a commit. With no facts, it only renews or ends the lease."""

    run_id: str
    holder: str
    has_row: bool
    seq: int
    facts: list[str]
    status: str | None
    parent: str | None
    release: bool


def unknown(run_id: str) -> UsageError:
    return UsageError(f"The journal has no run {run_id!r}. Check the id, and that this is the journal it ran with.")


def busy(run_id: str) -> RunBusy:
    return RunBusy(f"Another task or process holds run {run_id!r}. Try again once it ends; a dead one lets go in 15 s.")


def _row(db: Database, run_id: str | None, *, lock: bool) -> Row | None:
    found = db.execute(f"SELECT {_COLUMNS} FROM toolturn_runs WHERE id = ?{db.for_update if lock else ''}", [run_id])
    return Row._make(found[0]) if found else None


def _insert(db: Database, table: str, rows: Sequence[tuple[Any, ...]], conflict: str, step: int = _ROWS) -> None:
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        marks = ",".join([f"(?{',?' * (len(some[0]) - 1)})"] * len(some))
        db.execute(f"INSERT INTO {table} VALUES {marks} ON CONFLICT {conflict}", [cell for row in some for cell in row])


def writer_name(remote: bool) -> str:
    """`pid@space/random/`, the start of each of a writer's holders. Processes of one space see each other's pids."""
    space = ""
    if not remote:  # WAL keeps all users of a file on one machine, so only containers can set them apart.
        try:
            space = str(os.stat("/proc/self/ns/pid").st_ino)
        except OSError:
            space = "darwin" if sys.platform == "darwin" else ""
    return f"{os.getpid()}@{space}/{os.urandom(8).hex()}/"


def _held(row: Row, now: float, me: str) -> bool:
    """Whether another writer holds the run. `me` knows by itself which runs it holds."""
    if row.holder is None or row.expires is None or row.expires <= now or row.holder.startswith(me):
        return False
    pid, _, space = row.holder.partition("/")[0].partition("@")
    if space and f"@{space}/" in me:
        try:
            os.kill(int(pid), 0)  # Sends nothing.
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return True


def take(db: Database, now: float, lease: float, run_id: str, me: str, holder: str, create: bool) -> int | Exception:
    """Make `holder` the run's holder. Gives the number of its facts, or the refusal."""
    if create:
        _insert(db, _RUNS, [Row(run_id, "running", now, now)], "DO NOTHING")
    for lock in False, True:  # A refusal should not wait for the holder's commit.
        if not (row := _row(db, run_id, lock=lock)):
            return busy(run_id) if create else unknown(run_id)
        if _held(row, now, me):
            return busy(run_id)
    assert row
    if row.hidden and create:
        return UsageError(f"Run {run_id!r} was deleted, but other runs continue it. Choose another id.")
    if row.hidden or not (row.facts or create):
        return unknown(run_id)
    db.execute("UPDATE toolturn_runs SET holder = ?, expires = ? WHERE id = ?", [holder, now + lease, run_id])
    return row.facts


def write(db: Database, now: float, lease: float, writes: Sequence[Write]) -> list[ToolturnError | None]:
    """Do each write, or give the reason why not."""
    ids = [w.run_id for w in writes] + [w.parent for w in writes if w.parent]
    rows: dict[str, Row] = {}
    for start in range(0, len(ids), _ROWS):
        some = ids[start : start + _ROWS]
        sql = f"SELECT {_COLUMNS} FROM toolturn_runs WHERE id IN (?{',?' * (len(some) - 1)}){db.for_update}"
        rows |= {row[0]: Row._make(row) for row in db.execute(sql, some)}
    changed, facts, refusals = [], [], []
    for place, w in enumerate(writes):
        row = rows.get(w.run_id)
        if row is None and not w.has_row:
            row = Row(w.run_id, "running", now + place * 1e-6, now, holder=w.holder)  # One commit's runs keep order.
        refusals.append(_refusal(w, row, rows))
        if refusals[-1] or row is None or not (w.has_row or w.facts):
            continue
        count, updated = (w.seq + len(w.facts), max(now, row.created)) if w.facts else (row.facts, row.updated)
        if count == 0 and w.release:
            db.execute("DELETE FROM toolturn_runs WHERE id = ?", [w.run_id])
            continue
        expires = None if w.release else now + lease  # The holder stays, so that a repeated release is known as one.
        status, parent = w.status or row.status, w.parent or row.parent
        row = rows[w.run_id] = Row(w.run_id, status, row.created, updated, parent, count, 0, w.holder, expires)
        changed.append(row)
        facts += [(w.run_id, seq, fact) for seq, fact in enumerate(w.facts, w.seq)]
    _insert(db, _RUNS, changed, _UPDATE)
    longest = max([len(fact) for _, _, fact in facts], default=0)
    _insert(db, "toolturn_facts (run, seq, fact)", facts, "DO NOTHING", min(_ROWS, 1 + _CHARS // (longest + 1)))
    return refusals


def _refusal(w: Write, row: Row | None, rows: dict[str, Row]) -> ToolturnError | None:
    if row is None and w.release and not (w.seq or w.facts):  # The repeat of a release that removed an empty run.
        return None
    if row is None or row.holder != w.holder:
        return RunBusy(f"Run {w.run_id!r} was taken over or deleted elsewhere. Load it to see where it stands.")
    if w.facts and row.facts < w.seq:
        return JournalError(f"The journal lost facts of run {w.run_id!r}, as after a restore. Check what it had done.")
    if w.parent and w.parent not in rows:
        return JournalError(f"Run {w.run_id!r} continues run {w.parent!r}, which is gone. Pass its messages instead.")
    return None


def head(db: Database, run_id: str) -> tuple[str, int] | None:
    row = _row(db, run_id, lock=False)
    return (row.status, row.facts) if row and row.facts and not row.hidden else None


def read(db: Database, run_id: str, hidden: bool) -> list[bytes] | None:
    row = _row(db, run_id, lock=False)
    if row is None or not row.facts or (row.hidden and not hidden):
        return None
    some = "SELECT seq, fact FROM toolturn_facts WHERE run = ? AND seq >= ? AND seq < ? ORDER BY seq"
    facts: list[bytes] = []
    for start in range(0, row.facts, _PAGE):
        [(text,)] = db.execute(f"SELECT {db.joined} FROM ({some}) AS f", [run_id, start, min(start + _PAGE, row.facts)])
        facts += text.encode().split(b"\x1e") if text else []
    if len(facts) == row.facts:
        return facts
    again = _row(db, run_id, lock=False)
    if again and again.created == row.created:  # It was not deleted meanwhile.
        raise Unusable(f"facts of run {run_id!r} are missing. Restore a backup, or delete the run.")
    return None


def entries(db: Database, status: str | None, limit: int | None, prefix: str | None) -> list[Entry]:
    sql = "SELECT id, status, created, updated, parent FROM toolturn_runs WHERE hidden = 0 AND facts > 0"
    values: list[Any] = []
    if status is not None:
        sql, values = sql + " AND status = ?", [status]
    if prefix:  # LIKE has wildcards, and ignores case in SQLite.
        sql, values = sql + " AND substr(id, 1, length(?)) = ?", [*values, prefix, prefix]
    found = db.execute(sql + " ORDER BY created DESC LIMIT ?", [*values, sys.maxsize if limit is None else limit])
    return [
        Entry(run_id, state, datetime.fromtimestamp(created, UTC), datetime.fromtimestamp(updated, UTC), parent)
        for run_id, state, created, updated, parent in found
    ]


def delete(db: Database, run_id: str, me: str) -> ToolturnError | bool:
    """Hide the run, then remove it and its hidden ancestors as far as nothing continues them. False if it is gone."""
    now, row = db.begin(), _row(db, run_id, lock=True)
    if row is None or row.hidden:
        return False
    if _held(row, now, me):
        return busy(run_id)
    db.execute("UPDATE toolturn_runs SET hidden = 1, holder = NULL, expires = NULL WHERE id = ?", [run_id])
    db.execute("DELETE FROM toolturn_values WHERE key BETWEEN ? AND ?", [_digits(run_id) + end * 39 for end in "09"])
    while not db.execute("SELECT 1 FROM toolturn_runs WHERE parent = ? LIMIT 1", [row.id]):
        db.execute("DELETE FROM toolturn_facts WHERE run = ?", [row.id])
        db.execute("DELETE FROM toolturn_runs WHERE id = ?", [row.id])
        if not ((row := _row(db, row.parent, lock=True)) and row.hidden):
            break
    return True


def run_key(run_id: str, name: str) -> str:
    """The key of a value that is deleted with its run."""
    return _digits(run_id) + _digits(name)


def _digits(text: str) -> str:
    """Digits sort alike in every collation, so a run's keys are one range of the index."""
    return f"{int.from_bytes(hashlib.sha256(text.encode()).digest()[:16]):039}"


def put(db: Database, key: str, value: bytes, replace: bool) -> bytes | None:
    conflict = "(key) DO UPDATE SET value = excluded.value" + ("" if replace else " WHERE length(v.value) = 0")
    _insert(db, "toolturn_values AS v (key, value)", [(key, value)], conflict)
    return value if replace else get(db, key)


def get(db: Database, key: str) -> bytes | None:
    found = db.execute("SELECT value FROM toolturn_values WHERE key = ?", [key])
    return bytes(found[0][0]) if found else None
