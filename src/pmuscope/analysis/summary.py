"""One pass over a run's slices, live or from a file, for its totals and its shape over time."""

from collections.abc import Iterable

from pmuscope.analysis.estimate import Estimator
from pmuscope.analysis.grouping import By, Grouping
from pmuscope.analysis.sums import Sums
from pmuscope.analysis.timeline import Timeline
from pmuscope.durations import US
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Slices

_OUTLINE_BUCKETS = 96


class Summary:
    """Give it blocks in order. `sums` then serves any grouping of totals, and each of `timelines` one grouping."""

    def __init__(self, layout: Layout) -> None:
        self.sums = Sums(layout)
        self.timelines: list[Timeline] = []
        self._estimator = Estimator(layout)

    def add_timeline(self, width_ns: int, by: By = None, most_buckets: int | None = None) -> Timeline:
        grouping = Grouping(self.sums.layout, by, final=False)
        self.timelines.append(Timeline(self.sums, grouping, width_ns, most_buckets))
        return self.timelines[-1]

    def add_outline(self, by: By = None) -> Timeline:
        """A timeline of a few dozen buckets, however long the run turns out to be."""
        return self.add_timeline(10 * US, by, _OUTLINE_BUCKETS)

    def add(self, blocks: Iterable[Slices]) -> None:
        for block in blocks:
            for estimated in self._estimator.estimate(block):
                self.sums.add(estimated)
                for timeline in self.timelines:
                    timeline.add(estimated)
