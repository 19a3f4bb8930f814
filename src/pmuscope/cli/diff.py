"""pmuscope diff"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence

from pmuscope.analysis.compare import Side, compare, gate, side_of
from pmuscope.analysis.grouping import parse_by
from pmuscope.analysis.selection import chosen_names
from pmuscope.cli import options
from pmuscope.errors import PmuscopeError
from pmuscope.loading import FORMATS, load
from pmuscope.run import Run
from pmuscope.views.diff import Comparison, comparison_json, format_comparison, format_share
from pmuscope.views.text import printable

_GATE_FAILED = 1
_MOST_NAMED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="the baseline: a recording, or another tool's file")
    parser.add_argument("after", metavar="B", help="what to compare with it")
    options.add_by(parser)
    options.add_metrics(parser)
    options.add_only(parser)
    parser.add_argument("--per-second", action="store_true", help="compare rates, for runs of unlike length")
    for option, change in (("--fail-above", "rise"), ("--fail-below", "fall")):
        parser.add_argument(
            option,
            type=_percentage,
            metavar="PERCENT",
            help=f"exit with 1 on a {change} that is surely larger: 5%%",
        )
    parser.add_argument("--format", choices=FORMATS, help="the files' format, if it cannot be recognised")
    parser.add_argument("--slice", metavar="TIME", help="the period of a raw stream")
    options.add_json(parser)


def _percentage(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d{1,9}\.?\d*|\.\d+)\s*%?\s*", text)):
        raise PmuscopeError(f"{text!r} is not a percentage. Write a number that is not negative: 5% or 0.5%.")
    return float(match[1]) / 100


def run(args: argparse.Namespace) -> int:
    files = (args.before, args.after)
    results = [load(file, args.format, slice=args.slice) for file in files]
    if "run" in parse_by(args.by, results[0].layout):
        raise PmuscopeError(
            "A run in one file has no counterpart in the other. See them with `report --by run`."
        )
    for result in results if args.metrics else ():
        result.add_metrics(*args.metrics)
    sides = [side_of(one.layout, one.totals_of_runs(args.by), per_second=args.per_second) for one in results]
    changes = compare(*sides)
    wanted = chosen_names((change.name for change in changes), args.only)
    changes = [change for change in changes if change.name in wanted]
    if not any(change.is_comparable for change in changes):
        raise PmuscopeError(
            f"{args.before} and {args.after} have no {'row' if args.by or args.only else 'event or metric'} "
            "with a value in both. Record both with the same -e and -M, and choose a key that they share."
        )
    failed = gate(changes, args.fail_above, args.fail_below)
    comparison = Comparison(files, sides, changes, failed, list(_notes(results, sides)))
    sys.stdout.write(comparison_json(comparison) if args.json else format_comparison(comparison))
    sys.stdout.flush()
    if culprits := [change for change, fails in zip(changes, failed, strict=True) if fails]:
        named = ", ".join(
            printable(" ".join(map(str, (one.name, *one.key, format_share(one.relative)))))
            for one in culprits[:_MOST_NAMED]
        )
        more = f", and {len(culprits) - _MOST_NAMED} more" if len(culprits) > _MOST_NAMED else ""
        options.tell(f"beyond the limit: {named}{more}")
        return _GATE_FAILED
    return 0


def _notes(results: Sequence[Run], sides: Sequence[Side]) -> Iterator[str]:
    single = [label for label, side in zip("AB", sides, strict=True) if side.elapsed.runs == 1]
    if len(single) == 2:
        yield (
            "These are single runs, so run-to-run variation is unknown: only the rotation error is allowed for, "
            "and a change marked ? may be noise. Record both with -r 5."
        )
    elif single:
        yield (
            f"{single[0]} is a single run, so its run-to-run variation is unknown and is taken to be the other's. "
            "Record it with -r 5."
        )
    for label, result in zip("AB", results, strict=True):
        if not result.health.complete:
            yield f"{label} ends early, so it may not hold the whole run."
        yield from (f"{label}: {note}" for note in result.health.notes)
