"""Building the catalog's index."""

import contextlib
import os
import re
import sqlite3
import tempfile
from collections.abc import Sequence
from typing import Any

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.events.catalog import CatalogMetric, Place, index_path
from pmuscope.events.catalog_entries import CatalogEvent, Rows, read_rows
from pmuscope.events.catalog_sources import Progress, read_files

PINNED_RELEASE = "https://www.kernel.org/pub/linux/kernel/tools/perf/v6.15.0/perf-6.15.0.tar.xz"


def add_catalog(source: str, progress: Progress = lambda done, total: None) -> Rows:
    """Index a kernel tree, or a tarball by path or URL. A failure leaves the old index in place."""
    rows = read_rows(read_files(source, progress))
    if not rows.events:
        raise FormatError(f"The catalog in {source} has no events. Give a complete kernel or perf source.")
    directory = os.path.dirname(index_path())
    os.makedirs(directory, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        path = os.path.join(scratch, "index")
        try:
            with contextlib.closing(sqlite3.connect(path)) as index, index:
                _fill(index, rows, source if re.match(r"\w+://", source) else os.path.abspath(source))
        except (sqlite3.Error, UnicodeEncodeError) as error:
            raise PmuscopeError(f"Cannot write the catalog in {directory}: {error}.") from None
        os.replace(path, index_path())
    return rows


def _fill(index: sqlite3.Connection, rows: Rows, source: str) -> None:
    def table(name: str, columns: Sequence[str], values: Sequence[Sequence[Any]]) -> None:
        index.execute(f"CREATE TABLE {name} ({', '.join(f'[{column}]' for column in columns)})")
        index.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", values)

    table("about", ["source"], [[os.fsencode(source).decode(errors="replace")]])
    table("models", ["pattern", "model"], rows.models)
    table("events", Place._fields + CatalogEvent._fields, [place + event for place, event in rows.events])
    table("metrics", Place._fields + CatalogMetric._fields, [place + one for place, one in rows.metrics])
    table("budgets", [*Place._fields, "counters"], [(*place, count) for place, count in rows.budgets.items()])
    index.execute("CREATE INDEX events_by_name ON events (model, key)")
    index.execute("CREATE INDEX metrics_by_model ON metrics (model)")
