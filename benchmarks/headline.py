"""240 distinct events, system-wide, every millisecond: pmuscope beside perf. Run it as root on a quiet machine."""

import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from harness import PMUSCOPE, build_program, fastest, measure, perf_command, show

from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.capture.target import Target
from pmuscope.durations import MS, SECOND
from pmuscope.events.resolver import Resolver
from pmuscope.plan.planner import Wishes
from pmuscope.recording.file import RecordingWriter

CPUS = os.cpu_count()
ROUNDS = 3
BUSY = [
    "cpu-clock",
    "page-faults",
    "context-switches",
    "sched:sched_switch",
    "sched:sched_wakeup",
    "kmem:kmalloc",
]
BUSY += ["kmem:mm_page_alloc", "timer:hrtimer_expire_entry", "raw_syscalls:sys_enter", "irq:softirq_entry"]
EVENTS = [*BUSY, *(event.name for event in Resolver().resolve_text("syscalls:sys_enter_*"))][:240]
SHAPES = {"one group": [EVENTS], "40 groups of 6": [EVENTS[first : first + 6] for first in range(0, 240, 6)]}


def braces(groups, leader="", modifiers=""):
    return ",".join("{" + leader + ",".join(group) + "}" + modifiers for group in groups)


def record(groups, seconds, path, slice="1ms", command=None):
    what = ["-a", "-e", braces(groups), "--slice", slice]
    return measure(
        PMUSCOPE, "record", "--json", "--force", "-o", path, *what, "--", *(command or ["sleep", seconds])
    )


def perf_stat(groups, seconds, path, command=None):
    options = ["-a", "-A", "-x,", "-I", "1", "-o", path, "-e", braces(groups)]
    return measure(*perf_command("stat", *options, "--", *(command or ["sleep", seconds])))


def perf_record(groups, seconds, path, command=None):
    options = ["-a", "-o", path, "-e", braces(groups, "cpu-clock/period=1000000/,", ":S")]
    return measure(*perf_command("record", *options, "--", *(command or ["sleep", seconds])))


def share_delivered(cost):
    health = json.loads(cost.stdout.splitlines()[-1])["health"]
    return health["slices_delivered"] / health["slices_due"]


def against_perf_stat(groups, directory):
    ours, theirs = record(groups, 10, directory / "10.pmu"), perf_stat(groups, 10, directory / "stat.csv")
    with open(directory / "stat.csv") as lines:
        intervals = len({line.partition(",")[0] for line in lines if ",CPU0," in line})
    share, perf_share = share_delivered(ours), intervals / 10_000
    show("slices delivered", f"{share:.1%}", share >= 0.95, "95%")
    show("  perf stat", f"{perf_share:.1%}; ours is {share / perf_share:.1f}x", share >= 6 * perf_share, "6x")
    each_us, perf_each_us = ours.cpu_s / share / 10_000 * 1e6, theirs.cpu_s / intervals * 1e6
    show("CPU per delivered slice over 10 s", f"{each_us:.0f} µs ({ours.cpu_s:.2f} s in all)")
    ratio = perf_each_us / each_us
    show("  perf stat", f"{perf_each_us:.0f} µs; ours is 1/{ratio:.0f}", ratio >= 50, "1/50")
    fast_share = share_delivered(record(groups, 3, directory / "fast.pmu", "100us"))
    show("slices delivered at 100 µs", f"{fast_share:.1%}", fast_share >= 0.9, "90%")
    return ours


def against_perf_record(groups, directory, short):
    path, perf_path = directory / "30.pmu", directory / "perf.data"
    recordings, totals_s, perf_totals_s = [], [], []
    for _ in range(ROUNDS):
        recordings.append(record(groups, 30, path))
        totals_s.append(recordings[-1].cpu_s + measure(PMUSCOPE, "report", path).cpu_s)
        script = perf_command("script", "-i", perf_path, "-F", "period,event")
        perf_path.unlink(missing_ok=True)
        perf_totals_s.append(
            perf_record(groups, 30, perf_path).cpu_s + measure(*script, keep_stdout=False).cpu_s
        )
    steady = (statistics.mean(one.cpu_s for one in recordings) - short.cpu_s) / 20
    show("steady state", f"{steady:.2%} of a core", steady <= 0.03, "3%")
    show("peak memory over 10 s and 30 s", f"{short.peak_mb:.0f} MB and {recordings[0].peak_mb:.0f} MB")
    cpu_s, perf_cpu_s = statistics.mean(totals_s), statistics.mean(perf_totals_s)
    ratio = perf_cpu_s / cpu_s
    show(
        "CPU for 30 s, to a table",
        f"{cpu_s:.2f} s; perf {perf_cpu_s:.2f} s; 1/{ratio:.1f}",
        ratio >= 2,
        "1/2",
    )
    size, perf_size = path.stat().st_size / 1e6, perf_path.stat().st_size / 1e6
    show(
        "file",
        f"{size:.2f} MB; perf {perf_size:.0f} MB; 1/{perf_size / size:.0f}",
        perf_size >= 20 * size,
        "1/20",
    )
    perf_path.unlink()


def loss_to_a_busy_program(groups, directory):
    command = [build_program("spin", directory), CPUS, 0, 2]
    tools = {
        "nothing": lambda: measure(*command),
        "pmuscope": lambda: record(groups, 0, directory / "spin.pmu", command=command),
        "perf stat": lambda: perf_stat(groups, 0, directory / "spin.csv", command),
        "perf record": lambda: perf_record(groups, 0, directory / "spin.data", command),
    }
    rounds = [
        {name: int(run().stdout.split()[0]) for name, run in tools.items()} for _ in range(2 * ROUNDS + 1)
    ]
    for name in list(tools)[1:]:
        loss = statistics.median(1 - one[name] / one["nothing"] for one in rounds)
        show(
            f"a program busy on every CPU loses to {name}",
            f"{loss:.1%}",
            loss <= 0.03 if name == "pmuscope" else None,
            "3%",
        )


def with_groups_kept_apart(directory):
    """The plan merges software groups, which always fit. This shows the engine with a timer for each of the 40."""
    prepared = prepare(
        Request([",".join(EVENTS)], target=Target(), wishes=Wishes(MS), duration_ns=10 * SECOND)
    )
    (whole,) = prepared.plan.rotations
    prepared.plan.rotations = [replace(whole, sets=(whole.sets[0][at : at + 6],)) for at in range(0, 240, 6)]
    with Session(prepared) as session, open(directory / "apart.pmu", "wb") as file:
        writer, began_s = RecordingWriter(file, session.layout, session.health), time.process_time()
        for blocks in session.batches():
            writer.write(blocks)
        share, health = (time.process_time() - began_s) / 10, session.health
        writer.close()
    delivered = health.slices_delivered / health.slices_due
    show("slices delivered", f"{delivered:.1%}", delivered >= 0.95, "95%")
    show("steady state", f"{share:.2%} of a core", share <= 0.03, "3%")
    show("file for 10 s", f"{(directory / 'apart.pmu').stat().st_size / 1e6:.2f} MB")


def start_up():
    for ours, floor, most in (
        ([PMUSCOPE, "--help"], "pass", 3),
        ([PMUSCOPE, "stat", "--", "true"], "import numpy, pyarrow, rich", 1.3),
    ):
        pairs = [(fastest(3, *ours).wall_s, fastest(3, sys.executable, "-c", floor).wall_s) for _ in range(7)]
        ours_s, floor_s = map(min, zip(*pairs, strict=True))
        figure = f"{ours_s * 1e3:.0f} ms; `{floor}` {floor_s * 1e3:.0f} ms; {ours_s / floor_s:.2f}x"
        show(" ".join(["pmuscope", *ours[1:]]), figure, ours_s <= most * floor_s, f"{most}x")


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        start_up()
        for shape, groups in SHAPES.items():
            print(f"\n{shape}")
            against_perf_record(groups, directory, against_perf_stat(groups, directory))
            loss_to_a_busy_program(groups, directory)
        print("\n40 groups of 6, each with its own timer")
        with_groups_kept_apart(directory)


if __name__ == "__main__":
    main()
