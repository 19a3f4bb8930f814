"""pmuscope stat"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from pmuscope.analysis.coalescing import Coalescer
from pmuscope.analysis.grouping import merges_threads, parse_by
from pmuscope.analysis.repeats import RepeatedSummary, summary_for
from pmuscope.analysis.selection import select_totals
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.timeline import Timeline
from pmuscope.analysis.totals import compute_totals
from pmuscope.capture.repeat import RepeatedSession, open_session
from pmuscope.capture.request import Prepared, prepare
from pmuscope.capture.session import FLUSH_NS, Session
from pmuscope.cli import counting, options
from pmuscope.cli.output import create_text, run_progress
from pmuscope.durations import MS, SECOND
from pmuscope.recording.slices import Slices
from pmuscope.views.json_output import JsonReport
from pmuscope.views.terminal import format_buckets, format_report

_SHORTEST_FLUSH_NS = 100 * MS
_LONGEST_WAIT_NS = 30 * SECOND  # analysis holds up the next deadline, so do it seldom
_MERGED_IN_INTERVALS = (
    "In the intervals, a thread's row includes those it started: they report only as they end."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_what(parser)
    options.add_where(parser)
    options.add_repeat(parser)
    options.add_by(parser)
    options.add_row_choices(parser)
    parser.add_argument(
        "-I", "--interval", type=options.duration("ms"), metavar="TIME", help="also print counts this often"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="print to this file, not to standard error")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    prepared = prepare(counting.request_of(args, resolution_ns=args.interval, by=parse_by(args.by)))
    with open_session(prepared, args.repeat) as session, contextlib.ExitStack() as stack:
        out = stack.enter_context(create_text(args.output)) if args.output else sys.stderr
        report = JsonReport() if args.json else None
        summary = summary_for(session.layout)
        outline = (
            summary.add_outline(args.by)
            if prepared.plan.is_sliced and not (report or args.interval)
            else None
        )
        if args.interval:
            _print_intervals(
                prepared, session, summary, summary.add_timeline(args.interval, args.by), report, out
            )
        else:
            quiet = session.command is None  # a command's own output would tear the line
            total_ns = args.duration and args.duration * args.repeat
            with run_progress("Counted for", session.health, total_ns, shown=quiet) as update:
                summary.add(Coalescer(_LONGEST_WAIT_NS).finish(_each_block(session, update)))
        status = session.finish()
        if isinstance(summary, RepeatedSummary):
            totals = summary.mean_totals(session.health, args.by)
        else:
            totals = compute_totals(summary.sums, session.health, args.by)
        totals = select_totals(totals, (), nonzero=args.nonzero, largest_first=args.sort)
        out.write(
            report.end(totals, session.health)
            if report
            else "\n" + format_report(session.layout, session.health, totals, outline)
        )
        out.flush()
        return status


def _each_block(session: Session | RepeatedSession, after_batch: Callable[[], None]) -> Iterator[Slices]:
    for blocks in session.batches():
        yield from blocks
        after_batch()


def _print_intervals(
    prepared: Prepared,
    session: Session | RepeatedSession,
    summary: Summary,
    timeline: Timeline,
    report: JsonReport | None,
    out: TextIO,
) -> None:
    health, width_ns = session.health, timeline.width_ns
    flush_ns = min(-(-_SHORTEST_FLUSH_NS // width_ns) * width_ns, FLUSH_NS)
    rotates = any(rotation.rotates for rotation in prepared.plan.rotations)
    uses_rings = any(rotation.engine == "ring" for rotation in prepared.plan.rotations)
    is_first = True
    if merges_threads(session.layout, timeline.key_names):
        health.note(_MERGED_IN_INTERVALS)
        out.write("" if report else f"note: {_MERGED_IN_INTERVALS}\n")
    for blocks in session.batches(flush_ns):
        summary.add(blocks)
        # A bucket waits until every set has had a turn after its end.
        lag_ns = (
            4 * (health.revisit_ns or health.slice_ns or 0)
            if rotates or uses_rings or prepared.devices
            else 0
        )
        lag_ns += FLUSH_NS // 2 * bool(prepared.devices)  # devices hand over their samples in batches
        count = timeline.pending(None if health.complete else health.duration_ns - lag_ns)
        if count or (health.complete and is_first):
            buckets = timeline.take(count)
            out.write(report.timeline(buckets) if report else format_buckets(buckets, header=is_first))
            out.flush()
            is_first = False
