"""Live periodic capture from an OA unit."""

import errno
import time
from collections.abc import Collection

import numpy as np

from pmuscope.capture.engine import NEVER
from pmuscope.durations import MS, SECOND, format_duration
from pmuscope.errors import EventError
from pmuscope.gpu.intel.clock import Clock
from pmuscope.gpu.intel.metric_sets import MetricSet, add_to_layout
from pmuscope.gpu.intel.platforms import Gpu, Platform, parse_topology, set_bits
from pmuscope.gpu.intel.reports import BUFFER_LOST, REPORT_LOST, Batch, Record, split_records
from pmuscope.gpu.intel.slicer import Slicer
from pmuscope.linux import drm, drm_xe
from pmuscope.linux.drm_i915 import I915
from pmuscope.linux.drm_xe import Xe
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

LONGEST_PERIOD_NS = 40 * MS  # counters that add up all EUs can wrap in little more


def period_exponent(slice_ns: int, hz: int) -> int:
    """Reports come every 2 ** (exponent + 1) ticks. This gives the longest such period within the slice."""
    return max((min(slice_ns, LONGEST_PERIOD_NS) * hz // SECOND).bit_length() - 2, 0)


def period_ns(slice_ns: int, hz: int) -> int:
    return (2 << period_exponent(slice_ns, hz)) * SECOND // hz


class OaEngine:
    def __init__(
        self,
        card: drm.Card,
        platform: Platform,
        metric_set: MetricSet,
        only: Collection[str],
        slice_ns: int,
        layout: Layout,
        health: Health,
    ) -> None:
        self.due_ns = self._stop_ns = NEVER
        self._batches: list[Batch] = []
        self._position = 0
        self._format = metric_set.report_format(platform)
        self._driver = (
            I915(card, metric_set.is_media) if card.driver == "i915" else Xe(card, metric_set.is_media)
        )
        try:
            with self._driver.explained("query the GPU"):
                rates = self._driver.rates()
                gpu = _describe(self._driver, platform, rates)
            self._format, set_id = add_to_layout(layout, gpu, self._format, metric_set, only)
            if absent := set(only) - {metric.name for metric in layout.metrics}:
                raise EventError(f"This GPU lacks the unit that {min(absent)} watches. Leave it out.")
            format_id = self._format.i915_id if card.driver == "i915" else self._format.xe_stream_id
            exponent = period_exponent(slice_ns, rates.report_hz)
            self._driver.open_stream(metric_set.uuid, metric_set.registers(gpu), format_id or 0, exponent)
        except BaseException:
            self.close()
            raise
        self.period_ns = period_ns(slice_ns, rates.report_hz)
        self._drain_ns = drm.BUFFER_BYTES // 4 // self._format.size * self.period_ns
        self._clock = Clock(rates.report_hz, round(rates.report_hz / rates.engine_hz))
        self._slicer = Slicer(gpu, self._format, self._clock, layout, health, set_id)
        self._slicer.period_ticks = 2 << exponent
        health.slice_ns = health.slice_ns or self.period_ns
        health.revisit_ns = health.revisit_ns or self.period_ns
        health.note(f"OA counters cover the whole GPU, and are read every {format_duration(self.period_ns)}.")

    def start(self) -> None:
        self._correlate()
        self._driver.enable()
        self.due_ns = time.monotonic_ns() + self._drain_ns

    def step(self, now_ns: int) -> None:
        self._drain()
        self.due_ns = now_ns + self._drain_ns

    def stop(self) -> None:
        self._stop_ns, self.due_ns = time.monotonic_ns(), NEVER

    def flush(self) -> list[Slices]:
        # No report can be asked for. The one that closes the run comes with the next period and the next poll.
        if self._stop_ns != NEVER:
            time.sleep(
                max(self._stop_ns + self.period_ns + 2 * drm.POLL_NS - time.monotonic_ns(), 0) / SECOND
            )
        self._drain()
        self._correlate()
        batches, self._batches = self._batches, []
        blocks = [block for batch in batches if (block := self._slicer.feed(batch))]
        if self._stop_ns != NEVER:
            blocks = [block.take(block.start_ns < self._stop_ns) for block in blocks]
        return [block for block in blocks if block]

    def close(self) -> None:
        self._driver.close()

    def _correlate(self) -> None:
        with self._driver.explained("read the GPU's clock"):
            _, cpu_ns, timestamp = min(self._driver.correlate() for _ in range(3))  # the least disturbed
        self._clock.correlate(cpu_ns, timestamp, self._position)

    def _drain(self) -> None:
        """Read until the stream is empty, or for twice its buffer if reports come as fast as they are read."""
        with self._driver.explained("read the OA stream"):
            for _ in range(2 * drm.BUFFER_BYTES // drm.READ_BYTES):
                if (batch := self._read()) is None:
                    break
                self._batches.append(batch)
                self._position += len(batch.reports)

    def _read(self) -> Batch | None:
        if isinstance(self._driver, I915):
            data = self._driver.read()
            return split_records(memoryview(data), self._format.size)[0] if data else None
        losses = []
        try:
            if not (data := self._driver.read()):
                return None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            data, status = b"", self._driver.status()
            if status & (drm_xe.OASTATUS_BUFFER_OVERFLOW | drm_xe.OASTATUS_REPORT_LOST):
                losses = [Record(BUFFER_LOST if status & drm_xe.OASTATUS_BUFFER_OVERFLOW else REPORT_LOST, 0)]
        return Batch(np.frombuffer(data, np.uint32).reshape(-1, self._format.size // 4), losses)


def _describe(driver: I915 | Xe, platform: Platform, rates: drm.Rates) -> Gpu:
    counts = {}
    if isinstance(driver, I915):
        eus = parse_topology(driver.topology())
    else:
        masks, classes = driver.topology_masks(), driver.engine_classes()
        cores = masks.get(drm_xe.TOPO_DSS_GEOMETRY, 0) | masks.get(drm_xe.TOPO_DSS_COMPUTE, 0)
        each = masks.get(drm_xe.TOPO_EU_PER_DSS, 0) | masks.get(drm_xe.TOPO_SIMD16_EU_PER_DSS, 0)
        eus = {(0, core): each.bit_count() for core in set_bits(cores)}
        counts = {
            "L3BankTotalCount": masks.get(drm_xe.TOPO_L3_BANK, 0).bit_count(),
            "ComputeEngineTotalCount": classes.count(drm_xe.ENGINE_CLASS_COMPUTE),
            "CopyEngineTotalCount": classes.count(drm_xe.ENGINE_CLASS_COPY),
        }
    min_hz, max_hz = (mhz and mhz * 1_000_000 for mhz in (rates.min_mhz, rates.max_mhz))
    revision = driver.card.number("revision", 16) or 0
    known = {name: count for name, count in counts.items() if count}
    return Gpu(driver.card.address, platform, rates.report_hz, eus, revision, min_hz, max_hz, known)
