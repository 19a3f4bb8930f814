"""The switch engine's work on one rotation: log raw readings at each tick, and make slices of them later."""

import errno
from dataclasses import replace
from time import monotonic_ns

import numpy as np

from pmuscope.capture.engine import NEVER, Outlet, note_contention
from pmuscope.capture.groups import (
    COUNTS,
    DUMMY,
    ENABLED,
    RUNNING,
    Group,
    OpenError,
    Rotor,
    times_of,
)
from pmuscope.capture.hotplug import Departures
from pmuscope.capture.watchpoints import Registers, take_turns
from pmuscope.durations import MS
from pmuscope.plan.model import Place, Rotation
from pmuscope.plan.schedule import Schedule
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Ints, Slices, run_starts

_INTERRUPTED_NS = 40_000  # a switch holds a running program up for most of its time, but not beyond this
_HELD_UP_NS = 200_000
_MOST_TRAPPED = 0.95  # of a turn; beyond this, what is left is mostly the error of the trap's cost


class Station:
    """One place's sets, with the clocks that say for how long there was something to count there."""

    def __init__(
        self, rotation: Rotation, place: Place, names: list[str], on_exec: bool, member_fields: dict[str, int]
    ) -> None:
        self.place = place
        self.last_read_ns = 0
        self.starts_on_exec = on_exec and place.tid != -1
        start = {"enable_on_exec": int(self.starts_on_exec)}
        self.rotor = (
            Registers(rotation.sets, place, names, **start)
            if take_turns(rotation.sets)
            else Rotor(rotation.sets, place, names, member_fields, pinned=rotation.pinned, **start)
        )
        self.clocks: list[Group] = []
        # A group's own enabled time will not do if it is switched off, evicted, or tied to some CPUs.
        # Software sets always get their turn, so the turns themselves say, except for each thread's share.
        if rotation.pmu.is_software or (rotation.pmu.is_breakpoint and rotation.rotates):
            self.has_clock = rotation.rotates and bool(member_fields) and rotation.pmu.is_software
        else:
            self.has_clock = rotation.rotates or rotation.pinned or bool(place.only_on)
        wall_time_will_do = rotation.pmu.is_uncore and rotation.rotates
        try:
            for cpu in (place.only_on or (place.cpu,)) if self.has_clock and not wall_time_will_do else ():
                self.clocks.append(
                    Group([DUMMY | member_fields], replace(place, cpu=cpu), ["a clock"], **start)
                )
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        if not self.starts_on_exec:
            for group in (self.rotor.group, *self.clocks):
                group.enable()

    def stop(self) -> None:
        for group in (*self.clocks, self.rotor.group):
            group.disable()

    def exposure_ns(self) -> int:
        """The time so far in which there was something to count, or -1 if the readings say."""
        if not self.clocks:
            return monotonic_ns() if self.has_clock else -1
        total = 0
        for clock in self.clocks:
            total += times_of(clock.read())[1]
        return total

    def close(self) -> None:
        self.rotor.close()
        for clock in self.clocks:
            clock.close()


class Lane:
    """A rotation at all its places."""

    def __init__(
        self, rotation: Rotation, layout: Layout, health: Health, on_exec: bool, member_fields: dict[str, int]
    ) -> None:
        self.rotation = rotation
        self.stations: list[Station] = []
        self._layout, self._health = layout, health
        self._readings: list[bytes] = []
        self._times: list[int] = []
        self._lost_ns = self._planned_ns = 0
        names = [event.name for event in layout.events]
        try:
            for place in rotation.places:
                try:
                    self.stations.append(Station(rotation, place, names, on_exec, member_fields))
                except OpenError as error:
                    if error.errno != errno.ESRCH:  # a thread that has just ended
                        raise
        except BaseException:
            self.close()
            raise
        places = [station.place for station in self.stations]
        self._outlets = [Outlet(layout, members, places) for members in rotation.sets]
        self._stopped_ns = np.full(len(places), NEVER)
        # Where a CPU went offline, lost time is no competitor's doing.
        self._disturbed = np.zeros(len(places), bool)

    def start(self) -> None:
        for station in self.stations:
            station.start()
        self.tick(switch=False)
        if self.stations[0].starts_on_exec:
            # Nothing has been counted yet, so this reading holds from the start.
            self._times = [min(time_ns, self._layout.start_ns) for time_ns in self._times]

    def tick(self, switch: bool = True) -> None:
        raise NotImplementedError

    def flush(self) -> list[Slices]:
        raise NotImplementedError

    def stop(self) -> None:
        for station in self.stations:
            station.stop()
        self.tick(switch=False)

    def close_out(self, departures: Departures) -> None:
        places = [station.place for station in self.stations]
        stopped_ns = [departures.stopped_ns(self.rotation.pmu, place) for place in places]
        self._stopped_ns = np.minimum(self._stopped_ns, stopped_ns)
        self._disturbed |= [place.cpu in departures.cpus for place in places]

    def _publish(self, outlet: Outlet, block: Slices) -> list[Slices]:
        """A station's slices end where its events stopped. The time after that is marked as offline instead."""
        if self._disturbed.any():
            block = block.take(block.start_ns < self._stopped_ns[block.channel])
            block.end_ns = np.minimum(block.end_ns, self._stopped_ns[block.channel])
            span_ns = block.end_ns - block.start_ns
            block.enabled_ns = np.maximum(np.minimum(block.enabled_ns, span_ns), block.running_ns)
            block.gap_ns = np.minimum(block.gap_ns, span_ns)
        return outlet.publish(block) if len(block) else []

    def report(self) -> None:
        if not self.rotation.shares_counters:
            note_contention(self._health, self.rotation.pmu.name, self._lost_ns, self._planned_ns, 0.001)

    def close(self) -> None:
        for station in self.stations:
            station.close()

    def _logs(self, per_station: int, first_tick: int = 0) -> tuple[Ints, Ints]:
        """The logged readings and times, as [tick, station, …]."""
        stations, times_each = len(self.stations), per_station + 1
        data = b"".join(self._readings[first_tick * stations * per_station :])
        times = np.array(self._times[first_tick * stations * times_each :], np.int64).reshape(
            -1, stations, times_each
        )
        return np.frombuffer(data, np.int64).reshape(len(times), stations, per_station, -1), times

    def _keep_last_tick(self, per_station: int) -> None:
        del self._readings[: -len(self.stations) * per_station]
        del self._times[: -len(self.stations) * (per_station + 1)]


class SteadyLane(Lane):
    """One set that stays on. Its counts are cumulative, so a late tick only makes one slice longer."""

    _unobserved_ns: Ints | int = 0

    def tick(self, switch: bool = True) -> None:
        for station in self.stations:
            for _ in range(2):  # if this thread was held up, the time of the reading is in doubt
                before_ns = monotonic_ns()
                exposure, reading = station.exposure_ns(), station.rotor.group.read()
                now_ns = monotonic_ns()
                took_ns, usual_ns = now_ns - before_ns, station.last_read_ns
                station.last_read_ns = took_ns
                if took_ns < _HELD_UP_NS + 2 * usual_ns:
                    break
            self._readings.append(reading)
            self._times += (exposure, now_ns)

    def flush(self) -> list[Slices]:
        if len(self._readings) <= len(self.stations):
            return []
        readings, times = self._logs(1)
        self._keep_last_tick(1)
        readings, exposure, wall = readings[:, :, 0], times[..., 0], times[..., 1]
        running = np.diff(readings[..., RUNNING], axis=0)
        unobserved = np.diff(self._unobserved_so_far(readings, exposure), axis=0)
        self._lost_ns += int(unobserved[:, ~self._disturbed].sum())
        # While the kernel moves a unit's events, even their enabled time stops.
        if self.rotation.pmu.is_uncore:
            missing = np.diff(wall, axis=0) - running
            unobserved = np.where(self._disturbed & (missing > MS), missing, unobserved)
        self._planned_ns += int(running.sum() + unobserved.sum())
        counts = readings[..., COUNTS:]
        values = np.diff(counts, axis=0)
        levels = self._outlets[0].levels
        values[..., levels] = counts[1:, :, levels]
        block = Slices.build(
            0,
            np.arange(len(self.stations)).repeat(len(running)),
            wall[:-1].T.ravel(),
            wall[1:].T.ravel(),
            values.T.reshape(values.shape[2], -1),
            enabled_ns=(running + unobserved).T.ravel(),
            running_ns=running.T.ravel(),
        )
        return self._publish(self._outlets[0], block)

    def _unobserved_so_far(self, readings: Ints, exposure: Ints) -> Ints:
        if self.rotation.pmu.is_software:
            return np.zeros_like(exposure)
        if exposure[0, 0] < 0:
            return readings[..., ENABLED] - readings[..., RUNNING]
        # The clock starts after the group and is read before it, so it is ahead only by what was really lost.
        ahead = np.maximum(exposure - readings[..., RUNNING], self._unobserved_ns)
        unobserved: Ints = np.maximum.accumulate(ahead, axis=0)
        self._unobserved_ns = unobserved[-1]
        return unobserved


class RotatingLane(Lane):
    """Sets that take turns. The time between two turns is no part of either."""

    def start(self) -> None:
        sets = self.rotation.sets
        self._has_counters = not self.rotation.pmu.is_software
        # Clocks go on while the program is held up by a switch. Its hits do not.
        hits = [self._layout.events[one.event].hit_cost_ns > 0 for members in sets for one in members]
        self._stopped_share = 0.75 * sum(hits) / len(hits)
        self._first_count = self.stations[0].rotor.first_count
        self._width = 8 * (self._first_count + max(map(len, sets)))
        self._schedule = Schedule(len(sets), max(map(len, sets)))
        self._current = self._schedule.next_set()
        self._turns: list[int] = []  # the set that each logged tick opened
        self._learnt = 0
        self._ended = False
        self._switching_ns = 0
        super().start()
        # For each set and station: the exposure and the time at the end of its last turn.
        self._last_end = np.tile(self._logs(2)[1][0, :, :2], (len(sets), 1, 1))
        self._exposure_ns = self._last_end[0, :, 0].copy()

    def tick(self, switch: bool = True) -> None:
        following = self._schedule.next_set() if switch else self._current
        for station in self.stations:
            rotor, exposure = station.rotor, station.exposure_ns()
            if following == self._current:
                opening = closing = rotor.group.read()
                opened_ns = closed_ns = monotonic_ns()
            elif isinstance(rotor, Registers):
                closed_ns = monotonic_ns()
                opening = closing = rotor.switch_to(following)
                opened_ns = monotonic_ns()
            elif self._has_counters:
                # Running time includes programming the counters, so read at both ends of a turn while it is on.
                closing, closed_ns = rotor.group.read(), monotonic_ns()
                rotor.switch_to(following)
                opening, opened_ns = rotor.group.read(), monotonic_ns()
            else:
                # A set that is off can be read without interrupting the program.
                group = rotor.group
                group.disable()
                closed_ns = monotonic_ns()
                rotor.turn_on(following)
                opened_ns, opening = monotonic_ns(), rotor.group.last_reading
                closing = group.read()
            self._readings += (closing.ljust(self._width, b"\0"), opening.ljust(self._width, b"\0"))
            self._times += (exposure, closed_ns, opened_ns)
        self._current = following
        self._turns.append(following)
        if len(self._turns) - self._learnt > self._schedule.turns_per_lesson:
            self._learn()

    def _learn(self) -> None:
        readings, _ = self._logs(2, self._learnt)
        counts = (readings[1:, :, 0] - readings[:-1, :, 1])[..., self._first_count :].sum(axis=1, dtype=float)
        self._schedule.learn(np.array(self._turns[self._learnt : -1]), counts)
        self._learnt = len(self._turns) - 1

    def stop(self) -> None:
        super().stop()
        self._ended = True

    def flush(self) -> list[Slices]:
        if len(self._turns) < 2:
            return []
        if len(self._turns) - self._learnt > 1:
            self._learn()
        readings, times = self._logs(2)
        sets = np.array(self._turns[:-1])
        self._keep_last_tick(2)
        del self._turns[:-1]
        self._learnt = 0
        self._switching_ns += int((times[1:, :, 2] - times[1:, :, 1]).sum()) // len(self.stations)

        closing = readings[1:, :, 0]
        deltas, ends, opened = closing - readings[:-1, :, 1], times[1:, :, :2], times[:-1, :, 2]
        self._planned_ns += int(deltas[..., ENABLED].sum())
        if not self.stations[0].place.only_on:
            self._lost_ns += int((deltas[..., ENABLED] - deltas[..., RUNNING])[:, ~self._disturbed].sum())
        if self.rotation.trap_ns:
            self._take_out_traps(deltas)
        if not self.stations[0].has_clock:
            self._add_up_turns(deltas[..., RUNNING], times)
        if self._ended:  # every other set gets a last slice in which it saw nothing
            idle = np.delete(np.arange(len(self._outlets)), sets[-1])
            nothing = np.zeros((len(idle), *deltas.shape[1:]), np.int64)
            sets, deltas, closing = np.r_[sets, idle], np.r_[deltas, nothing], np.r_[closing, nothing]
            ends = np.r_[ends, ends[[-1] * len(idle)]]
            opened = np.r_[opened, ends[len(opened) :, :, 1]]
        order = np.argsort(sets, kind="stable")
        return self._slices(sets[order], deltas[order], closing[order], ends[order], opened[order])

    def _add_up_turns(self, running: Ints, times: Ints) -> None:
        """Put each tick's exposure into `times`: the turns so far, and the part of each switch that the program ran."""
        turn_ns, switch_ns = times[1:, :, 1] - times[:-1, :, 2], times[1:, :, 2] - times[1:, :, 1]
        # Each register is off for about half of its own part of the switch.
        if self.rotation.pmu.is_breakpoint:
            free_ns = switch_ns / (2 * len(self.stations[0].rotor.groups))
        else:
            free_ns = switch_ns - self._stopped_share * np.minimum(switch_ns, _INTERRUPTED_NS)
        unseen_ns = (free_ns * running / np.maximum(turn_ns, 1)).astype(np.int64)
        times[1:, :, 0] = self._exposure_ns + np.cumsum(running + unseen_ns, axis=0) - unseen_ns
        self._exposure_ns = times[-1, :, 0] + unseen_ns[-1]

    def switching_share(self, elapsed_ns: int) -> float:
        return self._switching_ns / max(elapsed_ns, self._switching_ns, 1)

    def _take_out_traps(self, deltas: Ints) -> None:
        """Scale by the program's own time. Otherwise it would seem to run as slowly as it does while watched."""
        trapped_ns = deltas[..., self._first_count :].sum(axis=-1) * self.rotation.trap_ns
        deltas[..., RUNNING] -= np.minimum(trapped_ns, (deltas[..., RUNNING] * _MOST_TRAPPED).astype(int))

    def _slices(self, sets: Ints, deltas: Ints, closing: Ints, ends: Ints, opened: Ints) -> list[Slices]:
        """One slice per turn, reaching back to the end of that set's previous turn. Turns come sorted by set."""
        firsts = run_starts(sets)
        lasts = np.r_[firsts[1:], len(sets)]
        starts = np.roll(ends, 1, axis=0)
        starts[firsts] = self._last_end[sets[firsts]]
        self._last_end[sets[firsts]] = ends[lasts - 1]
        running = deltas[..., RUNNING]
        # Where exposure is wall time, take it after the read, which waits while the kernel moves a unit.
        clock = int(self.stations[0].has_clock and not self.stations[0].clocks)
        enabled = np.maximum(ends[..., clock] - starts[..., clock], running)
        station = np.broadcast_to(np.arange(len(self.stations)), running.shape)
        zero = np.zeros_like(running)
        gap = opened - starts[..., 1]
        columns = np.stack([station, starts[..., 1], ends[..., 1], enabled, running, zero, gap, zero])
        blocks = []
        for index, first, last in zip(sets[firsts].tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            outlet = self._outlets[index]
            counts = slice(self._first_count, self._first_count + len(outlet.levels))
            values = np.where(outlet.levels, closing[first:last, :, counts], deltas[first:last, :, counts])
            fields = columns[:, first:last].transpose(0, 2, 1).reshape(len(columns), -1)
            blocks += self._publish(outlet, Slices(0, *[*fields, values.T.reshape(len(outlet.levels), -1)]))
        return blocks
