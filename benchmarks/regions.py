"""What an empty region costs, beside the bare system calls that it needs, and beside other libraries.

The figures include turning the readings into totals and distributions. py-perf-event and cirron are timed if
they are installed and this machine has the events that they count.
"""

import contextlib
import ctypes
import fcntl
import importlib
import itertools
import os
import resource
import tempfile
import time

from harness import show

import pmuscope
from pmuscope.linux import abi
from pmuscope.regions.region import Region

EXECUTIONS = 20_000
ROUNDS = 15
FOUR_EVENTS = ["task-clock", "page-faults", "context-switches", "cpu-migrations"]
MANY_EVENTS = ["page-faults", "minor-faults", "major-faults", "alignment-faults"] * 6
WATCHED = (ctypes.c_long * 24)()
WATCHPOINTS = [f"mem:{ctypes.addressof(WATCHED) + 8 * n:#x}/8:w:u" for n in range(24)]


def empty_regions(counters):
    def loop():
        for _ in range(EXECUTIONS):
            with counters.region("empty"):
                pass
        return counters.health  # which takes in what is still in the log

    return loop


def bare_reads(counters):
    group = counters._local.log.bank._rotors[0].group
    read, fd, size = os.read, group.fd, group.size

    def loop():
        for _ in range(EXECUTIONS):
            read(fd, size)
            read(fd, size)

    return loop


def bare_switches(counters):
    """The same descriptors, in an order of the same kind: a set that happens to come twice is not switched."""
    bank = counters._local.log.bank
    rotor = bank._rotors[0]
    fds = [rotor.groups[turn % len(rotor.groups)].fd for turn in range(bank.turns)]
    attrs = getattr(rotor, "_attrs", [[]] * bank.turns)
    changes = [list(zip(rotor.group.fds[1:], own, strict=False)) for own in attrs]
    order = list(itertools.islice(Region("", 0, None, None).new_order(bank.turns), EXECUTIONS))
    read, ioctl, size = os.read, fcntl.ioctl, rotor.group.size
    on, off, modify = abi.EVENT_IOC_ENABLE, abi.EVENT_IOC_DISABLE, abi.EVENT_IOC_MODIFY_ATTRIBUTES

    def loop():
        current, fd = bank.turn, fds[bank.turn]
        for turn in order:
            if turn != current:
                ioctl(fd, off)
                for watchpoint, attr in changes[turn]:
                    ioctl(watchpoint, modify, attr)
                current, fd = turn, fds[turn]
                ioctl(fd, on)
            read(fd, size)
            read(fd, size)
        ioctl(fd, off)
        bank.switch_to(0)

    return loop


def fastest_us(*loops, executions=EXECUTIONS):
    """Microseconds per execution of each loop. They take turns, so that they meet the same machine."""
    best = [float("inf")] * len(loops)
    for _, (index, loop) in itertools.product(range(ROUNDS), enumerate(loops)):
        began = time.thread_time()
        loop()
        best[index] = min(best[index], time.thread_time() - began)
    return [seconds / executions * 1e6 for seconds in best]


def compare(label, bare, events, has_target=True, **options):
    with pmuscope.Counters(events, **options) as counters:
        region_us, bare_us = fastest_us(empty_regions(counters), bare(counters))
    ratio = region_us / bare_us
    figure = f"{region_us:.2f} µs, bare calls {bare_us:.2f} µs: {ratio:.2f}x"
    show(label, figure, ratio <= 2 if has_target else None, "at most 2x")


def peer(label, module, make_call):
    try:
        call = make_call(importlib.import_module(module))
        call()
    except Exception as error:
        show(label, f"does not run here ({type(error).__name__}: {str(error)[:60]})")
    else:
        show(label, f"{fastest_us(lambda: [call() for _ in range(500)], executions=500)[0]:.2f} µs")


def py_perf_event_call(module):
    measure = module.Measure([module.Hardware.INSTRUCTIONS])
    return lambda: (measure.enable(), measure.disable(), measure.read())


def cirron_call(module):
    def call():
        with module.Collector(measure_overhead=False) as collector:
            pass
        if not collector.counters.instruction_count:
            raise RuntimeError("it counts nothing")

    return call


def memory_growth_mb(executions):
    with pmuscope.Counters(MANY_EVENTS[:4] + FOUR_EVENTS, counters=4) as counters:
        peaks, loop = [], empty_regions(counters)
        for count in (executions // 10, executions - executions // 10):
            for _ in range(count // EXECUTIONS):
                loop()
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks[1] - peaks[0]


def main():
    show("peak memory, from 0.2 to 2 million regions", f"+{memory_growth_mb(2_000_000):.1f} MB")
    compare("empty region, 4 events", bare_reads, FOUR_EVENTS)
    with tempfile.TemporaryDirectory() as directory:
        compare(
            "  also writing a file", bare_reads, FOUR_EVENTS, has_target=False, output=f"{directory}/run.pmu"
        )
    compare("empty region that switches, 24 events on 4 counters", bare_switches, MANY_EVENTS, counters=4)
    compare("empty region that switches, 24 watchpoints", bare_switches, WATCHPOINTS)
    with contextlib.suppress(pmuscope.AccessError):  # no core PMU
        compare("empty region, instructions", bare_reads, ["instructions"])
    peer("py-perf-event, instructions", "py_perf_event", py_perf_event_call)
    peer("cirron", "cirron", cirron_call)


if __name__ == "__main__":
    main()
