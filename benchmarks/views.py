"""The HTML report and the exports, for 240 events at 1 ms over 60 s and over ten times that.

A few seconds of real programs are recorded system-wide, and then repeated to the full length. Needs root.
"""

import contextlib
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import workloads
from harness import PMUSCOPE, measure, show

from pmuscope import load
from pmuscope.recording.file import RecordingWriter

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from browsing import browser, open_report

EVENTS = 240
RECORDED_S = 6
BUSY = ("sched:", "kmem:", "filemap:", "exceptions:", "timer:", "ext4:ext4_da", "syscalls:sys_enter_")


def record(directory, *options):
    listing = json.loads(measure(PMUSCOPE, "list", "tracepoint", "--json").stdout)["events"]
    names = [event["name"] for prefix in BUSY for event in listing if event["name"].startswith(prefix)]
    scripts = workloads.scripts(directory)
    script = f"while true; do ({scripts['git']}); ({scripts['compile']}); done"
    path = directory / "short.pmu"
    arguments = ["-a", "-e", ",".join(names[:EVENTS]), "--slice", "1ms", "--duration", RECORDED_S, *options]
    with tempfile.TemporaryDirectory() as scratch:
        command = ["timeout", RECORDED_S + 1, "sh", "-c", script]
        measure(PMUSCOPE, "record", *arguments, "--force", "-o", path, "--", *command, cwd=scratch)
    return path


def repeat(short, seconds, path):
    run = load(short)
    period_ns, times = run.health.duration_ns, round(seconds * 1e9 / run.health.duration_ns)
    scaled = {name: run.health[name] * times for name in ("duration_ns", "slices_due", "slices_delivered")}
    batches = {}
    for block in run.source.blocks():
        batches.setdefault(
            (block.end_ns.max() - run.layout.start_ns - 250_000_000) // 500_000_000, []
        ).append(block)
    writer = RecordingWriter(path.open("wb"), run.layout, replace(run.health, **scaled))
    with contextlib.closing(writer):
        for shift_ns in range(0, times * period_ns, period_ns):
            for blocks in batches.values():
                writer.write(
                    [
                        replace(one, start_ns=one.start_ns + shift_ns, end_ns=one.end_ns + shift_ns)
                        for one in blocks
                    ]
                )
    return path


def show_cost(label, cost, seconds):
    share = cost.wall_s / seconds
    figure = f"{cost.wall_s:.2f} s, 1/{1 / share:.0f} of the run, {cost.peak_mb:.0f} MB"
    show(label, figure, share <= 0.1 and cost.peak_mb < 500, "1/10 of the run, under 500 MB")


def try_views(label, recording, seconds, chromium):
    page, parquet = recording.with_suffix(".html"), recording.with_suffix(".parquet")
    show_cost(f"{label}: writing HTML", measure(PMUSCOPE, "report", recording, "--html", page), seconds)
    size_mb = page.stat().st_size / 1e6
    show(f"{label}: HTML size", f"{size_mb:.1f} MB", size_mb <= 10, "10 MB")
    with chromium.new_page() as tab:
        began = time.perf_counter()
        open_report(tab, page)
        drawn_s = time.perf_counter() - began
    show(f"{label}: HTML drawn", f"{drawn_s:.2f} s", drawn_s < 2, "2 s")
    show_cost(f"{label}: writing Parquet", measure(PMUSCOPE, "export", recording, "-o", parquet), seconds)


def main():
    with tempfile.TemporaryDirectory() as name, browser() as chromium:
        directory = Path(name)
        for label, options, lengths in (
            ("counted whole", (), (60, 600)),
            ("on 6 counters", ("--counters", 6), (60,)),
        ):
            short = record(directory, *options)
            for seconds in lengths:
                try_views(
                    f"{seconds} s, {label}", repeat(short, seconds, directory / "long.pmu"), seconds, chromium
                )


if __name__ == "__main__":
    main()
