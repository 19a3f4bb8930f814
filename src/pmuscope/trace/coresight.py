"""What the cs_etm PMU says in sysfs about its trace units and sinks."""

import re
from collections.abc import Mapping, Sequence

from pmuscope.errors import PmuscopeError, suggestion
from pmuscope.events.model import Encoding
from pmuscope.events.pmus import Pmu
from pmuscope.linux.sysfs import PMU_DIRECTORY
from pmuscope.trace import units
from pmuscope.trace.units import Unit

PMU_NAME = "cs_etm"
_ETMV4_FILES = ("trcidr/trcidr0", "trcidr/trcidr1", "trcidr/trcidr2", "trcidr/trcidr8", "mgmt/trcauthstatus")
_ETMV3_FILES = ("mgmt/etmccer", "mgmt/etmidr")
_ETE_ARCHITECTURE = 0x5A13  # the low half of TRCDEVARCH
# The kernel does not report the control register that it programs. These are the bits that each term sets.
_TRCCONFIGR_BITS = {"branch_broadcast": 1 << 3, "cycacc": 1 << 4, "timestamp": 1 << 11, "retstack": 1 << 12}
_ETMCR_BITS = {"cycacc": 1 << 12, "timestamp": 1 << 28, "retstack": 1 << 29}
_CONFIG_CONTEXT_ID, _CONFIG_CONTEXT_ID_EL2 = 1 << 14, 1 << 15  # `contextid` is an alias for one of these
_TIMESTAMP_EVERY_256_CYCLES = "9"


def cpus_with_units(pmu: Pmu) -> tuple[int, ...]:
    names = (re.fullmatch(r"cpu(\d+)", name) for name in pmu.sysfs.names(PMU_DIRECTORY, pmu.name))
    return tuple(int(name[1]) for name in names if name)


def sink_names(pmu: Pmu) -> list[str]:
    return pmu.sysfs.names(PMU_DIRECTORY, pmu.name, "sinks")


def sink_id(pmu: Pmu, sink: str) -> str:
    """The kernel would take an unknown id for its default sink, without a word."""
    known = sink_names(pmu)
    if sink not in known:
        there = f"It has {', '.join(known)}." if known else "Load the driver coresight_tmc or coresight_trbe."
        raise PmuscopeError(f"This machine has no sink {sink!r}.{suggestion(sink, known)} {there}")
    return pmu.read("sinks", sink) or ""


def sink_is_per_cpu(pmu: Pmu, sink: str | None) -> bool:
    """With no sink named, the kernel prefers TRBE."""
    return any(name.startswith("trbe") for name in ([sink] if sink else sink_names(pmu)))


def default_terms(
    pmu: Pmu, cpus: Sequence[int], timestamps: bool, context_ids: bool
) -> dict[str, str | None]:
    """Timestamps and context ids, where every unit has them: one that lacks them would refuse to start."""
    terms: dict[str, str | None] = {}
    found = [_registers(pmu, cpu) for cpu in cpus]
    if timestamps and all(
        one.get("TRCIDR0", 0) >> 24 & 0x1F or one.get("ETMCCER", 0) >> 22 & 1 for one in found
    ):
        # Newer kernels have four bits here, which say how often; 1 would be every cycle.
        terms["timestamp"] = _TIMESTAMP_EVERY_256_CYCLES if len(pmu.fields["timestamp"].bits) > 1 else None
    if context_ids and "contextid" in pmu.fields and all(one.get("TRCIDR2", 0) >> 5 & 0x1F for one in found):
        terms["contextid"] = None
    return terms


def read_units(encoding: Encoding, cpus: Sequence[int]) -> list[Unit]:
    """The units as an event with this encoding programs them."""
    found = []
    for cpu in cpus:
        registers = _registers(encoding.pmu, cpu)
        if "ETMIDR" in registers:
            protocol = units.etmv3_protocol(registers["ETMIDR"])
            registers["ETMCR"] = _control_bits(encoding, _ETMCR_BITS)
        else:
            protocol = units.ETE if registers["TRCDEVARCH"] & 0xFFFF == _ETE_ARCHITECTURE else units.ETMV4
            registers["TRCCONFIGR"] = (
                _control_bits(encoding, _TRCCONFIGR_BITS)
                | units.TRCCONFIGR_CONTEXT_ID * bool(encoding.config & _CONFIG_CONTEXT_ID)
                | units.TRCCONFIGR_CONTEXT_ID_EL2 * bool(encoding.config & _CONFIG_CONTEXT_ID_EL2)
            )
        found.append(Unit(f"cpu{cpu}", protocol, registers, units.legacy_trace_id(cpu), cpu))
    return found


def _control_bits(encoding: Encoding, bits: Mapping[str, int]) -> int:
    fields = encoding.pmu.fields
    return sum(
        bit for term, bit in bits.items() if term in fields and encoding.config & fields[term].place(-1)
    )


def _registers(pmu: Pmu, cpu: int) -> dict[str, int]:
    is_etmv4 = pmu.read(f"cpu{cpu}", _ETMV4_FILES[0]) is not None
    texts = {file: pmu.read(f"cpu{cpu}", file) or "" for file in (_ETMV4_FILES if is_etmv4 else _ETMV3_FILES)}
    if is_etmv4:
        texts["mgmt/trcdevarch"] = pmu.read(f"cpu{cpu}", "mgmt/trcdevarch") or "0"  # absent before Linux 5.13
    for file, text in texts.items():
        if not re.fullmatch(r"(0x)?[0-9a-fA-F]{1,16}", text):
            raise PmuscopeError(f"Cannot read the trace unit's register {pmu.path(f'cpu{cpu}', file)}.")
    return {file.partition("/")[2].upper(): int(text, 16) for file, text in texts.items()}
