"""A timeline for a live run, able to leap over a pause."""

from dataclasses import dataclass

from pmuscope.analysis.timeline import Buckets, Timeline
from pmuscope.durations import SECOND


@dataclass
class Stretch:
    """Buckets for which every channel has reported."""

    buckets: Buckets
    width_ns: int
    lumped: bool  # the first bucket also holds counts that came too late for their own


class LiveTimeline(Timeline):
    _skipped_ns = 0
    is_lumped = False  # the next bucket

    @property
    def given_until_ns(self) -> int:
        return self._first * self.width_ns

    def stretch(self, until_ns: int | None) -> Stretch:
        buckets, lumped = self.take(self.pending(until_ns)), self.is_lumped
        if len(buckets.time_ns):
            buckets.tally.seconds[0] += self._skipped_ns / SECOND
            self._skipped_ns, self.is_lumped = 0, False
        return Stretch(buckets, self.width_ns, lumped)

    def skip_to(self, time_ns: int) -> None:
        """Fold all before this time into the next bucket. None may be pending."""
        skipped = max(time_ns // self.width_ns - self._first, 0)
        self._first += skipped
        self._skipped_ns += skipped * self.width_ns
