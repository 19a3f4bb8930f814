"""pmuscope trace blocks, and pmuscope trace decode"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.progress import DownloadColumn, Progress

from pmuscope.cli import options
from pmuscope.cli.output import create_keeping, create_text
from pmuscope.errors import PmuscopeError
from pmuscope.trace import autofdo, decoder
from pmuscope.trace.opening import open_trace
from pmuscope.trace.profile import TABLES, Profile
from pmuscope.views.trace_results import describe_blocks, describe_profile, format_blocks, format_profile
lazy from pmuscope.views import export

_REDRAW_SECONDS = 0.2
_PROGRESS_FROM_BYTES = 2 << 20  # less takes under a second


def add_blocks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default="perf.data",
        help="perf.data (the default), or an OpenCSD snapshot directory",
    )
    parser.add_argument("--buffer", metavar="NAME", help="one of a snapshot's buffers (default: the first)")
    options.add_json(parser)


def add_decode(parser: argparse.ArgumentParser) -> None:
    add_blocks(parser)
    parser.add_argument("--symfs", metavar="DIR", help="look for the traced binaries under DIR")
    parser.add_argument("--vmlinux", metavar="FILE", help="the traced kernel's image")
    parser.add_argument("-o", "--output", metavar="OUT", help="write a table, as OUT.csv or OUT.parquet")
    parser.add_argument("--table", choices=TABLES, help="the table for -o (default: functions)")
    parser.add_argument("--autofdo", metavar="OUT", help="write AutoFDO's text profile")
    parser.add_argument(
        "--binary", metavar="NAME", help="the binary for --autofdo: a path, a base name or a glob"
    )
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="show N functions, or all with 0 (default: 20)"
    )
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="decode in N processes (default: one for each CPU)"
    )


def blocks(args: argparse.Namespace) -> int:
    described = describe_blocks(open_trace(args.file, buffer=args.buffer))
    print(json.dumps(described) if args.json else format_blocks(described))
    return 0


def decode(args: argparse.Namespace) -> int:
    if args.top < 0:
        raise PmuscopeError(f"--top {args.top} is negative. Give a number of functions, or 0 for all.")
    if args.binary and not args.autofdo:
        raise PmuscopeError("--binary chooses what --autofdo writes. Add --autofdo OUT.")
    if args.table and not args.output:
        raise PmuscopeError("--table chooses what -o writes. Add -o OUT.csv or -o OUT.parquet.")
    if args.output and not args.output.lower().endswith((".csv", ".parquet")):
        raise PmuscopeError(f"-o {args.output} names no format. End it in .csv or .parquet.")
    trace = open_trace(args.file, symfs=args.symfs, vmlinux=args.vmlinux, buffer=args.buffer)
    with _progress(int(trace.split.blocks["size"].sum())) as advance:
        profile = decoder.decode(trace, jobs=args.jobs, progress=advance)
    described = describe_profile(profile)
    print(json.dumps(described) if args.json else format_profile(described, args.top), flush=True)
    if args.output:
        _write_table(profile, args.table or "functions", args.output)
    if args.autofdo:
        _write_autofdo(profile, args.binary, args.autofdo)
    return 0


def _write_table(profile: Profile, name: str, path: str) -> None:
    with create_keeping(path, force=True) as file:
        if path.lower().endswith(".csv"):
            export.write_csv(file, [profile.table(name)])
        else:
            export.write_parquet(file, [profile.table(name)], profile.totals())


def _write_autofdo(profile: Profile, pattern: str | None, path: str) -> None:
    images = autofdo.choose_binaries(profile, pattern)
    with create_text(path) as file:
        file.writelines(autofdo.section(profile, image) for image in images)
    if len(images) > 1:
        options.tell(
            f"{path} has {len(images)} binaries, and AutoFDO reads only the first. Choose one with --binary."
        )


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    if total_bytes < _PROGRESS_FROM_BYTES or not sys.stderr.isatty():
        yield lambda done_bytes: None
        return
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Decoding", total=total_bytes)
        drawn_at = 0.0

        def advance(done_bytes: int) -> None:
            """Draws from this thread: the decoder forks, which is safe only while there is no other."""
            nonlocal drawn_at
            bar.advance(task, done_bytes)
            if time.monotonic() > drawn_at + _REDRAW_SECONDS:
                drawn_at = time.monotonic()
                bar.refresh()

        yield advance
