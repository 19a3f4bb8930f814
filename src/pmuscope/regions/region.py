"""A named region. Its entry and exit are the hot path, so they call as little as they can."""

from __future__ import annotations

import functools
import inspect
import itertools
import random
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Iterator
from sys import _getframe
from time import monotonic_ns
from typing import ParamSpec, TypeVar

from pmuscope.errors import PmuscopeError
from pmuscope.regions.log import NO_OUTER, ThreadLog, pack_heading

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_MAY_AWAIT = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SUSPENDS = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
_ROUNDS = 1009  # a prime, so that the order's own period is in step with no likely program


class Region:
    """A context manager and a decorator, for any number of threads."""

    __slots__ = ("_attach", "_local", "_plain_heading", "_threads", "has_ended", "name", "number")

    def __init__(
        self, name: str, number: int, local: threading.local, attach: Callable[[], ThreadLog]
    ) -> None:
        self.name, self.number, self._local, self._attach = name, number, local, attach
        self.has_ended = False
        self._plain_heading = pack_heading(number, NO_OUTER, 0, 0, 0)
        self._threads = itertools.count()

    def __enter__(self) -> None:
        try:
            log: ThreadLog = self._local.log
        except AttributeError:
            log = self._attach()
        if log.guard or _get_running_loop() or _getframe(1).f_code.co_flags & _MAY_AWAIT:
            log.watch_awaits(self, bool(_getframe(1).f_code.co_flags & _MAY_AWAIT))
        if log.takes_turns:
            log.take_turn(self)
        stack, bank = log.stack, log.bank  # holding the bank keeps its descriptors open
        if stack:
            log.entries += 1
        read = bank.read
        stack.append((self, log.entries, log.switches, monotonic_ns(), read()))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            log: ThreadLog = self._local.log
        except AttributeError:
            log = self._attach()
        bank = log.bank
        read = bank.read
        after = read()
        end_ns = monotonic_ns()
        stack = log.stack
        if (log.guard or not stack or stack[-1][0] is not self) and not log.may_leave(self, kind is not None):
            return
        _, entries, switches, start_ns, before = stack.pop()
        offset = log.offset
        if stack or log.takes_turns or entries != log.entries:
            turn = log.end_turn(self) if log.takes_turns else 0
            for frame in stack:
                if frame[0] is self:  # recursion: the outermost call has these counts
                    return
            outer = stack[-1][0].number if stack else NO_OUTER
            heading = pack_heading(self.number, outer, turn, log.entries - entries, log.switches - switches)
            # Make room as far out as possible, where the pause is in the fewest regions' wall time.
            limit = log.full - (log.half_full >> len(stack))
        else:
            heading, limit = self._plain_heading, log.half_full
        pack = log.pack
        pack(log.buffer, offset, heading, start_ns, before, end_ns, after)
        log.offset = offset = offset + log.row_bytes
        if not after or bank.evictions:
            log.revive()
        if offset >= limit or end_ns >= log.due_ns:
            log.make_room()

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        refuse_suspending(function)

        @functools.wraps(function)
        def counted(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return counted

    def new_order(self, turns: int) -> Iterator[int]:
        """A thread's endless order of turns. Each thread starts on another, in case it runs the region only once."""
        first = next(self._threads) % turns
        shifted = [*range(first, turns), *range(first)]
        return map(shifted.__getitem__, itertools.chain.from_iterable(itertools.repeat(_rounds(turns))))

    def __repr__(self) -> str:
        return f"<pmuscope region {self.name!r}>"


@functools.cache
def _rounds(turns: int) -> list[int]:
    """Every turn once in each round, shuffled so that no set keeps meeting the same phase of a periodic program."""
    shuffled = random.Random().sample
    return [turn for _ in range(_ROUNDS) for turn in shuffled(range(turns), turns)]


def refuse_suspending(function: object) -> None:
    if not callable(function):
        raise PmuscopeError(f"Cannot count {function!r}. Give a function, and do not call it.")
    if any(test(function) for test in _SUSPENDS):
        raise PmuscopeError(
            f"Cannot count {getattr(function, '__name__', function)} as a whole: other work runs whenever it "
            "awaits or yields. Use `with counters.region(…)` inside it, between those points."
        )
