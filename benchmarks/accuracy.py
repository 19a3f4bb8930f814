"""The error of rotated counts on real programs, against a second, unrotated count of the same run. Run it as root.

Each program's busiest tracepoints are counted on 6 counters by `pmuscope stat` at its defaults, and all the time by
a second recorder. perf's policy and the ring engine's are replayed over that second recording.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import PMUSCOPE, measure, show
from replay import Truth, perf_policy, ring_policy, score
from workloads import TUNED_ON, scripts

COUNTERS = 6
RUNS_BY_SIZE = {24: 3, 48: 3, 240: 1}
REPLAYS = 5
# Left out are those that the measuring itself sets off, such as inter-processor interrupts.
SYSTEMS = """syscalls raw_syscalls kmem sched ext4 jbd2 filemap pagemap mmap mmap_lock maple_tree exceptions writeback
    block net tcp sock skb signal task tlb percpu filelock timer irq memcg workqueue timestamp"""
LEAST_COUNT = 20  # a relative error means little below this


def busiest_events(script, directory):
    known = json.loads(measure(PMUSCOPE, "list", "--json", "tracepoint").stdout)["events"]
    (directory / "all").write_text(
        "\n".join(one["name"] for one in known if one["name"].split(":")[0] in SYSTEMS.split())
    )
    measure(PMUSCOPE, "stat", "--json", "-o", "all.json", "-e", "@all", "sh", "-c", script, cwd=directory)
    rows = json.loads((directory / "all.json").read_text())["totals"]
    return [row["name"] for row in sorted(rows, key=lambda row: -row["value"])]


def count_both_ways(script, events, directory):
    target = subprocess.Popen(["sh", "-c", f"read go; {script}"], stdin=subprocess.PIPE, cwd=directory)
    what = ["-e", ",".join(events), "-p", str(target.pid)]
    outputs = [directory / "truth.pmu", directory / "rotated.json"]
    commands = [
        [PMUSCOPE, "record", "-o", outputs[0], "--slice", "500us", *what],
        [PMUSCOPE, "stat", "-o", outputs[1], "--json", "--counters", str(COUNTERS), *what],
    ]
    for path in outputs:
        path.unlink(missing_ok=True)
    tools = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    while not all(path.exists() for path in outputs):
        time.sleep(0.01)
    time.sleep(0.1)
    target.communicate(b"\n")
    if sum(abs(tool.wait()) for tool in tools):
        sys.exit("a recorder failed")
    return Truth(outputs[0]), json.loads(outputs[1].read_text())["totals"]


def scores(truth, rows):
    """For each policy, an array of [error, holds the truth, half-width] by event."""
    rng, totals, kept = np.random.default_rng(0), np.maximum(truth.totals, 1), truth.totals >= LEAST_COUNT
    perf = [
        abs(perf_policy(truth, COUNTERS, rng) - totals)[None, kept] / totals[kept] for _ in range(REPLAYS)
    ]
    ring = [score(ring_policy(truth, COUNTERS, rng), totals)[:, kept] for _ in range(REPLAYS)]
    return {"perf": np.hstack(perf), "switch": score(rows, totals)[:, kept], "ring": np.hstack(ring)}


def summarise(label, results, has_target):
    perf_error = np.mean([one["perf"].mean() for one in results])
    print(f"\n{label}: perf's policy has a mean error of {perf_error:.1%}")
    for engine, how in (("switch", "live"), ("ring", "replayed")):
        mean_error = np.mean([one[engine][0].mean() for one in results])
        errors, holds, widths = np.hstack([one[engine] for one in results])
        ratio, width = mean_error / perf_error, np.median(widths) / np.median(errors)
        met = ratio <= 0.5 if has_target and engine == "switch" else None
        show(f"  {engine} engine, {how}: mean error", f"{mean_error:.1%}, {ratio:.2f} of perf's", met, "1/2")
        show("    intervals that hold the truth", f"{holds.mean():.1%}", holds.mean() >= 0.9, "90%")
        show("    median half-width over median error", f"{width:.1f}x", width <= 5, "5x")


def main():
    results = defaultdict(dict)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print("program    events  perf's policy  switch (live)  holds  ring (replayed)  holds")
        for program, script in scripts(directory).items():
            if sys.argv[1:] and program not in sys.argv[1:]:
                continue
            busiest = busiest_events(script, directory)
            for size, runs in RUNS_BY_SIZE.items():
                each = [
                    scores(*count_both_ways(script, sorted(busiest[:size]), directory)) for _ in range(runs)
                ]
                one = results[size][program] = {
                    name: np.hstack([run[name] for run in each]) for name in each[0]
                }
                means = [one["perf"].mean(), *one["switch"][:2].mean(axis=1), *one["ring"][:2].mean(axis=1)]
                print(
                    "{:10} {:6} {:14.1%} {:14.1%} {:6.0%} {:16.1%} {:6.0%}".format(program, size, *means),
                    flush=True,
                )
    for size, by_program in results.items():
        summarise(f"{size} events, all programs", list(by_program.values()), size < 240)
        if held_out := [one for program, one in by_program.items() if program not in TUNED_ON]:
            summarise(f"{size} events, programs kept out of tuning", held_out, size < 240)


if __name__ == "__main__":
    main()
