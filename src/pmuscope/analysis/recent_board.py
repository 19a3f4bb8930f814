"""The numbers behind `top`: each row now, on average and at its peak, with a short history."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmuscope.analysis.recent import Feed, Window
from pmuscope.analysis.recent_timeline import Stretch
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats, Slices

HISTORY = 120  # refreshes
_PARTS_PER_REFRESH = 10  # buckets of the drill-down, which has too many groups for one per slice


@dataclass(frozen=True)
class Panel:
    """Arrays are [row, group]. Counts are per second, except in `total`."""

    names: list[str]
    units: list[str]
    is_count: list[bool]
    keys: list[tuple[Any, ...]]
    series: list[tuple[int, int]]
    now: Floats
    mean: Floats
    peak: Floats  # of one slice, over `history`; only for the whole target
    total: Floats
    coverage: Floats
    history: tuple[Floats, ...]  # earlier values of `now`, some of which may have fewer groups

    def trend(self, row: int, group: int, length: int) -> Floats:
        return np.array(
            [one[row, group] if group < one.shape[1] else np.nan for one in self.history[-length:]]
        )


class Board:
    """`add` gives two panels: one for the whole target, and one split by `by`."""

    def __init__(self, layout: Layout, slice_ns: int, refresh_ns: int, by: Sequence[str]) -> None:
        self._feed = Feed(layout, [(slice_ns, None), (max(refresh_ns // _PARTS_PER_REFRESH, slice_ns), by)])
        self._keepers = [_PanelKeeper(with_peaks=True), _PanelKeeper(with_peaks=False)]
        self._refresh_ns = self._due_ns = refresh_ns

    def add(self, blocks: Sequence[Slices], now_ns: int, *, is_last: bool) -> tuple[Panel, Panel] | None:
        """None unless a refresh is due."""
        for keeper, stretches in zip(
            self._keepers, self._feed.add(blocks, now_ns, is_last=is_last), strict=True
        ):
            keeper.add(stretches)
        if now_ns < self._due_ns and not is_last:
            return None
        self._due_ns = (now_ns // self._refresh_ns + 1) * self._refresh_ns
        whole, parts = (keeper.refresh(is_last) for keeper in self._keepers)
        return (whole, parts) if whole and parts else None


class _PanelKeeper:
    def __init__(self, *, with_peaks: bool) -> None:
        self._with_peaks = with_peaks
        self._total, self._now, self._shown = Window(), Window(), Window()
        self._history: deque[Floats] = deque(maxlen=HISTORY)
        self._peaks: deque[Floats] = deque(maxlen=HISTORY)

    def add(self, stretches: list[Stretch]) -> None:
        for stretch in stretches:
            part = Window.of(stretch, with_peaks=self._with_peaks)
            self._total.add(part)
            self._now.add(part)

    def refresh(self, is_last: bool) -> Panel | None:
        if is_last and 0 < self._now.seconds < self._shown.seconds / 2:  # too short to stand by itself
            self._shown.add(self._now)
            self._history.pop()
        elif self._now.merged:
            self._shown = self._now
        elif not self._shown.merged:
            return None
        self._now = Window()
        now, total = self._shown.reading(), self._total.reading()
        self._history.append(now.mean.astype(np.float32))
        self._peaks.append(self._shown.peak)
        return Panel(
            now.labels.names,
            now.labels.units,
            now.is_count.tolist(),
            now.labels.keys,
            now.labels.series,
            now.mean,
            total.mean,
            np.fmax.reduce(self._peaks) if self._with_peaks else self._peaks.pop(),
            total.total,
            now.coverage,
            tuple(self._history),
        )
