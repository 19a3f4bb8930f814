"""Windows, the exporter and top's keys, on slices whose truth is known."""

import gc
import tracemalloc

import numpy as np
import pytest

from pmuscope.analysis.recent import Feed
from pmuscope.analysis.recent_board import Board
from pmuscope.analysis.summary import Summary
from pmuscope.durations import MS, SECOND
from pmuscope.errors import PmuscopeError
from pmuscope.recording.layout import EventInfo, Health, Layout, MetricInfo
from pmuscope.recording.slices import Slices
from pmuscope.views.prometheus import MOST_SCRAPERS, Exporter
from pmuscope.views.top import Frame, View


class Machine:
    def __init__(self, events=("hits",), metrics=(), cpus=1):
        infos = [one if isinstance(one, EventInfo) else EventInfo(one) for one in events]
        self.layout, self.health = Layout(events=infos, metrics=list(metrics)), Health()
        self.layout.add_set(range(len(events)))
        for cpu in range(cpus):
            self.layout.channel(cpu=cpu)

    def slices(self, values, start_ms, cpu=0, width_ms=1):
        values = np.atleast_2d(values)
        edges = (start_ms + width_ms * np.arange(values.shape[1] + 1)) * MS
        self.health.duration_ns = max(self.health.duration_ns, int(edges[-1]))
        return Slices.build(0, cpu, edges[:-1], edges[1:], values)

    def exporter(self, by=()):
        return Exporter(self.layout, self.health, MS, by)


def scrape(exporter, scraper="one"):
    samples = (sample for family in exporter.scrape(scraper) for sample in family.samples)
    return {
        " ".join([one.name.removeprefix("pmuscope_"), *filter(None, one.labels.values())]): one.value
        for one in samples
    }


@pytest.mark.parametrize(
    ("width_ns", "by", "kind"), [(MS, None, int), (MS, "cpu", float), (37 * MS, "cpu", int)]
)
def test_live_buckets_equal_a_recordings(width_ns, by, kind):
    machine, random = Machine([f"e{number}" for number in range(20)], cpus=3), np.random.default_rng(4)
    edges = random.choice([0, 1, MS, MS + 7, MS // 3, 9 * MS], (3, 1201)).cumsum(axis=1)
    values = (random.integers(0, 1000, (3, 20, 1200)) * random.integers(0, 2, (3, 20, 1))).astype(kind)
    values[:, :, np.flatnonzero((np.diff(edges) == 0).any(axis=0))] = 0
    feed, summary = Feed(machine.layout, [(width_ns, by)]), Summary(machine.layout)
    timeline, stretches = summary.add_timeline(width_ns, by), []
    for at in range(0, 1200, 400):
        times = edges[:, at : at + 401]
        block = Slices.join(
            [
                Slices.build(0, cpu, times[cpu, :-1], times[cpu, 1:], values[cpu, :, at : at + 400])
                for cpu in range(3)
            ]
        )
        summary.add([block])
        stretches += feed.add([block], int(times.max()), is_last=at == 800)[0]
    live = np.concatenate([stretch.buckets.values.value for stretch in stretches], axis=2)
    np.testing.assert_allclose(live, timeline.take(timeline.pending()).values.value, atol=1e-6)


def test_peak_and_p99_match_numpy():
    machine, values = Machine(), np.random.default_rng(1).lognormal(6, 2, 3000).astype(np.int64)
    exporter = machine.exporter()
    for start in range(0, 3000, 500):
        exporter.add([machine.slices(values[start : start + 500], start)])
    seen = scrape(exporter)
    assert seen["events_total hits"] == values.sum()
    assert seen["event_rate_peak hits"] == values.max() * 1000
    assert seen["event_rate_p99 hits"] == pytest.approx(
        np.quantile(values, 0.99, method="inverted_cdf") * 1e3, rel=0.02
    )


def test_each_scraper_sees_a_spike_once():
    machine = Machine()
    exporter = machine.exporter()
    peaks = []
    for step, (scrapers, spike) in enumerate([("ab", 1), ("a", 90), ("ab", 1), ("ab", 1)]):
        exporter.add([machine.slices([1] * 99 + [spike], 100 * step)])
        peaks += [scrape(exporter, name)["event_rate_peak hits"] / 1000 for name in scrapers]
    assert peaks == [1, 1, 90, 1, 90, 1, 1]


def test_a_late_cpu_makes_no_false_peak():
    machine = Machine(cpus=2)
    exporter = machine.exporter()
    exporter.add([machine.slices([5] * 100, 0, cpu) for cpu in (0, 1)])
    for start in range(100, 4100, 500):
        exporter.add([machine.slices([5] * 500, start)])
    exporter.add([machine.slices([5] * 4000, 100, cpu=1), machine.slices([5] * 100, 4100)])
    exporter.add([machine.slices([5] * 100, 4100, cpu=1)])
    seen = scrape(exporter)
    assert (seen["event_rate_peak hits"], seen["events_total hits"]) == (10_000, 42_000)


def test_a_day_asleep_costs_no_memory_and_loses_no_count():
    machine, day_ms = Machine(), 86_400_000
    exporter = machine.exporter()
    exporter.add([machine.slices([2] * 100, 0)])
    tracemalloc.start()
    exporter.add([machine.slices([2 * day_ms], 100, width_ms=day_ms)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seen = scrape(exporter)
    assert peak_bytes < 5e6
    assert (seen["events_total hits"], seen["event_rate_peak hits"]) == (2 * day_ms + 200, 2000)
    assert seen["window_seconds"] == pytest.approx(86_400.1)


def test_metrics_are_ratios_of_sums_and_levels_are_means():
    machine = Machine(["a", "b", EventInfo("heat", "C", level=True)], [MetricInfo("ratio", "a / b")])
    exporter = machine.exporter()
    exporter.add([machine.slices([[9, 1], [1, 9], [40, 60]], 0)])
    seen = scrape(exporter)
    assert (seen["value ratio"], seen["value_peak ratio"]) == (1, 9)
    assert (seen["value heat C"], seen["value_peak heat C"]) == (50, 60)
    assert "events_total heat C" not in seen


def test_a_cpu_may_come_online():
    machine = Machine()
    exporter = machine.exporter(["cpu"])
    exporter.add([machine.slices([1] * 10, 0)])
    exporter.add([machine.slices([1] * 10, 10), machine.slices([3] * 10, 10, machine.layout.channel(cpu=7))])
    seen = scrape(exporter)
    assert (seen["events_total hits 0"], seen["events_total hits 7"]) == (20, 30)
    assert seen["event_rate_p99 hits 7"] == pytest.approx(3000, rel=0.02)


def test_labels_are_bounded():
    with pytest.raises(PmuscopeError, match="the limit is 2,000"):
        Machine([f"e{number}" for number in range(100)], cpus=21).exporter(["cpu"])


def test_memory_is_flat_whoever_scrapes():
    machine, sizes = Machine(["a", "b"]), []
    exporter, board = machine.exporter(), Board(machine.layout, MS, 100 * MS, ["cpu"])
    tracemalloc.start()
    for step in range(400):
        blocks = [machine.slices(np.ones((2, 100), np.int64), step * 100)]
        exporter.add(blocks)
        board.add(blocks, machine.health.duration_ns, is_last=False)
        exporter.scrape(step % (3 * MOST_SCRAPERS))
        if step in (200, 392):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] * 1.1


@pytest.fixture
def view():
    machine = Machine(["quiet", "busy", "[red]\x1b[2J"], cpus=2)
    blocks = [machine.slices(np.outer([1, 100 * (cpu + 1), 10], [1] * 1000), 0, cpu) for cpu in (0, 1)]
    view = View(machine.layout, ("cpu",))
    view.show(
        Frame(*Board(machine.layout, MS, SECOND, ["cpu"]).add(blocks, SECOND, is_last=False), machine.health)
    )
    view.lines(100, 10)
    return view


def rows(view, *keys):
    for key in keys:
        view.press(key)
    return [text.split()[:2] for text, _ in view.lines(100, 10)[3:-1] if text]


def test_keys_sort_filter_and_drill_down(view):
    assert rows(view) == [["busy", "300,000"], [r"[red]\x1b[2J", "20,000"], ["quiet", "2,000"]]
    assert rows(view, "r")[0][0] == "quiet"
    assert rows(view, "r", "enter") == [["1", "200,000"], ["0", "100,000"]]
    assert rows(view, "escape", "/", "q", "u", "x", "backspace", "enter") == [["quiet", "2,000"]]
    assert not view.is_finished
    assert len(rows(view, "escape")) == 3


def test_any_keys_on_any_screen(view):
    random = np.random.default_rng(3)
    keys = [
        "up",
        "down",
        "pageup",
        "pagedown",
        "home",
        "end",
        "enter",
        "escape",
        "backspace",
        "",
        *"/sSrp[*u",
    ]
    for _ in range(1500):
        view.press(str(random.choice(keys)))
        assert view.lines(*random.integers(1, 40, 2).tolist())
