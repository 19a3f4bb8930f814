"""The options that several commands share: what to count, and where."""

import argparse
import os
import sys
from collections.abc import Callable

from pmuscope.analysis.grouping import KEYS
from pmuscope.capture import devices
from pmuscope.durations import parse_duration
from pmuscope.errors import PmuscopeError
from pmuscope.linux.sysfs import Sysfs


def duration(bare_unit: str, *, allow_zero: bool = False) -> Callable[[str], int]:
    return lambda text: parse_duration(text, bare_unit, allow_zero=allow_zero)


def tell(text: str) -> None:
    """A remark for the user that is no part of the results. The work goes on if nobody is listening."""
    try:
        print(f"pmuscope: {text}", file=sys.stderr)
    except OSError:
        with open(os.devnull, "wb") as nowhere:  # or the flush at exit fails too
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def add_what(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to count")
    what.add_argument(
        "-e",
        "--event",
        action="append",
        default=[],
        metavar="EVENTS",
        help="events in perf's syntax, with globs and @FILE",
    )
    add_metrics(what)
    what.add_argument(
        "--slice",
        type=duration("ms"),
        metavar="TIME",
        help="how long a slice lasts (default: 1ms, or longer if that costs too much)",
    )
    what.add_argument("--counters", type=int, metavar="N", help="use at most N counters at once on each PMU")
    what.add_argument(
        "--engine", choices=("ring", "switch", *devices.ENGINE_MODULES), help="overrule the plan's choice"
    )


def add_metrics(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "-M", "--metrics", action="append", default=[], help="metrics, metric groups, NAME=FORMULA or @FILE"
    )


def add_where(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("where and when")
    where.add_argument(
        "-a", "--all-cpus", action="store_true", help="everything on every CPU (the default with no command)"
    )
    where.add_argument("-C", "--cpu", metavar="CPUS", help="only these CPUs: 0,2-5")
    where.add_argument(
        "-p",
        "--pid",
        action="append",
        default=[],
        metavar="PIDS",
        help="running processes, with all their threads",
    )
    where.add_argument("-t", "--tid", action="append", default=[], metavar="TIDS", help="only these threads")
    where.add_argument(
        "-G", "--cgroup", action="append", default=[], metavar="NAMES", help="these cgroups, each by itself"
    )
    where.add_argument(
        "-D",
        "--delay",
        type=duration("ms", allow_zero=True),
        default=0,
        metavar="TIME",
        help="skip a warm-up",
    )
    where.add_argument("--duration", type=duration("s"), metavar="TIME", help="stop after this long: 5s")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="a command to count, with its threads and children",
    )


def add_by(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="KEY", help=f"a row for each value of: {', '.join(KEYS)}")


def add_repeat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-r", "--repeat", type=int, default=1, metavar="N", help="run N times, for the mean and the spread"
    )


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAMES",
        help="only these events or metrics; takes globs",
    )


def add_row_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nonzero", action="store_true", help="leave out rows whose total is 0")
    parser.add_argument("--sort", action="store_true", help="put the largest totals first")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_sysfs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sysfs",
        type=_sysfs,
        default=Sysfs(),
        metavar="DIR",
        help="describe another machine, from a copy of its /sys",
    )


def _sysfs(directory: str) -> Sysfs:
    for root in (directory, os.path.join(directory, "sys")):
        if os.path.isdir(os.path.join(root, "devices")) or os.path.isdir(os.path.join(root, "bus")):
            return Sysfs(os.path.abspath(root))
    raise PmuscopeError(f"{directory} is not a copy of /sys: it has no bus or devices directory.")
