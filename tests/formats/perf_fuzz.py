"""Reads seeded mutations of some files under a memory and time cap: perf_fuzz.py COUNT SCRATCH FILE...

Each must give a result or a PmuscopeError. The input that did not is left in SCRATCH.
"""

import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import pmuscope
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sideband import SideBand

MOST_BYTES = 1 << 30
MOST_CPU_SECONDS = 5
EXTREMES = [
    0,
    1,
    7,
    8,
    9,
    64,
    71,
    0x7FFF,
    0xFFFF,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**62,
    2**63 - 1,
    2**63,
    2**64 - 1,
]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5, 30])):
        near_start, near_end = chance.randrange(700), len(data) - 1 - chance.randrange(3000)
        at = chance.choice([near_start, near_end, chance.getrandbits(30), chance.getrandbits(30)]) % len(data)
        width, kind = chance.choice([1, 2, 4, 8]), chance.random()
        if kind < 0.6:
            at -= at % width
            data[at : at + width] = (chance.choice(EXTREMES) % 256**width).to_bytes(width, "little")
        elif kind < 0.9:
            data[at] ^= 1 << chance.randrange(8)
        elif kind < 0.96:
            data[at:at] = data[chance.randrange(len(data)) :][: 8 * chance.randrange(40)]
        else:
            del data[at + 1 :]
    return data


def analyse(path, format):
    run = pmuscope.load(path, format)
    run.totals(by="pid")
    run.timeline(f"{min(run.health.duration_ns // 8 + 1, 10**16)}ns")


def read_side_band(path):
    with PerfData(path) as file:
        read_aux(file, SideBand(file).add)


def main(count, scratch, *seeds):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".* is incomplete")
    for seed in map(Path, seeds):
        data = seed.read_bytes()
        readers = [lambda path: analyse(path, "pmcu")]
        if seed.suffix != ".pmcu":
            readers = [lambda path: analyse(path, None), pmuscope.read_samples, read_side_band]
        for number in range(int(count)):
            Path(scratch).write_bytes(mutated(data, random.Random(f"{seed.name} {number}")))
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # whose signal kills
            for read in readers:
                try:
                    read(scratch)
                except pmuscope.PmuscopeError as error:
                    assert str(error).endswith("."), error


if __name__ == "__main__":
    main(*sys.argv[1:])
