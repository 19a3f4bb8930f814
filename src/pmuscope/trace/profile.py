"""What a decoded trace shows: counts by source, binary, function, range and branch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import pyarrow as pa

from pmuscope.errors import FormatError, PmuscopeError, suggestion
from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.trace import elf, opencsd, state
from pmuscope.trace.code import Image
from pmuscope.trace.frames import UNKNOWN_ID
from pmuscope.trace.model import Trace
from pmuscope.trace.units import Unit

type SourceKey = Unit | int | None  # a trace id, or None for raw trace, where no unit is described
type Row = dict[str, Any]

COUNTS = ("instructions", "ranges", "branches")
UNDECODABLE = ("unsynced_bytes", "no_code_bytes", "unattributed_bytes", "crash_bytes")
_COLUMNS = {
    "sources": ("source", "protocol", "trace_id", "bytes", "instructions", "ranges", *UNDECODABLE),
    "binaries": ("binary", *COUNTS, "no_code_entries", "why_missing"),
    "functions": ("function", "binary", *COUNTS),
}
TABLES = (*_COLUMNS, "ranges", "branches")
_TEXT_COLUMNS = ("source", "protocol", "binary", "function", "why_missing")


def add_up(rows: Table, key: Sequence[str]) -> Table:
    """One row for each distinct key, in order, with the other columns summed."""
    rows = rows[np.lexsort([rows[name] for name in reversed(key)])]
    differs = np.logical_or.reduce([rows[name][1:] != rows[name][:-1] for name in key])
    firsts = np.flatnonzero(np.append(True, differs)[: len(rows)])
    sums = rows[firsts]
    for name in set(rows.dtype.names or ()) - set(key):
        sums[name] = np.add.reduceat(rows[name], firsts)
    return sums


def _table(**columns: Any) -> Table:
    return np.rec.fromarrays(list(columns.values()), [(name, "i8") for name in columns]).view(np.ndarray)


@dataclass(frozen=True)
class Profile:
    """A range is a run of instructions that ends at a branch, taken or not. `branches` counts the taken ones."""

    trace: Trace
    images: list[Image]
    tallies: Table
    by_source: dict[SourceKey, Counter[str]]

    def totals(self) -> dict[str, int]:
        """`pathless_instructions` ran at unknown places: Q packets give only their number."""
        everywhere = sum(self.by_source.values(), Counter[str]())
        undecodable = {name: everywhere[name] for name in UNDECODABLE}
        return {
            "blocks": len(self.trace.split.blocks),
            "bytes": int(self.trace.split.blocks["size"].sum()),
            **{name: int(self._counts[name].sum()) for name in COUNTS},
            "pathless_instructions": everywhere["pathless_instructions"],
            "undecodable_bytes": sum(undecodable.values()),
            **undecodable,
            "missing_bytes": self.trace.split.missing_bytes,
        }

    def table(self, by: str) -> pa.Table:
        """Counts by "sources", "binaries" or "functions", busiest first; or by "ranges" or "branches".

        The last two have file offsets: each range's first and last instruction, and each branch and its target.
        """
        if by in _COLUMNS:
            schema = pa.schema(
                (name, pa.string() if name in _TEXT_COLUMNS else pa.int64()) for name in _COLUMNS[by]
            )
            return pa.Table.from_pylist(getattr(self, by), schema)
        if by not in TABLES:
            raise PmuscopeError(
                f"There is no table {by!r}.{suggestion(by, TABLES)} Choose from {', '.join(TABLES)}."
            )
        rows = getattr(self, by)
        binaries = pa.DictionaryArray.from_arrays(
            pa.array(rows["image"]), [image.name for image in self.images]
        )
        return pa.table({"binary": binaries} | {name: rows[name] for name in rows.dtype.names[1:]})

    @cached_property
    def sources(self) -> list[Row]:
        rows = []
        for key, counts in self.by_source.items():
            if isinstance(key, Unit):
                row: Row = {"source": key.name, "protocol": key.protocol, "trace_id": key.trace_id}
            else:
                row = {"source": None, "protocol": None, "trace_id": None if key == UNKNOWN_ID else key}
            rows.append(row | {name: counts[name] for name in _COLUMNS["sources"][len(row) :]})
        return sorted(rows, key=lambda row: (-row["instructions"], row["trace_id"] or 0, row["source"] or ""))

    @cached_property
    def binaries(self) -> list[Row]:
        """`no_code_entries` is how often the trace led to code of this binary that could not be read."""
        rows = []
        for number, *counts in self._by_image.tolist():
            image = self.images[number]
            values = (image.name, *counts, None if image.path else image.why_missing)
            rows.append(dict(zip(_COLUMNS["binaries"], values, strict=True)))
        return sorted(rows, key=lambda row: (-row["instructions"], -row["no_code_entries"], row["binary"]))

    @cached_property
    def functions(self) -> list[Row]:
        """A range counts for the function in which it starts. `function` is None outside every symbol."""
        rows = []
        ran = self._counts[self._counts["no_code_entries"] == 0]
        for number, chosen in split_by(ran["image"]):
            image, counts = self.images[number], ran[chosen]
            symbols = self._symbols(image)
            found = symbols.at(counts["start"]) if symbols else np.full(len(counts), -1)
            by_symbol = add_up(_table(symbol=found, **{name: counts[name] for name in COUNTS}), ["symbol"])
            for symbol, *values in by_symbol.tolist():
                name = symbols.name(symbol) if symbols and symbol >= 0 else None
                rows.append(dict(zip(_COLUMNS["functions"], (name, image.name, *values), strict=True)))
        return sorted(rows, key=lambda row: -row["instructions"])

    @cached_property
    def ranges(self) -> Table:
        """image, first, last, count."""
        ran = self._counts["ranges"] > 0
        counts, shape = self._counts[ran], self.tallies["shape"][ran]
        length = shape >> state.LENGTH_SHIFT & state.LENGTH_MASK
        last = counts["start"] + np.maximum(length - (shape & opencsd.LAST_SIZE_MASK), 0)
        rows = _table(image=counts["image"], first=counts["start"], last=last, count=counts["ranges"])
        return add_up(rows, ["image", "first", "last"])

    @cached_property
    def branches(self) -> Table:
        """image, origin, target, count: the taken branches that are seen to land in the same binary."""
        known = self.tallies["origin"] != state.NO_ORIGIN
        rows, images = self.tallies[known], self._counts["image"][known]
        branches = _table(image=images, origin=rows["origin"], target=rows["start"], count=rows["count"])
        return add_up(branches, ["image", "origin", "target"])

    @cached_property
    def _counts(self) -> Table:
        shape, count = self.tallies["shape"], self.tallies["count"]
        return _table(
            image=shape >> state.IMAGE_SHIFT,
            start=self.tallies["start"],
            instructions=self.tallies["instructions"],
            ranges=count * (shape & state.WITHOUT_CODE == 0),
            branches=count * (shape & state.TAKEN_BRANCH != 0),
            no_code_entries=count * (shape & state.WITHOUT_CODE != 0),
        )

    @cached_property
    def _by_image(self) -> Table:
        columns = {name: self._counts[name] for name in ("image", *COUNTS, "no_code_entries")}
        return add_up(_table(**columns), ["image"])

    def _symbols(self, image: Image) -> elf.Symbols | None:
        try:
            return elf.read_symbols(image.path) if image.path and image.is_elf else None
        except FormatError as error:
            self.trace.problems.append(str(error))
            return None
