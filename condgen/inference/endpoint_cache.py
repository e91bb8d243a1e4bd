"""An LLM's answers on disk, each written as it comes, so that no request is paid for twice."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from condgen.atomic import writing
from condgen.data.cache import CACHE_REMEDY, cache_folder
from condgen.errors import CondgenError

Choice = dict[str, Any]  # of a chat completion: its `message` and its `finish_reason`
_LOCK_SECONDS = 60  # runs may share a cache


def cache_path(server: str, request: Mapping[str, Any]) -> Path:
    """The file for one server, known by its digest, and for all of a request but the user's message."""
    key = hashlib.sha256(json.dumps([server, request], sort_keys=True).encode())
    return cache_folder() / "answers" / f"{key.hexdigest()[:16]}.sqlite"


class AnswerCache:
    """Answers by the user's message. A failure is no answer: it is noted only to be counted, and asked for last."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        for table in ("answers", "failures"):
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key BLOB PRIMARY KEY, value TEXT NOT NULL)")

    def answer(self, message: str) -> Choice | None:
        return self._get("answers", message)

    def failure(self, message: str) -> str | None:
        """The cause of the last request that failed, if any has."""
        return self._get("failures", message)

    def add_answer(self, message: str, choice: Choice) -> None:
        self._put("answers", message, choice)

    def add_failure(self, message: str, cause: str) -> None:
        self._put("failures", message, cause)

    def _get(self, table: str, message: str) -> Any:
        row = self._database.execute(f"SELECT value FROM {table} WHERE key = ?", [_key(message)]).fetchone()
        return row and json.loads(row[0])

    def _put(self, table: str, message: str, value: Any) -> None:
        self._database.execute(f"REPLACE INTO {table} VALUES (?, ?)", [_key(message), json.dumps(value)])


@contextmanager
def open_cache(path: Path | None) -> Iterator[AnswerCache]:
    """Without a `path`, the answers are held in memory."""
    if path:
        with writing(path, CACHE_REMEDY):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path or ":memory:", _LOCK_SECONDS, isolation_level=None)) as database:
            yield AnswerCache(database)
    except sqlite3.DatabaseError as error:
        remedy = CACHE_REMEDY if isinstance(error, sqlite3.OperationalError) else "Delete it to have it redone."
        raise CondgenError(f"The cache {path} cannot be used: {error}. {remedy}") from None


def _key(message: str) -> bytes:
    return hashlib.sha256(message.encode()).digest()
