"""The switch engine: a loop on absolute deadlines that reads and switches prepared sets."""

from collections.abc import Sequence
from time import monotonic_ns

from pmuscope.capture.engine import NEVER
from pmuscope.capture.hotplug import Departures
from pmuscope.capture.lanes import Lane, RotatingLane, SteadyLane
from pmuscope.durations import format_duration
from pmuscope.plan.model import Plan, Rotation
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

_MOST_BUSY = 0.10  # of a slice, spent reading and switching
_CROWDED_BUSY = 0.03  # lower for the cost that comes from many threads, which are held up meanwhile
_NOTABLY_LONGER = 1.1
_SWEEP_TICKS = 397  # in this many ticks the deadlines slide by a whole slice, and then back
_FAR_OVER = 2
_PATIENT_REVIEWS = 8
_TICKS_PER_REVIEW = 9


class SwitchEngine:
    def __init__(
        self,
        plan: Plan,
        rotations: Sequence[Rotation],
        layout: Layout,
        health: Health,
        *,
        on_exec: bool = False,
        member_fields: dict[str, int] | None = None,
    ) -> None:
        self.due_ns = self._stopped_ns = NEVER
        self.lanes: list[Lane] = []
        self._plan, self._health = plan, health
        self._slice_ns = plan.slice_ns
        self._costs_ns: list[int] = []
        self._ticks = self._lengthened_ticks = self._reviews_over = 0
        try:
            for rotation in rotations:
                kind = RotatingLane if rotation.rotates else SteadyLane
                self.lanes.append(kind(rotation, layout, health, on_exec, member_fields or {}))
        except BaseException:
            self.close()
            raise
        self.lanes = [lane for lane in self.lanes if lane.stations]
        self._ticking = [lane for lane in self.lanes if lane.rotation.engine == "switch"]
        self._rotates = any(lane.rotation.rotates for lane in self.lanes)
        self._slices_per_tick = sum(len(lane.stations) for lane in self._ticking)

    def start(self) -> None:
        self._started_ns = monotonic_ns()
        for lane in self.lanes:
            lane.start()
        if self._ticking:
            self.due_ns = self._started_ns + self._slice_ns

    def step(self, now_ns: int) -> None:
        for lane in self._ticking:
            lane.tick()
        self._count_tick(now_ns)
        if not self._plan.slice_is_explicit:
            self._costs_ns.append(monotonic_ns() - now_ns)
            if len(self._costs_ns) == _TICKS_PER_REVIEW:
                self._review_slice()

    def _count_tick(self, now_ns: int) -> None:
        deadlines = max(now_ns - self.due_ns, 0) // self._slice_ns + 1
        self.due_ns += deadlines * self._slice_ns
        if self._rotates:
            # Nothing counts during a switch, so switches must not keep to one phase of a periodic program.
            self.due_ns += self._slice_ns // _SWEEP_TICKS * (1 if self._ticks // _SWEEP_TICKS % 2 else -1)
        self._ticks += 1
        self._lengthened_ticks += self._slice_ns > self._plan.slice_ns
        self._health.slices_due += deadlines * self._slices_per_tick
        self._health.slices_delivered += self._slices_per_tick

    def _review_slice(self) -> None:
        """Each read and switch visits every thread, so the cost changes as the target starts and ends threads."""
        costs_ns, self._costs_ns = sorted(self._costs_ns), []
        least_ns, usual_ns = costs_ns[0], costs_ns[_TICKS_PER_REVIEW // 3]  # too low to hold a preemption
        allowed_ns = self._plan.slice_ns * _MOST_BUSY
        self._reviews_over = self._reviews_over + 1 if usual_ns > allowed_ns else 0
        # Many threads make every tick dear, and a busy machine only some.
        if least_ns > _FAR_OVER * allowed_ns:
            wanted_ns = int((least_ns - allowed_ns) / _CROWDED_BUSY)
        elif self._reviews_over >= _PATIENT_REVIEWS:
            wanted_ns = int(usual_ns / _MOST_BUSY)
        else:
            wanted_ns = self._plan.slice_ns
        self.due_ns += wanted_ns - self._slice_ns
        self._slice_ns = wanted_ns

    def close_out(self, departures: Departures) -> None:
        for lane in self.lanes:
            lane.close_out(departures)

    def flush(self) -> list[Slices]:
        blocks = [block for lane in self.lanes for block in lane.flush()]
        if self._stopped_ns != NEVER:
            for lane in self.lanes:
                lane.report()
        if self._ticks:
            self._report(min(monotonic_ns(), self._stopped_ns) - self._started_ns)
        return blocks

    def stop(self) -> None:
        for lane in self.lanes:
            lane.stop()
        self._stopped_ns = monotonic_ns()
        if self._ticking:
            self._count_tick(self._stopped_ns)
        unsliced = sum(len(lane.stations) for lane in self.lanes) - self._slices_per_tick
        self._health.slices_due += unsliced
        self._health.slices_delivered += unsliced
        self.due_ns = NEVER

    def _report(self, elapsed_ns: int) -> None:
        health = self._health
        mean_ns = elapsed_ns // self._ticks
        achieved_ns = mean_ns if mean_ns > _NOTABLY_LONGER * self._plan.slice_ns else self._plan.slice_ns
        rotating = [lane for lane in self.lanes if isinstance(lane, RotatingLane)]
        if rotating or not health.revisit_ns:
            health.slice_ns = achieved_ns
        if rotating:
            health.revisit_ns = elapsed_ns // self._ticks * max(len(lane.rotation.sets) for lane in rotating)
            health.switching_share = max(lane.switching_share(elapsed_ns) for lane in rotating)
        if self._stopped_ns != NEVER and self._lengthened_ticks and achieved_ns > self._plan.slice_ns:
            health.note(
                f"The slice was lengthened to {format_duration(achieved_ns)} on average, to keep reading and "
                f"switching under {_MOST_BUSY:.0%} of it. --slice overrides this."
            )

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()
