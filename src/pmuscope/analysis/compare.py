"""What changed between two sets of runs, and whether that is more than noise. docs/compare.md gives the method."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from pmuscope.analysis.grouping import key_order
from pmuscope.analysis.repeats import TAIL, Row, Sample
from pmuscope.analysis.repeats_student import t_quantile
from pmuscope.analysis.totals import Totals
from pmuscope.durations import MS, SECOND
from pmuscope.recording.layout import Layout

_ROUNDING_STDDEV = 12**-0.5  # of a whole count: runs that all give 1 may yet vary by this much
type _Identity = tuple[
    str, int, tuple[Any, ...]
]  # a name, which of the rows with that name, and the group's keys


@dataclass(frozen=True)
class Series:
    """One row of one side, over all of its runs."""

    sample: Sample | None
    unit: str
    least_stddev: float
    notes: tuple[str, ...]


@dataclass
class Side:
    series: dict[_Identity, Series]
    elapsed: Sample
    keys: tuple[str, ...]


def side_of(layout: Layout, runs: Sequence[Totals], *, per_second: bool = False) -> Side:
    """`runs` are the totals of each run, with `duration_ns` in their rows."""
    rows_of: dict[tuple[int, tuple[Any, ...]], list[Row]] = {}
    for totals in runs:
        for cell, row in zip(totals.cells, totals.rows, strict=True):
            rows_of.setdefault(cell, []).append(row)
    seen: Counter[tuple[str, tuple[Any, ...]]] = Counter()
    series = {}
    for (index, key), rows in rows_of.items():
        name, unit = rows[0]["name"], rows[0]["unit"]
        is_count = layout.is_count(index)
        least_stddev = _ROUNDING_STDDEV * layout.events[index].scale if is_count else 0
        if unit == "msec":  # as perf prints the clocks
            rows, unit, least_stddev = [_scaled(row, MS) for row in rows], "ns", 0
        if is_count and per_second:
            rows = [_scaled(row, SECOND / row["duration_ns"] if row["duration_ns"] else None) for row in rows]
            unit += "/s"
            least_stddev *= SECOND / max(rows[0]["duration_ns"], 1)
        notes = tuple(dict.fromkeys(note for row in rows for note in row["note"].split("; ") if note))
        series[name, seen[name, key], key] = Series(Sample.of(rows), unit, least_stddev, notes)
        seen[name, key] += 1
    durations = [totals.rows[0]["duration_ns"] if totals.rows else 0 for totals in runs]
    elapsed = Sample.of(dict.fromkeys(("value", "low", "high"), ns) for ns in durations)
    assert elapsed
    return Side(series, elapsed, runs[0].keys)


def _scaled(row: Row, factor: float | None) -> Row:
    is_known = row["value"] is not None and factor is not None
    return row | {field: row[field] * factor if is_known else None for field in ("value", "low", "high")}


@dataclass(frozen=True)
class Change:
    """One row of a comparison. Without both `before` and `after`, `note` says why."""

    name: str
    key: tuple[Any, ...]
    unit: str
    before: Sample | None
    after: Sample | None
    note: str = ""
    least_stddev: float = 0.0

    @property
    def is_comparable(self) -> bool:
        return bool(self.before and self.after)

    @property
    def knows_spread(self) -> bool:
        return bool(self.before and self.after and max(self.before.runs, self.after.runs) > 1)

    @property
    def relative(self) -> float | None:
        """The change as a share of the earlier value. From zero it is infinite."""
        if not (self.before and self.after):
            return None
        difference = self.after.mean - self.before.mean
        if not self.before.mean:
            return math.copysign(math.inf, difference) if difference else 0.0
        return difference / abs(self.before.mean)

    @property
    def direction(self) -> int:
        """1 for a significant rise, -1 for a significant fall, and otherwise 0."""
        return int(self.exceeds(0, 1)) - int(self.exceeds(0, -1))

    def exceeds(self, share: float, sign: int, tail: float = TAIL) -> bool:
        """Whether the rise (`sign` 1) or fall (-1) is surely more than this share of the earlier value.

        Noise alone says yes with a probability of at most `tail`.
        """
        if not (self.before and self.after):
            return False
        before, after = self.before, self.after
        weight = 1 + sign * share * math.copysign(1, before.mean)
        errors = (after.below, before.above) if sign > 0 else (after.above, before.below)
        rotation = math.hypot(errors[0], weight * errors[1] if weight else 0)
        rotation *= NormalDist().inv_cdf(tail) / NormalDist().inv_cdf(TAIL)
        margin = math.hypot(rotation, _spread_margin(before, after, weight, self.least_stddev, tail))
        return sign * (after.mean - weight * before.mean) > margin

    def interval(self) -> tuple[float, float] | None:
        """95% bounds for `relative`: the changes that the data do not rule out."""
        relative = self.relative
        if relative is None or not (self.before and self.after and self.before.mean):
            return None
        low = _boundary(lambda share: self.exceeds(share, 1), relative, -1)
        high = _boundary(lambda share: self.exceeds(-share, -1), relative, 1)
        return max(low, -1) if min(self.before.floor, self.after.floor) >= 0 else low, high


def _spread_margin(before: Sample, after: Sample, weight: float, least_stddev: float, tail: float) -> float:
    """Welch's margin for after - weight * before. A single run is taken to vary as much as the other side's do."""
    repeated = [sample for sample in (before, after) if sample.stddev is not None]
    if not repeated:
        return 0.0
    variances = []
    for sample, factor in ((before, weight), (after, 1.0)):
        stddev = (sample.stddev if sample.stddev is not None else repeated[0].stddev) or 0.0
        error = factor * max(stddev, least_stddev)
        variances.append(error * error / sample.runs)
    total = sum(variances)
    if not 0 < total < math.inf:
        return total
    if len(repeated) == 1:
        freedom: float = repeated[0].runs - 1
    else:
        freedom = 1 / sum(
            (one / total) ** 2 / (side.runs - 1) for one, side in zip(variances, repeated, strict=True)
        )
    return t_quantile(tail, freedom) * math.sqrt(total)


def _boundary(is_ruled_out: Callable[[float], bool], start: float, sign: int) -> float:
    """The nearest value on one side of `start` that is ruled out, to within a thousandth of the distance."""
    near, far = 1e-9, 1e-9
    if is_ruled_out(start + sign * near):
        return start
    while not is_ruled_out(start + sign * far):
        near, far = far, far * 8
        if far > 1e9:
            return sign * math.inf
    for _ in range(13):
        middle = (near + far) / 2
        near, far = (near, middle) if is_ruled_out(start + sign * middle) else (middle, far)
    return start + sign * far


def compare(before: Side, after: Side) -> list[Change]:
    """A change for each row of either side, matched by name and key."""
    identities = list(before.series | after.series)
    places = {
        name: place for place, name in enumerate(dict.fromkeys(identity[:2] for identity in identities))
    }
    identities.sort(key=lambda identity: (places[identity[:2]], key_order(identity[2])))
    return [
        _change(identity, before.series.get(identity), after.series.get(identity)) for identity in identities
    ]


def _change(identity: _Identity, before: Series | None, after: Series | None) -> Change:
    name, _, key = identity
    if not (before and after):
        only = before or after
        assert only
        in_a, in_b = (only.sample, None) if before else (None, only.sample)
        return Change(name, key, only.unit, in_a, in_b, f"only in {'A' if before else 'B'}")
    if before.unit != after.unit:
        return Change(
            name, key, before.unit, before.sample, None, f"B has another unit: {after.unit or 'none'}"
        )
    notes = [note if note in after.notes else f"A: {note}" for note in before.notes]
    notes += [f"B: {note}" for note in after.notes if note not in before.notes]
    return Change(name, key, before.unit, before.sample, after.sample, "; ".join(notes), before.least_stddev)


def gate(changes: Sequence[Change], rise: float | None, fall: float | None) -> list[bool]:
    """For each change, whether it is surely beyond a limit.

    The risk of a false alarm is shared out among all the checks, so that more events do not mean more alarms.
    """
    limits = [(share, sign) for share, sign in ((rise, 1), (fall, -1)) if share is not None]
    tail = TAIL / max(len(limits) * sum(change.is_comparable for change in changes), 1)
    return [any(change.exceeds(share, sign, tail) for share, sign in limits) for change in changes]
