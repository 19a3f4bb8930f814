"""pmuscope export"""

import argparse
import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

lazy import pyarrow as pa

from pmuscope.analysis.grouping import parse_by
from pmuscope.cli import inputs, options
from pmuscope.cli.output import create_keeping
from pmuscope.durations import format_duration
from pmuscope.errors import PmuscopeError
from pmuscope.run import Run
from pmuscope.views import perfetto
from pmuscope.views.resolution import bucket_width_ns
from pmuscope.views.text import printable
lazy from pmuscope.views import export, export_dataset

_KINDS = {".parquet": "parquet", ".csv": "csv", ".pftrace": "perfetto", ".perfetto-trace": "perfetto"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_files(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="NAME.parquet, NAME.csv, NAME.pftrace, DIRECTORY/ for Parquet split by host, or - for CSV on stdout",
    )
    parser.add_argument(
        "--to",
        choices=("parquet", "csv", "perfetto", "dataset"),
        help="what to write, whatever OUT is called",
    )
    options.add_by(parser)
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument(
        "-I",
        "--interval",
        type=options.duration("ms"),
        metavar="TIME",
        help="the width of the timeline's buckets (default: the recording's slice)",
    )
    rows.add_argument("--totals", action="store_true", help="write totals instead of a timeline")
    rows.add_argument("--slices", action="store_true", help="write the raw slices instead of a timeline")
    options.add_metrics(parser)
    inputs.add_format(parser)
    parser.add_argument("--force", action="store_true", help="replace an earlier dataset")


def run(args: argparse.Namespace) -> int:
    kind = args.to or _kind_of(args.output)
    if kind == "perfetto" and (args.totals or args.slices):
        raise PmuscopeError(
            "A Perfetto trace is a timeline. Write --totals and --slices as .parquet or .csv."
        )
    if args.slices and (args.by or args.metrics):
        raise PmuscopeError("--slices gives raw counts with all their keys. Leave out --by and -M.")
    results = inputs.open_files(args, output=args.output)
    by = parse_by(args.by, results.layout)
    if args.metrics:
        results.add_metrics(*args.metrics)
    width_ns = None if args.totals or args.slices else bucket_width_ns(results, args.interval)

    if kind == "perfetto":
        most_buckets = perfetto.COMFORTABLE_POINTS // max(len(results.total_rows(by).rows), 1)
        width_ns = bucket_width_ns(results, args.interval, most_buckets)
        with _created(args.output, kind) as file:
            written = f"{perfetto.write_perfetto(file, results, width_ns, by):,} tracks"
    else:
        written = f"{_write_tables(args, kind, results, width_ns, by):,} rows"

    buckets = f" in buckets of {format_duration(width_ns)}" if width_ns else ""
    if args.output != "-":
        options.tell(f"wrote {written}{buckets} to {args.output}.")
    for note in ["The source ends early."] * (not results.health.complete) + results.health.notes:
        options.tell(printable(note))
    return 0


def _kind_of(output: str) -> str:
    suffix = os.path.splitext(output)[1].lower()
    if output == "-":
        return "csv"
    if output.endswith("/") or os.path.isdir(output):
        return "dataset"
    if suffix not in _KINDS:
        hint = " For HTML, use `pmuscope report --html`." * (suffix in (".html", ".htm"))
        raise PmuscopeError(
            f"The name {output} does not say what to write. End it with .parquet, .csv, .pftrace, or / for a "
            f"dataset, or add --to.{hint}"
        )
    return _KINDS[suffix]


def _write_tables(
    args: argparse.Namespace, kind: str, results: Run, width_ns: int | None, by: tuple[str, ...]
) -> int:
    slice_schema = export.slice_schema(results) if args.slices else None

    def tables_of(one: Run, by: tuple[str, ...]) -> Iterable[pa.Table]:
        if width_ns:
            return export.timeline_tables(one, width_ns, by)
        return [one.totals(by)] if args.totals else export.slice_tables(one, slice_schema)

    if kind != "dataset":
        with _created(args.output, kind) as file:
            if kind == "csv":
                return export.write_csv(file, tables_of(results, by))
            return export.write_parquet(file, tables_of(results, by), export.describe(results, width_ns))
    rows = 0
    with export_dataset.filling(args.output, replace=args.force):
        for path, part in export_dataset.partitions(results, args.files[0], args.output):
            tables = map(export_dataset.without_host, tables_of(part, ("host", *by)))
            with _created(path, "parquet") as file:
                rows += export.write_parquet(file, tables, export.describe(part, width_ns))
    return rows


@contextlib.contextmanager
def _created(path: str, kind: str) -> Iterator[BinaryIO]:
    """A file whose suffix is that of `kind` is replaced, once the new one is whole. Any other is kept as PATH.old."""
    if path == "-":
        yield sys.stdout.buffer
        return
    replaces = _KINDS.get(os.path.splitext(path)[1].lower()) == kind
    is_staged = replaces and os.path.isfile(path) and not os.path.islink(path)
    written = f"{path}.{os.getpid()}.part" if is_staged else path
    raw = create_keeping(written, force=replaces)
    is_new = stat.S_ISREG(os.lstat(written).st_mode)  # and no device, pipe or descriptor
    try:
        with io.BufferedWriter(raw, 1 << 16) as file:
            yield file
        if is_staged:
            os.replace(written, path)
    except BaseException:
        if is_new:
            os.unlink(written)  # half an export opens as if it were whole
        raise
