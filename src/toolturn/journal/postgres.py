"""A journal in PostgreSQL. Time is the server's, and a client that freezes in a transaction is cut off."""

import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from toolturn.journal.database import T, Unusable, missing_migrations
from toolturn.journal.tables import MIGRATIONS

# The URL overrides these. Without them, a server that vanishes goes unnoticed for hours.
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "toolturn",
}

# One round trip. The settings are local, so that they hold behind a pooler and do not leak to its other clients.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT extract(epoch FROM clock_timestamp())::float8,
        set_config('idle_in_transaction_session_timeout', '4s', true),
        set_config('lock_timeout', '1s', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""
_MIGRATION_LOCK = int.from_bytes(b"toolturn")
_SILENCE_SECONDS = 20.0

_reached: set[str] = set()  # Only these are waited for: a server that never answered is more likely a typo.


class _Connection(psycopg.Connection[Any]):
    """Keepalives are answered by the kernel, so they do not notice a server, or a pooler, that hangs."""

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(_unless_silent(gen), *args, **options)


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


class Postgres:
    for_update = " FOR UPDATE"
    joined = "string_agg(fact, chr(30) ORDER BY seq)"

    def __init__(self, url: str) -> None:
        self._url = url
        self._cursor: psycopg.Cursor[Any] | None = None

    def open(self, create: bool) -> bool:
        if self._cursor:
            return True
        try:
            options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(self._url) | {"client_encoding": "UTF8"}
        except (psycopg.Error, UnicodeError):  # Its message quotes the URL.
            raise Unusable("its URL is malformed. Check the options, and percent-encode the password.") from None
        self._cursor = _Connection.connect(autocommit=True, **options).cursor()
        _reached.add(self._url)
        if self._cursor.connection.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise Unusable("the database cannot hold all of Unicode. Create one with ENCODING 'UTF8'.")
        version = self._version()
        if not version and not create:
            self.close()
            return False
        if missing_migrations(version, MIGRATIONS):
            self._migrate()
        return True

    def _version(self) -> int:
        # Not to_regclass, whose cache can miss a table made while this transaction waited for the lock.
        found = self.execute(
            "SELECT 1 FROM pg_tables WHERE tablename = 'toolturn_version' AND schemaname = ANY(current_schemas(false))"
        )
        return int(self.execute("SELECT max(version) FROM toolturn_version")[0][0] or 0) if found else 0

    def _migrate(self) -> None:
        self.begin()
        self.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        for migration in missing_migrations(self._version(), MIGRATIONS):  # Another process may have been first.
            self.execute(migration.format(bytes="BYTEA"))
        self.execute("CREATE TABLE IF NOT EXISTS toolturn_version (version INTEGER PRIMARY KEY)")
        self.execute("INSERT INTO toolturn_version VALUES (?) ON CONFLICT DO NOTHING", [len(MIGRATIONS)])
        self.execute("COMMIT")

    def begin(self) -> float:
        assert self._cursor
        self._cursor.execute(_BEGIN, prepare=False).nextset()
        return float(self._cursor.fetchall()[0][0])

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        assert self._cursor
        # Not prepared: a plan made while the tables were small would go on scanning them.
        self._cursor.execute(sql.replace("?", "%s"), values or None, prepare=False)
        return self._cursor.fetchall() if self._cursor.rownumber is not None else []

    def scrub(self) -> None:
        """That is for the server's VACUUM."""

    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            cursor.connection.close()

    def passing(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.Error):
            return False
        if error.sqlstate is None:
            return self._url in _reached and isinstance(error, psycopg.OperationalError)
        # A lost connection, a deadlock, a shutdown, a lock timeout, or cut off while frozen.
        return error.sqlstate.startswith(("08", "40", "57P", "55P03", "25P03"))

    def explain(self, error: Exception) -> str:
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return "it stays locked. End the transaction that holds it (see pg_stat_activity)."
        if isinstance(error, psycopg.errors.DiskFull):
            return "the server's disk is full. Free some space, then resume the run."
        cause = str(error).partition("\n")[0].rstrip(".")  # Later lines can quote a run's content.
        return f"{cause}. Check the URL, the server and the role's privileges."
