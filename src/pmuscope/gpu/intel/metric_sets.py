"""Intel's metric-set XML: keeping it in the catalog, and making a set's events, metrics and registers."""

import glob
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from pmuscope.errors import EventError, FormatError
from pmuscope.events.formula import Formula
from pmuscope.files import cache_directory, read_text
from pmuscope.gpu.intel.equations import Equation, Translator
from pmuscope.gpu.intel.platforms import Gpu, Platform
from pmuscope.gpu.intel.reports import MPEC8, ReportFormat
from pmuscope.linux.drm import REGISTER_KINDS, Registers
from pmuscope.recording.layout import EventInfo, Layout, MetricInfo

HOW_TO_ADD = (
    "Run `pmuscope catalog add DIR` on an IGT or Mesa source tree, or a folder of their oa-*.xml files."
)
LARGEST_FILE_BYTES = 32 << 20  # Intel's largest has 7 MB
_FOLDERS = ("", "i915", "xe", "lib/i915/perf-configs", "lib/xe/oa-configs", "src/intel/perf")
_UNITS = {"percent": "%", "hz": "Hz", "gbps": "GB/s", "us": "µs", "number": "", "events": ""}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# What the header of a report gives whatever the set, under the names that every set uses.
_HEADER_METRICS = """<set>
<counter symbol_name="GpuTime" units="ns" equation="GPU_TIME 0 READ 1000000000 UMUL $GpuTimestampFrequency UDIV"/>
<counter symbol_name="GpuCoreClocks" units="cycles" equation="GPU_CLOCK 0 READ"/>
<counter symbol_name="AvgGpuCoreFrequency" units="hz" equation="$GpuCoreClocks 1000000000 UMUL $GpuTime UDIV"/>
</set>"""


@dataclass(frozen=True)
class MetricSet:
    """One configuration of the OA unit. It decides what the raw counters mean."""

    element: ElementTree.Element
    path: str = ""

    @property
    def name(self) -> str:
        return self.element.get("symbol_name", "")

    @property
    def uuid(self) -> str:
        return self.element.get("hw_config_guid", "")

    @property
    def chipset(self) -> str:
        return self.element.get("chipset", "").lower()

    @property
    def is_media(self) -> bool:
        return "MPEC" in self.element.get("oa_format", "")

    @property
    def counters(self) -> dict[str, ElementTree.Element]:
        return {counter.get("symbol_name", ""): counter for counter in self.element.iterfind("counter")}

    def report_format(self, platform: Platform) -> ReportFormat:
        return MPEC8 if self.is_media else platform.report_format

    def metrics(self, gpu: Gpu, report_format: ReportFormat) -> list[MetricInfo]:
        """Those that this GPU has the units for."""
        translator, metrics = self._translator(gpu, report_format), []
        for name, counter in self.counters.items():
            try:
                if translator.is_true(counter.get("availability")):
                    metrics.append(
                        MetricInfo(name, translator.metric(name).expression.text, unit_of(counter))
                    )
            except EventError as error:
                raise FormatError(
                    f"{self.path}: {self.name}'s {name} is faulty: {error}. {HOW_TO_ADD}"
                ) from None
        return metrics

    def registers(self, gpu: Gpu) -> Registers:
        """Of the blocks of one kind that suit this GPU, the last."""
        translator = self._translator(gpu, self.report_format(gpu.platform))
        chosen: dict[str, list[tuple[int, int]]] = {kind: [] for kind in REGISTER_KINDS}
        try:
            for block in self.element.iterfind("register_config"):
                if translator.is_true(block.get("availability")):
                    pairs = [(int(one.get("address", ""), 0), int(one.get("value", ""), 0)) for one in block]
                    chosen[block.get("type", "")] = pairs
        except (ValueError, EventError) as error:
            raise FormatError(
                f"{self.path}: {self.name}'s registers are faulty: {error}. {HOW_TO_ADD}"
            ) from None
        return chosen

    def _translator(self, gpu: Gpu, report_format: ReportFormat) -> Translator:
        equations = {
            name: Equation(counter.get("equation", ""), counter.get("data_type") not in ("float", "double"))
            for name, counter in self.counters.items()
        }
        return Translator(
            equations, gpu.variables(), {one.name: one.event_name for one in report_format.counters}
        )


def unit_of(counter: ElementTree.Element) -> str:
    return _UNITS.get(unit := counter.get("units", ""), unit)


def add_to_layout(
    layout: Layout,
    gpu: Gpu,
    report_format: ReportFormat,
    metric_set: MetricSet | None,
    only: Collection[str] = (),
) -> tuple[ReportFormat, int]:
    """Add a set's metrics and, hidden, the raw counters that they need; with no set, show every raw counter.

    Returns the format cut down to those counters, and the id of their set.
    """
    present = {counter.event_name for counter in report_format.counters}
    if metric_set:
        metrics = [one for one in metric_set.metrics(gpu, report_format) if one.name in only or not only]
        needed = {name for metric in metrics for name in Formula(metric.formula).names}
        report_format = report_format.keeping(needed)
        why = "neither the driver nor the reports give it"
        layout.events += [EventInfo(name, hidden=True, why_missing=why) for name in sorted(needed - present)]
    else:
        header = MetricSet(ElementTree.fromstring(_HEADER_METRICS)).metrics(gpu, report_format)
        metrics = [metric for metric in header if present.issuperset(Formula(metric.formula).names)]
    layout.metrics += metrics
    infos = (EventInfo(counter.event_name, hidden=bool(metric_set)) for counter in report_format.counters)
    return report_format, layout.add_set(map(layout.add_event, infos))


def parse_sets(text: str, path: str) -> list[MetricSet]:
    if "<!ENTITY" in text:
        raise FormatError(f"{path} declares XML entities, which Intel's metric sets never do. {HOW_TO_ADD}")
    try:
        sets = [MetricSet(element, path) for element in ElementTree.fromstring(text.strip()).iterfind("set")]
    except ElementTree.ParseError as error:
        raise FormatError(f"{path} is not well-formed XML: {error}. {HOW_TO_ADD}") from None
    if not sets or not all(
        one.name and _UUID.fullmatch(one.uuid) and re.fullmatch(r"[a-z0-9]{1,20}", one.chipset)
        for one in sets
    ):
        raise FormatError(
            f"{path} needs <set>s, each with a symbol_name, chipset and hw_config_guid. {HOW_TO_ADD}"
        )
    return sets


def _directory() -> str:
    return os.path.join(cache_directory(), "oa")


def find_files(source: str) -> list[str]:
    """The metric-set files that `source` is or holds."""
    if os.path.isfile(source):
        return [source] if source.lower().endswith(".xml") else []
    patterns = (os.path.join(glob.escape(source), folder, "oa-*.xml") for folder in _FOLDERS)
    return [path for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.isfile(path)]


def add_files(paths: list[str]) -> dict[str, int]:
    """Keep a copy of each in the catalog, unless one is faulty. Returns the number of sets for each chip."""
    os.makedirs(_directory(), exist_ok=True)
    names: dict[str, set[str]] = {}
    with tempfile.TemporaryDirectory(dir=os.path.dirname(_directory())) as scratch:
        for path in paths:
            text = read_text(path, LARGEST_FILE_BYTES)
            sets = parse_sets(text, path)
            folder = os.path.basename(os.path.dirname(os.path.abspath(path)))
            driver = "xe" if folder in ("xe", "oa-configs") else "i915"
            with open(
                os.path.join(scratch, f"{sets[0].chipset}-{driver}.xml"), "w", encoding="utf-8"
            ) as copy:
                copy.write(text)
            names.setdefault(sets[0].chipset, set()).update(one.name for one in sets)
        for name in os.listdir(scratch):
            os.replace(os.path.join(scratch, name), os.path.join(_directory(), name))
    return {chipset: len(names[chipset]) for chipset in sorted(names)}


def chipsets() -> list[str]:
    """The chips that the catalog has sets for."""
    return sorted({name.partition("-")[0] for name in glob.glob("*-*.xml", root_dir=_directory())})


def catalog_sets(chipset: str, driver: str, holding: str = "") -> Iterator[MetricSet]:
    """A chip's sets, those written for `driver` first. Files without the text `holding` are passed over."""
    for variant in sorted(("i915", "xe"), key=lambda name: name != driver):
        path = os.path.join(_directory(), f"{chipset}-{variant}.xml")
        if os.path.exists(path) and holding in (text := read_text(path, LARGEST_FILE_BYTES)):
            yield from parse_sets(text, path)
