"""A timeline of any length, reduced to as many columns as a page can hold, with its spikes kept."""

import base64
import itertools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.timeline import Buckets
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats, run_starts
from pmuscope.run import Run

type Cell = tuple[int, tuple[Any, ...]]  # an event's or metric's number, and a group's keys


@dataclass
class Columns:
    """Each plane is [series, column]. Counts are per second; levels and metrics are as they are."""

    width_ns: int
    cells: list[Cell]
    planes: dict[str, NDArray[np.float32]]  # value, low, high, coverage, and the extremes `least` and `most`
    channels_of: dict[int, set[int]]  # for each event

    @property
    def size(self) -> int:
        return int(self.planes["value"].shape[1])


def as_rates(values: Floats, seconds: Floats, layout: Layout) -> Floats:
    counts = np.array([layout.is_count(row) for row in range(len(values))], bool)
    return values / np.where(counts[:, None], np.maximum(seconds, 1e-9), 1)[:, None]


def cells_of(buckets: Buckets) -> list[Cell]:
    return [(row, buckets.keys[group]) for row, group in buckets.series]


def reduce_timeline(run: Run, by: tuple[str, ...], fine_ns: int, most_columns: int) -> Columns:
    """A column has just the values of a bucket of its width. Its extremes are those of buckets of `fine_ns`."""
    layout, duration_ns = run.layout, run.health.duration_ns
    factor = _whole_factor(duration_ns / (fine_ns * most_columns))
    width_ns, used = factor * fine_ns, 0
    stretches = run.buckets(fine_ns, by)
    first = next(stretches)
    size = max(-(-duration_ns // width_ns), 1)
    sums: dict[str, NDArray[Any]] = {}
    least, most = np.full((2, len(first.names), len(first.keys), size), np.nan, np.float32)
    for buckets in itertools.chain([first], stretches):
        if not len(buckets.time_ns):
            continue
        column = np.minimum(buckets.time_ns // width_ns, size - 1)  # the last slices may outlast the run
        starts = run_starts(column)
        at, used = np.s_[..., column[0] : column[-1] + 1], int(column[-1]) + 1
        for name, amounts in buckets.tally._asdict().items():
            if amounts is not None:
                if name not in sums:
                    sums[name] = np.zeros((*amounts.shape[:-1], size), amounts.dtype)
                sums[name][at] += np.add.reduceat(amounts, starts, axis=-1)
        if factor > 1:
            rates = as_rates(buckets.evaluator.value_alone(buckets.tally), buckets.tally.seconds, layout)
            for extremes, pick in ((least, np.fmin), (most, np.fmax)):
                extremes[at] = pick(extremes[at], pick.reduceat(rates, starts, axis=-1))

    filled: dict[str, Any] = {name: amounts[..., :used] for name, amounts in sums.items()}
    tally = first.tally._replace(**filled)
    rows, groups = np.array(first.series, np.int64).reshape(-1, 2).T
    planes = {
        name: (plane if name == "coverage" else as_rates(plane, tally.seconds, layout))[rows, groups].astype(
            "f4"
        )
        for name, plane in first.evaluator.values(tally)._asdict().items()
    }
    for name, extremes, pick in (("least", least, np.fmin), ("most", most, np.fmax)):
        planes[name] = pick(extremes[rows, groups, :used], planes["value"])
    channels_of: dict[int, set[int]] = {}
    for group in first.evaluator.channels:
        for event, channels in group.items():
            channels_of.setdefault(event, set()).update(channels)
    return Columns(width_ns, cells_of(first), planes, channels_of)


def _whole_factor(least: float) -> int:
    """A number of at most two significant digits, so that columns have a round width."""
    step: int = 10 ** max(len(str(int(least))) - 2, 0)
    return max(math.ceil(least / step) * step, 1)


class Packer:
    """Gathers arrays as 16-bit floats, which keep three digits over nine decades, and also gaps and open bounds."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.size = 0

    def add(self, values: NDArray[Any]) -> list[int]:
        """Returns the array's offset and length, and the power of two by which to multiply it."""
        exponent = math.frexp(abs(values[np.isfinite(values)]).max(initial=0))[1] - 15
        self._pieces.append(np.ldexp(values, -exponent).astype("<f2").tobytes())
        self.size += len(values)
        return [self.size - len(values), len(values), exponent]

    def add_planes(self, planes: dict[str, NDArray[Any]]) -> dict[str, list[int]]:
        """Leaves out those that equal the value, and coverage that is complete."""
        usual = dict.fromkeys(planes, planes["value"]) | {"coverage": np.ones(len(planes["value"]))}
        return {
            name: self.add(plane)
            for name, plane in planes.items()
            if name == "value" or not np.array_equal(plane, usual[name], equal_nan=True)
        }

    def text(self) -> str:
        return base64.b64encode(zlib.compress(b"".join(self._pieces), 2)).decode()
