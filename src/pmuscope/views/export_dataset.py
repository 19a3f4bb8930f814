"""A Parquet dataset with a directory for each host, named as Hive, Spark, DuckDB and Arrow expect."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa

from pmuscope.errors import PmuscopeError
from pmuscope.recording.merged import Merged
from pmuscope.run import Run

_PART = "part-0.parquet"


def partitions(run: Run, path: str, directory: str) -> Iterator[tuple[str, Run]]:
    """Each host's file name and results, on the clock of the whole. `path` is where a lone run came from."""
    merged = run.source if isinstance(run.source, Merged) else Merged({path: run.source})
    for host, source in merged.by_host().items():
        folder = os.path.join(directory, f"host={quote(host, safe='', errors='backslashreplace')}")
        os.mkdir(folder)
        source.layout.metrics = list(run.layout.metrics)
        yield os.path.join(folder, _PART), Run(source)


def without_host(table: pa.Table) -> pa.Table:
    """The directory's name has it."""
    return table.select([name for name in table.column_names if name != "host"])


@contextlib.contextmanager
def filling(directory: str, *, replace: bool) -> Iterator[None]:
    """Start from an empty directory, and leave one after a failure: a reader takes all it finds for the whole."""
    os.makedirs(directory, exist_ok=True)
    names = sorted(os.listdir(directory))
    if others := [name for name in names if not _is_partition(os.path.join(directory, name))]:
        raise PmuscopeError(
            f"{directory} already holds {others[0]}. Name a new or empty directory for the dataset."
        )
    if names and not replace:
        raise PmuscopeError(
            f"{directory} already holds a dataset. Replace it with --force, or name a new directory."
        )
    _remove_partitions(directory)
    try:
        yield
    except BaseException:
        _remove_partitions(directory)
        raise


def _is_partition(folder: str) -> bool:
    is_folder = os.path.isdir(folder) and not os.path.islink(folder)
    return is_folder and os.path.basename(folder).startswith("host=") and set(os.listdir(folder)) <= {_PART}


def _remove_partitions(directory: str) -> None:
    for folder in filter(_is_partition, [entry.path for entry in os.scandir(directory)]):
        Path(folder, _PART).unlink(missing_ok=True)
        os.rmdir(folder)
