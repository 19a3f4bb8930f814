"""One live run: starts the target and the engines, and yields slices until it is over."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic_ns

import numpy as np

from pmuscope.capture import threads
from pmuscope.capture.engine import NEVER, Engine, Outlet
from pmuscope.capture.hotplug import CpuWatch, Departures, UnitWatch
from pmuscope.capture.launch import Launch
from pmuscope.capture.request import Prepared, event_infos
from pmuscope.capture.switch_engine import SwitchEngine
from pmuscope.capture.target import Places
from pmuscope.durations import MS
from pmuscope.errors import AccessError
from pmuscope.linux import access, syscalls
from pmuscope.plan.describe import describe_plan
from pmuscope.plan.model import Place, Rotation
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Flag, Slices
lazy from pmuscope.capture.ring_engine import RingEngine
lazy from pmuscope.linux.settings import held_settings

FLUSH_NS = 500 * MS
_MUX_INTERVAL = "perf_event_mux_interval_ms"
_ATTACH_ATTEMPTS = 4


@dataclass
class _Watched:
    """A rotation at a place that can go offline."""

    rotation: Rotation
    place: Place
    cpus: set[int]  # any of which brings it back
    since_ns: int = NEVER  # the start of the offline time that is not yet marked


class Session(Launch):
    """Use it in a `with` block, and iterate `batches()` once. Leaving the block closes the events, which for
    hundreds of tracepoints takes seconds, so show the results before that."""

    def __init__(self, prepared: Prepared, announce: Callable[[str], None] = lambda text: None) -> None:
        super().__init__()
        self._request, self._plan, self._pmus = prepared.request, prepared.plan, prepared.resolver.pmus
        self._announce = announce
        self._engines: list[Engine] = []
        self._ring_engines: list[RingEngine] = []
        self._counting: list[_Watched] = []
        self._outages: list[_Watched] = []
        self._units = self.enter_context(contextlib.closing(UnitWatch()))
        self._watch: CpuWatch | None = None
        target = self._request.target
        self.health = Health(notes=list(self._plan.notes))
        self.layout = Layout(events=event_infos(self._plan, target), metrics=list(self._plan.metrics))
        try:
            self._launch(target)
            self._attach()
            for device in prepared.devices:
                self._adopt(device.open(self.layout, self.health))
            self.callback(self._ending.close)
        except BaseException:
            self.close()
            raise
        self.layout.topology = {cpu: dict(keys) for cpu, keys in self._places.topology.items()}
        self.layout.about |= {
            "host": os.uname().nodename,
            "kernel": os.uname().release,
            "target": target.describe(),
        }
        self.layout.about["cpuid"] = prepared.resolver.catalog.cpu_id
        self._tell_merging(is_split=False)  # a killed recorder never gets as far as the split
        self.layout.about["plan"] = describe_plan(
            replace(self._plan, rotations=self._rotations), prepared.devices
        )

    def _tell_merging(self, *, is_split: bool) -> None:
        self.layout.about["threads_merged"] = any(
            place.inherit and not (is_split and threads.can_split(rotation))
            for rotation in self._rotations
            for place in rotation.places[:1]
        )

    def _adopt(self, engine: Engine) -> None:
        self._engines.append(engine)
        self.callback(engine.close)

    def _current_places(self) -> Places:
        return Places(self._request.target, self._pmus, command_pid=self.command.pid if self.command else 0)

    def _attach(self) -> None:
        """Open everything. A thread born meanwhile may or may not have inherited its events, so then start over."""
        target = self._request.target
        for attempt in range(1, _ATTACH_ATTEMPTS + 1):
            self._places = self._current_places()
            self._rotations = [
                replace(one, places=self._places.of(one.pmu)) if one.places[0].tid != -1 else one
                for one in self._plan.rotations
            ]
            self._open_engines(self._rotations, on_exec=target.watches_command and not self._request.delay_ns)
            known = {tid for tid, _, _ in self._places.threads}
            if not target.pids or {tid for tid, _, _ in self._current_places().threads} <= known:
                break
            if attempt == _ATTACH_ATTEMPTS:
                self.health.note(
                    "The target started threads while it was being attached to. Some may be missed."
                )
                break
            while self._engines:
                self._engines.pop().close()
            self._ring_engines.clear()
        if not target.watches_tasks and self._rotations:
            self._watch = CpuWatch(self._places.cpus, target.cpus, self._places.spared_cpus)
            self.callback(self._watch.close)
            self._watch_places(self._rotations)
        self._hold_mux_intervals()

    def _open_engines(self, rotations: Sequence[Rotation], *, on_exec: bool = False) -> None:
        rotations = [rotation for rotation in rotations if rotation.places]
        splits = self._request.split_by_thread
        others = len(self._places.cpus) * (2 + len(self._places.threads) * bool(splits))
        others += sum(2 * len(rotation.places) for rotation in rotations if rotation.pmu.is_uncore)
        access.reserve_descriptors(sum(rotation.descriptors for rotation in rotations) + others)
        if ringed := [rotation for rotation in rotations if rotation.engine == "ring"]:
            self._ring_engines.append(RingEngine(self._plan, ringed, self.layout, self.health))
            self._adopt(self._ring_engines[-1])
        if looped := [rotation for rotation in rotations if rotation.engine != "ring"]:
            fields = threads.member_fields() if splits else None
            engine = SwitchEngine(
                self._plan, looped, self.layout, self.health, on_exec=on_exec, member_fields=fields
            )
            self._adopt(engine)
            if splits:
                self._adopt(threads.ThreadSplit(engine.lanes, self._places.cpus, self.layout, self.health))

    def _hold_mux_intervals(self) -> None:
        wanted = {
            rotation.pmu.path(_MUX_INTERVAL): str(rotation.slot_ns // MS)
            for rotation in self._rotations
            if rotation.slot_ns and self._plan.slice_is_explicit
        }
        if not wanted:
            return
        try:
            self._ending.enter_context(held_settings(wanted, shared=True))
            note = f"{_MUX_INTERVAL} is {min(wanted.values())} for this run, to honour --slice, and is then restored."
        except AccessError as error:
            note = f"The kernel rotates at its own pace, not at --slice. {error}"
        self._announce(note)
        self.health.note(note)

    def batches(self, flush_ns: int = FLUSH_NS) -> Iterator[list[Slices]]:
        """Count, yielding new slices at least every `flush_ns`. `health.complete` is set before the last batch."""
        syscalls.wake_promptly(any(one.engine == "switch" for one in self._rotations))
        try:
            self._begin()
            start_ns, engines, sleep_until = self.layout.start_ns, self._engines, self.stopper.sleep_until
            end_ns = start_ns + (self._request.duration_ns or NEVER)
            flush_ns = min([flush_ns, *(engine.flush_ns for engine in self._ring_engines)])
            flush_at_ns = start_ns + flush_ns
            while sleep_until(min(flush_at_ns, end_ns, *[engine.due_ns for engine in engines])):
                now_ns = monotonic_ns()
                if now_ns >= end_ns:
                    break
                for engine in engines:
                    if now_ns >= engine.due_ns:
                        engine.step(now_ns)
                if now_ns >= flush_at_ns:
                    flush_at_ns += ((now_ns - flush_at_ns) // flush_ns + 1) * flush_ns
                    if self.stopper.is_over():
                        break
                    yield self._flush(self._follow_hotplug(), now_ns)
            for engine in engines:
                engine.stop()
            now_ns = monotonic_ns()
        finally:
            syscalls.wake_promptly(False)
        gaps = self._follow_hotplug(ending=True)
        for split in (engine for engine in engines if isinstance(engine, threads.ThreadSplit)):
            # A thread reports its counts only as it ends. Ending may take long, so the slices go out first.
            if self._request.target.watches_command and not (self.command and self.command.has_ended()):
                yield self._flush([], now_ns)
                self.finish()
            split.restate(now_ns)
        self._tell_merging(is_split=bool(self._request.split_by_thread))
        self.health.complete = True
        yield self._flush(gaps, now_ns)

    def _begin(self) -> None:
        if self._request.delay_ns:
            if self.command:
                self.command.release()
            if not self.stopper.sleep_until(monotonic_ns() + self._request.delay_ns):
                self.health.note("The run ended before the -D delay did, so nothing was counted.")
        self.layout.start_ns, self.layout.wall_start_ns = monotonic_ns(), time.time_ns()
        for engine in self._engines:
            engine.start()
        if self.command and not self._request.delay_ns:
            self.command.release()

    def _flush(self, gaps: list[Slices], now_ns: int) -> list[Slices]:
        by_set: dict[int, list[Slices]] = {}
        for block in [*(block for engine in self._engines for block in engine.flush()), *gaps]:
            by_set.setdefault(block.set_id, []).append(block)
        self.health.duration_ns = now_ns - self.layout.start_ns
        self.health.cpu_time_ns = time.process_time_ns()
        return [Slices.join(blocks) for blocks in by_set.values()]

    def _follow_hotplug(self, *, ending: bool = False) -> list[Slices]:
        """Reopen on CPUs that came back, and return slices that mark the time for which CPUs were away."""
        if not self._watch:
            return []
        if cpus := self._watch.departures():
            self._close_out(Departures(cpus, self._units.losses()))
        outages = self._outages
        if not ending and (arrived := self._watch.arrivals()):
            self._outages = [outage for outage in outages if arrived.isdisjoint(outage.cpus)]
            self._reopen_on(arrived)
        now_ns, gaps = monotonic_ns(), []
        for outage in outages:
            for members in outage.rotation.sets:
                zeros = np.zeros((len(members), 1), np.int64)
                gap = Slices.build(0, 0, outage.since_ns, now_ns, zeros, running_ns=0, flags=Flag.OFFLINE)
                gaps += Outlet(self.layout, members, [outage.place]).publish(gap)
            outage.since_ns = now_ns
        return gaps

    def _close_out(self, departures: Departures) -> None:
        for cpu in departures.cpus:
            self.health.note(f"CPU {cpu} was offline for a while. That time is a gap, and is not estimated.")
        for ring_engine in self._ring_engines:
            ring_engine.close_out(departures)
        for engine in self._engines:
            if isinstance(engine, SwitchEngine):
                engine.close_out(departures)
        counting, self._counting = self._counting, []
        for watched in counting:
            watched.since_ns = departures.stopped_ns(watched.rotation.pmu, watched.place)
            (self._counting if watched.since_ns == NEVER else self._outages).append(watched)

    def _watch_places(self, rotations: Sequence[Rotation]) -> None:
        self._units.add(rotations)
        self._counting += [
            _Watched(one, place, self._places.served_by(one.pmu, place) if one.pmu.is_uncore else {place.cpu})
            for one in rotations
            for place in one.places
        ]

    def _reopen_on(self, cpus: set[int]) -> None:
        self._places = self._current_places()
        self.layout.topology |= {cpu: dict(keys) for cpu, keys in self._places.topology.items()}
        rotations = []
        for rotation in self._plan.rotations:
            places = self._places.of(rotation.pmu)
            # A unit that only moved here has brought its events along.
            if not rotation.pmu.is_uncore or len(places) > self._units.count(rotation.pmu):
                rotations.append(
                    replace(rotation, places=tuple(place for place in places if place.cpu in cpus))
                )
        running = len(self._engines)
        try:
            self._open_engines(rotations)
        except AccessError as error:
            self.health.note(f"A CPU that came online is not counted. {error}")
        self._watch_places(rotations)
        for engine in self._engines[running:]:
            engine.start()
