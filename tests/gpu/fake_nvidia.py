"""A GH100 behind CUPTI and the CUDA driver. Metrics and passes come from the real library; only the GPU is faked."""

import ctypes
import math
import time

from pmuscope.gpu.nvidia import abi, cupti

BYTES_PER_NS = 3


def names_at(address, count):
    return tuple(cupti.strings_at(address, count))


class FakeCupti:
    """Counters gain BYTES_PER_NS while sampled, or `work` in a range. Percentages are 40, or NaN if in `nan`."""

    def __init__(self, monkeypatch, chip=b"GH100"):
        self._real, self._chip = cupti.library(), chip
        self.calls, self.refusals, self.nan = [], {}, set()
        self.overflow_next = self.drop_next = False
        self.work, self.passes_run, self.contexts = 0, [], []
        self.session = None
        self._metrics_of_host, self._configs, self._images = {}, {}, {}
        monkeypatch.setattr(cupti, "library", lambda: self)
        monkeypatch.setattr(cupti, "driver", lambda: self)

    def __getattr__(self, name):
        if not name.startswith("cupti"):
            return lambda *arguments: self._driver(name, *arguments)
        short = name.removeprefix("cupti")
        if short not in abi.CALLS:
            return getattr(self._real, name)

        def call(reference):
            self.calls.append(short)
            if status := self.refusals.get(short):
                return status
            if short.startswith("ProfilerHost") and "Evaluate" not in short:
                return self._host(short, reference)
            handler = "_" + short.removeprefix("PmSampling").removeprefix("RangeProfiler")
            return vars(FakeCupti)[handler](self, reference._obj) or 0

        return call

    def _driver(self, name, *arguments):
        if name == "cuCtxPushCurrent_v2":
            self.contexts.append(arguments[0].value)
        elif name == "cuCtxPopCurrent_v2":
            self.contexts.pop()
        elif name != "cuCtxSynchronize":
            answers = {
                "cuDeviceGetCount": 1,
                "cuDeviceGet": 0,
                "cuCtxGetCurrent": None,
                "cuDevicePrimaryCtxRetain": 77,
            }
            arguments[0]._obj.value = answers[name]
        return 0

    def _host(self, name, reference):
        p = reference._obj
        if name == "ProfilerHostInitialize":
            p.pCounterAvailabilityImage = None
        status = getattr(self._real, f"cupti{name}")(reference)
        if name == "ProfilerHostConfigAddMetrics":
            self._added = self._metrics_of_host[p.pHostObject] = names_at(p.ppMetricNames, p.numMetrics)
        elif name == "ProfilerHostGetNumOfPasses":
            self._configs[p.pConfigImage] = self._added, p.numOfPasses
        return status

    def _ProfilerInitialize(self, p):
        pass

    def _DeviceGetChipName(self, p):
        p.pChipName = self._chip

    def _GetCounterAvailability(self, p):
        p.counterAvailabilityImageSize = 64

    _ProfilerGetCounterAvailability = _GetCounterAvailability

    def _Enable(self, p):
        if self.session is not None:
            return abi.ERROR_INVALID_OPERATION
        self.session = {"running": False, "is_sampler": hasattr(p, "deviceIndex")}
        setattr(p, p._fields_[-1][0], 1234)
        return 0

    def _Disable(self, p):
        assert not self.session["running"]
        self.session = None

    def _SetConfig(self, p):
        assert "metrics" not in self.session, "a session keeps its first settings"
        self.session["metrics"], self.session["passes"] = self._configs[p.pConfig]
        if self.session["is_sampler"]:
            self.trigger = p.triggerMode, p.samplingInterval
            return abi.ERROR_NOT_SUPPORTED if self.session["passes"] > 1 else 0
        self.session |= {"image": p.pCounterDataImage, "pass": p.passIndex}
        return 0

    def _GetCounterDataSize(self, p):
        self._room = getattr(p, "maxSamples", 1)
        p.counterDataSize = 1000

    def _CounterDataImageInitialize(self, p):
        assert p.pCounterData % 8 == 0
        self._images[p.pCounterData] = []

    def _Start(self, p):
        assert not self.session["running"]
        self.session |= {"running": True, "from": time.time_ns(), "first": True}

    def _Stop(self, p):
        session = self.session
        assert session["running"]
        session |= {"running": False, "until": time.time_ns()}
        if not session["is_sampler"]:
            session["pass"] = p.passIndex = (session["pass"] + 1) % session["passes"]
            p.isAllPassSubmitted = p.passIndex == 0

    def _PushRange(self, p):
        assert self.contexts == [77]
        self.work = 0

    def _PopRange(self, p):
        self.passes_run.append((self.session["pass"], self.work))

    def _DecodeData(self, p):
        session = self.session
        if not session["is_sampler"]:
            p.numOfRangeDropped, self.drop_next = int(self.drop_next), False
            self._images[session["image"]].append(self.passes_run[-1])
            return 0
        if self.overflow_next and not session["first"]:
            session["overflowed"], self.overflow_next = True, False
        if "overflowed" in session:
            return abi.ERROR_OUT_OF_MEMORY
        samples, period = self._images[p.pCounterDataImage], self.trigger[1]
        while session["from"] + period <= (time.time_ns() if session["running"] else session["until"]):
            if len(samples) == self._room:
                p.decodeStopReason = 1
                return 0
            start = 0 if session["first"] else session["from"]  # the first sample reaches far back
            session |= {"from": session["from"] + period, "first": False}
            samples.append((start, session["from"]))
        p.decodeStopReason = 2
        return 0

    def _GetCounterDataInfo(self, p):
        count = len(self._images[p.pCounterDataImage])
        setattr(p, p._fields_[-1][0], count if self.session["is_sampler"] else min(count, 1))

    def _CounterDataGetSampleInfo(self, p):
        p.startTimestamp, p.endTimestamp = self._images[p.pCounterDataImage][p.sampleIndex]

    def _ProfilerHostEvaluateToGpuValues(self, p):
        entries, names = self._images[p.pCounterDataImage], names_at(p.ppMetricNames, p.numMetrics)
        assert names == self._metrics_of_host[p.pHostObject] == self.session["metrics"]
        if self.session["is_sampler"]:
            amount = (entries[p.rangeIndex][1] - entries[p.rangeIndex][0]) * BYTES_PER_NS
        else:
            assert [number for number, _ in entries] == list(range(self.session["passes"]))
            (amount,) = {work for _, work in entries}  # or passes of different regions were mixed
        values = [math.nan if name in self.nan else 40 if "pct" in name else amount for name in names]
        (ctypes.c_double * len(names)).from_address(p.pMetricValues)[:] = values
