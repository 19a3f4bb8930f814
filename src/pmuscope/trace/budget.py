"""How fast a trace buffer fills, whether polling can keep up, and the period that follows from measuring."""

import math
from dataclasses import dataclass

from pmuscope.durations import MS, SECOND, US

DEFAULT_RATE = 256 << 20  # bytes a second: about a bit for each instruction, at two billion a second
SHORTEST_PERIOD_NS = 1 * MS
LONGEST_PERIOD_NS = 100 * MS  # bounds what a burst after a quiet spell can cost
TARGET_FILL = 0.5
# Round figures for a server. They shape the forecast only; the loss account has the measured ones.
WRITE_RATE = 1 << 30
_COPY_RATE = 5e9
_STOP_AND_START_NS = 20 * US  # for each event
_GROWTH = 1.5
_PEAK_HALF_LIFE_NS = 5 * SECOND


@dataclass(frozen=True)
class Budget:
    sources: int  # that run at once
    events: int  # that a poll stops and restarts
    rate: float  # bytes a second from each source while it traces
    duty: float
    buffer_bytes: int
    has_interrupt: bool  # such hardware has a buffer for each CPU; the rest share one
    polls: bool
    fixed_period_ns: int | None

    @property
    def total_rate(self) -> float:
        return self.sources * self.rate * self.duty

    @property
    def fill_ns(self) -> float:
        return SECOND * self.buffer_bytes / (self.rate * self.duty if self.has_interrupt else self.total_rate)

    @property
    def period_ns(self) -> int | None:
        """The first period."""
        return (self.fixed_period_ns or _within_limits(self.fill_ns * TARGET_FILL)) if self.polls else None

    @property
    def blind_share(self) -> float:
        """Of the run, in which the sources are stopped for the kernel to copy the buffer."""
        if self.period_ns is None:
            return 0.0
        copied = self.buffer_bytes * min(self.period_ns / self.fill_ns, 1)
        blind_ns = self.events * _STOP_AND_START_NS + SECOND * copied / _COPY_RATE
        return blind_ns / (blind_ns + self.period_ns)

    @property
    def wraps(self) -> bool:
        return not self.has_interrupt and (self.period_ns is None or self.period_ns > self.fill_ns)

    @property
    def keeps_up(self) -> bool:
        return not self.wraps and self.total_rate <= WRITE_RATE

    @property
    def buffer_needed(self) -> int:
        """The smallest buffer that the period leaves half empty."""
        needed = self.total_rate * (self.period_ns or LONGEST_PERIOD_NS) / SECOND / TARGET_FILL
        return 1 << max(math.ceil(needed) - 1, 1).bit_length()


class Tuner:
    """Keeps the fullest recent poll at half the buffer. It shortens the period at once and lengthens it slowly."""

    def __init__(self, first_period_ns: int, *, fixed: bool) -> None:
        self.period_ns = first_period_ns
        self._fixed = fixed
        self._peak_fill_per_ns = 0.0

    def observe(self, elapsed_ns: int, fill: float, *, wrapped: bool) -> None:
        if self._fixed:
            return
        # After a wrap the true rate is unknown. Guess twice what would just have filled the buffer.
        fill_per_ns = (2.0 if wrapped else fill) / max(elapsed_ns, self.period_ns)
        fading = 0.5 ** (elapsed_ns / _PEAK_HALF_LIFE_NS)
        self._peak_fill_per_ns = max(fill_per_ns, self._peak_fill_per_ns * fading)
        safe_ns = TARGET_FILL / self._peak_fill_per_ns if self._peak_fill_per_ns else math.inf
        self.period_ns = _within_limits(min(safe_ns, self.period_ns * _GROWTH))


def _within_limits(period_ns: float) -> int:
    return int(min(max(period_ns, SHORTEST_PERIOD_NS), LONGEST_PERIOD_NS))
