"""How wide a timeline's buckets are."""

import numpy as np

from pmuscope.durations import format_duration
from pmuscope.errors import PmuscopeError
from pmuscope.run import Run

_BUCKETS_ALWAYS_ALLOWED = 100_000
_FEWEST_BUCKETS_OF_REGIONS = 2_000
_MOST_BUCKETS = 100_000_000


def bucket_width_ns(run: Run, asked_ns: int | None, most_buckets: int | None = None) -> int:
    """By default a bucket per slice, or wider where slices are sparse or would be more than `most_buckets`."""
    health = run.health
    if asked_ns:
        if health.duration_ns // asked_ns > max(_MOST_BUCKETS, health.slices_delivered * 2):
            raise PmuscopeError(
                f"There would be more than {_MOST_BUCKETS:,} buckets of {format_duration(asked_ns)}. Choose a "
                f"longer interval, such as {format_duration(bucket_width_ns(run, None))}."
            )
        return asked_ns
    width_ns = _tidied(health.slice_ns) if health.slice_ns else _usual_span_ns(run)
    allowed = max(health.slices_delivered * 2, _BUCKETS_ALWAYS_ALLOWED)
    allowed = max(min(allowed, allowed if most_buckets is None else most_buckets), 1)
    return width_ns * _rounded_up(-(-health.duration_ns // (width_ns * allowed)))


def _usual_span_ns(run: Run) -> int:
    block = next(filter(len, run.source.blocks()), None)
    span_ns = int(np.median(block.end_ns - block.start_ns)) if block else 0
    duration_ns = run.health.duration_ns
    if any("region" in keys for keys in run.layout.channels):  # they begin and end at any time
        return _rounded_up(min(span_ns, duration_ns // _FEWEST_BUCKETS_OF_REGIONS))
    is_read_once = span_ns > 0.9 * duration_ns
    return _rounded_up(duration_ns if is_read_once else int(span_ns * 0.95))


def _tidied(slice_ns: int) -> int:
    """A slice as achieved, such as 1.04 ms, becomes 1 ms. One as asked for, such as 250 µs, stays."""
    digits = len(str(slice_ns))
    return slice_ns if slice_ns == round(slice_ns, 2 - digits) else round(slice_ns, 1 - digits)


def _rounded_up(number: int) -> int:
    """The next of 1, 2, 5, 10, 20 and so on."""
    power: int = 10 ** (len(str(number)) - 1)
    return next(step * power for step in (1, 2, 5, 10) if step * power >= number)
