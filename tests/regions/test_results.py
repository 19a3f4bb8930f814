"""How results look, and the guide's examples."""

import re
import subprocess
import sys

import pytest
from regions.region_work import fresh_pages, touch
from support import REPOSITORY

from pmuscope import Counters, PmuscopeError

HOSTILE = "<script>\x1b[31m\n"


@pytest.fixture(scope="module")
def counters():
    touch(fresh_pages(40))
    with Counters("page-faults,task-clock", counters=1) as counting:
        for _ in range(50):
            for name in ("draw", HOSTILE):
                pages = fresh_pages(40)
                with counting.region(name):
                    touch(pages)
    return counting


def test_text(counters):
    title, header, faults, clock, *_ = str(counters).splitlines()
    assert title == "draw: 50 executions"
    assert header.split() == ["event", "total", "95%", "interval", "coverage", "mean", "median", "p99"]
    assert re.fullmatch(r" +page-faults +2,0\d\d +[\d,]+ to [\d,]+ +50\.0% +40[.\d]* +40 +4\d", faults)
    assert re.search(r"\d [µm]s", clock)
    assert r"<script>\x1b[31m\n: 50 executions" in str(counters)


def test_html_keeps_names_as_text(counters):
    page = counters._repr_html_()
    assert ">40</td>" in page and "&lt;script&gt;" in page and "<script" not in page


def test_before_any_region_has_ended():
    with Counters("page-faults") as counters:
        assert "No region has ended" in str(counters) and "No region has ended" in counters._repr_html_()
        assert counters.summary().num_rows == 0
        assert counters.totals(by="region")["value"].to_pylist() == [None]


def test_data_frames(counters, monkeypatch):
    assert counters.to_pandas()["median"][0] == counters.to_polars()["median"][0] == 40
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(PmuscopeError, match="pip install polars"):
        counters.to_polars()


def test_the_guide(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/regions.md").read_text(), re.DOTALL)
    done = subprocess.run(
        [sys.executable, "-c", "".join(examples)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("draw: 100 executions")
