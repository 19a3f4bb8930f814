"""What the benchmarks share: running a command and measuring it, and printing figures against targets."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PMUSCOPE = str(Path(sys.executable).with_name("pmuscope"))
PROGRAMS = Path(__file__).parent / "programs"


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float
    stdout: str
    stderr: str


def measure(*command, keep_stdout=True, **options):
    """Run a command to its end. Its CPU time includes that of the children it waited for."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.perf_counter()
        stdout = out if keep_stdout else subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=err, **options)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        cost = Cost(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read(), err.read())
    if process.returncode:
        sys.exit(f"{command[0]} failed with status {process.returncode}:\n{cost.stderr[-2000:]}")
    return cost


def fastest(repeats, *command, **options):
    return min((measure(*command, **options) for _ in range(repeats)), key=lambda cost: cost.wall_s)


def show(label, figure, met=None, target=""):
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"{label:58} {figure}{verdict}", flush=True)


def build_program(name, directory):
    """Compile benchmarks/programs/NAME.c into `directory`."""
    program = Path(directory) / name
    subprocess.run(["gcc", "-O1", "-pthread", "-o", program, PROGRAMS / f"{name}.c"], check=True)
    return program


def perf_command(*arguments):
    """perf mounts tracefs and leaves it, so it gets a mount namespace of its own."""
    return ["unshare", "--mount", "perf", *arguments]
