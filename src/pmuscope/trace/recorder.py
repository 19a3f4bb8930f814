"""One recording: starts the target, polls the sink, drains the rings and keeps the loss account.

An ETR hands over its buffer only when the last source that uses it stops, and then into that source's ring.
So a poll stops every source, restarts them, and drains while the sink refills.
"""

import contextlib
import select
from collections.abc import Callable
from time import monotonic_ns
from typing import BinaryIO

from pmuscope.capture.launch import Launch
from pmuscope.capture.target import Places
from pmuscope.durations import MS
from pmuscope.linux import abi, syscalls, tasks
from pmuscope.trace import existing
from pmuscope.trace.account import Account, Harvest
from pmuscope.trace.budget import Tuner
from pmuscope.trace.channels import Channels, switch
from pmuscope.trace.output import Output
from pmuscope.trace.setup import Setup

_LONGEST_WAIT_NS = 50 * MS  # between looks at whether the run is over
_NEVER = 1 << 62


class Recorder(Launch):
    """Use it in a `with` block, and call `record` once."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup, self._request = setup, setup.request
        target = self._request.target
        try:
            self._launch(target)
            if self._request.strobing:
                self.enter_context(self._request.strobing.applied(setup.pmu))
            self._places = Places(
                target, setup.resolver.pmus, command_pid=self.command.pid if self.command else 0
            )
            self._channels = self.enter_context(Channels(setup, self._places))
        except BaseException:
            self.close()
            raise
        channels = self._channels.all
        self.budget = setup.budget(channels[0].aux.size)
        self.account = Account(channels[0].aux.size)
        self._sources = [fd for channel in channels for fd in channel.trace_fds]
        # A source's room is fixed when it starts. Where the next flush cannot be steered to an empty ring,
        # because there is one ring or the scheduler chooses, the rings must be emptied before the restart.
        self._rotates = len(channels) > 1 and not target.watches_tasks and not setup.has_interrupt
        self._wakeups = select.poll()
        self._spare_fds = {channel.trace_fds[0]: channel.trace_fds[1:] for channel in channels}
        for fd in self._spare_fds:
            self._wakeups.register(fd, select.POLLIN)

    def record(self, file: BinaryIO, progress: Callable[[int], None] = lambda elapsed_ns: None) -> None:
        """Trace into the file, which is closed at the end, until the run is over."""
        target = self._request.target
        tid = self._places.threads[0][0] if target.watches_tasks else -1
        with contextlib.closing(Output(file, self._setup, self._channels, tid)) as self._output:
            syscalls.wake_promptly(True)
            try:
                self._begin()
                self._trace(progress)
            finally:
                syscalls.wake_promptly(False)
                switch(self._sources, abi.EVENT_IOC_DISABLE)
            self.account.enter(monotonic_ns() - self._start_ns, self._output.harvest({}))

    def _begin(self) -> None:
        target = self._request.target
        if not self._channels.trace.attr.exclude_kernel:
            self._output.describe(existing.describe_kernel())
        if not target.watches_command:
            switch([fd for channel in self._channels.all for fd in channel.side_fds], abi.EVENT_IOC_ENABLE)
            named = {tasks.process_of(task) or task for task in (*target.pids, *target.tids)}
            self._output.describe(existing.describe_processes(sorted(named) or existing.every_process()))
        if self._request.delay_ns:
            if self.command:
                self.command.release()
            until_ns = monotonic_ns() + self._request.delay_ns
            while monotonic_ns() < until_ns and self._wait(until_ns):
                self.account.total.add(self._output.harvest({}))
        if self.command and self._channels.on_exec:
            self.command.release()
        self._start_ns = monotonic_ns()
        if not self._channels.on_exec:
            switch(self._sources, abi.EVENT_IOC_ENABLE)
            if self.command and not self._request.delay_ns:
                self.command.release()

    def _trace(self, progress: Callable[[int], None]) -> None:
        end_ns = self._start_ns + (self._request.duration_ns or _NEVER)
        tuner = Tuner(self.budget.period_ns or _NEVER, fixed=self._request.poll_ns is not None)
        filling_since_ns = revive_at_ns = self._start_ns
        since_poll = Harvest()
        while (
            self._wait(min(filling_since_ns + tuner.period_ns, end_ns))
            and (now_ns := monotonic_ns()) < end_ns
        ):
            due_in_ns = filling_since_ns + tuner.period_ns - now_ns
            if 0 < due_in_ns < MS:
                continue
            if due_in_ns <= 0:
                restarted_ns, harvest = self._poll()
                since_poll.add(harvest)
                fill = since_poll.largest / self.account.buffer_bytes
                tuner.observe(now_ns - filling_since_ns, fill, wrapped=since_poll.wraps > 0)
                filling_since_ns, since_poll = restarted_ns, Harvest()
            else:
                harvest = self._output.harvest({})
                since_poll.add(harvest)
                if harvest != Harvest():
                    self.account.enter(now_ns - self._start_ns, harvest)
            # The kernel disables an event that reports TRUNCATED, and silently one that starts on a full ring.
            # One that fails to start would wake this loop at once, so without new room, wait a while.
            if harvest.bytes or now_ns >= revive_at_ns:
                switch(self._sources, abi.EVENT_IOC_ENABLE)
                revive_at_ns = now_ns + _LONGEST_WAIT_NS
            progress(now_ns - self._start_ns)

    def _poll(self) -> tuple[int, Harvest]:
        stopped_ns = monotonic_ns()
        switch(self._sources, abi.EVENT_IOC_DISABLE)
        taken = {} if self._rotates else {channel: channel.aux.drain() for channel in self._channels.all}
        switch(self._sources, abi.EVENT_IOC_ENABLE)
        restarted_ns = monotonic_ns()
        harvest = self._output.harvest(taken)
        self.account.enter(restarted_ns - self._start_ns, harvest, restarted_ns - stopped_ns)
        if self._rotates:
            self._sources.append(self._sources.pop(0))
        return restarted_ns, harvest

    def _wait(self, deadline_ns: int) -> bool:
        """Sleep until a ring needs draining, or the deadline at the latest. False if the run is over."""
        wait_ns = min(max(deadline_ns - monotonic_ns(), 0), _LONGEST_WAIT_NS)
        if wait_ns < MS:  # which poll() would round up
            self.stopper.sleep_until(deadline_ns)
        for fd, state in self._wakeups.poll(wait_ns // MS):
            if state & select.POLLHUP:  # its thread has ended. Any other event of the ring can stand in.
                self._wakeups.unregister(fd)
                if spare := self._spare_fds.pop(fd):
                    self._spare_fds[spare[0]] = spare[1:]
                    self._wakeups.register(spare[0], select.POLLIN)
        return not self.stopper.is_over()
