"""Several runs of one request, presented as one session.

The runs follow one another on one clock. Each has channels of its own, with a `run` key that counts from 1,
and `about["run_durations_ns"]` has an entry for each run that came to its end.
"""

import contextlib
import resource
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pmuscope.capture.groups import OpenError, open_event
from pmuscope.capture.request import Prepared
from pmuscope.capture.session import FLUSH_NS, Session
from pmuscope.capture.stopping import Stopper
from pmuscope.capture.target import OWN_THREAD, Target
from pmuscope.errors import AccessError, PmuscopeError
from pmuscope.linux import abi, access, syscalls
from pmuscope.plan.model import Place
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

MOST_RUNS = 1000
_ADDED_UP = ("slices_due", "slices_delivered", "records_lost", "throttles")


def open_session(
    prepared: Prepared, runs: int, announce: Callable[[str], None] = lambda text: None
) -> Session | RepeatedSession:
    if not 1 <= runs <= MOST_RUNS:
        raise PmuscopeError(f"-r takes a number of runs from 1 to {MOST_RUNS:,}.")
    if runs == 1:
        return Session(prepared, announce)
    if not (prepared.request.target.command or prepared.request.duration_ns):
        raise PmuscopeError("-r needs something that ends. Give a command after --, or --duration.")
    return RepeatedSession(prepared, runs, announce)


class RepeatedSession(contextlib.ExitStack):
    """Used as a Session is. `health.duration_ns` reaches from the first run's start to the last one's end."""

    def __init__(self, prepared: Prepared, runs: int, announce: Callable[[str], None]) -> None:
        super().__init__()
        self._prepared, self._runs = prepared, runs
        self._descriptor_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._statuses: list[int] = []
        self._set_ids: dict[tuple[int, ...], int] = {}
        self._channels: list[int] = []  # for each of the current run's own channels
        self._earlier = Health()  # of the runs before the current one
        self.layout, self.health = Layout(about={"run_durations_ns": []}), Health()
        try:
            self._between_runs = self.enter_context(Stopper(Target(), None))
            self._current = self.enter_context(contextlib.ExitStack())
            self._session = self._current.enter_context(Session(prepared, announce))
            self._keep_tracepoints_registered()
        except BaseException:
            self.close()
            raise
        self.command = self._session.command
        self._follow_layout()

    def _keep_tracepoints_registered(self) -> None:
        """Closing a tracepoint's last event takes milliseconds. One that stays open spares each run that."""
        encodings = (one for event in self._prepared.plan.events for one in event.encodings)
        ids = {one.config for one in encodings if one.type == abi.TYPE_TRACEPOINT}
        soft, hard = self._descriptor_limits
        self._descriptor_limits = (min(soft + len(ids), hard), hard)
        with contextlib.suppress(OpenError, AccessError):
            access.reserve_descriptors(len(ids))
            for config in ids:
                fields = {"type": abi.TYPE_TRACEPOINT, "config": config, "disabled": 1, "exclude_kernel": 1}
                self.callback(syscalls.close, open_event(fields, Place(OWN_THREAD), "a tracepoint"))

    def batches(self, flush_ns: int = FLUSH_NS) -> Iterator[list[Slices]]:
        while True:
            for blocks in self._session.batches(flush_ns):
                self._follow_layout()
                self._follow_health()
                if self._session.health.complete:
                    self._end_run()
                yield [self._renumbered(block) for block in blocks]
            if self.health.complete:
                return
            if not self._open_next():
                self._end_early()
                yield []
                return

    def finish(self) -> int:
        """The first exit status that was not 0."""
        return next(filter(None, self._statuses), 0)

    def _open_next(self) -> bool:
        signalled = self._session.stopper.signalled
        self._current.close()
        if signalled or self._between_runs.signalled:
            return False
        # Each command starts under the same limit, whatever the run before it needed.
        resource.setrlimit(resource.RLIMIT_NOFILE, self._descriptor_limits)
        try:
            self._session = self._current.enter_context(Session(self._prepared))
        except PmuscopeError as error:
            self.health.note(f"Run {len(self._statuses) + 1} could not start. {error}")
            self._statuses.append(error.exit_status)
            return False
        self._channels, self._earlier = [], replace(self.health)
        return not self._between_runs.signalled

    def _end_run(self) -> None:
        session, about = self._session, self.layout.about
        interrupted = session.stopper.signalled
        self._statuses.append(session.finish())
        if not interrupted:
            about["run_durations_ns"] = [*about["run_durations_ns"], session.health.duration_ns]
            if self._statuses[-1]:
                self.health.note(f"The command failed with status {self._statuses[-1]} in at least one run.")
        if interrupted:
            self._end_early()
        elif len(self._statuses) == self._runs:
            self.health.complete = True

    def _end_early(self) -> None:
        self.health.complete = True
        self.health.note(f"Only {len(self.layout.about['run_durations_ns'])} of {self._runs} runs finished.")

    def _follow_layout(self) -> None:
        own, layout = self._session.layout, self.layout
        if not self._statuses:
            layout.start_ns, layout.wall_start_ns = own.start_ns, own.wall_start_ns
            layout.about |= own.about
        layout.events += own.events[len(layout.events) :]
        layout.metrics += own.metrics[len(layout.metrics) :]
        layout.topology |= own.topology
        for keys in own.channels[len(self._channels) :]:
            restated = {"restates": self._channels[int(keys["restates"])]} if "restates" in keys else {}
            self._channels.append(layout.channel(**keys | restated, run=len(self._statuses) + 1))

    def _follow_health(self) -> None:
        own, health = self._session.health, self.health
        for name in _ADDED_UP:
            setattr(health, name, self._earlier[name] + own[name])
        health.duration_ns = self._session.layout.start_ns + own.duration_ns - self.layout.start_ns
        health.slice_ns, health.revisit_ns = (
            own.slice_ns or health.slice_ns,
            own.revisit_ns or health.revisit_ns,
        )
        health.switching_share = max(own.switching_share, self._earlier.switching_share)
        health.cpu_time_ns = own.cpu_time_ns
        for note in own.notes:
            health.note(note)

    def _renumbered(self, block: Slices) -> Slices:
        events = self._session.layout.sets[block.set_id]
        if events not in self._set_ids:
            self._set_ids[events] = self.layout.add_set(events)
        return replace(block, set_id=self._set_ids[events], channel=np.array(self._channels)[block.channel])
