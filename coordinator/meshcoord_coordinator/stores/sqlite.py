"""A store in one SQLite file, which one coordinator holds at a time."""

import asyncio
import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from meshcoord_common.private_files import FILE_MODE, make_folder
from meshcoord_coordinator.stores.interface import FencingToken, SingleWriterStore, Writes
from meshcoord_protocol.errors import Unavailable, UsageError

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"mesh", "big")


class SqliteStore(SingleWriterStore):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            make_folder(path.parent)
            with contextlib.suppress(FileExistsError):  # SQLite's other files take this one's mode.
                path.resolve().touch(FILE_MODE, exist_ok=False)
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._lock = os.open(f"{path.resolve()}-lock", os.O_RDWR | os.O_CREAT, FILE_MODE)
        except (OSError, sqlite3.Error) as error:
            raise self._refusal(str(error)) from None
        try:
            self._claim()
        except (OSError, sqlite3.Error) as error:
            self._release()
            held = isinstance(error, BlockingIOError) or "locked" in str(error)
            raise self._refusal("another coordinator has it" if held else str(error)) from None
        # An fsync must not stall the event loop. One thread keeps the calls in order.
        self._thread = ThreadPoolExecutor(max_workers=1)

    def __str__(self) -> str:
        return f"sqlite:{self._path}"

    async def load(self) -> dict[str, bytes]:
        try:
            entries = await self._call(lambda: dict(self._db.execute("SELECT * FROM entries")))
        except sqlite3.Error as error:
            raise self._refusal(str(error)) from None
        # SQLite lets any column hold any type.
        for key, value in entries.items():
            if not isinstance(key, str) or not isinstance(value, bytes):
                raise self._refusal(f"it is damaged: the entry {key!r} has the wrong type")
        return entries

    async def commit(self, writes: Writes, fencing_token: FencingToken) -> None:
        def transaction() -> None:
            with self._db:
                deleted = [(key,) for key, value in writes.items() if value is None]
                written = [(key, value) for key, value in writes.items() if value is not None]
                self._db.executemany("DELETE FROM entries WHERE key = ?", deleted)
                self._db.executemany("REPLACE INTO entries VALUES (?, ?)", written)

        try:
            await self._call(transaction)
        except sqlite3.Error as error:
            raise Unavailable(f"can't write to {self}: {error}") from None

    async def close(self) -> None:
        await self._call(self._release)
        self._thread.shutdown()

    def _claim(self) -> None:
        # It is held until the process ends, however it ends. SQLite's own would keep backups out.
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._db.execute("BEGIN EXCLUSIVE")
        with self._db:
            if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
            elif self._db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise sqlite3.DatabaseError("it is another program's database")
        for suffix in ("", "-wal", "-shm", "-lock"):
            # One that we may write but don't own was shared on purpose.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.chmod(f"{self._path.resolve()}{suffix}", FILE_MODE)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")

    def _release(self) -> None:
        self._db.close()
        os.close(self._lock)

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"can't use the store {self}: {why}.\nChoose another with --store.")
