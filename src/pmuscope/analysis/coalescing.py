"""Joining small blocks. Analysis costs about as much for ten slices as for ten thousand, and rotation gives few."""

from collections.abc import Iterable, Iterator

from pmuscope.durations import SECOND
from pmuscope.recording.slices import PER_SLICE_FIELDS, Slices

_LARGE_BLOCK = 2000  # slices
_ENOUGH_VALUES = 1 << 17
_MOST_HELD_VALUES = 1 << 23


class Coalescer:
    """Gives out the same slices in fewer blocks. None waits for longer than `longest_wait_ns` of the run's time."""

    def __init__(self, longest_wait_ns: int = 4 * SECOND) -> None:
        self._longest_wait_ns = longest_wait_ns
        self._held: dict[int, list[Slices]] = {}
        self._sizes: dict[int, int] = {}
        self._held_values = 0
        self._release_at_ns: int | None = None

    def add(self, blocks: Iterable[Slices]) -> Iterator[Slices]:
        """Yield what is ready, and hold the rest."""
        for block in filter(len, blocks):
            now_ns, set_id = int(block.end_ns[-1]), block.set_id
            if (
                self._release_at_ns is None
                or now_ns > self._release_at_ns
                or self._held_values > _MOST_HELD_VALUES
            ):
                yield from self._release()
                self._release_at_ns = now_ns + self._longest_wait_ns
            self._held.setdefault(set_id, []).append(block)
            size = block.values.size + len(PER_SLICE_FIELDS) * len(block)
            self._sizes[set_id] = self._sizes.get(set_id, 0) + size
            self._held_values += size
            if self._sizes[set_id] >= _ENOUGH_VALUES or len(block) >= _LARGE_BLOCK:
                self._held_values -= self._sizes.pop(set_id)
                yield Slices.join(self._held.pop(set_id))

    def finish(self, blocks: Iterable[Slices]) -> Iterator[Slices]:
        """Take the last blocks, and yield everything."""
        yield from self.add(blocks)
        yield from self._release()

    def _release(self) -> Iterator[Slices]:
        held, self._held, self._sizes, self._held_values = self._held, {}, {}, 0
        return map(Slices.join, held.values())
