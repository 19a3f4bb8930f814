"""The switch engine as a command's threads grow: deadlines met, CPU, and the program's loss. Run it as root."""

import json
import statistics
import tempfile

from harness import PMUSCOPE, build_program, measure, show

WHAT = ["-e", "syscalls:sys_enter_get*,syscalls:sys_enter_set*", "--counters", "6"]


def rotate(*command):
    cost = measure(PMUSCOPE, "stat", "--json", *WHAT, "--", *command)
    return int(cost.stdout), json.loads(cost.stderr)["health"]


def main():
    with tempfile.TemporaryDirectory() as directory:
        spin = build_program("spin", directory)
        _, health = rotate(spin, 1, 3, 10)
        met, share = (
            health["slices_delivered"]
            / (health["duration_ns"] / 1e6),  # so a lengthened slice counts as missed
            health["cpu_time_ns"] / health["duration_ns"],
        )
        show("4 threads: slice", f"{health['slice_ns'] / 1e6:.2f} ms")
        show("  deadlines met", f"{met:.2%}", met >= 0.99, "99%")
        show("  CPU over 10 s, start-up included", f"{share:.1%} of a core", share <= 0.1, "10%")
        start_up_ns = rotate(spin, 1, 3, 0)[1]["cpu_time_ns"]
        show("  without start-up", f"{share - start_up_ns / health['duration_ns']:.1%} of a core")
        for threads in (200, 2000):
            command = [spin, 1, threads - 2, 3]
            runs = [(int(measure(*command).stdout), *rotate(*command)) for _ in range(3)]
            loss = statistics.median(1 - watched / alone for alone, watched, _ in runs)
            show(f"{threads:,} threads: slice", f"{runs[-1][2]['slice_ns'] / 1e6:.1f} ms")
            show("  the program loses", f"{loss:.1%}", loss <= 0.05, "5%")


if __name__ == "__main__":
    main()
