"""What tuning has measured, in one SQLite file of plain data. Unlike the cache, nothing is ever evicted.

Every later release must read what this one writes. A change to the tables, to `graph_data.fingerprint`, to
`hardware.device_name` or to the meaning of a decision needs a new `FORMAT`, and a way to read the old one.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorsched.auto.choices import Answers

FORMAT = 1
_APPLICATION = int.from_bytes(b"tsch")
_TABLES = (
    """CREATE TABLE trials (
        graph TEXT NOT NULL, device TEXT NOT NULL, sizes TEXT NOT NULL,
        elapsed REAL NOT NULL, seconds REAL, untuned REAL, error TEXT NOT NULL, is_final INTEGER NOT NULL,
        choices TEXT NOT NULL
    )""",
    "CREATE INDEX trials_by_search ON trials (graph, device, sizes)",
    """CREATE TABLE results (
        graph TEXT NOT NULL, device TEXT NOT NULL, sizes TEXT NOT NULL,
        version INTEGER NOT NULL, budget REAL NOT NULL, trials INTEGER NOT NULL, choices TEXT NOT NULL,
        UNIQUE (graph, device, sizes)
    )""",
)
_READ_PATIENCE, _WRITE_PATIENCE = 2, 60  # Seconds to wait for another process's write.


class Key(NamedTuple):
    """Which search a row belongs to."""

    graph: str
    device: str
    sizes: str  # The values of the graph's variables, as a JSON list.


class Trial(NamedTuple):
    """One measurement of one candidate."""

    elapsed: float  # Seconds since the search began, over all the calls that have worked on it.
    seconds: float | None  # Of one call, or None if it failed.
    untuned: float | None  # Of the schedule by rule, timed in turn with it.
    error: str
    is_final: bool  # Whether it is the second, longer measurement of one of the best.
    choices: Answers  # Where it departs from the rules.

    @property
    def ratio(self) -> float:
        """Its time as a share of the untuned one, in which a machine's drift cancels."""
        return self.seconds / self.untuned if self.seconds and self.untuned else float("inf")


class Result(NamedTuple):
    """How a search ended."""

    version: int  # Of the schedule, for sizes that are known only at the call.
    budget: float  # The seconds of search that it stands for.
    trials: int
    choices: Answers


def path() -> Path:
    usual = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "tensorsched", "tuning.sqlite")
    return Path(os.path.expanduser(os.environ.get("TENSORSCHED_TUNING_FILE") or usual)).absolute()


@contextlib.contextmanager
def _transaction(writes: bool) -> Iterator[sqlite3.Connection]:
    # A reader asks for write access too, to undo what a killed writer has left. SQLite makes do with less.
    address = f"{path().as_uri()}?mode={'rwc' if writes else 'rw'}"
    patience = _WRITE_PATIENCE if writes else _READ_PATIENCE
    connection = sqlite3.connect(address, timeout=patience, isolation_level=None, uri=True)
    with contextlib.closing(connection) as file, file:
        file.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        if writes and not file.execute("SELECT 1 FROM sqlite_master").fetchall():
            marks = f"PRAGMA application_id = {_APPLICATION}", f"PRAGMA user_version = {FORMAT}"
            for statement in (*_TABLES, *marks):
                file.execute(statement)
        found = file.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
        if found[0] != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if found[1] != FORMAT:
            raise sqlite3.DatabaseError(f"it has format {found[1]}, and this release writes format {FORMAT}")
        yield file


def _answers(text: str) -> Answers:
    return {name: tuple(map(int, setting)) for name, setting in json.loads(text).items()}


def _read(query: str, parameters: Sequence[str]) -> list[tuple[Any, ...]]:
    """Rows that end in their choices. What cannot be read is as if it had never been stored."""
    rows = []
    with contextlib.suppress(sqlite3.Error), _transaction(writes=False) as file:
        for *fields, choices in file.execute(query, parameters):
            with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
                rows.append((*fields, _answers(choices)))
    return rows


def trials(key: Key) -> list[Trial]:
    # A sum is a number, whatever a column has come to hold.
    query = """SELECT 0.0 + elapsed, 0.0 + seconds, 0.0 + untuned, error, is_final, choices FROM trials
        WHERE graph = ? AND device = ? AND sizes = ? ORDER BY rowid"""
    return [Trial(*row)._replace(is_final=bool(row[4])) for row in _read(query, key)]


def result(key: Key) -> Result | None:
    query = """SELECT version, 0.0 + budget, 0 + trials, choices FROM results
        WHERE graph = ? AND device = ? AND sizes = ?"""
    return next((Result(*row) for row in _read(query, key)), None)


def best_answers(graph: str, device: str) -> dict[int, Answers]:
    """For each version of the schedule, what the search that ended last has found."""
    query = "SELECT version, choices FROM results WHERE graph = ? AND device = ? ORDER BY rowid"
    return dict(_read(query, (graph, device)))


def add(key: Key, entry: Trial | Result) -> None:
    """It is on disk when this returns. Raises `sqlite3.Error` or `OSError` if the file cannot be used."""
    statement = (
        "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        if isinstance(entry, Trial)
        else "INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)"
    )
    path().parent.mkdir(parents=True, exist_ok=True)
    with _transaction(writes=True) as file:
        file.execute(statement, (*key, *entry[:-1], json.dumps(entry.choices, sort_keys=True)))
