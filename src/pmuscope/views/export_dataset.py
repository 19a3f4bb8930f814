"""A Parquet dataset with a directory for each host, named as Hive, Spark, DuckDB and Arrow expect."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator
from urllib.parse import quote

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


def make_room(directory: str, *, replace: bool) -> None:
    """Leave an empty directory: a reader would mix anything left there with the new rows."""
    os.makedirs(directory, exist_ok=True)
    for part in glob.glob(os.path.join(glob.escape(directory), "host=*", _PART)) if replace else ():
        if not os.path.islink(os.path.dirname(part)):
            os.unlink(part)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(part))
    if left := sorted(os.listdir(directory)):
        is_dataset = not replace and all(name.startswith("host=") for name in left)
        raise PmuscopeError(
            f"{directory} already holds a dataset. Replace it with --force, or name a new directory."
            if is_dataset
            else f"{directory} already holds {left[0]}. Name a new or empty directory for the dataset."
        )
