"""One live run: starts the target and the engines, and yields slices until it is over."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic_ns
from typing import TYPE_CHECKING

import numpy as np

from pmuscope.capture import threads
from pmuscope.capture.engine import NEVER, Engine, Outlet
from pmuscope.capture.hotplug import CpuWatch
from pmuscope.capture.launch import Launch
from pmuscope.capture.request import Prepared, event_infos
from pmuscope.capture.switch_engine import SwitchEngine
from pmuscope.capture.target import Places
from pmuscope.durations import MS
from pmuscope.errors import AccessError
from pmuscope.linux import access, syscalls
from pmuscope.plan.describe import describe_plan
from pmuscope.plan.model import Rotation
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Flag, Slices

if TYPE_CHECKING:
    from pmuscope.capture.ring_engine import RingEngine

FLUSH_NS = 500 * MS
_MUX_INTERVAL = "perf_event_mux_interval_ms"
_ATTACH_ATTEMPTS = 4


class Session(Launch):
    """Use it in a `with` block, and iterate `batches()` once. Leaving the block closes the events, which for
    hundreds of tracepoints takes seconds, so show the results before that."""

    def __init__(self, prepared: Prepared, announce: Callable[[str], None] = lambda text: None) -> None:
        super().__init__()
        self._request, self._plan, self._pmus = prepared.request, prepared.plan, prepared.resolver.pmus
        self._announce = announce
        self._engines: list[Engine] = []
        self._ring_engines: list[RingEngine] = []
        self._offline_since: dict[int, int] = {}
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
        self._hold_mux_intervals()

    def _open_engines(self, rotations: Sequence[Rotation], *, on_exec: bool = False) -> None:
        rotations = [rotation for rotation in rotations if rotation.places]
        splits = self._request.split_by_thread
        others = len(self._places.cpus) * (2 + len(self._places.threads) * bool(splits))
        access.reserve_descriptors(sum(rotation.descriptors for rotation in rotations) + others)
        if ringed := [rotation for rotation in rotations if rotation.engine == "ring"]:
            from pmuscope.capture.ring_engine import RingEngine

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
        from pmuscope.linux.settings import held_settings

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
        for cpu, since_ns in self._watch.departures().items():
            self._offline_since[cpu] = since_ns
            self.health.note(f"CPU {cpu} was offline for a while. That time is a gap, and is not estimated.")
            for engine in self._ring_engines:
                engine.close_out(cpu)
        arrived = set() if ending else self._watch.arrivals()
        if arrived:
            self._reopen_on(arrived)
        now_ns, gaps = monotonic_ns(), []
        for cpu, since_ns in self._offline_since.items():
            for rotation in self._rotations:
                places = [
                    place for place in rotation.places if place.cpu == cpu and not rotation.pmu.is_uncore
                ]
                for members in rotation.sets if places else ():
                    zeros = np.zeros((len(members), len(places)), np.int64)
                    gap = Slices.build(
                        0, np.arange(len(places)), since_ns, now_ns, zeros, running_ns=0, flags=Flag.OFFLINE
                    )
                    gaps += Outlet(self.layout, members, places).publish(gap)
        self._offline_since = {cpu: now_ns for cpu in self._offline_since if cpu not in arrived}
        return gaps

    def _reopen_on(self, cpus: set[int]) -> None:
        self._places = self._current_places()
        self.layout.topology |= {cpu: dict(keys) for cpu, keys in self._places.topology.items()}
        rotations = []
        for rotation in self._plan.rotations:
            places = self._places.of(rotation.pmu)
            # Drivers move a unit's events to another of its CPUs. They stop only if none is left.
            if not rotation.pmu.is_uncore or all(
                self._places.served_by(rotation.pmu, place) <= cpus for place in places if place.cpu in cpus
            ):
                rotations.append(
                    replace(rotation, places=tuple(place for place in places if place.cpu in cpus))
                )
        running = len(self._engines)
        try:
            self._open_engines(rotations)
        except AccessError as error:
            self.health.note(f"A CPU that came online is not counted. {error}")
        for engine in self._engines[running:]:
            engine.start()
