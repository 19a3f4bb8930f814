"""Synthetic OA reports and recordings. The layouts are written out here, apart from the product's."""

import struct
from typing import NamedTuple

import numpy as np

TIMER, TRIGGER, SWITCH, VALID = 1 << 19, 1 << 20, 1 << 22, 1 << 16
IDLE = 0xFFFFFFFF
CPU_START_NS = 10**9


class Chip(NamedTuple):
    pci_id: int
    hz: int
    format_id: int
    shape: tuple  # slices, subslices in each, EUs in each
    valid: int = VALID
    driver: str = "i915"


CHIPS = {
    "hsw": Chip(0x0416, 12_500_000, 5, (1, 2, 10)),
    "bdw": Chip(0x1616, 12_500_000, 10, (1, 3, 8), 1 << 25),
    "sklgt2": Chip(0x1916, 12_000_000, 10, (1, 3, 8)),
    "tglgt2": Chip(0x9A49, 19_200_000, 10, (1, 6, 16)),
    "adl": Chip(0x46A6, 19_200_000, 10, (1, 6, 16)),
    "mtlgt2": Chip(0x7D45, 19_200_000, 12, (1, 4, 16)),
    "lnl": Chip(0x64A0, 19_200_000, 11, (1, 8, 8), driver="xe"),
}


def record(kind, payload=b""):
    return struct.pack("<IHH", kind, 0, 8 + len(payload)) + payload


def topology(slices, subslices, eus):
    def ones(count):
        return ((1 << count) - 1).to_bytes((count + 7) // 8, "little")

    strides = len(ones(subslices)), len(ones(eus))
    head = struct.pack("<8H", 0, slices, subslices, eus, 1, strides[0], 1 + slices * strides[0], strides[1])
    data = head + ones(slices) + ones(subslices) * slices + ones(eus) * slices * subslices
    return data + bytes(-len(data) % 8)


def head(chip, set_name="RenderBasic", uuid=""):
    first = 65536 if chip.driver == "i915" else 4
    numbers = (chip.hz, chip.pci_id, 0, 300_000_000, 1_100_000_000, 0, 0, chip.format_id)
    device = struct.pack("<Q7I256s40s4x", *numbers, set_name.encode(), uuid.encode())
    return (
        record(first, struct.pack("<Q", 1))
        + record(first + 1, device)
        + record(first + 2, topology(*chip.shape))
    )


def correlation(chip, cpu_ns, ticks):
    return record(65539 if chip.driver == "i915" else 7, struct.pack("<QQ", cpu_ns, ticks))


def reports_256(ticks, clocks, counters=0, first_word=TIMER | VALID, context=0x20):
    """A32u40 reports. `counters` is [report, 52] for A0-35, B0-7 and C0-7, and is cut to each counter's width."""
    counters = np.broadcast_to(np.asarray(counters, np.int64), (len(ticks), 52))
    words = np.zeros((len(ticks), 64), np.uint32)
    for column, values in enumerate((first_word, ticks, context, clocks)):
        words[:, column] = np.asarray(values, np.int64).astype(np.uint32)
    words[:, 4:40], words[:, 48:] = counters[:, :36].astype(np.uint32), counters[:, 36:].astype(np.uint32)
    words.view(np.uint8)[:, 160:192] = (counters[:, :32] >> 32).astype(np.uint8)
    return words


def half_busy(ticks, hz, eus=24, **header):
    """Reports from a GPU at 1 GHz whose EUs are active half of the time."""
    clocks = np.array([int(tick) * 10**9 // hz for tick in ticks], np.int64)
    counters = np.zeros((len(ticks), 52), np.int64)
    counters[:, 7] = clocks * eus // 2
    return reports_256(ticks, clocks, counters, **header)


def samples(reports):
    headers = np.full((len(reports), 2), [1, 8 + reports.shape[1] * 4 << 16], np.uint32)
    return np.hstack([headers, reports]).tobytes()


def write(path, chip, body, first_ticks, last_ticks, **identity):
    """A recording whose two correlations put `first_ticks` at CPU_START_NS and run at the nominal rate."""
    end_ns = CPU_START_NS + (last_ticks - first_ticks) * 10**9 // chip.hz
    ends = correlation(chip, CPU_START_NS, first_ticks), correlation(chip, end_ns, last_ticks)
    path.write_bytes(head(chip, **identity) + ends[0] + body + ends[1])
    return path
