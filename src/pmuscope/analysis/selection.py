"""Keeping only some rows of the results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from pmuscope.analysis.timeline import Buckets
from pmuscope.analysis.totals import Totals
from pmuscope.errors import PmuscopeError, suggestion


def chosen_names(known: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """The names that lists of names and globs select. No pattern selects all."""
    names = list(dict.fromkeys(known))
    wanted = set() if patterns else set(names)
    for text in patterns:
        for pattern in [text] if text in names else filter(None, text.split(",")):
            globbed = (name for name in names if fnmatchcase(name.lower(), pattern.lower()))
            found = {pattern} if pattern in names else set(globbed)
            if not found:
                raise PmuscopeError(f"No event or metric matches {pattern!r}.{suggestion(pattern, names)}")
            wanted |= found
    return wanted


def select_totals(
    totals: Totals, patterns: Sequence[str], *, nonzero: bool = False, largest_first: bool = False
) -> Totals:
    names = chosen_names((row["name"] for row in totals.rows), patterns)
    kept = [
        at
        for at, row in enumerate(totals.rows)
        if row["name"] in names and not (nonzero and row["value"] == 0)
    ]
    if largest_first:
        kept.sort(key=lambda at: (totals.rows[at]["value"] is None, -(totals.rows[at]["value"] or 0)))
    return replace(totals, rows=[totals.rows[at] for at in kept], cells=[totals.cells[at] for at in kept])


def select_series(buckets: Buckets, totals: Totals) -> Buckets:
    """Keep the series that have a row in `totals`."""
    cells = set(totals.cells)
    return replace(buckets, series=[one for one in buckets.series if (one[0], buckets.keys[one[1]]) in cells])
