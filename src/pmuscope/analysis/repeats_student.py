"""Student's t distribution, which is all that comparing a few runs needs of SciPy."""

import functools
import math

_LARGEST_FREEDOM = 200  # beyond this the quantiles hardly change, and stopping here errs on the wide side


def t_quantile(tail: float, freedom: float) -> float:
    """The value that is exceeded with probability `tail`. Degrees of freedom are rounded down."""
    return _quantile(tail, max(int(min(freedom + 1e-9, _LARGEST_FREEDOM)), 1))


@functools.cache
def _quantile(tail: float, freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 1 - 2 * tail else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _within(angle: float, freedom: int) -> float:
    """The probability that |t| is below sqrt(freedom) * tan(angle). It is a finite series in the cosine."""
    is_odd = freedom % 2
    series, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * series) * 2 / math.pi if is_odd else math.sin(angle) * series
