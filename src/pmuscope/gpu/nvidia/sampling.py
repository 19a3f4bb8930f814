"""PM sampling: the GPU reads one set of its counters at a fixed period, and sets take turns."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic_ns

import numpy as np

from pmuscope.capture.engine import NEVER
from pmuscope.durations import MS
from pmuscope.gpu.nvidia import abi, cupti
from pmuscope.gpu.nvidia.chip import Chip, Config, Metric
from pmuscope.gpu.nvidia.cupti import CuptiError, call
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Flag, Floats, Ints, Slices

_SHORTEST_TURN_NS = 100 * MS  # changing sets means a whole new session with the driver
_FEWEST_SAMPLES_PER_TURN = 10
_HARDWARE_BUFFER_BYTES = 256 << 20
_SAMPLES_PER_IMAGE = 256
_CLOCK_TOLERANCE_NS = 50 * MS
_WITHOUT_TIMER = ("GV", "TU", "GA100")  # these chips can only sample every so many cycles
_USUAL_CYCLES_PER_NS = 1.4


@dataclass
class SamplingPlan:
    """What one GPU samples."""

    pmu: str
    chip: Chip
    index: int | None  # None if this machine has no such GPU
    sets: list[list[Metric]]
    slice_ns: int
    left_out: list[EventInfo]  # what a glob matched that does not fit one pass

    @property
    def turn_ns(self) -> int:
        """How often samples are collected, and sets change if there are several."""
        return max(_SHORTEST_TURN_NS, _FEWEST_SAMPLES_PER_TURN * self.slice_ns * (len(self.sets) > 1))

    @property
    def revisit_ns(self) -> int:
        return self.slice_ns if len(self.sets) == 1 else len(self.sets) * self.turn_ns


class Sampler(contextlib.ExitStack):
    """One GPU's sampling. Every set's slices cover the whole run, unobserved where it was not that set's turn."""

    def __init__(self, plan: SamplingPlan, layout: Layout, health: Health) -> None:
        super().__init__()
        self._plan, self._health = plan, health
        self._channel = layout.channel(pmu="cuda", device=f"cuda{plan.index}")
        self._set_ids = [
            layout.add_set(layout.add_event(one.event_info()) for one in members) for members in plan.sets
        ]
        layout.events += plan.left_out
        self._current = 0
        self._handle: int | None = None
        self._is_running = False
        self.blocks: list[Slices] = []
        self.samples = self.sampled_ns = self.overflows = 0
        try:
            self._configs = [
                self.enter_context(contextlib.closing(Config(plan.chip, one))) for one in plan.sets
            ]
            self.callback(self._release)
            self._configure()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        self._covered_ns = [monotonic_ns()] * len(self._configs)  # for each set, the end of its slices so far
        self._flag = 0  # for the next unobserved span
        self._resume()

    def turn(self) -> None:
        """Collect the samples so far, and give the next set its turn."""
        rotates = len(self._configs) > 1
        if rotates:
            self._pause()
        if self._collect() or rotates:  # after an overflow, only a new session samples again
            self._release()
            self._current = (self._current + 1) % len(self._configs)
            self._configure()
            self._resume()

    def stop(self) -> None:
        self._pause()
        self._collect()
        now_ns = monotonic_ns()
        for index, config in enumerate(self._configs):
            self._add(index, np.array([now_ns]), np.array([now_ns]), np.full((len(config.names), 1), np.nan))

    def _configure(self) -> None:
        """A session keeps counting the first set that it was given, so each set gets a new one."""
        config, plan = self._configs[self._current], self._plan
        self._handle = handle = call("PmSamplingEnable", deviceIndex=plan.index).pPmSamplingObject
        mode, interval = abi.PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL, plan.slice_ns
        if plan.chip.name.startswith(_WITHOUT_TIMER):
            mode, interval = (
                abi.PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL,
                int(interval * _USUAL_CYCLES_PER_NS),
            )
        call(
            "PmSamplingSetConfig",
            pPmSamplingObject=handle,
            configSize=len(config.image),
            pConfig=config.image,
            hardwareBufferSize=_HARDWARE_BUFFER_BYTES,
            samplingInterval=interval,
            triggerMode=mode,
        )
        names = {
            "pMetricNames": config.names,
            "numMetrics": len(config.names),
            "maxSamples": _SAMPLES_PER_IMAGE,
        }
        size = call("PmSamplingGetCounterDataSize", pPmSamplingObject=handle, **names).counterDataSize
        self._data = cupti.buffer(size)
        self._clear_image()

    def _clear_image(self) -> None:
        image = {"counterDataSize": len(self._data), "pCounterData": self._data}
        call("PmSamplingCounterDataImageInitialize", pPmSamplingObject=self._handle, **image)

    def _resume(self) -> None:
        self._turn_began_ns = monotonic_ns()
        call("PmSamplingStart", pPmSamplingObject=self._handle)
        self._is_running, self._due_from_ns = True, monotonic_ns()

    def _pause(self) -> None:
        if self._is_running:
            self._is_running = False
            self.sampled_ns += monotonic_ns() - self._due_from_ns
            call("PmSamplingStop", pPmSamplingObject=self._handle)

    def _release(self) -> None:
        if self._handle:
            with contextlib.suppress(CuptiError):  # a session that has overflowed may refuse to stop
                self._pause()
            handle, self._handle = self._handle, None
            call("PmSamplingDisable", pPmSamplingObject=handle)

    def _collect(self) -> bool:
        """Turn what the GPU has buffered into slices. Returns whether its buffer overflowed."""
        image = {"pCounterDataImage": self._data, "counterDataImageSize": len(self._data)}
        overflowed, more = False, True
        # Samples may come faster than they are worked out.
        deadline_ns = monotonic_ns() + 5 * self._plan.turn_ns
        while more and (not self._is_running or monotonic_ns() < deadline_ns):
            try:
                answer = call("PmSamplingDecodeData", pPmSamplingObject=self._handle, **image)
                overflowed |= bool(answer.overflow)
                more = answer.decodeStopReason == abi.PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL
            except CuptiError as error:
                if error.status != abi.ERROR_OUT_OF_MEMORY:
                    raise
                overflowed, more = True, False
            if count := call("PmSamplingGetCounterDataInfo", **image).numCompletedSamples:
                self._take_samples(image, count)
                self._clear_image()
        if overflowed:
            self.overflows, self._flag = self.overflows + 1, Flag.LOST.value
            self._health.note(
                "The GPU's sample buffer overflowed. That time is estimated; a longer --slice avoids it."
            )
        return overflowed

    def _take_samples(self, image: Mapping[str, object], count: int) -> None:
        infos = [
            call(
                "PmSamplingCounterDataGetSampleInfo",
                pPmSamplingObject=self._handle,
                sampleIndex=index,
                **image,
            )
            for index in range(count)
        ]
        stamps = np.array([(info.startTimestamp, info.endTimestamp) for info in infos], np.uint64).astype(
            np.int64
        )
        start, end = stamps.T + cupti.clock_offset_ns()
        # A session's first sample can reach back to long before the session.
        earliest_ns, latest_ns = (
            self._turn_began_ns - _CLOCK_TOLERANCE_NS,
            monotonic_ns() + _CLOCK_TOLERANCE_NS,
        )
        sound = (earliest_ns <= start) & (start < end) & (end <= latest_ns)
        if sound.any():
            self.samples += int(sound.sum())
            values = self._configs[self._current].evaluate(self._data, count)
            self._add(self._current, start[sound], end[sound], values[:, sound])
        elif count > 1:
            self._health.note("CUPTI gave samples whose times lie outside the run. They are left out.")

    def _add(self, index: int, start: Ints, end: Ints, values: Floats) -> None:
        """Add samples, each preceded by an unobserved slice if it does not follow on from the one before."""
        edges = np.maximum.accumulate(np.r_[self._covered_ns[index], np.c_[start, end].ravel()])
        self._covered_ns[index] = int(edges[-1])
        is_sample = np.arange(len(edges) - 1) % 2 == 1
        joined = ~is_sample & (np.diff(edges) < self._plan.slice_ns // 10) & (end > start).repeat(2)
        edges[1:][joined] = edges[:-1][joined]  # two clocks' jitter, not a gap
        spans = np.diff(edges)
        all_values = np.zeros((len(values), len(spans)))
        all_values[:, is_sample] = values
        flags = np.zeros(len(spans), np.int64)
        flags[0], self._flag = self._flag, 0
        block = Slices.build(
            self._set_ids[index],
            self._channel,
            edges[:-1],
            edges[1:],
            all_values,
            running_ns=spans * is_sample,
            flags=flags,
        )
        self.blocks.append(block.take(np.where(is_sample, (end > start).repeat(2), spans > 0)))


class SamplingEngine(contextlib.ExitStack):
    """CUPTI's calls take milliseconds, so they are made on a thread of their own and hold up no other engine."""

    def __init__(self, plans: Sequence[SamplingPlan], layout: Layout, health: Health) -> None:
        super().__init__()
        self.due_ns = NEVER
        self._health = health
        self._slice_ns, self._turn_ns = plans[0].slice_ns, max(plan.turn_ns for plan in plans)
        self._work: Future[None] | None = None
        try:
            self._samplers = [self.enter_context(Sampler(plan, layout, health)) for plan in plans]
        except BaseException:
            self.close()
            raise
        self._thread = self.enter_context(ThreadPoolExecutor(1, "pmuscope-cupti"))
        health.slice_ns = health.slice_ns or self._slice_ns
        health.revisit_ns = max(health.revisit_ns or 0, *(plan.revisit_ns for plan in plans))
        health.note("NVIDIA's counters cover the whole GPU. Ratios and rates are averaged over time.")

    def start(self) -> None:
        for sampler in self._samplers:
            sampler.start()
        self.due_ns = monotonic_ns() + self._turn_ns

    def step(self, now_ns: int) -> None:
        self.due_ns = now_ns + self._turn_ns
        if self._work is None or self._work.done():
            self._wait()
            self._work = self._thread.submit(self._turn)

    def _turn(self) -> None:
        for sampler in self._samplers:
            sampler.turn()

    def _wait(self) -> None:
        if self._work:
            self._work.result()

    def flush(self) -> list[Slices]:
        blocks = [sampler.blocks.pop(0) for sampler in self._samplers for _ in range(len(sampler.blocks))]
        return [block for block in blocks if block]

    def stop(self) -> None:
        self.due_ns = NEVER
        self._wait()
        for sampler in self._samplers:
            sampler.stop()
            self._health.slices_due += max(sampler.sampled_ns // self._slice_ns, sampler.samples)
            self._health.slices_delivered += sampler.samples
            self._health.records_lost += sampler.overflows
