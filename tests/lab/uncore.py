"""The true counts of modules/lab_uncore.c."""

import itertools

COUNTERS = 4
WAVES = 240
FIRST_WAVE = 0x100
_CELLS = 4096


def _scramble(x):
    x = (x + 1) * 0x9E3779B1 % 2**32
    return (x ^ x >> 15) * 0x85EBCA6B % 2**32 >> 28


_SHAPES = (
    lambda cell: 10 if cell % 8 < 3 else 2,
    lambda cell: 1 + abs(cell % 32 - 16),
    lambda cell: 1 + _scramble(cell),
    lambda cell: 1 if _scramble(cell) else 40,
    lambda cell: 1 + _scramble(cell // 64),
)
_AREAS = [[0, *itertools.accumulate(map(shape, range(_CELLS)))] for shape in _SHAPES]


def _raw_count(code, unit, ns):
    wave = code - FIRST_WAVE
    if wave < 0:
        return ns * code * (unit + 1) // 1000
    shape, cell_ns = wave % len(_SHAPES), 300_000 + 13_007 * wave
    laps, cell = divmod(ns // cell_ns + 577 * wave, _CELLS)
    whole = laps * _AREAS[shape][_CELLS] + _AREAS[shape][cell]
    return (whole * cell_ns + ns % cell_ns * _SHAPES[shape](cell)) * (wave + 1) * (unit + 1) // 1000


def true_count(code, start_ns, end_ns, unit=0):
    """What event `code` counts on a unit between two readings of the guest's CLOCK_MONOTONIC."""
    return _raw_count(code, unit, int(end_ns)) - _raw_count(code, unit, int(start_ns))
