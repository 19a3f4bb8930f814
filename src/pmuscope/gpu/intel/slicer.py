"""Each pair of adjacent OA reports becomes a slice. Recordings and live streams both come through here."""

import numpy as np
from numpy.typing import NDArray

from pmuscope.durations import SECOND, format_duration
from pmuscope.gpu.intel.clock import WRAP, Clock
from pmuscope.gpu.intel.platforms import Gpu
from pmuscope.gpu.intel.reports import (
    BUFFER_LOST,
    HEADER_WORDS,
    REPORT_LOST,
    TIME,
    Batch,
    ReportFormat,
    Words,
    transposed,
)
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Flag, Ints, Slices

MOST_SPANS = MOST_CONTEXTS = 10_000
_FEWEST_PAIRS_SUMMED = 4
_IDLE = 0xFFFFFFFF
_FASTEST_GPU_HZ = 3_000_000_000
_LONGEST_PAIR_SECONDS = 24 * 3600  # a 64-bit timestamp that leaps further is damaged


class Slicer:
    def __init__(
        self, gpu: Gpu, report_format: ReportFormat, clock: Clock, layout: Layout, health: Health, set_id: int
    ) -> None:
        self.position = 0  # reports so far
        self.period_ticks = 0  # between timer reports; learnt from the first ones unless the caller sets it
        self.end_ns = 0
        self._gpu, self._format, self._clock = gpu, report_format, clock
        self._layout, self._health, self._set_id = layout, health, set_id
        self._time_alone = report_format.keeping(())
        self._previous: Words | None = None
        self._ticks = 0  # of the previous report
        self._losses: list[tuple[int, int]] = []  # (type, position of the next report)
        self._triggers = 0
        self._contexts: set[int] = set()
        # Past this, a 32-bit count of GPU cycles may have gone round unseen.
        self._safe_ticks = WRAP * clock.hz // (gpu.max_hz or _FASTEST_GPU_HZ)
        if all(counter.bits == 64 for counter in report_format.counters[1:]):
            self._safe_ticks = _LONGEST_PAIR_SECONDS * clock.hz

    def feed(self, batch: Batch, width_ns: int = 0) -> Slices | None:
        """The slices that end at these reports. The clock should already hold the correlation after them.

        With `width_ns`, neighbours are added up wherever buckets of that width could not tell them apart.
        """
        reports = batch.reports
        losses = [one for one in batch.records if one.type in (REPORT_LOST, BUFFER_LOST)]
        self._losses += [(one.type, self.position + one.position) for one in losses]
        self._health.records_lost += len(losses)
        self.position += len(reports)
        if self._previous is None and len(reports):
            self._previous, reports = reports[0].copy(), reports[1:]
            self._ticks = self._clock.first_ticks(
                int(self._previous[self._format.counters[TIME].offset // 4])
            )
            self.end_ns = int(self._clock.cpu_ns(np.array([self._ticks]))[0])
        if self._previous is None or not len(reports):
            return None
        previous, self._previous = self._previous, reports[-1].copy()
        headers = transposed(previous[:HEADER_WORDS], reports[:, :HEADER_WORDS])
        channels = self._channels(headers[:, :-1])
        ticks, flags, unseen = self._judge(self._time_alone.deltas(headers)[TIME])
        times = np.maximum(self._clock.cpu_ns(ticks), self.end_ns)
        times[0], self.end_ns = self.end_ns, int(times[-1])

        kept = np.arange(len(times))  # the reports at which slices begin and end
        if width_ns * self._clock.hz > _FEWEST_PAIRS_SUMMED * self.period_ticks * SECOND:
            buckets = (times - self._layout.start_ns) // width_ns
            kept = self._needed(reports, channels, (flags != 0) | (buckets[1:] != buckets[:-1]))
            reports = reports[kept[1:] - 1]
        values, pairs = self._format.deltas(transposed(previous, reports)), kept[:-1]
        if self._format.counters[TIME].bits == 64:
            unseen[pairs] |= values.min(axis=0) < 0  # a 64-bit counter falls only when it is reset
        flags[unseen] = Flag.LOST
        self._account(np.diff(ticks), flags, unseen)
        values[:, np.flatnonzero(unseen[pairs])] = 0
        start, end = times[pairs], times[kept[1:]]
        running = np.where(unseen[pairs], 0, end - start)
        return Slices.build(
            self._set_id, channels[pairs], start, end, values, running_ns=running, flags=flags[pairs]
        )

    def _needed(self, reports: Words, channels: Ints, alone: NDArray[np.bool_]) -> Ints:
        """The reports that cannot be skipped, counting the one before `reports` as 0.

        While no counter wraps, adjacent differences add up to the difference between the two ends.
        """
        alone[0] = True
        alone[1 + self._format.wrapping_pairs(reports)] = True
        is_needed = alone[:-1] | alone[1:] | (channels[:-1] != channels[1:])
        return np.flatnonzero(np.r_[True, is_needed, True])

    def _judge(self, steps: Ints) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """The ticks of each report, and each pair's flags and whether its differences mean nothing."""
        count = len(steps)
        first_end = self.position - count  # the position of the report that ends the first pair
        unseen = steps.view(np.uint64) > _LONGEST_PAIR_SECONDS * self._clock.hz
        steps[unseen] = 0
        self.period_ticks = self.period_ticks or int(np.sort(steps)[count // 2])
        ticks = np.cumsum(np.r_[self._ticks, steps])
        flags = np.where(steps > self._safe_ticks, Flag.SUSPECT.value, 0)
        for kind, position in self._losses:
            pair = position - first_end
            if 0 <= pair < count:
                # Counters run on while a report is dropped, but a lost buffer restarts the unit.
                unseen[pair] |= kind == BUFFER_LOST or steps[pair] > self._safe_ticks
                flags[pair] = Flag.LOST
                if skipped := self._clock.ticks_skipped(ticks[pair + 1 :], position, self.period_ticks):
                    ticks[pair + 1 :] += skipped
                    unseen[pair] = True
        self._losses = [loss for loss in self._losses if loss[1] == self.position]
        self._ticks = int(ticks[-1])
        flags[unseen] = Flag.LOST
        return ticks, flags, unseen

    def _account(self, steps: Ints, flags: Ints, unseen: NDArray[np.bool_]) -> None:
        lost = flags == Flag.LOST
        periods = np.rint(steps[lost] / max(self.period_ticks, 1)).clip(1)
        self._health.slices_due += int(periods.sum() + np.count_nonzero(~lost))
        self._health.slices_delivered += int(np.count_nonzero(~unseen))
        if unseen.any():
            self._health.note(
                "The GPU lost reports over spans that cannot be bridged. Those spans are estimated."
            )
        if (lost & ~unseen).any():
            self._health.note("The GPU dropped reports. Its counters ran on, so some slices are only longer.")
        if (flags == Flag.SUSPECT).any():
            self._health.note(
                f"Some OA reports are over {format_duration(self._safe_ticks * SECOND / self._clock.hz)} apart, "
                "so 32-bit counters may have wrapped unseen. Record with a shorter period."
            )

    def _channels(self, openers: Words) -> Ints:
        """Each pair belongs to the context of its first report, and to the span of the latest trigger."""
        platform, offset = self._gpu.platform, self._format.context_offset
        contexts = openers[offset // 4] if offset else np.zeros_like(openers[0])
        is_valid = openers[0] & platform.context_valid_mask == platform.context_valid_mask
        is_trigger = openers[0] & platform.trigger_mask != 0
        changes = is_trigger.copy()
        changes[0] = True
        changes[1:] |= (contexts[1:] != contexts[:-1]) | (is_valid[1:] != is_valid[:-1])
        starts = np.flatnonzero(changes)
        spans = self._triggers + np.cumsum(is_trigger[starts])
        self._triggers = int(spans[-1])
        keys = spans.clip(max=MOST_SPANS + 1) << 32 | np.where(is_valid[starts], contexts[starts], _IDLE)
        distinct, which = np.unique(keys, return_inverse=True)
        channels = np.array([self._channel(*divmod(key, 1 << 32)) for key in distinct.tolist()])
        return channels[which].repeat(np.diff(starts, append=len(contexts)))

    def _channel(self, span: int, context: int) -> int:
        if len(self._contexts) < MOST_CONTEXTS:
            self._contexts.add(context)
        label = "idle" if context == _IDLE else hex(context) if context in self._contexts else "others"
        return self._layout.channel(
            pmu="oa",
            device=self._gpu.name,
            context=None if self._format.context_offset is None else label,
            region="later triggers" if span > MOST_SPANS else f"trigger {span}" if span else None,
        )
