"""What `oa/…/` means to `list`, `plan`, `stat` and `record`."""

import re
from dataclasses import dataclass
from typing import Any

from pmuscope.errors import AccessError, EventError, suggestion
from pmuscope.gpu.intel.metric_sets import HOW_TO_ADD, MetricSet, catalog_sets, chipsets, unit_of
from pmuscope.gpu.intel.platforms import PLATFORMS, Platform, platform_of
from pmuscope.gpu.intel.stream import OaEngine, period_ns
from pmuscope.gpu.names import chooser, matching, names_by_pmu, names_gpu, row, split_name
from pmuscope.linux.drm import Card, intel_cards
from pmuscope.linux.sysfs import Sysfs
from pmuscope.plan.planner import DEFAULT_SLICE_NS
from pmuscope.recording.layout import Health, Layout
lazy from pmuscope.capture.request import Request


@dataclass
class OaPlan:
    pmu: str
    card: Card | None
    platform: Platform
    metric_set: MetricSet
    only: list[str]  # of its metrics; empty for all
    wanted_ns: int
    slice_ns: int

    @property
    def revisit_ns(self) -> int:
        return self.slice_ns

    def describe(self) -> list[dict[str, Any]]:
        why = f"the GPU writes {self.metric_set.name} reports at a power of two of its timestamp"
        events = [{"name": name} for name in self.only or self.metric_set.counters]
        return [{"pmu": self.pmu, "cpus": [], "engine": "oa", "why": why, "passes": 1, "events": events}]

    def open(self, layout: Layout, health: Health) -> OaEngine:
        if self.card is None:
            raise AccessError(
                f"This machine has no {self.platform.chipset} GPU. Write oa/…/ for the one it has."
            )
        engine = OaEngine(
            self.card, self.platform, self.metric_set, self.only, self.wanted_ns, layout, health
        )
        self.slice_ns = engine.period_ns
        return engine


def plan_device(events: list[str], metrics: list[str], request: Request) -> OaPlan:
    (pmu, names), *others = names_by_pmu(events + metrics).items()
    if others:
        raise EventError(f"One run reads one Intel GPU, and this names {pmu} and {others[0][0]}. Keep one.")
    card, platform = _find_gpu(pmu, request.sysfs)
    metric_set, only = _choose_set(pmu, _sets_of(card, platform), names)
    wanted_ns = request.wishes.slice_ns or DEFAULT_SLICE_NS
    return OaPlan(pmu, card, platform, metric_set, only, wanted_ns, period_ns(wanted_ns, platform.usual_hz))


def list_device(pattern: str) -> list[dict[str, Any]]:
    """`oa` lists chips, and the sets of this machine's GPU; `oa_CHIP` that chip's; `…/TEXT` their metrics too."""
    pmu, text = split_name(pattern)
    if not names_gpu("oa", pmu):
        return []
    rows, sysfs = [], Sysfs()
    if chooser("oa", pmu) is None and not text:
        rows = [
            row(f"oa_{chip}", "chip", "oa", "", f"`pmuscope list oa_{chip}` shows its sets")
            for chip in chipsets()
        ]
        if rows and not intel_cards(sysfs):
            return rows
    for one in _sets_of(*_find_gpu(pmu, sysfs)).values():
        if matching([one.name], text):
            rows.append(row(f"{pmu}/{one.name}/", "metric set", pmu, "", one.element.get("name", "")))
        for name, counter in one.counters.items() if text else ():
            if matching([f"{one.name}.{name}"], text):
                about = counter.get("description", "")
                rows.append(row(f"{pmu}/{one.name}.{name}/", "metric", pmu, unit_of(counter), about))
    return rows


def _find_gpu(pmu: str, sysfs: Sysfs) -> tuple[Card | None, Platform]:
    cards = intel_cards(sysfs)
    platforms = [platform_of(card.number("device", 16) or 0) for card in cards]
    choice = chooser("oa", pmu) or 0
    if isinstance(choice, str):
        by_name = {one.chipset: one for one in PLATFORMS}
        if choice not in by_name:
            raise EventError(f"Unknown Intel GPU {choice!r}. The chips are {', '.join(by_name)}.")
        return cards[platforms.index(by_name[choice])] if by_name[choice] in platforms else None, by_name[
            choice
        ]
    if choice >= len(cards):
        raise AccessError(
            f"{pmu} needs an Intel GPU under the i915 or xe driver, and this machine has {len(cards) or 'none'}. "
            "To list or plan for another machine, name its chip, as in oa_tglgt2. Its sets come from the catalog."
        )
    if (platform := platforms[choice]) is None:
        raise EventError(
            f"pmuscope knows no metric sets for the GPU at {cards[choice].address}. "
            "Its driver's own events still work: see `pmuscope list i915` or `pmuscope list xe`."
        )
    return cards[choice], platform


def _sets_of(card: Card | None, platform: Platform) -> dict[str, MetricSet]:
    sets: dict[str, MetricSet] = {}
    for one in catalog_sets(platform.chipset, card.driver if card else "i915"):
        sets.setdefault(one.name.lower(), one)
    if not sets:
        raise EventError(f"The catalog has no metric sets for {platform.chipset}. {HOW_TO_ADD}")
    return sets


def _choose_set(pmu: str, sets: dict[str, MetricSet], names: list[str]) -> tuple[MetricSet, list[str]]:
    """The first set that serves every name, each of which is SET, SET.METRIC or METRIC."""
    offers = []
    for one in sets.values():
        offer = {f"{prefix}{name}".lower(): name for name in one.counters for prefix in ("", f"{one.name}.")}
        offers.append(offer | {one.name.lower(): ""})
        if all(name.lower() in offers[-1] for name in names):
            only = list(dict.fromkeys(offers[-1][name.lower()] for name in names))
            return one, only if all(only) else []
    for name in names:
        if not any(name.lower() in offer for offer in offers):
            hint = suggestion(
                re.sub(r".*\.", "", name), {n for one in sets.values() for n in (one.name, *one.counters)}
            )
            raise EventError(
                f"{pmu} has no metric or set {name!r}.{hint} `pmuscope list {pmu}` shows the sets."
            )
    raise EventError(
        f"No one metric set has all of {', '.join(names)}, and the OA unit is too slow to reprogram for sets "
        "to take turns. Count them in separate runs."
    )
