"""Joining small blocks. Analysis costs about as much for ten slices as for ten thousand, and rotation gives few."""

from collections.abc import Iterable, Iterator

from pmuscope.durations import SECOND
from pmuscope.recording.slices import Slices

_ENOUGH_VALUES = 1 << 16
_MOST_HELD_VALUES = 1 << 21


def coalesced(blocks: Iterable[Slices], longest_wait_ns: int = 4 * SECOND) -> Iterator[Slices]:
    """The same slices in fewer blocks. None is held back for longer than `longest_wait_ns` of the run's time."""
    held: dict[int, list[Slices]] = {}
    sizes: dict[int, int] = {}
    held_values, release_at_ns = 0, None
    for block in filter(len, blocks):
        now_ns = int(block.end_ns[-1])
        if release_at_ns is None or now_ns > release_at_ns or held_values > _MOST_HELD_VALUES:
            yield from map(Slices.join, held.values())
            held, sizes, held_values, release_at_ns = {}, {}, 0, now_ns + longest_wait_ns
        held.setdefault(block.set_id, []).append(block)
        sizes[block.set_id] = sizes.get(block.set_id, 0) + block.values.size
        held_values += block.values.size
        if sizes[block.set_id] >= _ENOUGH_VALUES:
            held_values -= sizes.pop(block.set_id)
            yield Slices.join(held.pop(block.set_id))
    yield from map(Slices.join, held.values())
