"""What the catalog and large machines cost, against `stat -- true`, and reading a large perf stat file.

It builds the tests' machines, so it needs their data, and it fetches Debian's kernel source once.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import PMUSCOPE, fastest, measure, show

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from machines import trees
from machines.kernel_source import kernel_tree

ROUNDS = 15


def interleaved(commands):
    """The least time of each command. They take turns, so that all see the same load."""
    rounds = [{name: measure(PMUSCOPE, *one).wall_s for name, one in commands.items()} for _ in range(ROUNDS)]
    return {name: min(one[name] for one in rounds) for name in commands}


def resolving_and_planning(scratch):
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    show("catalog add, a kernel tree", f"{measure(PMUSCOPE, 'catalog', 'add', kernel_tree()).wall_s:.2f} s")
    xeon, amd = trees.sapphire_rapids(scratch / "xeon"), trees.genoa(scratch / "amd")
    os.environ["PERF_CPUID"] = "GenuineIntel-6-6A-6"  # the model with the most events, on any machine
    defaults = "task-clock,context-switches,cpu-migrations,page-faults"
    times = interleaved(
        {
            "base": ["stat", "--", "true"],
            "name": ["stat", "-e", f"{defaults},MEM_LOAD_RETIRED.L1_HIT", "--", "true"],
        }
    )
    del os.environ["PERF_CPUID"]
    added = times["name"] / times["base"] - 1
    show("stat -- true", f"{times['base'] * 1e3:.0f} ms")
    show(
        "  with a vendor's name", f"{times['name'] * 1e3:.0f} ms, {added:+.0%}", added <= 0.3, "at most +30%"
    )

    listed = measure(PMUSCOPE, "list", "--sysfs", amd, "cpu").stdout
    names = [line.split()[0] for line in listed.splitlines() if line.split()[1:2] == ["pmu"]][:240]
    assert len(names) == 240
    on_xeon = ["plan", "-a", "--sysfs", xeon]
    plans = {
        "plan, Sapphire Rapids: every tma_* metric": [*on_xeon, "-M", "tma_*"],
        "plan, 384-CPU AMD: 240 vendor events": ["plan", "-a", "--sysfs", amd, "-e", ",".join(names)],
    }
    times = interleaved(
        plans
        | {"base": ["stat", "--", "true"], "generic": [*on_xeon, "-e", "cycles"]}
        | {
            "core": [*on_xeon, "-e", "MEM_LOAD_RETIRED.L1_HIT"],
            "uncore": [*on_xeon, "-e", "UNC_CHA_CLOCKTICKS"],
        }
    )
    for kind in ("core", "uncore"):
        added = (times[kind] - times["generic"]) / times["base"]
        show(f"  a vendor's {kind} name among 100 PMUs", f"{added:+.0%}", added <= 0.3, "at most +30%")
    for label in plans:
        ratio = times[label] / times["base"]
        show(label, f"{times[label] * 1e3:.0f} ms, {ratio:.1f}x", ratio <= 5, "at most 5x stat -- true")


def reading_perf_stat(scratch):
    path = scratch / "counts.csv"
    with path.open("w") as file:
        for second in range(1, 401):
            file.writelines(
                f"{second:6}.000000000,CPU{cpu},{cpu * second},,r{event:04x},500000000,50.00,1.5,M/sec\n"
                for event in range(20)
                for cpu in range(128)
            )
    cost = fastest(2, PMUSCOPE, "report", path)
    label = f"report, perf stat -x: a million lines, {path.stat().st_size / 1e6:.0f} MB"
    show(label, f"{cost.wall_s:.2f} s, {cost.peak_mb:.0f} MB of memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        resolving_and_planning(Path(directory))
        reading_perf_stat(Path(directory))
