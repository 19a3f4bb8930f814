"""Real ETMv4 trace, played through the lab's ETR into `trace record`, then decoded by pmuscope and by perf."""

import json
import shutil
from pathlib import Path

import pytest
from support import pmuscope
from trace_files import (
    COMPILER_DUMP,
    COMPILER_TEXT,
    assemble,
    compiler_directory,
    compiler_trace,
    perf_instructions,
)

from lab import guest
from lab.scenarios import scenario

WHOLE_TRACE = 7_581_461  # instructions
FRAMES, TICK_NS = (1 << 20) // 16, 10_000

# It has the traced compiler's code at the traced address, and only waits while the trace plays.
STAND_IN = """
    .section .compiler, "ax"
    .type compiler, %function
compiler:
    .incbin "{dump}"
    .size compiler, . - compiler
    .text
    .global _start
_start:
    mov x0, #0
    mov x1, #8
    adr x2, cpu_1
    mov x8, #122  // sched_setaffinity
    svc #0
wait:
    mov x0, #1000
1:  subs x0, x0, #1
    b.ne 1b
    yield
    b wait
cpu_1:
    .quad 2
"""


@scenario()
def inbox():
    """Its directory is one that the host can write and the guest can read."""


@scenario()
def replay(source):
    shutil.copy(f"{source}/compiler", "/run/bin")
    accounts = {}
    for poll in ("auto", "off"):
        shutil.copyfile(f"{source}/trace", "/sys/bus/event_source/devices/cs_etm/replay")
        # The trace is from CPU 1, and has no timestamps or context ids.
        event = ("-e", "cs_etm//u", "--no-timestamps", "--no-context-ids", "--buffer", "128K", "--poll", poll)
        run = ("-D", 20, "--duration", 1.05 * FRAMES * TICK_NS / 1e9, "--", "compiler")
        accounts[poll] = guest.pmuscope("trace", "record", "--json", *event, "-o", f"{poll}.data", *run).json
    return accounts


@pytest.fixture(scope="module")
def replayed(inbox, lab_machine):
    (inbox.directory / "trace").write_bytes(compiler_trace())
    source = STAND_IN.format(dump=compiler_directory() / COMPILER_DUMP)
    placement = f"-Wl,--section-start=.compiler={COMPILER_TEXT:#x},--section-start=.text=0x800000,--build-id"
    assemble(source, inbox.directory / "compiler", placement)
    shared = Path("/opt/out", inbox.directory.parent.name, inbox.directory.name)
    needs = {"modules": [f"lab_etr tick_ns={TICK_NS}"]}
    outcome = lab_machine(inbox.kernel).run(SCENARIOS["replay"], {"source": str(shared)}, **needs)  # noqa: F821
    (outcome.directory / "run/bin").mkdir(parents=True)
    shutil.copy(inbox.directory / "compiler", outcome.directory / "run/bin")
    return outcome


def decode(outcome, name):
    done = pmuscope("trace", "decode", "--json", "--symfs", outcome.directory, outcome.directory / name)
    return json.loads(done.stdout)


def test_pmuscope_and_perf_decode_the_same_instructions(replayed):
    for name in ("auto.data", "off.data"):
        by_perf = perf_instructions(replayed.directory / name, replayed.directory)
        assert decode(replayed, name)["instructions"] == pytest.approx(by_perf, rel=2e-4)


def test_polling_keeps_most_of_the_instructions(replayed):
    """The replayed bytes do not begin anew with a sync packet after a poll, as a real unit's would."""
    polled, unpolled = decode(replayed, "auto.data"), decode(replayed, "off.data")
    print(polled["instructions"], unpolled["instructions"], polled["blocks"])
    assert replayed.value["auto"]["wraps"] == 0
    assert 0.85 * WHOLE_TRACE < polled["instructions"] <= WHOLE_TRACE
    assert unpolled["instructions"] < 0.6 * WHOLE_TRACE  # a buffer for each time that it is switched out
    assert polled["functions"][0]["function"] == "compiler"
    assert polled["binaries"][0]["binary"] == "/run/bin/compiler"
