"""A journal in PostgreSQL. Time is the server's, and a client that freezes in a transaction is cut off."""

import os
import time
from collections.abc import Sequence
from typing import Any

from ..errors import JournalError
from .database import Address, Database, T, Unusable

try:
    import psycopg
    from psycopg.abc import PQGen
except ImportError as error:
    raise JournalError("A PostgreSQL journal needs psycopg: pip install 'toolturn[postgres]'") from error

# Without these, a server that vanishes goes unnoticed for hours.
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 10_000}

# One round trip. The settings are local, so that they hold behind a pooler and do not leak to its other clients.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT extract(epoch FROM clock_timestamp())::float8,
        set_config('idle_in_transaction_session_timeout', '4s', true),
        set_config('lock_timeout', '1s', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""
_SILENCE_SECONDS = 20.0

_reached: set[Address] = set()  # Only these are waited for: a server that never answered is more likely a typo.


class _Connection(psycopg.Connection[Any]):
    """Keepalives are answered by the kernel, so they do not notice a server, or a pooler, that hangs."""

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(_unless_silent(gen), *args, **options)  # Its `timeout` would also end a slow transfer.


def _unless_silent(exchange: PQGen[T]) -> PQGen[T]:
    heard = time.monotonic()
    try:
        wanted = next(exchange)
        while True:
            if ready := (yield wanted):  # psycopg also sends a zero several times a second.
                heard = time.monotonic()
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise psycopg.OperationalError("the server stopped answering")
            wanted = exchange.send(ready)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def _options(url: str) -> dict[str, Any]:
    """The URL's settings, then those of the PG* variables and the service file, then ours."""
    try:
        given = psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):  # Its message quotes the URL.
        raise Unusable("its URL is malformed. Check the options, and percent-encode the password.") from None
    found = [each for each in psycopg.pq.Conninfo.get_defaults() if each.val != each.compiled]
    known = {each.keyword.decode(): os.fsdecode(each.val) for each in found if each.val} | given
    # libpq does not tell what a service that the URL names sets, so ours must not override that.
    ours: dict[str, Any] = ({} if "service" in given else _DEFAULTS) | {"fallback_application_name": "toolturn"}
    if "," in str(known.get("host")):  # Or the first to answer is taken, even if a failover left it a standby.
        ours["target_session_attrs"] = "read-write"
    return {name: known.get(name, value) for name, value in ours.items()} | given | {"client_encoding": "UTF8"}


class Postgres(Database):
    blob = "BYTEA"
    for_update = " FOR UPDATE"
    joined = "string_agg(fact, chr(30) ORDER BY seq)"
    stamp = """CREATE TABLE IF NOT EXISTS toolturn_version (version INTEGER PRIMARY KEY);
        INSERT INTO toolturn_version VALUES ({version})"""

    def _connect(self, create: bool) -> int:
        # Nothing is prepared: a plan made while the tables were small would go on scanning them.
        options = _options(self.address.url or "")
        self._connection = _Connection.connect(autocommit=True, prepare_threshold=None, **options)
        self._cursor = self._connection.cursor()
        _reached.add(self.address)
        if self._connection.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise Unusable("the database cannot hold all of Unicode. Create one with ENCODING 'UTF8'.")
        return self._version()

    def _version(self) -> int:
        # Not to_regclass, whose cache can miss a table made while this transaction waited for the lock.
        found = self.execute(
            "SELECT 1 FROM pg_tables WHERE tablename = 'toolturn_version' AND schemaname = ANY(current_schemas(false))"
        )
        return int(self.execute("SELECT max(version) FROM toolturn_version")[0][0] or 0) if found else 0

    def _begin_migration(self) -> None:
        self.begin()
        self.execute("SELECT pg_advisory_xact_lock(?)", [int.from_bytes(b"toolturn")])

    def begin(self) -> float:
        self._cursor.execute(_BEGIN).nextset()
        return float(self._cursor.fetchone()[0])

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        self._cursor.execute(sql.replace("?", "%s"), values or None)
        return self._cursor.fetchall() if self._cursor.rownumber is not None else []

    def _passing(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.Error):
            return False
        if error.sqlstate is None:
            return self.address in _reached and isinstance(error, psycopg.OperationalError)
        # A lost connection, a deadlock, a shutdown, a lock timeout, cut off while frozen, or no longer the primary.
        return error.sqlstate.startswith(("08", "40", "57P", "55P03", "25P03", "25006"))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return "it stays locked. End the transaction that holds it (see pg_stat_activity)."
        if isinstance(error, psycopg.errors.DiskFull):
            return "the server's disk is full. Free some space, then resume the run."
        cause = str(error).partition("\n")[0].rstrip(".")  # Later lines can quote a run's content.
        return f"{cause}. Check the URL, the server and the role's privileges."
