"""One thread's open regions, and the raw readings of those that it has finished."""

import asyncio
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from pmuscope.errors import PmuscopeError
from pmuscope.recording.slices import Ints
from pmuscope.regions.awaits import AwaitGuard
from pmuscope.regions.bank import CLOSED, Bank
from pmuscope.regions.passes import DeviceValues, Passes
lazy from pmuscope.regions.region import Region

# The words of an execution's row. The two edges follow, each as its time and then its reading.
REGION, OUTER, TURN, NESTED, SWITCHES, EDGES = range(6)
pack_heading = struct.Struct(f"{EDGES}q").pack
NO_OUTER = NO_TURN = -1
MOST_FOLLOWERS = 16  # the nested regions that a name's first execution may keep on its own set
_FEWEST_ROWS, _MOST_ROWS = 128, 8192  # the buffer starts small, as there may be thousands of idle threads
_MOST_BYTES = 1 << 21

# An open region: itself, and at its entry the thread's tally, the time and the reading.
type Frame = tuple[Region, tuple[int, int], int, bytes]
NO_FRAME = cast(Frame, (None, (0, 0), 0, b""))


class ThreadLog:
    """Only its own thread writes to it. Nothing that it allocates is kept, so it causes no page faults."""

    def __init__(
        self, bank: Bank, passes: Passes, drain: Callable[[ThreadLog], None], open_at_fork: int = 0
    ) -> None:
        self.bank, self._passes, self._drain = bank, passes, drain
        self._takes_turns = bank.turns > 1 or bool(passes.devices) or bank.is_closed
        self.is_eventful = self._takes_turns  # edges have more to do than to read
        self.stack: list[Frame] = []
        self.tally = (0, 0)  # of nested entries, and of switches
        self._guard: AwaitGuard | None = None
        self.orders: dict[int, Iterator[int]] = {}  # of turns, by region
        self.own_counts = np.zeros((bank.turns, bank.words), np.int64)  # of an empty region, in each turn
        self.notes: set[str] = set()
        self._open_at_fork = open_at_fork
        self._released = 0  # the frames at the bottom of the stack that have given up their set
        self._device_region: Region | None = None

        row = struct.Struct(f"{8 * EDGES}s" + f"q{8 * bank.words}s" * 2)
        self.pack, self.row_bytes = row.pack_into, row.size
        self._allocate(_FEWEST_ROWS)
        self.offset = self._taken = 0
        self._device_values: dict[int, DeviceValues] = {}  # by offset
        self.due_ns = 1 << 62

    def _allocate(self, rows: int) -> None:
        self.full = rows * self.row_bytes
        self.spare = self.full // 4
        self.nearly_full = self.full - self.spare
        self.buffer = bytearray(self.full)

    def prepare_entry(self, region: Region, in_coroutine: bool) -> None:
        if self._guard or in_coroutine or asyncio._get_running_loop():
            self._guard, self.is_eventful = self._guard or AwaitGuard(self.stack), True
            if not self._guard.watch() and in_coroutine:
                raise PmuscopeError(
                    f"Region {region.name!r} is in a coroutine that asyncio is not running, so an await inside "
                    "it would go unnoticed. Move the region and its work into a plain function."
                )
            self._released = min(self._released, len(self.stack))
        if self._takes_turns:
            self._take_turn(region)

    def _take_turn(self, region: Region) -> None:
        """Switch to the region's next set, unless one around it is being measured with the present one."""
        bank, stack = self.bank, self.stack
        if bank.is_closed:
            raise PmuscopeError("These Counters are closed. Enter regions before their `with` block ends.")
        if len(stack) > self._released and not self._takes_over(region):
            return
        try:
            turn = next(self.orders[region.number])
        except KeyError:
            turn = next(self.orders.setdefault(region.number, region.new_order(bank.turns)))
        if self._passes.devices:
            self._leave_devices()
            self._device_region = region if self._passes.enter(region.name) else None
        if turn != bank.turn:
            bank.switch_to(turn)
            self.tally = self.tally[0], self.tally[1] + 1

    def _takes_over(self, region: Region) -> bool:
        """A region that has never ended may be around the whole loop, where it would hold one set for good."""
        outer, (entries, _), _, _ = self.stack[-1]
        if outer.has_ended or self.tally[0] - entries < MOST_FOLLOWERS:
            return False
        holders = [frame[0] for frame in self.stack[self._released :]]
        if region in holders or any(holder.has_ended for holder in holders):
            return False
        self._released, leader = len(self.stack), holders[0].number
        self.orders[leader] = itertools.chain([self.bank.turn], self.orders[leader])  # it keeps its turn
        self.notes.update(
            f"The first execution of {holder.name!r} has no counts of rotated events: "
            "it left the counters to the many regions inside it."
            for holder in holders
        )
        return True

    def heading(self, region: Region, frame: Frame, *, is_raising: bool) -> bytes | None:
        """The start of the row for a region that ends, if it gets one. `frame` has been taken off the stack."""
        stack = self.stack
        if self._guard or frame[0] is not region:
            stack += [frame] * (frame is not NO_FRAME)
            if not self._may_leave(region, is_raising):
                return None
            stack.pop()
        turn = self._end_turn(region) if self._takes_turns else 0
        for outer, _, _, _ in stack:
            if outer is region:  # recursion: the outermost call has these counts
                self._device_values.pop(self.offset, None)
                return None
        (entries, switches), (entries_before, switches_before) = self.tally, frame[1]
        within = stack[-1][0].number if stack else NO_OUTER
        return pack_heading(region.number, within, turn, entries - entries_before, switches - switches_before)

    def discard(self, region: Region) -> None:
        """End a region that has no last reading."""
        self.heading(region, self.stack.pop() if self.stack else NO_FRAME, is_raising=True)
        self._device_values.pop(self.offset, None)

    def _end_turn(self, region: Region) -> int:
        """The turn in which the region that was just taken off the stack was measured."""
        region.has_ended = True
        depth = len(self.stack)
        if depth < self._released:
            self._released = depth
            return NO_TURN
        if self._device_region is region and depth == self._released:
            self._device_values[self.offset] = self._leave_devices()
        return self.bank.turn

    def _leave_devices(self) -> DeviceValues:
        region, self._device_region = self._device_region, None
        return self._passes.leave(region.name) if region else []

    def _may_leave(self, region: Region, is_raising: bool) -> bool:
        """Whether the region is the innermost. If not, it is dropped, with an error unless one is on its way."""
        stack = self.stack
        if self._guard and self._guard.innermost_was_dropped():
            why = "was open across an await, while other tasks ran. Put regions between the awaits"
        elif stack and stack[-1][0] is region:
            return True
        elif self.bank.is_closed or (self._open_at_fork and not stack):
            self._open_at_fork -= 1
            return False
        else:
            why = "did not end in the order and on the thread in which it began. Do not yield inside a region"
            del stack[max((n for n, frame in enumerate(stack) if frame[0] is region), default=len(stack)) :]
        self._released = min(self._released, len(stack))
        if len(stack) == self._released:
            self._leave_devices()
        self.notes.add(f"An execution of {region.name!r} is left out: it {why}.")
        if is_raising:
            return False
        raise PmuscopeError(f"Region {region.name!r} {why}.")

    def revive(self) -> None:
        """Get lost counters back, but only once no open region could mistake that for never having lost them."""
        if not self.stack:
            self.bank.revive()

    def make_room(self) -> None:
        """Hand the finished executions on. What that counts is taken out of the regions that are still open."""
        bank = self.bank
        before = bank.read()
        self._drain(self)
        after = bank.read()
        if self.stack and not bank.is_closed:
            spent = _words(after, bank) - _words(before, bank) - self.own_counts[bank.turn]
            self.tally = self.tally[0] + 1, self.tally[1]  # the two reads are like one more nested region
            self.stack[:] = [(*frame[:3], (_words(frame[3], bank) + spent).tobytes()) for frame in self.stack]

    def take_rows(self, *, by_owner: bool) -> tuple[Ints, dict[int, DeviceValues]]:
        """The rows not taken yet, as [word, row], and the devices' values by row. The caller holds a lock."""
        first, last = self._taken, self.offset
        rows = np.frombuffer(memoryview(self.buffer)[first:last], np.int64).reshape(-1, self.row_bytes // 8)
        words = rows.T.copy()
        offsets = itertools.takewhile(last.__gt__, list(self._device_values))
        values = {(offset - first) // self.row_bytes: self._device_values.pop(offset) for offset in offsets}
        self._taken = last
        if by_owner:
            self.offset = self._taken = 0
            if last >= self.nearly_full and self.full < min(_MOST_ROWS * self.row_bytes, _MOST_BYTES):
                self._allocate(2 * self.full // self.row_bytes)
        return words, values

    def close(self) -> None:
        self.bank = CLOSED
        self.is_eventful = self._takes_turns = True


def edges_of(words: Ints) -> Ints:
    """From rows as [word, row], the entries and the exits as [edge, word, row]."""
    return words[EDGES:].reshape(2, -1, words.shape[1])


def _words(reading: bytes, bank: Bank) -> Ints:
    return np.frombuffer(reading[: 8 * bank.words].ljust(8 * bank.words, b"\0"), np.int64)
