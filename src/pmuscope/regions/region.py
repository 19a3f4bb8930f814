"""A named region. Its entry and exit are the hot path, so they call as little as they can."""

import functools
import inspect
import itertools
import random
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Iterator
from sys import _getframe
from time import monotonic_ns

from pmuscope.errors import PmuscopeError
from pmuscope.regions.log import NO_FRAME, NO_OUTER, ThreadLog, pack_heading

_MAY_AWAIT = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SUSPENDS = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
_ROUNDS = 1009  # a prime, so that the order's own period is in step with no likely program
_ROUNDS_APART = 385  # of those, in the golden ratio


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
        if log.is_eventful or _get_running_loop() or _getframe(1).f_code.co_flags & _MAY_AWAIT:
            log.prepare_entry(self, _getframe(1).f_code.co_flags & _MAY_AWAIT > 0)
        stack, bank = log.stack, log.bank  # holding the bank keeps its descriptors open
        if stack:
            entries, switches = log.tally
            log.tally = entries + 1, switches
        read, source, size = bank.reader
        stack.append((self, log.tally, monotonic_ns(), read(source, size)))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            log: ThreadLog = self._local.log
        except AttributeError:
            log = self._attach()
        bank = log.bank
        read, source, size = bank.reader
        try:
            after = read(source, size)
            end_ns = monotonic_ns()
        except BaseException:  # such as Ctrl-C, after which a notebook carries on
            log.discard(self)
            raise
        stack = log.stack
        region, tally, start_ns, before = frame = stack.pop() if stack else NO_FRAME
        if stack or region is not self or tally is not log.tally or log.is_eventful:
            heading = log.heading(self, frame, is_raising=kind is not None)
            if not heading:
                return
            # Make room as far out as possible, where the pause is in the fewest regions' wall time.
            limit = log.full - (log.spare >> len(stack))
        else:
            heading, limit = self._plain_heading, log.nearly_full
        pack, offset = log.pack, log.offset
        pack(log.buffer, offset, heading, start_ns, before, end_ns, after)
        log.offset = offset = offset + log.row_bytes
        if not after or bank.evictions:
            log.revive()
        if offset >= limit or end_ns >= log.due_ns:
            log.make_room()

    def __call__[**Parameters, Result](
        self, function: Callable[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        refuse_suspending(function)

        @functools.wraps(function)
        def counted(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with self:
                return function(*args, **kwargs)

        return counted

    def new_order(self, turns: int) -> Iterator[int]:
        """A thread's endless order of turns. Each thread starts on another, in case it runs the region only once."""
        first = next(self._threads) % turns
        shifted = [*range(first, turns), *range(first)]
        # Each name begins at a round of its own, or one unlucky order would mislead for all names alike.
        order = itertools.chain.from_iterable(itertools.repeat(_rounds(turns)))
        skipped = self.number * _ROUNDS_APART % _ROUNDS * turns
        return map(shifted.__getitem__, itertools.islice(order, skipped, None))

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
