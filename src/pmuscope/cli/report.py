"""pmuscope report"""

import argparse
import re
import sys

from pmuscope.analysis.selection import select_series, select_totals
from pmuscope.cli import inputs, options
from pmuscope.cli.output import create_text
from pmuscope.errors import PmuscopeError
from pmuscope.views.json_output import JsonReport
from pmuscope.views.terminal import format_buckets, format_report
lazy from pmuscope.formats.dump import dump
lazy from pmuscope.views.html import render_html

_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_files(parser)
    options.add_by(parser)
    timeline = parser.add_mutually_exclusive_group()
    timeline.add_argument(
        "-I",
        "--interval",
        type=options.duration("ms"),
        metavar="TIME",
        help="also print a timeline with buckets this wide",
    )
    timeline.add_argument(
        "--every",
        type=_event_and_count,
        metavar="EVENT=COUNT",
        help="also print a timeline with a bucket per so many events: instructions=10M",
    )
    options.add_metrics(parser)
    options.add_only(parser)
    options.add_row_choices(parser)
    parser.add_argument("--html", metavar="OUT", help="write an interactive page, which works offline")
    inputs.add_format(parser)
    parser.add_argument(
        "--dump", action="store_true", help="print the raw layout of perf.data or a PMCU stream"
    )
    options.add_json(parser)


def _event_and_count(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"(.+)=(\d+\.?\d*(?:e\d\d?)?)([kmg]?)", text, re.IGNORECASE)
    if not match:
        raise PmuscopeError(f"{text!r} is not an event and a count. Write --every instructions=10M.")
    return match[1], float(match[2]) * _MULTIPLES[match[3].lower()]


def run(args: argparse.Namespace) -> int:
    if args.dump:
        for path in args.files:
            sys.stdout.writelines(dump(path, args.format))
        return 0
    if args.html and not args.json and (args.only or args.nonzero or args.sort or args.every):
        raise PmuscopeError(
            "The page has its own filter, order and time axis. Drop --only, --nonzero, --sort and --every."
        )
    results = inputs.open_files(args, output=args.html)
    if args.html:
        page = render_html(results, args.by, fine_ns=args.interval, metrics=args.metrics)
        with create_text(args.html) as file:
            file.write(page)
        options.tell(f"wrote {args.html} ({len(page) / 1e6:.1f} MB). Open it in a browser.")
        if not args.json:
            return 0
    report = JsonReport() if args.json else None
    outline = None if report or args.interval or args.every else results.outline(args.by)
    if args.metrics:
        results.add_metrics(*args.metrics)
    totals = select_totals(
        results.total_rows(args.by), args.only, nonzero=args.nonzero, largest_first=args.sort
    )
    if args.interval or args.every:
        stretches = (
            results.buckets_every(*args.every, by=args.by)
            if args.every
            else results.buckets(args.interval, args.by)
        )
        for number, buckets in enumerate(stretches):
            if args.only or args.nonzero:
                buckets = select_series(buckets, totals)
            sys.stdout.write(
                report.timeline(buckets) if report else format_buckets(buckets, header=number == 0)
            )
        sys.stdout.write("" if report else "\n")
    health = results.health
    sys.stdout.write(
        report.end(totals, health) if report else format_report(results.layout, health, totals, outline)
    )
    return 0
