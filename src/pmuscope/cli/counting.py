"""From the shared options to a request for counts. Commands that only read files never load this."""

import argparse
import re

from pmuscope.analysis.grouping import CPU_KEYS, THREAD_KEYS
from pmuscope.capture.request import Request
from pmuscope.capture.target import Target
from pmuscope.errors import PmuscopeError
from pmuscope.linux.sysfs import Sysfs, parse_cpu_list
from pmuscope.plan.planner import Wishes


def target_of(args: argparse.Namespace, *, split_by_cpu: bool = False) -> Target:
    command = tuple(args.command[1:] if args.command[:1] == ["--"] else args.command)
    cpus = parse_cpu_list(args.cpu) if args.cpu is not None else ()
    if args.cpu is not None and not cpus:
        raise PmuscopeError("-C names no CPU. Write numbers and ranges: 0,2-5.")
    cgroups = tuple(name for names in args.cgroup for name in names.split(",") if name)
    return Target(
        command, _task_ids(args.pid), _task_ids(args.tid), args.all_cpus, cpus, cgroups, split_by_cpu
    )


def _task_ids(lists: list[str]) -> tuple[int, ...]:
    for text in lists:
        if not re.fullmatch(r"[,\s]*([1-9][0-9]{0,8}([,\s]+|$))+", text):
            raise PmuscopeError(f"{text!r} is not a list of process or thread ids. Write numbers: 1200,1201.")
    return tuple(dict.fromkeys(int(word) for text in lists for word in re.findall(r"\d+", text)))


def request_of(
    args: argparse.Namespace,
    *,
    resolution_ns: int | None,
    by: tuple[str, ...] = (),
    threads_if_cheap: bool = False,
) -> Request:
    """`resolution_ns` is the finest timeline wanted. `by` are the keys that the results must be split by."""
    by_cpu = not set(CPU_KEYS).isdisjoint(by)
    by_thread = not THREAD_KEYS.isdisjoint(by)
    return Request(
        args.event,
        args.metrics,
        target_of(args, split_by_cpu=by_cpu),
        Wishes(args.slice, args.counters, args.engine, resolution_ns),
        args.delay,
        args.duration,
        by_thread or (None if threads_if_cheap else False),
        getattr(args, "sysfs", Sysfs()),
    )
