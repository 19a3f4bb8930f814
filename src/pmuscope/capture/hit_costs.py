"""How long a program is held up each time one of its events is counted. Only hardware counters are free."""

import contextlib
import ctypes
import functools
import os
import time
import timeit

from pmuscope.capture.groups import DUMMY, Group
from pmuscope.capture.target import OWN_THREAD
from pmuscope.events.model import Event
from pmuscope.linux import abi
from pmuscope.plan.model import Place

_LEAST_HIT_NS, _MOST_HIT_NS = 200, 1000
_WRITES = 20
_ROUNDS = 21


@functools.cache
def _software_hit_ns() -> int:
    """An upper bound: two thirds of an empty system call. A hit takes about half that, and machines' speed drifts."""
    call_ns = min(timeit.repeat(os.getpgrp, timer=time.perf_counter_ns, number=20, repeat=5)) / 20
    return min(max(int(call_ns * 2 / 3), _LEAST_HIT_NS), _MOST_HIT_NS)


def measure_trap_ns() -> int:
    """Time writes to a watched variable of this process. A trap costs about 1 µs, or many in a virtual machine."""
    variable = ctypes.c_int32()
    watch = {"type": abi.TYPE_BREAKPOINT, "bp_type": abi.HW_BREAKPOINT_W, "config2": 4}
    watch["config1"] = ctypes.addressof(variable)

    def time_writes() -> int:
        began_ns = time.perf_counter_ns()
        for value in range(_WRITES):
            variable.value = value
        return time.perf_counter_ns() - began_ns

    with contextlib.closing(
        Group([DUMMY | watch | {"config": 0}], Place(OWN_THREAD), ["a watchpoint"])
    ) as group:
        unwatched_ns = min(time_writes() for _ in range(_ROUNDS))
        group.enable()
        return max(min(time_writes() for _ in range(_ROUNDS)) - unwatched_ns, 0) // _WRITES


def unallowed_hit_ns(event: Event, trap_ns: int) -> int:
    """The part of a hit's cost that scaling does not allow for, and that the interval therefore must."""
    # These count time, not hits.
    if not event.encodings or event.unit == "ns" or ":sched_stat_" in event.name:
        return 0
    costs_ns = dict.fromkeys((abi.TYPE_SOFTWARE, abi.TYPE_TRACEPOINT), _software_hit_ns())
    return (costs_ns | {abi.TYPE_BREAKPOINT: trap_ns * 3 // 4}).get(event.encodings[0].type, 0)
