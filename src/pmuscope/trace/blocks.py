"""Cutting a file's AUX data into blocks: stretches that the hardware wrote without a break.

perf stores whatever a ring held when it looked, so one AUXTRACE payload may join several blocks, and one block
may straddle several payloads. Only the AUX records tell where the breaks are.
"""

from dataclasses import dataclass

import numpy as np

from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.linux import abi
from pmuscope.recording.slices import Ints
from pmuscope.trace.frames import FRAME_BYTES

# -1 stands for what the file does not say. A block's bytes are those of its extents, in order.
BLOCK = np.dtype(
    [(name, "i8") for name in ("size", "flags", "cpu", "tid", "time_ns", "first_extent", "extents")]
    + [("framed", "?"), ("listed", "?")]  # a block is listed if an AUX record describes it
)
EXTENT = np.dtype([("file_offset", "i8"), ("size", "i8")])
_PART = np.dtype([(name, "i8") for name in ("offset", "size", "payload", "aux")])
_PAYLOAD_ALIGNMENT = 8
_LARGEST_OFFSET = 1 << 61
_NO_RING = -1 << 40


@dataclass(frozen=True)
class Split:
    blocks: Table  # BLOCK, in the order of the file
    extents: Table  # EXTENT
    missing_bytes: int = 0  # announced by AUX records, but overwritten or never saved
    empty_losses: int = 0  # TRUNCATED records with no bytes in the file


def split(payloads: Table, aux: Table, *, framed_unless_raw: bool) -> Split:
    """Takes the tables of `AuxData`. `framed_unless_raw` is true of CoreSight, where a flag marks raw trace."""
    payloads = payloads[_is_plausible(payloads)]
    starts = aux["offset"] - np.where(aux["flags"] & abi.AUX_FLAG_OVERWRITE, aux["size"], 0)
    usable = np.flatnonzero(_is_plausible(aux))
    payload_rings, aux_rings = _rings(payloads, aux[usable])
    aux_by_ring = dict(split_by(aux_rings))
    found = [np.zeros(0, _PART)]
    for ring, rows in split_by(payload_rings):
        listed = usable[aux_by_ring.get(ring, rows[:0])]
        found.append(_cut(payloads, rows, starts[listed], aux["size"][listed], listed))
    parts = np.concatenate(found)
    kept = np.bincount(parts["aux"] + 1, parts["size"], len(aux) + 1)[1:]
    missing_bytes = int(aux["size"][usable].sum(dtype=float) - kept.sum())
    empty_losses = int(np.count_nonzero((aux["flags"] & abi.AUX_FLAG_TRUNCATED)[kept == 0]))

    # Row -1 stands in for the AUX record of bytes that have none. They have the format of the others.
    unlisted = np.full(1, -1, aux.dtype)
    unlisted["flags"] = np.bitwise_or.reduce(aux["flags"]) & abi.AUX_FLAG_CORESIGHT_FORMAT_RAW
    aux, starts = np.append(aux, unlisted), np.append(starts, 0)
    blocks, extents = _join(parts, payloads, aux, starts, framed_unless_raw)
    return Split(blocks, extents, missing_bytes, empty_losses)


def _is_plausible(table: Table) -> np.typing.NDArray[np.bool_]:
    size, offset = table["size"], table["offset"]
    return (size > 0) & (size < _LARGEST_OFFSET) & (offset >= 0) & (offset < _LARGEST_OFFSET)


def _rings(payloads: Table, aux: Table) -> tuple[Ints, Ints]:
    """A number for the ring of each payload and each AUX record: its CPU, or else made from its thread."""

    def by_thread(table: Table) -> Ints:
        return -(1 << 32) - table["tid"].astype(np.int64)

    rings = np.where(payloads["cpu"] >= 0, payloads["cpu"], by_thread(payloads))
    on_cpu, on_thread = np.isin(aux["cpu"], rings), np.isin(by_thread(aux), rings)
    found = np.select([on_cpu, on_thread], [aux["cpu"], by_thread(aux)], _NO_RING)
    if len(rings) and (rings == rings[0]).all():  # a record that names no ring can only mean this one
        found[aux["cpu" if rings[0] >= 0 else "tid"] < 0] = rings[0]
    return rings, found


def _cut(payloads: Table, rows: Ints, aux_starts: Ints, aux_sizes: Ints, aux_rows: Ints) -> Table:
    """One ring's stored bytes, cut at every edge of a payload or an AUX record."""
    stored = _disjoint(payloads["offset"][rows], payloads["size"][rows], rows)
    listed = _disjoint(aux_starts, aux_sizes, aux_rows)
    edges = np.sort(np.concatenate([*stored[:2], *listed[:2]]), kind="stable")  # merges four sorted runs
    parts = np.zeros(len(edges) - 1, _PART)
    parts["offset"], parts["size"] = edges[:-1], np.diff(edges)
    for column, (starts, ends, labels) in (("payload", stored), ("aux", listed)):
        nearest = starts.searchsorted(parts["offset"], side="right") - 1
        inside = parts["offset"] < np.append(ends, -_LARGEST_OFFSET)[nearest]
        parts[column] = np.where(inside, np.append(labels, -1)[nearest], -1)
    is_padding = (parts["aux"] < 0) & (parts["size"] < _PAYLOAD_ALIGNMENT)
    return parts[(parts["payload"] >= 0) & (parts["size"] > 0) & ~is_padding]


def _disjoint(starts: Ints, sizes: Ints, labels: Ints) -> tuple[Ints, Ints, Ints]:
    """Spans in order, each ending where the next begins at the latest: padding and snapshots overlap."""
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], (starts + sizes)[order]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts, ends, labels[order]


def _join(parts: Table, payloads: Table, aux: Table, aux_starts: Ints, framed: bool) -> tuple[Table, Table]:
    """Parts that follow each other within one AUX record make a block."""
    begins = (np.diff(parts["aux"], prepend=-1) != 0) | (parts["aux"] < 0)
    begins[1:] |= parts["offset"][1:] != (parts["offset"] + parts["size"])[:-1]
    firsts = np.flatnonzero(begins)
    first, record, payload = parts[firsts], aux[parts["aux"][firsts]], payloads[parts["payload"][firsts]]

    blocks = np.zeros(len(firsts), BLOCK)
    blocks["first_extent"], blocks["extents"] = firsts, np.diff(firsts, append=len(parts))
    blocks["flags"], blocks["time_ns"], blocks["listed"] = (
        record["flags"],
        record["time_ns"],
        first["aux"] >= 0,
    )
    blocks["framed"] = framed & (record["flags"] & abi.AUX_FLAG_CORESIGHT_FORMAT_RAW == 0)
    blocks["cpu"] = np.where(payload["cpu"] >= 0, payload["cpu"], record["cpu"])
    blocks["tid"] = np.where(record["tid"] > 0, record["tid"], payload["tid"])

    extents = np.zeros(len(parts), EXTENT)
    shifts = (payloads["file_offset"] - payloads["offset"])[parts["payload"]]
    extents["file_offset"], extents["size"] = parts["offset"] + shifts, parts["size"]
    # A block whose beginning was overwritten may begin in the middle of a frame.
    torn = (aux_starts[first["aux"]] - first["offset"]) % FRAME_BYTES * (blocks["framed"] & blocks["listed"])
    torn = np.minimum(torn, first["size"])
    extents["file_offset"][firsts] += torn
    extents["size"][firsts] -= torn
    blocks["size"] = np.add.reduceat(extents["size"], firsts)
    return blocks[np.argsort(extents["file_offset"][firsts], kind="stable")], extents
