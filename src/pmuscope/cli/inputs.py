"""The files that `report` and `export` read."""

import argparse
import os

from pmuscope.errors import PmuscopeError
from pmuscope.loading import FORMATS, load
from pmuscope.recording.naming import files_named
from pmuscope.run import Run


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        default=["run.pmu"],
        metavar="FILE",
        help="a recording or another tool's file; several are read as one (default: run.pmu)",
    )


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, help="the file's format, if it cannot be recognised")
    parser.add_argument("--slice", metavar="TIME", help="the period of a raw stream")


def open_files(args: argparse.Namespace, *, output: str | None = None) -> Run:
    """`output` is a file about to be written, which must not be one of those read."""
    paths = [path for name in args.files for path in files_named(name)]
    if output and os.path.exists(output) and any(os.path.samefile(output, path) for path in paths):
        raise PmuscopeError(f"{output} is the file to be read. Give the output another name.")
    return load(paths, args.format, slice=args.slice)
