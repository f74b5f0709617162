"""A persistent cache of image metadata and per-image scores."""

import json
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from relightbench.io import storage
from relightbench.scoring.signature import PROTOCOL_VERSION
from relightbench.utils.hashing import hash_strings
from relightbench.version import __version__


class ScoreCache:
    """A thread-safe store of JSON values. A database error is treated as a cache miss.

    Nothing is stored without a `database`, or under a key that contains None.
    """

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self.is_damaged = False
        self._database = database
        self._lock = threading.Lock()
        self._uncommitted: dict[str, str] = {}

    def get(self, key: Sequence[object]) -> Any:
        """Return the committed value of `key`, or None."""
        if self._database is None or None in key:
            return None
        digest = _hash_key(key)
        row = None
        with self._lock_and_suppress_errors():
            query = "SELECT value, checksum FROM checked WHERE key = ?"
            row = self._database.execute(query, [digest]).fetchone()
        return json.loads(row[0]) if row and _compute_checksum(digest, row[0]) == row[1] else None

    def put(self, key: Sequence[object], value: Any) -> None:
        """Store `value` under `key` at the next `commit`."""
        if self._database is not None and None not in key:
            with self._lock:
                self._uncommitted[_hash_key(key)] = json.dumps(value)

    def get_or_compute(self, key: Sequence[object], compute: Callable[[], Any]) -> Any:
        """Return the value of `key`; on a miss, store and return `compute()`."""
        value = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def commit(self) -> None:
        """Write the values that were put since the last commit."""
        if self._database and self._uncommitted:
            with self._lock_and_suppress_errors(), self._database:
                rows = [
                    (digest, value, _compute_checksum(digest, value))
                    for digest, value in self._uncommitted.items()
                ]
                self._uncommitted.clear()
                self._database.executemany("REPLACE INTO checked VALUES (?, ?, ?)", rows)

    @contextmanager
    def _lock_and_suppress_errors(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.DatabaseError as error:
                self.is_damaged |= _is_corruption(error)


def _hash_key(key: Sequence[object]) -> str:
    return hash_strings(map(str, [__version__, PROTOCOL_VERSION, *key]))


def _compute_checksum(digest: str, value: object) -> int:
    return zlib.crc32(f"{digest}{value}".encode())


def _is_corruption(error: sqlite3.DatabaseError) -> bool:
    return not isinstance(error, sqlite3.OperationalError)  # which is locked, full or read-only


def _connect_database(path: Path) -> sqlite3.Connection:
    """Open the database at `path`, and recreate it if it is corrupt."""
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path, timeout=20, check_same_thread=False)
    try:
        database.execute(
            "CREATE TABLE IF NOT EXISTS checked (key TEXT PRIMARY KEY, value, checksum)"
        )
    except sqlite3.DatabaseError as error:
        database.close()
        if not _is_corruption(error):
            raise
        path.unlink()
        return _connect_database(path)
    return database


@contextmanager
def open_cache(enabled: bool) -> Iterator[ScoreCache]:
    """Yield the cache. It stores nothing if `enabled` is false or the database cannot be opened."""
    path = storage.get_cache_directory() / "scores.sqlite"
    database = None
    with suppress(OSError, sqlite3.Error):
        database = _connect_database(path) if enabled else None
    cache = ScoreCache(database)
    if database is None:
        yield cache
        return
    with closing(database):
        yield cache
        cache.commit()
    if cache.is_damaged:
        with suppress(OSError):
            path.unlink()
