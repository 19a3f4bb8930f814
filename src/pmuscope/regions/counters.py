"""pmuscope.Counters"""

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, cast

lazy import pyarrow as pa

from pmuscope.analysis.grouping import By
from pmuscope.analysis.tables import totals_table
from pmuscope.capture.devices import RegionDevice, RegionPlan
from pmuscope.capture.request import Prepared, Request, event_infos, prepare
from pmuscope.capture.target import Target
from pmuscope.errors import EventError, PmuscopeError
from pmuscope.events.metric_inlining import DURATION
from pmuscope.events.resolver import Resolver
from pmuscope.files import Path
from pmuscope.plan.planner import Wishes
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.regions import results
from pmuscope.regions.bank import CLOSED, Bank
from pmuscope.regions.calibration import calibrate
from pmuscope.regions.ledger import Ledger
from pmuscope.regions.log import ThreadLog
from pmuscope.regions.passes import Passes
from pmuscope.regions.region import Region
lazy from pmuscope.events.metrics import list_metrics
lazy from pmuscope.views.regions import format_regions, regions_html

MOST_NAMES = 10_000
type Names = str | Iterable[str]
_alive: weakref.WeakSet[Counters] = weakref.WeakSet()


class Counters:
    """Counts events in named regions of this program, on whichever threads run them.

        with pmuscope.Counters(["instructions", "page-faults"]) as counters:
            for frame in frames:
                with counters.region("draw"):
                    draw(frame)
        print(counters)

    `events` and `metrics` are named as for -e and -M, `counters` is --counters, and `output` is a .pmu file
    to write. Results can be read at any time, and cover the executions that have ended.
    """

    def __init__(
        self,
        events: Names = (),
        *,
        metrics: Names = (),
        counters: int | None = None,
        output: Path | None = None,
    ) -> None:
        if not isinstance(counters, int | None):
            raise PmuscopeError(f"counters must be a whole number, not {counters!r}.")
        event_names = _listed(events, "events")
        prepared = _prepare(
            [name for name in event_names if name != DURATION], _listed(metrics, "metrics"), counters
        )
        self._plan = plan = prepared.plan
        self._regions: dict[str, Region] = {}
        self._names: list[str] = []
        self._naming = threading.Lock()
        self._local = threading.local()

        # Scaling by executions is not biased by what counting costs, so that does not widen the intervals.
        infos = [replace(info, hit_cost_ns=0) for info in event_infos(plan, prepared.request.target)]
        layout, health = Layout(events=infos, metrics=list(plan.metrics)), Health(notes=list(plan.notes))
        layout.about |= {"host": os.uname().nodename, "kernel": os.uname().release, "target": "regions"}
        devices: list[RegionDevice] = []
        bank, passes = Bank(plan), Passes(devices)
        with contextlib.ExitStack() as undo:
            undo.callback(bank.close)
            undo.callback(passes.close)
            self._overhead = calibrate(bank)
            for device_plan in cast(list[RegionPlan], prepared.devices):
                devices += device_plan.open_regions(layout, health)
            layout.add_event(EventInfo(DURATION, "s", 1e-9, hidden=DURATION not in event_names))
            self._parts, self._turns = bank.parts, max([bank.turns, *(one.passes for one in devices)])
            self._start(layout, health, passes)
            if output is not None:
                self._ledger.write_to(output)
            self._attach(bank)
            undo.pop_all()
        _alive.add(self)

    def _start(self, layout: Layout, health: Health, passes: Passes) -> None:
        self._ledger = Ledger(layout, health, self._names, self._overhead, passes)
        weakref.finalize(self, self._ledger.close)

    def _attach(self, bank: Bank | None = None) -> ThreadLog:
        """Give the calling thread its counters, until it ends."""
        local, ledger = self._local, self._ledger
        bank = bank or (CLOSED if ledger.health.complete else Bank(self._plan))
        log = local.log = ledger.add_thread(bank, getattr(local, "open_at_fork", 0))
        local.lifetime = _Lifetime()
        weakref.finalize(local.lifetime, ledger.end_thread, log).atexit = False
        return log

    def _restart_in_child(self) -> None:
        """The descriptors still count the parent's threads, and the file and the devices are the parent's too."""
        parent, local = self._ledger, self._local
        parent.abandon()
        self._naming = threading.Lock()
        if hasattr(local, "log"):
            local.open_at_fork = len(vars(local).pop("log").stack)
        layout = Layout(
            **{name: copy.copy(getattr(parent.layout, name)) for name in ("events", "metrics", "about")}
        )
        health = Health(parent.health.complete, notes=list(self._plan.notes))
        health.note("This is a forked child. It counts its own regions, on the CPU only, and writes no file.")
        self._start(layout, health, Passes(()))

    def region(self, name: str) -> Region:
        """A context manager and decorator that counts what the running thread does inside it."""
        try:
            return self._regions[name]
        except KeyError, TypeError:
            return self._new_region(name)

    def _new_region(self, name: str) -> Region:
        if not isinstance(name, str):
            raise PmuscopeError(
                f'A region\'s name must be text, not {name!r}. Write counters.region("name").'
            )
        with self._naming:
            if name not in self._regions:
                if len(self._names) == MOST_NAMES:
                    raise PmuscopeError(
                        f"{name!r} is over the limit of {MOST_NAMES:,} region names. Use one name for all "
                        "executions of the same code."
                    )
                self._regions[name] = Region(name, len(self._names), self._local, self._attach)
                self._names.append(name)
        return self._regions[name]

    def close(self) -> None:
        """Release the counters and finish the file. The results stay."""
        own = self._local.log.bank if hasattr(self._local, "log") else CLOSED
        try:
            self._ledger.close()
        finally:
            own.close()  # at once, even if a traceback still refers to it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def turns(self) -> int:
        """How many executions of a region it takes to see every event."""
        return self._turns

    @property
    def health(self) -> Health:
        with self._ledger.up_to_date():
            return self._ledger.health

    def totals(self, by: By = None) -> pa.Table:
        """As `Run.totals`. By "region", each includes those nested in it; otherwise nothing is counted twice."""
        return totals_table(self._ledger.totals(by))

    def summary(self) -> pa.Table:
        """A row per region and event or metric: its total as in `totals`, and its spread over the executions.

        The further columns are executions, measured, mean, min, median, p99 and max.
        """
        return results.summary_table(self._summary_rows())

    def overhead(self) -> pa.Table:
        """pmuscope's own counts, by event: what is taken out per_execution and per_nested, and the jitter left."""
        return results.overhead_table(self._ledger.layout, self._parts, self._overhead)

    def to_pandas(self) -> Any:
        """`summary` as a pandas DataFrame."""
        results.import_frames("pandas")
        return self.summary().to_pandas()

    def to_polars(self) -> Any:
        """`summary` as a polars DataFrame."""
        return results.import_frames("polars").from_arrow(self.summary())

    def _summary_rows(self) -> list[results.Row]:
        return results.summary_rows(self._ledger, self._names, self._turns)

    def __repr__(self) -> str:
        return format_regions(self._summary_rows(), self.health.notes)

    def _repr_html_(self) -> str:
        return regions_html(self._summary_rows(), self.health.notes)


class _Lifetime:
    """Python drops a thread's locals, and so this, when the thread ends."""


def _listed(names: Names, what: str) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise PmuscopeError(f'{what} must be names, as in ["instructions", "page-faults"], not {names!r}.')
    return listed


def _prepare(events: Sequence[str], metrics: Sequence[str], counters: int | None) -> Prepared:
    target, wishes = Target(tids=(threading.get_native_id(),)), Wishes(counters=counters, resolution_ns=None)
    request = Request(events, metrics, target, wishes, in_regions=True)
    try:
        return prepare(request)
    except EventError:  # some of the events may be metrics, which are slow to list
        known = {metric.name.lower() for metric in list_metrics(Resolver(request.sysfs))}
        moved = [name for name in events if name.lower() in known or "=" in name.partition("/")[0]]
        if not moved:
            raise
    kept = [name for name in events if name not in moved]
    return prepare(replace(request, events=kept, metrics=[*moved, *metrics]))


def _restart_all_in_child() -> None:
    for counters in list(_alive):
        counters._restart_in_child()


os.register_at_fork(after_in_child=_restart_all_in_child)
