"""The HTML report, used in headless Chromium as a reader would use it."""

import importlib.util
import io
import re

import numpy as np
import pytest
from browsing import browser, open_report
from made_up_runs import WALL_NS, write_counts, write_regions
from PIL import Image
from playwright.sync_api import expect
from support import need_root, need_tool, pmuscope, shared_data

from pmuscope import PmuscopeError, load
from pmuscope.recording.layout import MetricInfo
from pmuscope.views.html import render_html
from pmuscope.views.html_columns import reduce_timeline

LENGTH = 40_000  # milliseconds, so that a column holds several
IPC = MetricInfo("ipc", "instructions / cycles")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with browser() as chromium:
        yield chromium


@pytest.fixture
def look_at(chromium, tmp_path):
    """Opens the report of some files. The page must have logged no error and made no request by the end."""
    problems = []
    with chromium.new_context(viewport={"width": 1400, "height": 1200}, offline=True) as context:

        def look_at(*arguments):
            pmuscope("report", *arguments, "--html", tmp_path / "report.html")
            tab = context.new_page()
            problems.append(open_report(tab, tmp_path / "report.html"))
            assert tab.get_attribute("body", "data-state") == "drawn", problems
            return tab

        yield look_at
    assert not any(problems)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Instructions treble at 10 s. One millisecond has a spike, and 30 s to 32 s is a gap."""
    cycles, spiky = np.full((2, 8, LENGTH), 1000), np.zeros((8, LENGTH))
    cycles[1, :, 10_000:] *= 3
    spiky[5, 20_003] = 777
    counts = {"cycles": cycles[0], "instructions": cycles[1], "spiky": spiky, "quiet": spiky * 0}
    path = tmp_path_factory.mktemp("html") / "run.pmu"
    return write_counts(path, counts, offline=range(30_000, 32_000), metrics=[IPC])


def place_of(tab, seconds, name):
    """Where the heat map shows a series at a time, when it is not zoomed."""
    box = tab.locator("#heat-canvas").bounding_box()
    row = tab.locator("#heat-names").get_by_text(name, exact=True).bounding_box()
    return box["x"] + box["width"] * seconds * 1000 / LENGTH, row["y"] + row["height"] / 2


def test_it_opens_on_metrics_health_and_changes(look_at, recording):
    tab = look_at(recording)
    assert tab.locator("#headlines .card").first.inner_text().split() == ["ipc", "2.47"]
    assert "100% delivered" in tab.inner_text("#health")
    assert re.search(r"(ipc|instructions)\s+▲ 3× at 10\.0 s", tab.inner_text("#changes"))
    assert tab.locator("#phases button").count() == 2


def test_a_one_millisecond_spike_and_a_gap_can_be_seen(look_at, recording):
    tab = look_at(recording)
    if not tab.locator("#plots").get_by_text("spiky").count():
        tab.locator("#heat-names").get_by_text("spiky").click()
    plot = tab.locator("#plots .track", has_text="spiky")
    expect(plot).to_contain_text("peak 777k/s")
    spike, calm = (place_of(tab, seconds, "spiky") for seconds in (20.003, 15))
    box = plot.bounding_box()
    pixels = np.array(Image.open(io.BytesIO(tab.screenshot())).convert("L"), int)

    def darkest(x, y):
        return pixels[round(y) - 3 : round(y) + 3, round(x) - 3 : round(x) + 4].min()

    near_top = box["y"] + 0.25 * box["height"]
    assert darkest(*spike) < darkest(*calm) - 100
    assert darkest(spike[0], near_top) < darkest(calm[0], near_top) - 15
    gap = place_of(tab, 31, "spiky")
    assert darkest(gap[0], near_top) < darkest(calm[0], near_top) - 15
    tab.mouse.move(*gap)
    expect(tab.locator("#tip")).to_contain_text("no data")


def test_dragging_in_one_plot_zooms_them_all(look_at, recording):
    tab = look_at(recording)
    plot = tab.locator("#plots .track", has_text="instructions")
    expect(plot).to_contain_text("mean 19.8M/s")
    y = tab.locator("#plots .track").last.bounding_box()["y"] + 40
    tab.mouse.move(place_of(tab, 2, "cycles")[0], y)
    tab.mouse.down()
    tab.mouse.move(place_of(tab, 8, "cycles")[0], y, steps=4)
    tab.mouse.up()
    expect(tab.locator("#window")).to_have_text(re.compile(r"^(1\.9|2\.0)\d s to (7\.9|8\.0)\d s$"))
    expect(plot).to_contain_text("mean 8M/s")
    tab.mouse.dblclick(place_of(tab, 20, "cycles")[0], y)
    expect(tab.locator("#window")).to_have_text("0.0 s to 40.0 s")
    tab.locator("#phases button").last.click()
    expect(plot).to_contain_text("mean 24M/s")
    plot.get_by_title("Remove this plot").click()
    expect(plot).to_have_count(0)


def test_cpus_lie_in_their_cores_and_sockets(look_at, recording):
    tab = look_at(recording)
    tab.select_option("#place-row", label="spiky")
    core = tab.locator(".group", has_text="socket 1").locator(".group", has_text="core C2")
    assert [tile.split() for tile in core.locator(".tile").all_inner_texts()] == [
        ["cpu", "4", "0"],
        ["cpu", "5", "777"],
    ]


def test_the_table_searches_and_sorts(look_at, recording):
    tab = look_at(recording)
    names = tab.locator("#table tbody td:first-child")
    tab.locator("#table").get_by_role("button", name="total").click()
    assert names.all_inner_texts() == ["instructions", "cycles", "spiky", "ipc", "quiet"]
    tab.fill("#search", "CYC")
    assert "304,000,000" in tab.inner_text("#table tbody")
    assert names.all_inner_texts() == ["cycles"]


def test_names_stay_text(look_at, tmp_path):
    name = "</script><img src=x><!-- $$x$$ ${title} &amp;"
    counts = {name: np.repeat([1, 50], 200)}
    paths = [
        write_counts(tmp_path / f"{host}.pmu", counts, host=f"{host}{name}", target=f"</title>{name}")
        for host in "ab"
    ]
    tab = look_at(*paths, "--by", "host")
    assert tab.locator("img").count() == 0
    assert name in tab.title()
    for part in ("#title", "#headlines", "#changes", "#heat-names", "#plots", "#panels", "#table"):
        assert name in tab.text_content(part)


def test_regions_have_lanes_and_a_table(look_at, tmp_path):
    tab = look_at(write_regions(tmp_path / "run.pmu"))
    assert tab.locator("#lanes .name").all_inner_texts() == ["frame", "draw <b>"]
    assert re.search(r"draw <b>.*1\.9\dk", tab.inner_text("#region-table"))


def test_a_live_rotated_recording_has_error_bands(look_at, tmp_path):
    need_root()
    events = "syscalls:sys_enter_read,syscalls:sys_enter_write,syscalls:sys_enter_close"
    command = [need_tool("dd"), "if=/dev/zero", "of=/dev/null", "bs=1", "count=600000"]
    pmuscope("record", "-e", events, "--counters", 1, "-o", tmp_path / "run.pmu", "--", *command)
    tab = look_at(tmp_path / "run.pmu")
    assert "95% interval" in tab.inner_text("#table")
    assert "each set seen every" in tab.inner_text("#health")
    red, _, blue = np.array(Image.open(io.BytesIO(tab.locator("#plots").screenshot())).convert("RGB"), int).T
    assert (red > blue + 50).any()  # nothing but a band is orange


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("traces/perf-data/quipper/perf.data.systemwide.0-3.8", []),
        ("machines/perf-stat/icelake-2s/perf_result", ["--by", "socket"]),
        ("machines/pmcu/rfc-example-first-sample.bin", ["--format", "pmcu", "--slice", "1ms"]),
        ("gpu/oa-synthetic/sklgt2-contexts.record", ["--by", "context"]),
    ],
)
def test_every_view_takes_other_programs_files(look_at, tmp_path, name, options):
    assert look_at(shared_data(name), *options).locator("#plots .track").count()
    for output in ("out.parquet", "out.csv", "out.pftrace", "out/"):
        pmuscope("export", shared_data(name), *options, "-o", f"{tmp_path}/{output}")


def test_a_recording_with_no_slices_still_has_a_page(look_at, tmp_path):
    tab = look_at(write_counts(tmp_path / "run.pmu", {"cycles": np.zeros(0)}, wall_ns=WALL_NS))
    assert "1 not counted" in tab.inner_text("#health")


def test_columns_are_the_buckets_of_their_width(recording):
    run = load(recording)
    columns = reduce_timeline(run, (), 10**6, 100)
    rows = run.timeline(columns.width_ns / 1e6).to_pylist()
    for series, (name, per_second) in {1: ("instructions", 1e9 / columns.width_ns), 4: ("ipc", 1)}.items():
        expected = np.array([row["value"] for row in rows if row["name"] == name], float) * per_second
        assert columns.planes["value"][series] == pytest.approx(expected, nan_ok=True)


def test_noise_that_does_not_compress_stays_under_ten_megabytes(tmp_path):
    noise = np.exp(np.random.default_rng(0).uniform(0, 25, (240, 14_000)))
    path = write_counts(tmp_path / "run.pmu", {f"event{number}": row for number, row in enumerate(noise)})
    assert len(render_html(load(path)).encode()) < 10**7


def test_mistakes_are_explained(recording, tmp_path, monkeypatch):
    assert "is the file to be read" in pmuscope("report", recording, "--html", recording, status=2).stderr
    crowded = write_counts(
        tmp_path / "run.pmu", {f"event{number}": np.ones((64, 2)) for number in range(200)}
    )
    with pytest.raises(PmuscopeError, match="12,800 series are too many"):
        render_html(load(crowded), "cpu")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PmuscopeError, match=re.escape('pip install ".[html]"')):
        render_html(load(recording))
