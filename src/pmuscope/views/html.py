"""The HTML report: one file that holds its data, its scripts and BokehJS, and asks nothing of the network."""

import html
import importlib.util
import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pmuscope import __version__
from pmuscope.analysis.grouping import By, parse_by
from pmuscope.analysis.metrics import Metric
from pmuscope.analysis.phases import find_phases
from pmuscope.analysis.totals import Totals
from pmuscope.errors import PmuscopeError
from pmuscope.run import Run
from pmuscope.views.html_columns import Columns, Packer, reduce_timeline
from pmuscope.views.html_places import describe_places, describe_regions, start_shapes
from pmuscope.views.json_output import plain
from pmuscope.views.resolution import bucket_width_ns

_ASSETS = Path(__file__).with_name("html_assets")
_SCRIPTS = ("common.js", "heatmap.js", "plots.js", "timeline.js", "places.js", "table.js", "page.js")
# With base64, BokehJS and the breakdowns, this keeps a page under 10 MB even if nothing compresses.
_TIMELINE_BYTES = 5_200_000
_SERIES_BYTES = 400  # of JSON
_MOST_SERIES = 8_000
_MOST_COLUMNS = 8_192
_MOST_CELLS_IN_MEMORY = 1_200_000
_FEWEST_COLUMNS = 16
_HEADLINES = 6


def render_html(run: Run, by: By = None, *, fine_ns: int | None = None, metrics: Sequence[str] = ()) -> str:
    """Peaks are those of buckets of `fine_ns`, by default the slice. `metrics` are added to the run, as by -M."""
    library = _bokeh_script()
    outline = start_shapes(run)
    if metrics:
        run.add_metrics(*metrics)
    layout, keys = run.layout, parse_by(by, run.layout)
    totals = run.total_rows(keys)
    fine_ns = bucket_width_ns(run, fine_ns)
    columns = reduce_timeline(run, keys, fine_ns, _most_columns(totals, len(layout.events)))
    packer = Packer()
    series, changes, edges = _describe_series(run, totals, columns, packer)
    data = {
        "version": __version__,
        "about": {name: layout.about.get(name) for name in ("target", "host", "kernel", "source")},
        "wall_start_ms": layout.wall_start_ns and layout.wall_start_ns // 1_000_000,
        "health": dict(run.health),
        "runs": max((row.get("runs", 1) for row in totals.rows), default=1),
        "fine_ns": fine_ns,
        "width_ns": columns.width_ns,
        "keys": keys,
        "series": series,
        "phase_edges": edges,
        "changes": changes,
        "headlines": _headlines(run, run.total_rows() if keys else totals),
        "panels": describe_places(run, columns, outline, packer),
        "regions": describe_regions(run, columns, packer),
    }
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(str(layout.about.get("target") or "report"))
        .encode("ascii", "xmlcharrefreplace")
        .decode(),
        style=_asset("page.css"),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        numbers=packer.text(),
        library=library,
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def _bokeh_script() -> str:
    spec = importlib.util.find_spec("bokeh")  # only its JavaScript is needed, and importing it is slow
    if not spec or not spec.origin:
        raise PmuscopeError('The HTML report needs Bokeh. Install it with `pip install ".[html]"`.')
    directory = Path(spec.origin).parent / "server/static/js"
    return "\n".join((directory / name).read_text("utf-8") for name in ("bokeh.min.js", "bokeh-api.min.js"))


def _most_columns(totals: Totals, events: int) -> int:
    planes = sum(6 if row["coverage"] < 1 else 3 if row["high"] or row["low"] else 0.1 for row in totals.rows)
    by_size = (_TIMELINE_BYTES - _SERIES_BYTES * len(totals.rows)) / (2 * max(planes, 1))
    by_memory = _MOST_CELLS_IN_MEMORY / max(
        events * len({key for _, key in totals.cells}), len(totals.rows), 1
    )
    if len(totals.rows) > _MOST_SERIES or by_memory < _FEWEST_COLUMNS:
        raise PmuscopeError(
            f"{len(totals.rows):,} series are too many for one page, which holds up to {_MOST_SERIES:,}. Leave out "
            "--by, as the page breaks totals down anyway, or use `pmuscope export`."
        )
    return int(min(by_size, by_memory, _MOST_COLUMNS))


def _describe_total(run: Run, total: dict[str, Any], row: int) -> dict[str, Any]:
    described = {
        name: plain(total[name]) for name in ("name", "value", "low", "high", "coverage", "unit", "note")
    }
    return described | {
        "row": row,
        "quality": total["quality"],
        "is_count": run.layout.is_count(row),
        "is_metric": row >= len(run.layout.events),
        "duration_ns": total.get("duration_ns") or run.health.duration_ns,
    }


def _describe_series(
    run: Run, totals: Totals, columns: Columns, packer: Packer
) -> tuple[list[dict[str, Any]], list[dict[str, int]], list[int]]:
    """The series, the changes between phases, and the phases' edges."""
    is_rotated = (columns.planes["coverage"] < 1).mean(axis=1, keepdims=True) > 0.5 if columns.size else False
    revisit = (run.health.revisit_ns or 0) / columns.width_ns
    phases = find_phases(columns.planes["value"].astype(float), np.where(is_rotated, revisit, 0.0))
    position = {cell: index for index, cell in enumerate(columns.cells)}
    series, number_of = [], {}
    for number, (total, cell) in enumerate(zip(totals.rows, totals.cells, strict=True)):
        one = _describe_total(run, total, cell[0]) | {"key": cell[1]}
        if (index := position.get(cell)) is not None:
            number_of[index] = number
            one["planes"] = packer.add_planes({name: plane[index] for name, plane in columns.planes.items()})
            one["phases"] = [plain(float(f"{mean:.4g}")) for mean in phases.means[index]]
        series.append(one)
    changes = [
        {"series": number_of[change.series], "phase": change.phase}
        for change in phases.changes
        if change.series in number_of
    ]
    return series, changes, phases.edges


def _headlines(run: Run, totals: Totals) -> list[dict[str, Any]]:
    """Metrics, then events as they were asked for, and then the busiest tracepoints, which come by the hundred."""
    layout = run.layout
    in_metrics = {event for info in layout.metrics for event in Metric(info, layout).inputs.values()}

    def rank(one: dict[str, Any]) -> tuple[Any, ...]:
        is_hook = not one["is_metric"] and layout.events[one["row"]].hit_cost_ns > 0 and ":" in one["name"]
        return (
            not one["is_metric"],
            not one["value"],
            one["row"] in in_metrics,
            is_hook,
            -one["value"] * is_hook,
        )

    known = [
        _describe_total(run, total, cell[0])
        for total, cell in zip(totals.rows, totals.cells, strict=True)
        if total["value"] is not None
    ]
    return sorted(known, key=rank)[:_HEADLINES]
