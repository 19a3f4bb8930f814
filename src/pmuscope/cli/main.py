"""The entry point: picks a command, loads only its module, and turns errors into messages."""

import argparse
import gc
import importlib
import io
import os
import sys

from pmuscope import __version__
from pmuscope.errors import PmuscopeError
lazy from pmuscope.linux.syscalls import keep_freed_memory

# Each names a module here with add_arguments(parser) and run(args) -> exit status.
COMMANDS = {
    "doctor": "say what this machine allows, why not, and the smallest fix",
    "list": "list PMUs, events and metrics",
    "plan": "show how events would be counted, without counting",
    "stat": "count events and print totals",
    "record": "record every slice to a file",
    "report": "print totals or a timeline from a file",
    "export": "write Parquet, CSV or a Perfetto trace from a file",
    "diff": "compare two recordings, and tell change from noise",
    "trace": "record hardware trace from a whole run, and decode CoreSight trace",
    "top": "watch events live, with history, peaks and a view per CPU",
    "serve": "export counts and their peaks to Prometheus",
    "completion": "print a script that completes commands and event names in a shell",
    "catalog": "add vendors' event and metric names from Linux's sources",
}
_KILLED_BY_SIGINT = 130
_KILLED_BY_SIGPIPE = 141


def build_parser(loaded: list[str]) -> argparse.ArgumentParser:
    """The parser, with the options of the commands in `loaded` only."""
    parser = argparse.ArgumentParser(
        prog="pmuscope",
        description="Watch hundreds of performance counters, every millisecond, with error bars.",
        epilog="Start with: pmuscope stat -- COMMAND",
        color=False,  # loading argparse's themes takes as long as starting Python
    )
    parser.add_argument("--version", action="version", version=f"pmuscope {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in loaded:
            module = importlib.import_module(f"pmuscope.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def _load_lightly(command: str) -> argparse.ArgumentParser:
    """Import a command so that it costs, and disturbs the machine being measured, as little as it can."""
    name = "OPENBLAS_NUM_THREADS"  # or NumPy starts a spinning thread on every CPU
    is_ours = name not in os.environ
    os.environ.setdefault(name, "1")
    gc.disable()  # imports make many objects and no garbage
    try:
        importlib.import_module("numpy")
        keep_freed_memory()
        return build_parser([command])
    finally:
        gc.freeze()
        gc.enable()
        if is_ours:
            del os.environ[name]  # the measured command must not inherit it


def main(argv: list[str] | None = None) -> int:
    sys.stdout, sys.stderr = (one or open(os.devnull, "w") for one in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a sparkline must not fail in an ASCII locale
    argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        args = (_load_lightly(argv[0]) if argv[0] in COMMANDS else build_parser([])).parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return _KILLED_BY_SIGPIPE
    except KeyboardInterrupt:
        return _KILLED_BY_SIGINT
    except PmuscopeError as error:
        print(f"pmuscope: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        print(f"pmuscope: {subject}{error.strerror or error}.", file=sys.stderr)
        return PmuscopeError.exit_status
