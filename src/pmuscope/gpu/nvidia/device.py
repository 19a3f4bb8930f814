"""What `cuda/…/` means to `list`, `plan`, `stat`, `record` and Counters."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pmuscope.errors import AccessError, EventError
from pmuscope.gpu.names import chooser, matching, names_by_pmu, names_gpu, row, split_name
from pmuscope.gpu.nvidia import abi, cupti
from pmuscope.gpu.nvidia.chip import Chip, Metric, availability_image, find_chip, supported_chips
from pmuscope.gpu.nvidia.ranges import RangeProfiler
from pmuscope.gpu.nvidia.sampling import SamplingEngine, SamplingPlan
from pmuscope.plan.planner import DEFAULT_SLICE_NS
from pmuscope.recording.layout import EventInfo, Health, Layout
lazy from pmuscope.capture.request import Request


@dataclass
class CudaPlan:
    gpus: list[SamplingPlan]
    slice_ns: int
    revisit_ns: int

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "pmu": gpu.pmu,
                "cpus": [],
                "engine": "cupti",
                "why": f"{gpu.chip.name} samples these itself, in {_passes(len(gpu.sets))}"
                + f", without {len(gpu.left_out)} that each need several" * bool(gpu.left_out),
                "passes": len(gpu.sets),
                "events": [{"name": metric.label, "metric": metric.name} for metric in members],
            }
            for gpu in self.gpus
            for members in gpu.sets
        ]

    def open(self, layout: Layout, health: Health) -> SamplingEngine:
        for gpu in self.gpus:
            _present(gpu.chip.name, gpu.index)
        return SamplingEngine(self.gpus, layout, health)


@dataclass
class CudaRegionPlan:
    """Metrics are resolved on opening, since the ones a GPU has for regions depend on its CUDA context."""

    gpus: list[_Asked]

    def open_regions(self, layout: Layout, health: Health) -> list[RangeProfiler]:
        with contextlib.ExitStack() as undo:
            profilers = [
                undo.enter_context(RangeProfiler(pmu, chip, _present(chip, index), names, layout, health))
                for pmu, chip, index, names in self.gpus
            ]
            undo.pop_all()
        return profilers


class _Asked(NamedTuple):
    pmu: str
    chip: str
    device: int | None
    names: list[str]


def _present(chip: str, index: int | None) -> int:
    if index is None:
        raise AccessError(f"This machine has no {chip} GPU. Write cuda/…/ for the one it has.")
    return index


def _find_gpus(texts: list[str]) -> list[_Asked]:
    asked = [_Asked(pmu, *find_chip(pmu), names) for pmu, names in names_by_pmu(texts).items()]
    for one, other in itertools.combinations(asked, 2):
        if (one.chip, one.device) == (other.chip, other.device):
            raise EventError(f"{one.pmu} and {other.pmu} are the same GPU. Use one name for it.")
    return asked


def plan_regions(events: list[str], metrics: list[str], request: Request) -> CudaRegionPlan:
    return CudaRegionPlan(_find_gpus(events + metrics))


def plan_device(events: list[str], metrics: list[str], request: Request) -> CudaPlan:
    slice_ns = request.wishes.slice_ns or DEFAULT_SLICE_NS
    gpus: list[SamplingPlan] = []
    for pmu, name, index, names in _find_gpus(events + metrics):
        image = (
            None
            if index is None
            else availability_image("PmSamplingGetCounterAvailability", deviceIndex=index)
        )
        chip = Chip(name, abi.PROFILER_TYPE_PM_SAMPLING, image)
        sampled, left_out = _sort_out(chip, pmu, names)
        gpus.append(SamplingPlan(pmu, chip, index, chip.single_pass_sets(sampled), slice_ns, left_out))
    return CudaPlan(gpus, slice_ns, max(gpu.revisit_ns for gpu in gpus))


def _sort_out(chip: Chip, pmu: str, names: list[str]) -> tuple[list[Metric], list[EventInfo]]:
    """The metrics that can be sampled, and the rest. One that was asked for by name, not by a glob, is refused."""
    sampled, left_out = [], []
    for metric in chip.resolve(pmu, names):
        if not (why := chip.why_not_sampled(metric)):
            sampled.append(metric)
        elif split_name(metric.label)[1] in names:
            raise EventError(f"Cannot sample {metric.label}: {why}.")
        else:
            left_out.append(replace(metric.event_info(), why_missing=why))
    if not sampled:
        raise EventError(f"Cannot sample {left_out[0].name}: {left_out[0].why_missing}.")
    return sampled, left_out


def list_device(pattern: str) -> list[dict[str, Any]]:
    """`cuda` lists this machine's GPU, or else the chips; `cuda_CHIP/TEXT` the matching metrics of a chip."""
    pmu, text = split_name(pattern)
    if not names_gpu("cuda", pmu):
        return []
    if chooser("cuda", pmu) is None and not text and not cupti.device_count():
        names = [f"cuda_{chip.lower()}" for chip in supported_chips()]
        return [row(name, "chip", "cuda", "", f"`pmuscope list {name}` shows its metrics") for name in names]
    name = find_chip(pmu)[0]
    rows: dict[str, dict[str, Any]] = {}
    for key, kind in (
        ("passes", abi.PROFILER_TYPE_PM_SAMPLING),
        ("region_passes", abi.PROFILER_TYPE_RANGE_PROFILER),
    ):
        chip = Chip(name, kind)
        for full_name in _matching_metrics(chip, text):
            metric = chip.metric(full_name, f"{pmu}/{full_name}/")
            with contextlib.suppress(EventError):  # CUPTI lists some that it cannot schedule
                passes = chip.passes([metric])
                entry = row(metric.label, "metric", pmu, metric.unit, metric.description)
                rows.setdefault(full_name, entry | {"passes": None, "region_passes": None})[key] = passes
    for one in rows.values():
        uses = (("sampling", one["passes"]), ("regions", one["region_passes"]))
        needs = ", ".join(f"{use} {_passes(count)}" for use, count in uses if count is not None)
        one["description"] = f"[{needs}] {one['description']}"
    return [rows[name] for name in sorted(rows, key=str.lower)]


def _matching_metrics(chip: Chip, text: str) -> list[str]:
    """Each metric once, with its usual suffix, unless `text` goes on past the metric's name into suffixes."""
    if bases := matching(chip.base_names, text):
        return [chip.usual_name(base) for base in bases]
    stems = [base for base in chip.base_names if text.lower().startswith(f"{base.lower()}.")]
    return matching((name for base in stems for name in chip.spellings(base)), text)


def _passes(count: int) -> str:
    return f"{count} pass" if count == 1 else f"{count} passes"
