"""pmuscope trace blocks, and pmuscope trace decode"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator

from pmuscope.cli import options
from pmuscope.cli.output import create_text
from pmuscope.errors import PmuscopeError
from pmuscope.trace import autofdo, decoder
from pmuscope.trace.opening import open_trace
from pmuscope.trace.profile import Profile
from pmuscope.views.trace_results import describe_blocks, describe_profile, format_blocks, format_profile

_MOST_THREADS = 1024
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
    parser.add_argument("--autofdo", metavar="OUT", help="write AutoFDO's text profile")
    parser.add_argument(
        "--binary", metavar="NAME", help="the binary for --autofdo: a path, a base name or a glob"
    )
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="show N functions, or all with 0 (default: 20)"
    )
    parser.add_argument(
        "-j", "--threads", type=int, metavar="N", help="decode in N threads (default: one for each CPU)"
    )


def blocks(args: argparse.Namespace) -> int:
    described = describe_blocks(open_trace(args.file, buffer=args.buffer))
    print(json.dumps(described) if args.json else format_blocks(described))
    return 0


def decode(args: argparse.Namespace) -> int:
    if args.threads is not None and not 1 <= args.threads <= _MOST_THREADS:
        raise PmuscopeError(
            f"--threads {args.threads} is out of range. Give a number from 1 to {_MOST_THREADS}."
        )
    if args.top < 0:
        raise PmuscopeError(f"--top {args.top} is negative. Give a number of functions, or 0 for all.")
    if args.binary and not args.autofdo:
        raise PmuscopeError("--binary chooses what --autofdo writes. Add --autofdo OUT.")
    trace = open_trace(args.file, symfs=args.symfs, vmlinux=args.vmlinux, buffer=args.buffer)
    with _progress(int(trace.split.blocks["size"].sum())) as advance:
        profile = decoder.decode(trace, threads=args.threads, progress=advance)
    described = describe_profile(profile)
    print(json.dumps(described) if args.json else format_profile(described, args.top), flush=True)
    if args.autofdo:
        _write_autofdo(profile, args.binary, args.autofdo)
    return 0


def _write_autofdo(profile: Profile, pattern: str | None, path: str) -> None:
    images = autofdo.choose_binaries(profile, pattern)
    with create_text(path) as file:
        file.writelines(autofdo.section(profile, image) for image in images)
    if len(images) > 1:
        options.tell(
            f"{path} has {len(images)} binaries, and AutoFDO reads only the first. Choose one with --binary."
        )


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None] | None]:
    if total_bytes < _PROGRESS_FROM_BYTES or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Decoding", total=total_bytes)
        yield lambda done_bytes: bar.advance(task, done_bytes)
