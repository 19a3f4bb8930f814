"""pmuscope top"""

import argparse
import contextlib
import copy
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator

from pmuscope.analysis.grouping import THREAD_KEYS, parse_by
from pmuscope.analysis.recent_board import Board
from pmuscope.capture.request import prepare
from pmuscope.capture.session import Session
from pmuscope.cli import counting, options
from pmuscope.durations import MS, SECOND, format_duration
from pmuscope.errors import PmuscopeError
from pmuscope.plan.planner import DEFAULT_SLICE_NS
from pmuscope.views.top import SORTS, Frame, View, frame_json
lazy from pmuscope.views.top_screen import screen

_SHORTEST_REFRESH_NS = 100 * MS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_what(parser)
    options.add_where(parser)
    parser.add_argument(
        "--by", metavar="KEY", help="what Enter splits a row by (default: cpu, or thread with -p)"
    )
    parser.add_argument(
        "-I",
        "--interval",
        type=options.duration("ms"),
        default=SECOND,
        metavar="TIME",
        help="how often to refresh (default: 1s)",
    )
    parser.add_argument(
        "--sort", choices=SORTS, default=SORTS[0], help="the order of the rows (default: now)"
    )
    parser.add_argument(
        "--filter", default="", metavar="PATTERN", help="only rows whose name has this part or glob"
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.interval < _SHORTEST_REFRESH_NS:
        raise PmuscopeError(
            f"top refreshes at most every {format_duration(_SHORTEST_REFRESH_NS)}. Give a longer -I, or use stat -I."
        )
    by = parse_by(
        args.by or ("thread,comm" if args.pid or args.tid else "cgroup,cpu" if args.cgroup else "cpu")
    )
    # Threads that start later are told apart only at a run's end, so they stay with the one that started them.
    live_keys = tuple(key for key in by if key not in THREAD_KEYS)
    prepared = prepare(counting.request_of(args, resolution_ns=DEFAULT_SLICE_NS, by=live_keys))
    is_interactive = (
        sys.stdin.isatty()
        and sys.stdout.isatty()
        and not args.json
        and os.environ.get("TERM", "dumb") != "dumb"
    )
    with _terminal_hidden() if is_interactive else contextlib.nullcontext():
        session = Session(prepared)
    with session:
        health, view = session.health, View(session.layout, by, args.sort, args.filter)
        board = Board(session.layout, prepared.plan.slice_ns, args.interval, by)
        with _display(view, session.stopper.request, is_interactive, args.json) as show:
            for blocks in session.batches(math.ceil(args.interval / math.ceil(args.interval / SECOND))):
                if panels := board.add(blocks, health.duration_ns, is_last=health.complete):
                    show(Frame(*panels, copy.deepcopy(health)))
        if is_interactive and not (view.is_finished or session.stopper.signalled):
            _print(view)  # the run ended by itself, and its screen is gone
        return session.finish()


def _display(
    view: View, stop: Callable[[], None], is_interactive: bool, as_json: bool
) -> contextlib.AbstractContextManager[Callable[[Frame], None]]:
    if is_interactive:
        return screen(view, stop)

    def show(frame: Frame) -> None:
        view.show(frame)
        if as_json:
            print(frame_json(frame, view), flush=True)
        else:
            _print(view)

    return contextlib.nullcontext(show)


def _print(view: View) -> None:
    width = shutil.get_terminal_size((160, 0)).columns
    print(*(text for text, _ in view.lines(width)), "", sep="\n", flush=True)


@contextlib.contextmanager
def _terminal_hidden() -> Iterator[None]:
    """A command that is forked meanwhile can neither write over the screen nor take its keys."""
    with contextlib.ExitStack() as stack, open(os.devnull, "r+b") as nothing:
        for fd in filter(os.isatty, range(3)):
            saved = os.dup(fd)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, fd)
            os.dup2(nothing.fileno(), fd)
        yield
