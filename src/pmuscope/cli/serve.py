"""pmuscope serve"""

import argparse
import contextlib

from pmuscope.analysis.grouping import CPU_KEYS, parse_by
from pmuscope.capture.request import prepare
from pmuscope.capture.session import Session
from pmuscope.cli import counting, options
from pmuscope.errors import PmuscopeError
from pmuscope.plan.planner import DEFAULT_SLICE_NS

_BOUNDED_KEYS = (*CPU_KEYS, "pmu", "device", "cgroup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_what(parser)
    options.add_where(parser)
    parser.add_argument("--by", metavar="KEY", help=f"a label for: {', '.join(_BOUNDED_KEYS)}")
    parser.add_argument("--port", type=int, default=9747, help="0 picks a free one (default: %(default)s)")
    parser.add_argument(
        "--address", default="127.0.0.1", help="where to listen (default: %(default)s, this machine only)"
    )


def run(args: argparse.Namespace) -> int:
    by = parse_by(args.by)
    if unbounded := [key for key in by if key not in _BOUNDED_KEYS]:
        raise PmuscopeError(
            f"serve has no label for {unbounded[0]}, since its labels must have a fixed set of values. "
            f"Choose from {', '.join(_BOUNDED_KEYS)}."
        )
    if not 0 <= args.port < 1 << 16:
        raise PmuscopeError("--port takes a number from 0 to 65535.")
    try:
        from pmuscope.views.prometheus import Exporter, Server
    except ModuleNotFoundError:
        raise PmuscopeError(
            'serve needs prometheus-client. Install it with `pip install ".[serve]"`.'
        ) from None
    prepared = prepare(counting.request_of(args, resolution_ns=DEFAULT_SLICE_NS, by=by))
    with Session(prepared, options.tell) as session:
        exporter = Exporter(session.layout, session.health, prepared.plan.slice_ns, by)
        told = set(session.health.notes)
        missing = [
            f"{event.name}: {event.why_missing}" for event in session.layout.events if event.why_missing
        ]
        for note in (*session.health.notes, *missing):
            options.tell(note)
        with Server(args.address, args.port) as server, contextlib.ExitStack() as stack:
            for number, blocks in enumerate(session.batches()):
                exporter.add(blocks)
                if number == 0:
                    stack.enter_context(server.serving(exporter))
                    options.tell(f"serving {server.url}")
                for note in set(session.health.notes) - told:
                    options.tell(note)
                    told.add(note)
        return session.finish()
