"""The lab itself: its kernels, and that its PMUs give the answers that other tests rely on."""

import os
import platform
import subprocess
import time
from pathlib import Path

import pytest

from lab import guest, uncore
from lab.counters import RawCounter
from lab.scenarios import BOTH_KERNELS, scenario


@scenario(kernels=BOTH_KERNELS, programs=["spin"])
def surroundings():
    Path("left").write_text("behind")
    return platform.release(), platform.machine(), os.cpu_count(), subprocess.check_output(["spin", "10"])


def test_scenarios_run_on_the_kernel_asked_for(surroundings):
    release, machine, cpus, spun_ns = surroundings.value
    assert release.startswith(surroundings.kernel + ".")
    assert (machine, cpus) == ("aarch64", len(guest.CPUS))
    assert int(spun_ns) >= 10_000_000
    assert (surroundings.directory / "left").read_text() == "behind"


def count_between_clock_readings(pmu, config, cpu, meanwhile):
    counter = RawCounter(pmu, config, cpu)
    first = time.monotonic_ns(), counter.read(), time.monotonic_ns()
    meanwhile()
    last = time.monotonic_ns(), counter.read(), time.monotonic_ns()
    counter.close()
    return last[1] - first[1], (first[2], last[0]), (first[0], last[2])


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"])
def raw_counts():
    units = [("lab_l2", 0, 0, 0), ("lab_l2", 0, 3, 1), ("lab_box_2", 0, 2, 2), ("lab_mesh", 3 << 16, 0, 3)]
    return {
        (code, unit): count_between_clock_readings(pmu, code | bank, cpu, lambda: time.sleep(0.3))
        for pmu, bank, cpu, unit in units
        for code in (10, *range(uncore.FIRST_WAVE + 235, uncore.FIRST_WAVE + uncore.WAVES))
    }


def test_the_module_counts_what_the_model_says(raw_counts):
    for (code, unit), (count, inner, outer) in raw_counts.value.items():
        assert uncore.true_count(code, *inner, unit) <= count <= uncore.true_count(code, *outer, unit)


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"])
def migration():
    def unplug():
        guest.set_online(2, False)
        time.sleep(5)

    counted = count_between_clock_readings("lab_l2", 1, 2, unplug)
    return counted, Path("/sys/bus/event_source/devices/lab_l2/cpumask").read_text()


def test_a_unit_moves_when_its_cpu_goes_offline(migration):
    (count, window, _), cpumask = migration.value
    assert cpumask == "0,3\n"
    assert count == pytest.approx(uncore.true_count(1, *window, unit=1), rel=0.05)
