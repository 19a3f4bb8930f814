"""CUPTI's range profiler for regions. Each execution of a region is one pass, so nothing is replayed."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pmuscope.gpu.nvidia import abi, cupti
from pmuscope.gpu.nvidia.chip import Chip, Config, availability_image
from pmuscope.gpu.nvidia.cupti import Buffer, call, cuda
from pmuscope.recording.layout import Health, Key, Layout


@dataclass
class _Round:
    """One region's way through the passes."""

    data: Buffer
    next_pass: int = 0


class RangeProfiler(contextlib.ExitStack):
    """One GPU, as a RegionDevice. It counts the work of one CUDA context."""

    def __init__(
        self, pmu: str, chip_name: str, index: int, names: Sequence[str], layout: Layout, health: Health
    ) -> None:
        super().__init__()
        self.keys: dict[str, Key] = {"pmu": "cuda", "device": f"cuda{index}"}
        self._health = health
        self._handle: int | None = None
        self._rounds: dict[str, _Round] = {}
        self._loaded: _Round | None = None  # the round that CUPTI's session writes into
        try:
            self._context = self._context_of(index)
            with self._current():
                available = availability_image("ProfilerGetCounterAvailability", ctx=self._context)
                chip = Chip(chip_name, abi.PROFILER_TYPE_RANGE_PROFILER, available)
                metrics = chip.resolve(pmu, names)
                self._config = self.enter_context(contextlib.closing(Config(chip, metrics)))
                self.callback(self._release)
                self._restart()  # so that a refusal comes now, not in the first region
        except BaseException:
            self.close()
            raise
        self.events = [layout.add_event(metric.event_info()) for metric in metrics]
        self.passes = max(self._config.passes, 1)
        if self.passes > 1:
            health.note(
                f"The metrics of {pmu} take {self.passes} passes, so each value needs {self.passes} executions of a "
                "region, which should do the same work."
            )

    def _context_of(self, index: int) -> int | None:
        """The thread's context if it is on this GPU; otherwise the primary one, which CUDA's runtime uses."""
        context, device, current = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int(-1)
        cuda("cuDeviceGet", ctypes.byref(device), index)
        cuda("cuCtxGetCurrent", ctypes.byref(context))
        if context.value:
            cuda("cuCtxGetDevice", ctypes.byref(current))
        if current.value != device.value:
            # It is never released: that could destroy it under a program that has begun to use it meanwhile.
            cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        return context.value

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        cuda("cuCtxPushCurrent_v2", ctypes.c_void_p(self._context))
        try:
            yield
        finally:
            cuda("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def enter(self, region: str) -> None:
        with self._current():
            cuda("cuCtxSynchronize")  # work that was queued earlier is not this region's
            if self.passes == 1 and self._loaded:
                self._rounds[region] = self._loaded
                self._clear(self._loaded.data)
            elif region not in self._rounds or self._rounds[region] is not self._loaded:
                self._load(region)
            call("RangeProfilerStart", pRangeProfilerObject=self._handle)
            call("RangeProfilerPushRange", pRangeProfilerObject=self._handle, pRangeName=b"region")

    def leave(self, region: str) -> dict[int, float]:
        under_way = self._rounds.pop(region)  # a round that fails is not resumed
        with self._current():
            cuda("cuCtxSynchronize")
            call("RangeProfilerPopRange", pRangeProfilerObject=self._handle)
            stopped = call("RangeProfilerStop", pRangeProfilerObject=self._handle)
            dropped = call("RangeProfilerDecodeData", pRangeProfilerObject=self._handle).numOfRangeDropped
        if dropped:
            self._health.records_lost += dropped
            self._health.note(
                "CUPTI dropped the data of some executions. They are estimated from the others."
            )
            return {}
        if not stopped.isAllPassSubmitted:
            under_way.next_pass = stopped.passIndex
            self._rounds[region] = under_way
            return {}
        image = {"pCounterDataImage": under_way.data, "counterDataImageSize": len(under_way.data)}
        if not call("RangeProfilerGetCounterDataInfo", **image).numTotalRanges:
            return {}
        return dict(zip(self.events, self._config.evaluate(under_way.data, 1)[:, 0].tolist(), strict=True))

    def _load(self, region: str) -> None:
        """Point CUPTI at this region's data and next pass. A session keeps its first settings, so it is renewed."""
        if self._loaded:
            self._restart()
        config = self._config
        if region not in self._rounds:
            names = {"pMetricNames": config.names, "numMetrics": len(config.names)}
            ranges = {"maxNumOfRanges": 1, "maxNumRangeTreeNodes": 1}
            answer = call(
                "RangeProfilerGetCounterDataSize", pRangeProfilerObject=self._handle, **names, **ranges
            )
            self._rounds[region] = _Round(cupti.buffer(answer.counterDataSize))
            self._clear(self._rounds[region].data)
        self._loaded = self._rounds[region]
        call(
            "RangeProfilerSetConfig",
            pRangeProfilerObject=self._handle,
            configSize=len(config.image),
            pConfig=config.image,
            counterDataImageSize=len(self._loaded.data),
            pCounterDataImage=self._loaded.data,
            range=abi.USER_RANGE,
            replayMode=abi.USER_REPLAY,
            maxRangesPerPass=1,
            numNestingLevels=1,
            minNestingLevel=1,
            passIndex=self._loaded.next_pass,
            targetNestingLevel=1,
        )

    def _clear(self, data: Buffer) -> None:
        image = {"counterDataSize": len(data), "pCounterData": data}
        call("RangeProfilerCounterDataImageInitialize", pRangeProfilerObject=self._handle, **image)

    def _restart(self) -> None:
        self._release()
        self._handle = call("RangeProfilerEnable", ctx=self._context).pRangeProfilerObject

    def _release(self) -> None:
        if self._handle:
            handle, self._handle = self._handle, None
            call("RangeProfilerDisable", pRangeProfilerObject=handle)
