"""A run's results, from any source of slices."""

import itertools
from collections.abc import Iterator

lazy import pyarrow as pa

from pmuscope.analysis.coalescing import Coalescer
from pmuscope.analysis.estimate import Estimator
from pmuscope.analysis.grouping import THREAD_KEYS, By, Grouping, parse_by
from pmuscope.analysis.repeats import RepeatedSummary, summary_for, timed
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.sums import Sums
from pmuscope.analysis.timeline import Buckets, Timeline
from pmuscope.analysis.totals import Totals, compute_totals
from pmuscope.durations import MS, parse_duration
from pmuscope.errors import PmuscopeError, suggestion
from pmuscope.recording.layout import Health, Layout, Source, SplitsOnRequest
from pmuscope.recording.slices import Slices
lazy from pmuscope.analysis.pacing import paced
lazy from pmuscope.analysis.tables import SliceTables, timeline_table, totals_table
lazy from pmuscope.events.metrics import metrics_for_recording

_VALUES_PER_STRETCH = 1 << 19
_MOST_PACED_VALUES = 10_000_000
_WHOLE_RUN_NS = 1 << 62  # totals are one bucket


class Run:
    """What `pmuscope.load` returns. Files are read block by block, so memory follows the result's size.

    `by` is a key such as "cpu", or several: "host,socket". Times are nanoseconds from the start of the run.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._sums: Sums | None = None
        self._repeats: RepeatedSummary | None = None
        self._earliest_from_ns: list[int] = []  # for each block, the earliest start in it or any later one

    @property
    def layout(self) -> Layout:
        self._read_once()
        return self.source.layout

    @property
    def health(self) -> Health:
        """Slices due and delivered, losses, throttling, pmuscope's own CPU time, and notes."""
        self._read_once()
        return self.source.health

    def totals(self, by: By = None) -> pa.Table:
        """A row per event or metric and group: name, value, low, high, coverage, unit, the key, quality, note.

        For a recording made with -r, the value is the mean run's, and there are also runs, stddev and duration_ns.
        """
        totals = self.total_rows(by)
        table = totals_table(totals)
        extra = (
            {"runs": pa.int64(), "stddev": pa.float64(), "duration_ns": pa.int64()} if self._repeats else {}
        )
        for name, kind in extra.items():
            table = table.append_column(name, pa.array([row[name] for row in totals.rows], kind))
        return table

    def timeline(self, interval: str | float = "10ms", by: By = None) -> pa.Table:
        """A row per bucket: time_ns, name, value, coverage, the key, low, high. A bare number is milliseconds."""
        stretches = self.buckets(parse_duration(interval), by, held_at_once=True)
        return pa.concat_tables(map(timeline_table, stretches))

    def timeline_every(self, event: str, count: float, by: By = None) -> pa.Table:
        """As `timeline`, with a bucket each time `event` has counted another `count`, in its own unit."""
        return pa.concat_tables(map(timeline_table, self.buckets_every(event, count, by=by)))

    def slices(self) -> pa.Table:
        """The raw data, a row per slice and event: start_ns, end_ns, running_ns, pmu, cpu, name, count, and more."""
        tables = SliceTables(self.layout)
        blocks = itertools.chain([None], self.source.blocks())
        parts = list(map(tables.table, blocks))
        if any(part["count"].type == pa.float64() for part in parts):  # a device that gives reals
            at = parts[0].column_names.index("count")
            parts = [
                one.set_column(at, "count", one["count"].cast(pa.float64(), safe=False)) for one in parts
            ]
        return pa.concat_tables(parts)

    def add_metrics(self, *metrics: str) -> Run:
        """Also give these metrics, named as for -M, from the events that were recorded. Returns the run itself."""
        wanted = metrics_for_recording(list(metrics), self.layout)
        self.layout.metrics[:] = {metric.name: metric for metric in (*self.layout.metrics, *wanted)}.values()
        return self

    def total_rows(self, by: By = None) -> Totals:
        """As `totals`, in plain Python values."""
        self._prepare_for(by)
        sums, health = self._read_once(), self.source.health
        return self._repeats.mean_totals(health, by) if self._repeats else compute_totals(sums, health, by)

    def totals_of_runs(self, by: By = None) -> list[Totals]:
        """The totals of each run of a recording made with -r, or of the only run. Rows also have `duration_ns`."""
        health = self.health
        return (
            self._repeats.each_run(health, by)
            if self._repeats
            else [timed(self.total_rows(by), health.duration_ns)]
        )

    def outline(self, by: By = None) -> Timeline:
        """A timeline of a few dozen buckets. Asked for first, it is made in the same pass as the totals."""
        self._prepare_for(by)
        summary = summary_for(self.source.layout)
        outline = summary.add_outline(by)
        self._read(summary, MS)
        return outline

    def buckets(self, width_ns: int, by: By = None, *, held_at_once: bool = False) -> Iterator[Buckets]:
        """The timeline in consecutive stretches, at least one, each as soon as no later block can touch it."""
        self._prepare_for(by)
        sums, layout = self._read_once(), self.source.layout
        grouping = Grouping(layout, by, final=True)
        grouping.of_channels()
        timeline, estimator = Timeline(sums, grouping, width_ns), Estimator(layout)
        if held_at_once:
            timeline.refuse_too_many(self.source.health.duration_ns // width_ns)
        stretch = max(_VALUES_PER_STRETCH // max(len(grouping.keys) * len(layout.events), 1), 1)
        # A file that is still being written may have more blocks by now.
        for settled_ns, block in zip(self._earliest_from_ns, self._blocks(width_ns), strict=False):
            while timeline.pending(settled_ns - layout.start_ns) >= stretch:
                yield timeline.take(stretch)
            for estimated in estimator.estimate(block):
                timeline.add(estimated)
        while timeline.pending() > stretch:
            yield timeline.take(stretch)
        yield timeline.take(timeline.pending())

    def buckets_every(self, event: str, count: float, *, by: By = None) -> Iterator[Buckets]:
        """As `buckets`, for `timeline_every`."""
        events = enumerate(self.layout.events)
        counters = {one.name: index for index, one in events if not (one.level or one.hidden)}
        if event not in counters:
            raise PmuscopeError(
                f"{event!r} is not an event that this run counted.{suggestion(event, counters)}"
            )
        duration_ns, rows = self.health.duration_ns, self.total_rows(by).rows
        width_ns = max(self.health.slice_ns or MS, duration_ns // _MOST_PACED_VALUES)
        most_buckets = min(duration_ns // width_ns, _MOST_PACED_VALUES // len(rows)) + 1
        least = sum(row["value"] or 0 for row in rows if row["name"] == event) / most_buckets
        if not 0 < count >= least:
            raise PmuscopeError(
                f"Buckets of {count:g} {event} would be shorter than slices, or too many. "
                f"Give at least {int(least) + 1}."
            )
        return paced(self.buckets(width_ns, by), counters[event], count)

    def _blocks(self, width_ns: int) -> Iterator[Slices]:
        """A source of very short slices may offer fewer, which give the same buckets, in as many blocks."""
        summed_blocks = getattr(self.source, "summed_blocks", None)
        blocks: Iterator[Slices] = (
            summed_blocks(width_ns) if summed_blocks else Coalescer().finish(self.source.blocks())
        )
        return blocks

    def _prepare_for(self, by: By) -> None:
        source = self.source
        if not isinstance(source, SplitsOnRequest) or source.split_by_thread:
            return
        if not THREAD_KEYS.isdisjoint(parse_by(by, source.layout)):
            source.split_by_thread, self._sums = True, None

    def _read_once(self) -> Sums:
        return self._sums or self._read(summary_for(self.source.layout), _WHOLE_RUN_NS)

    def _read(self, summary: Summary, width_ns: int) -> Sums:
        earliest_ns: list[int] = []

        def noted(block: Slices) -> Slices:
            earliest_ns.append(int(block.start_ns.min(initial=1 << 62)))
            return block

        summary.add(map(noted, self._blocks(width_ns)))
        self._earliest_from_ns = list(itertools.accumulate(reversed(earliest_ns), min))[::-1]
        self._sums = summary.sums
        self._repeats = summary if isinstance(summary, RepeatedSummary) else None
        return summary.sums

    def __repr__(self) -> str:
        return f"<pmuscope.Run of {len(self.source.layout.events)} events>"
