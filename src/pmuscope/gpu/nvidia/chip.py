"""A chip's metrics and the passes that they need. All of this works without a GPU."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmuscope.errors import AccessError, EventError, suggestion
from pmuscope.gpu.names import chooser, is_glob, matching
from pmuscope.gpu.nvidia import abi, cupti
from pmuscope.gpu.nvidia.cupti import Buffer, CuptiError, call
from pmuscope.recording.layout import EventInfo
from pmuscope.recording.slices import Floats

MOST_METRICS = 2000
_USUAL_SUFFIXES = {
    abi.METRIC_TYPE_COUNTER: ".sum",
    abi.METRIC_TYPE_RATIO: ".ratio",
    abi.METRIC_TYPE_THROUGHPUT: ".avg.pct_of_peak_sustained_elapsed",
}
_ROLLUPS = (".sum", ".avg", ".min", ".max")  # over a GPU's units; with nothing after them, counts that add up
_UNITS = {"percent": "%", "nanosecond": "ns", "byte": "bytes", "byte/second": "bytes/s"}


class Metric(NamedTuple):
    name: str  # CUPTI's, with its suffix
    label: str  # the name of its row in the results
    unit: str
    description: str

    def event_info(self) -> EventInfo:
        return EventInfo(self.label, self.unit, level=not self.name.endswith(_ROLLUPS))


def supported_chips() -> list[str]:
    answer = call("ProfilerHostGetSupportedChips")
    return cupti.strings_at(answer.ppChipNames, answer.numChips)


def find_chip(pmu: str) -> tuple[str, int | None]:
    """The chip that `cuda`, `cuda1` or `cuda_gh100` stands for, and its GPU's index if this machine has one."""
    choice, known = chooser("cuda", pmu) or 0, supported_chips()
    if count := cupti.device_count():
        call("ProfilerInitialize")
    present = [call("DeviceGetChipName", deviceIndex=index).pChipName.decode() for index in range(count)]
    if isinstance(choice, str):
        name = choice.upper()
        if name not in known + present:
            raise EventError(f"Unknown NVIDIA chip {choice!r}. The chips are {', '.join(known).lower()}.")
        return name, present.index(name) if name in present else None
    if choice >= count:
        raise AccessError(
            f"{pmu} needs an NVIDIA GPU and its driver, and this machine shows {count or 'none'}. "
            "To list or plan for another machine, name its chip, as in cuda_gh100."
        )
    return present[choice], choice


def availability_image(name: str, **device: object) -> Buffer:
    """Which counters one GPU really has."""
    size = call(name, **device).counterAvailabilityImageSize
    image = cupti.buffer(size)
    call(name, counterAvailabilityImageSize=size, pCounterAvailabilityImage=image, **device)
    return image


class Chip:
    """A chip as one of CUPTI's two profilers sees it. It lives as long as the process."""

    def __init__(self, name: str, profiler_type: int, availability: Buffer | None = None) -> None:
        self.name = name
        self._type, self._availability = profiler_type, availability
        self._host = self.new_host()

    def new_host(self) -> int:
        fields = {"pChipName": self.name.encode(), "pCounterAvailabilityImage": self._availability}
        return int(call("ProfilerHostInitialize", profilerType=self._type, **fields).pHostObject)

    @cached_property
    def base_names(self) -> dict[str, int]:
        """Every metric without its suffix, and its kind."""
        answers = (
            call("ProfilerHostGetBaseMetrics", pHostObject=self._host, metricType=kind)
            for kind in _USUAL_SUFFIXES
        )
        return {
            name: one.metricType
            for one in answers
            for name in cupti.strings_at(one.ppMetricNames, one.numMetrics)
        }

    def spellings(self, base: str) -> list[str]:
        fields = {"metricType": self.base_names[base], "pMetricName": base.encode()}
        answer = call("ProfilerHostGetSubMetrics", pHostObject=self._host, **fields)
        return [base + suffix for suffix in cupti.strings_at(answer.ppSubMetrics, answer.numOfSubmetrics)]

    def usual_name(self, base: str) -> str:
        kind = self.base_names[base]
        is_share = kind == abi.METRIC_TYPE_RATIO and base.endswith(("_rate", "_rate_realtime"))
        return base + (".pct" if is_share else _USUAL_SUFFIXES[kind])

    def metric(self, name: str, label: str) -> Metric:
        answer = call("ProfilerHostGetMetricProperties", pHostObject=self._host, pMetricName=name.encode())
        unit, description = ((text or b"").decode() for text in (answer.pDimUnit, answer.pDescription))
        return Metric(name, label, _UNITS.get(unit, unit), description)

    def resolve(self, pmu: str, names: Iterable[str]) -> list[Metric]:
        """The metrics that the user means. A name without a suffix gets the usual one; a glob matches such names."""
        bases = {name.lower(): name for name in self.base_names}
        found: dict[str, str] = {}
        for text in names:
            for name in matching(self.base_names, text) or [text] if is_glob(text) else [text]:
                found.setdefault(f"{pmu}/{name}/", self._full_name(pmu, name, bases))
        if len(found) > MOST_METRICS:
            raise EventError(
                f"That is {len(found):,} GPU metrics, and the limit is {MOST_METRICS:,}. Name fewer."
            )
        return [self.metric(name, label) for label, name in found.items()]

    def _full_name(self, pmu: str, name: str, bases: dict[str, str]) -> str:
        folded = stem = name.lower()[:500]
        while "." in stem and stem not in bases:
            stem = stem.rpartition(".")[0]
        if folded in bases:
            return self.usual_name(bases[folded])
        known = self.spellings(bases[stem]) if stem in bases else list(self.base_names)
        for spelling in known:
            if spelling.lower() == folded:
                return spelling
        where = " that can be sampled" if self._type == abi.PROFILER_TYPE_PM_SAMPLING else ""
        hint = suggestion(name if stem in bases else stem, known)
        raise EventError(
            f"{self.name} has no metric {name!r}{where}.{hint} `pmuscope list {pmu}` shows them."
        )

    def passes(self, metrics: Sequence[Metric]) -> int:
        with contextlib.closing(Config(self, metrics)) as config:
            return config.passes

    def why_not_sampled(self, metric: Metric) -> str:
        """Empty if it fits one pass. NVIDIA has one-pass variants of some that do not."""
        if (passes := self.passes([metric])) <= 1:
            return ""
        stem = next((part for part in metric.name.split(".") if "__" in part), metric.name)
        alike = (
            self.usual_name(base)
            for base in self.base_names
            if base.endswith((f".{stem}", f"{stem}_realtime"))
        )
        variant = next((name for name in alike if self.passes([self.metric(name, name)]) == 1), None)
        return (
            f"it needs {passes} passes on {self.name}, and a sample holds one. "
            f"{f'Sample {variant}, or count' if variant else 'Count'} it in a region of pmuscope.Counters"
        )

    def single_pass_sets(self, metrics: Sequence[Metric]) -> list[list[Metric]]:
        """Each metric goes into the first set that stays within one pass."""
        sets: list[list[Metric]] = []
        for metric in metrics:
            home = next((members for members in sets if self.passes([*members, metric]) <= 1), None)
            if home is None:
                sets.append(home := [])
            home.append(metric)
        return sets


class Config:
    """Metrics scheduled into passes, and the means to work out their values from collected data."""

    def __init__(self, chip: Chip, metrics: Sequence[Metric]) -> None:
        self.names = cupti.string_array([metric.name for metric in metrics])
        self._host = host = chip.new_host()
        try:
            call(
                "ProfilerHostConfigAddMetrics",
                pHostObject=host,
                ppMetricNames=self.names,
                numMetrics=len(metrics),
            )
            size = call("ProfilerHostGetConfigImageSize", pHostObject=host).configImageSize
            self.image = cupti.buffer(size)
            call(
                "ProfilerHostGetConfigImage", pHostObject=host, configImageSize=size, pConfigImage=self.image
            )
            answer = call("ProfilerHostGetNumOfPasses", configImageSize=size, pConfigImage=self.image)
        except CuptiError as error:
            self.close()
            raise EventError(
                f"CUPTI cannot schedule {metrics[-1].label} on {chip.name} (error {error.status}). Leave it out."
            ) from None
        self.passes: int = answer.numOfPasses

    def evaluate(self, data: Buffer, count: int) -> Floats:
        """[metric, sample or range] for the first `count` in `data`. What was not collected is NaN."""
        values = np.full((count, len(self.names)), np.nan)
        fields = {"pHostObject": self._host, "pCounterDataImage": data, "counterDataImageSize": len(data)}
        fields |= {"ppMetricNames": self.names, "numMetrics": len(self.names)}
        first, stride = values.ctypes.data, values.strides[0]
        for index in range(count):  # CUPTI has no call for several at once
            call(
                "ProfilerHostEvaluateToGpuValues",
                rangeIndex=index,
                pMetricValues=first + index * stride,
                **fields,
            )
        return values.T

    def close(self) -> None:
        call("ProfilerHostDeinitialize", pHostObject=self._host)
