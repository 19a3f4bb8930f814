"""95% intervals for an estimated count."""

import numpy as np

from pmuscope.recording.slices import Floats

_Z = 1.96


def interval(estimate: Floats, variance: Floats, burst: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """Bounds for a sum of positive amounts, which is skewed when a few bursts make up much of it.

    The sum is taken to be gamma distributed. Sampling cannot show a burst that it missed altogether, so the
    upper bound allows for one more of size `burst`, as Fay and Feuer's interval for weighted counts does.
    """
    low = _gamma_quantile(estimate, variance, -_Z)
    high = _gamma_quantile(estimate + burst, variance + burst**2, _Z)
    return np.minimum(low, estimate), np.maximum(high, estimate)


def _gamma_quantile(mean: Floats, variance: Floats, z: float) -> Floats:
    """Wilson and Hilferty's approximation, which holds until the deviation is about 1.5 times the mean."""
    with np.errstate(all="ignore"):
        spread = np.minimum(np.fmax(variance / (9 * mean**2), 0), 1e9)  # 0/0 becomes 0
        root = np.maximum(1 - spread + z * np.sqrt(spread), 0)
        cubic: Floats = mean * root * root * root  # several times quicker than a power
        return np.where(spread > 0.25, mean + 3 * np.sqrt(variance), cubic) if z > 0 else cubic
