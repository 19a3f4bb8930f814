"""The tables that only regions have."""

import importlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pmuscope.errors import PmuscopeError
from pmuscope.recording.layout import Layout
from pmuscope.regions.bank import Part
from pmuscope.regions.calibration import Overhead
from pmuscope.regions.distribution import Spread
from pmuscope.regions.ledger import Ledger

type Row = dict[str, Any]
_SUMMARY = pa.schema(
    [
        *((name, pa.string()) for name in ("region", "name")),
        *((name, pa.float64()) for name in ("value", "low", "high", "coverage")),
        *((name, pa.int64()) for name in ("executions", "measured")),
        *((name, pa.float64()) for name in ("mean", "min", "median", "p99", "max")),
        *((name, pa.string()) for name in ("unit", "quality", "note")),
    ]
)


def summary_rows(ledger: Ledger, names: Sequence[str], turns: int) -> list[Row]:
    """Regions come in the order of their first use. Each has its wall time, whether asked for or not."""
    events, rows = ledger.layout.events, []
    with ledger.up_to_date():
        totals = ledger.totals("region", with_wall_time=True)
        number_of = {names[number]: number for number in ledger.executions}
        for (index, (region,)), total in zip(totals.cells, totals.rows, strict=True):
            for name in number_of if region is None else [region]:  # None: it was counted nowhere
                executions = ledger.executions[number_of[name]]
                row: Row = total | {"region": name, "executions": executions, "mean": None}
                row |= dict.fromkeys(Spread._fields)
                if index < len(events):
                    spread = ledger.distribution.spread(number_of[name], index, events[index].scale)
                    row |= spread._asdict() if spread else {"measured": 0}
                    if row["value"] is not None:
                        row["mean"] = row["value"] / (1 if events[index].level else executions)
                if row["note"].endswith("never had a counter") and executions < turns:
                    row["note"] += f"; it takes {turns} executions to see every event"
                rows.append(row)
    return sorted(rows, key=lambda row: number_of[row["region"]])


def summary_table(rows: list[Row]) -> pa.Table:
    return pa.Table.from_pylist(rows, _SUMMARY)


def overhead_table(layout: Layout, parts: Sequence[Part], overhead: Overhead) -> pa.Table:
    cells = {
        member.event: (1 + part.first_count + position, turn)
        for part in reversed(parts)
        for turn, members in enumerate(part.rotation.sets)
        for position, member in enumerate(members)
    } | {len(layout.events) - 1: (0, 0)}
    events = [(layout.events[event], cell) for event, cell in sorted(cells.items())]
    costs = {"per_execution": overhead.own, "per_nested": overhead.nested, "jitter": overhead.jitter}
    columns: dict[str, list[Any]] = {"name": [event.name for event, _ in events]}
    columns |= {
        name: [float(cost[cell] * event.scale) for event, cell in events] for name, cost in costs.items()
    }
    return pa.table(columns | {"unit": [event.unit for event, _ in events]})


def import_frames(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        raise PmuscopeError(f"This needs {library}. Run `pip install {library}`.") from None
