"""A run's phases: the stretches in which its series hold steady, and the series that differ most between them."""

from dataclasses import dataclass

import numpy as np

from pmuscope.recording.slices import Floats, Ints

_MOST_STEPS = 320  # of time in the search, which takes their square
_MOST_PHASES = 8
_MOST_CHANGES = 6
_FEWEST_STEPS = 4  # in a phase
_SHORTEST_SHARE = 1 / 64  # of the run
_ENOUGH = 0.93  # of what the most phases would explain
_LEAST_T = 6.0  # high, because the cuts are chosen from the same data, and among hundreds of series
_LEAST_CHANGE = 0.15  # of the larger mean
_ALIKE = 0.8  # series this correlated tell one story


@dataclass(frozen=True)
class Change:
    series: int
    phase: int  # the phase that it led into


@dataclass
class Phases:
    edges: list[int]  # the column at which each begins, and then the number of columns
    means: Floats  # [series, phase]; NaN where nothing is known
    changes: list[Change]  # the most telling first


def find_phases(values: Floats, revisit: Floats | float = 0.0) -> Phases:
    """`values` is [series, column], with NaN for gaps. A run that never changes is one phase.

    `revisit` is how many columns there are to each observation of a rotated series: [series, 1], or one for all.
    """
    columns = values.shape[1]
    steps = np.unique(np.linspace(0, columns, _MOST_STEPS, endpoint=False).astype(np.int64))
    if columns < 2 * _FEWEST_STEPS or not len(values):
        return Phases([0, columns], _means(values, steps[:1]), [])
    repeats = np.maximum(revisit * len(steps) / columns, 1.0)
    coarse = _means(values, steps)
    # Roots even out the noise of counts, so that one burst does not outweigh a lasting change.
    roots = np.sign(coarse) * np.sqrt(abs(coarse))
    centred = np.nan_to_num(roots - _means(roots, steps[:1]))
    spread = centred.std(axis=1)
    varies = spread > 0.01 * np.nan_to_num(_means(abs(roots), steps[:1])[:, 0])
    shapes = centred * (varies / np.where(varies, spread, 1))[:, None]
    steadiness = (shapes[:, 1:] * shapes[:, :-1]).mean(axis=1).clip(0)  # 0 for noise and for lone spikes

    starts = _best_starts(shapes * steadiness[:, None])
    while len(starts) > 1:
        evidence = _evidence(coarse, roots, starts, repeats).max(axis=0)
        if evidence.min() > 0:
            break
        starts = np.delete(starts, evidence.argmin() + 1)
    means = _means(values, steps[starts])
    changes = _changes(_evidence(coarse, roots, starts, repeats) * steadiness[:, None], shapes)
    return Phases([*steps[starts].tolist(), columns], means, changes)


def _means(values: Floats, starts: Ints) -> Floats:
    known = np.isfinite(values)
    if not values.size:
        return np.full((len(values), len(starts)), np.nan)
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(np.where(known, values, 0), starts, axis=1, dtype=float)
        means: Floats = sums / np.add.reduceat(known, starts, axis=1, dtype=int)
    return means


def _best_starts(shapes: Floats) -> Ints:
    """The cuts whose phase means leave the least squared error, by dynamic programming."""
    steps = shapes.shape[1]
    sums = np.cumsum(np.pad(shapes, ((0, 0), (1, 0))), axis=1)
    products = sums.T @ sums
    lengths = np.arange(steps + 1) - np.arange(steps + 1)[:, None]
    squares = products.diagonal() + products.diagonal()[:, None] - 2 * products
    is_long = lengths >= max(_FEWEST_STEPS, steps * _SHORTEST_SHARE)
    explained = np.where(is_long, squares / np.maximum(lengths, 1), -np.inf)  # [start, end]

    best, last_starts, totals = explained[0], [], [explained[0, steps]]
    for _ in range(_MOST_PHASES - 1):
        candidates = best[:, None] + explained
        best = candidates.max(axis=0)
        last_starts.append(candidates.argmax(axis=0))
        totals.append(best[steps])
    cuts = int(np.argmax(np.array(totals) >= _ENOUGH * max(totals)))
    edges = [steps]
    for last_start in reversed(last_starts[:cuts]):
        edges.append(int(last_start[edges[-1]]))
    return np.array([0, *reversed(edges[1:])])


def _evidence(values: Floats, roots: Floats, starts: Ints, repeats: Floats) -> Floats:
    """[series, cut]: 0 unless the change is both clear, by Welch's t, and large. Otherwise it grows with both."""
    counts = np.add.reduceat(np.isfinite(values), starts, axis=1, dtype=int) / repeats
    means, root_means = _means(values, starts), _means(roots, starts)
    with np.errstate(all="ignore"):
        counts = np.where(counts >= _FEWEST_STEPS - 1, counts, np.nan)
        squares = np.maximum(_means(roots**2, starts) - root_means**2, 0) * counts
        # A short phase can look steady by chance, so it is given at least the scatter that the pair has.
        pooled = _pairs(squares) / _pairs(counts - 1) * _pairs(1 / counts)
        t = abs(np.diff(root_means)) / np.sqrt(np.maximum(_pairs(squares / (counts - 1) / counts), pooled))
        change = abs(np.diff(means)) / np.maximum(abs(means[:, 1:]), abs(means[:, :-1]))
        of_range = abs(np.diff(means)) / np.fmax.reduce(abs(means), axis=1, keepdims=True)
        return np.where((t > _LEAST_T) & (change > _LEAST_CHANGE), np.log(np.minimum(t, 100)) * of_range, 0)


def _pairs(values: Floats) -> Floats:
    return values[:, 1:] + values[:, :-1]


def _changes(scores: Floats, shapes: Floats) -> list[Change]:
    """One change for a series at most, none that repeats another, and spread over the cuts."""
    changes: list[Change] = []
    while len(changes) < _MOST_CHANGES and scores.any():
        series, cut = map(int, np.unravel_index(scores.argmax(), scores.shape))
        changes.append(Change(series, cut + 1))
        scores[:, cut] /= 2
        scores[shapes @ shapes[series] > _ALIKE * shapes.shape[1]] = 0
        scores[series] = 0
    return changes
