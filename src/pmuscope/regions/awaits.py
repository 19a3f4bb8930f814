"""Noticing that an asyncio task was suspended inside a region, while other work had the thread's counters."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary


class AwaitGuard:
    """Takes a suspended task's regions off the thread's stack, so that they are neither counted nor nested in.

    A callback waits in the loop's queue. It is ahead of any resumption, so it runs during every suspension.
    """

    def __init__(self, stack: list[Any]) -> None:
        self._stack = stack
        self._loop: asyncio.AbstractEventLoop | None = None  # the one that has the callback
        self._task: asyncio.Task[Any] | None = None
        self._depth = 0  # of the stack, below that task's regions
        self._dropped: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()

    def watch(self) -> bool:
        """Call this at each edge of a region. Returns whether an asyncio task is running."""
        if self._loop is None or not self._loop.is_running():
            self._loop = asyncio._get_running_loop()
            if self._loop:
                self._loop.call_soon(self._loop_turned)
        task = asyncio.current_task(self._loop) if self._loop else None
        if task is not self._task:
            self._follow(task)
        return task is not None

    def innermost_was_dropped(self) -> bool:
        """Whether the region that the running task now leaves was open across a suspension."""
        self.watch()
        if not self._task or len(self._stack) > self._depth or not self._dropped.get(self._task):
            return False
        self._dropped[self._task] -= 1
        return True

    def _loop_turned(self) -> None:
        self._loop = None
        self._follow(None)

    def _follow(self, task: asyncio.Task[Any] | None) -> None:
        if self._task and len(self._stack) > self._depth:
            self._dropped[self._task] = self._dropped.get(self._task, 0) + len(self._stack) - self._depth
            del self._stack[self._depth :]
        self._task, self._depth = task, len(self._stack)
