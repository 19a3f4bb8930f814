"""How fine a timeline is when the user does not say."""

from __future__ import annotations

import numpy as np

from pmuscope.run import Run

_BUCKETS_ALWAYS_ALLOWED = 100_000


def natural_width_ns(run: Run, most_buckets: int | None = None) -> int:
    """A bucket per slice, or wider where slices are sparse or there would be more than `most_buckets`."""
    health = run.health
    width_ns = health.slice_ns or _usual_span_ns(run)
    allowed = max(health.slices_delivered * 2, _BUCKETS_ALWAYS_ALLOWED)
    allowed = max(min(allowed, allowed if most_buckets is None else most_buckets), 1)
    if health.duration_ns > width_ns * allowed:
        return width_ns * _rounded_up(-(-health.duration_ns // (width_ns * allowed)))
    return width_ns


def _usual_span_ns(run: Run) -> int:
    block = next(filter(len, run.source.blocks()), None)
    span_ns = int(np.median(block.end_ns - block.start_ns)) if block else 0
    is_read_once = span_ns > 0.9 * run.health.duration_ns
    return _rounded_up(run.health.duration_ns if is_read_once else int(span_ns * 0.95))


def _rounded_up(number: int) -> int:
    """The next of 1, 2, 5, 10, 20 and so on."""
    power: int = 10 ** (len(str(number)) - 1)
    return next(step * power for step in (1, 2, 5, 10) if step * power >= number)
