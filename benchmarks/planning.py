"""Time to plan 240 events by trial, against the time to open them, on arm_pmu in the lab (docs/lab.md).

The guest's clock counts instructions, so the ratio means something and the milliseconds do not.
"""

import sys
import tempfile
from pathlib import Path

from harness import show

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from lab.machine import Machine
from lab.planning import CASES, plan_and_open


def main():
    with tempfile.TemporaryDirectory() as directory:
        machine = Machine("6.12", Path(directory))
        try:
            for case in CASES:
                plan_ns, open_ns = machine.run(plan_and_open, {"case": case}, modules=["lab_uncore"]).value
                figure = f"plan {plan_ns / 1e6:.0f} ms, open {open_ns / 1e6:.0f} ms: {plan_ns / open_ns:.2f}x"
                show(case, figure, plan_ns <= open_ns, "at most 1x")
        finally:
            machine.close()


if __name__ == "__main__":
    main()
