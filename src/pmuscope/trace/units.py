"""CoreSight trace units: the registers that a decoder needs, and how perf.data stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pmuscope.errors import FormatError

ETMV3, PTM, ETMV4, ETE = "ETMv3", "PTM", "ETMv4", "ETE"
TRCCONFIGR_CONTEXT_ID = 1 << 6
TRCCONFIGR_CONTEXT_ID_EL2 = 1 << 7 | 1 << 15  # traced in place of the VMID
TRACE_ID_MASK = 0x7F

_VALID_TRACE_IDS = range(1, 0x70)
_ETMV3_REGISTERS = ("ETMCR", "ETMTRACEIDR", "ETMCCER", "ETMIDR")
_ETMV4_REGISTERS = ("TRCCONFIGR", "TRCTRACEIDR", "TRCIDR0", "TRCIDR1", "TRCIDR2", "TRCIDR8", "TRCAUTHSTATUS")
# For each protocol, the magic number and the registers that follow it in AUXTRACE_INFO.
_STORED = {
    ETMV3: (0x3030303030303030, _ETMV3_REGISTERS),
    ETMV4: (0x4040404040404040, _ETMV4_REGISTERS),
    ETE: (0x5050505050505050, (*_ETMV4_REGISTERS, "TRCDEVARCH")),
}
_INFO_VERSION = 1  # perf 6.1 refuses version 2, which only moves the trace ids into records
_NEWEST_INFO_VERSION = 2


@dataclass(frozen=True)
class Unit:
    """One source of trace."""

    name: str
    protocol: str
    registers: Mapping[str, int] = field(compare=False)
    trace_id: int
    cpu: int = -1
    sink: int | None = None  # where known, trace ids are unique only among the units of one sink
    profile: str = "A"  # of the core: A, R or M

    @property
    def is_etmv4_family(self) -> bool:
        return self.protocol in (ETMV4, ETE)

    @property
    def sync_packet(self) -> bytes:
        """A-sync, the only place where a decoder can join the stream."""
        return bytes(11 if self.is_etmv4_family else 5) + b"\x80"


def legacy_trace_id(cpu: int) -> int:
    """The id that kernels without AUX_OUTPUT_HW_ID records give to a CPU."""
    return 0x10 + 2 * cpu & TRACE_ID_MASK


def with_hw_ids(units: Sequence[Unit], hw_ids: Mapping[int, int]) -> list[Unit]:
    """Apply each CPU's AUX_OUTPUT_HW_ID. A CPU that has none gives way if another turns out to have its id."""
    taken = {hw_id & TRACE_ID_MASK for hw_id in hw_ids.values()}
    in_use = taken | {unit.trace_id for unit in units if unit.cpu not in hw_ids}
    spare = (trace_id for trace_id in _VALID_TRACE_IDS if trace_id not in in_use)
    corrected = []
    for unit in units:
        if (hw_id := hw_ids.get(unit.cpu)) is not None:
            names_sink = hw_id >> 56 & 0xF  # its minor version
            sink = hw_id >> 8 & 0xFFFF_FFFF if names_sink else None
            unit = replace(unit, trace_id=hw_id & TRACE_ID_MASK, sink=sink)
        elif unit.trace_id in taken or unit.trace_id not in _VALID_TRACE_IDS:
            unit = replace(unit, trace_id=next(spare, 0))
        taken.add(unit.trace_id)
        corrected.append(unit)
    return corrected


def etmv3_protocol(etmidr: int) -> str:
    return PTM if etmidr & 0x300 == 0x300 else ETMV3


def units_from_info(words: Sequence[int], hw_ids: Mapping[int, int]) -> list[Unit]:
    """The units in cs_etm's AUXTRACE_INFO. `hw_ids` has each CPU's AUX_OUTPUT_HW_ID, which takes precedence."""
    if len(words) < 3 or words[0] > _NEWEST_INFO_VERSION:
        raise FormatError("its description of the trace units is cut off, or newer than version 2")
    units: list[Unit] = []
    at = 3
    for _ in range(words[1] & 0xFFFF_FFFF):
        head = words[at : at + (3 if words[0] else 2)]  # version 0 has no count of registers
        protocol = next((name for name, (magic, _) in _STORED.items() if magic in head[:1]), None)
        names = _STORED[protocol][1] if protocol else ()
        count = head[2] if len(head) == 3 else len(names)
        values = words[at + len(head) : at + len(head) + count]
        if protocol is None or len(values) < max(count, len(names)):
            raise FormatError(f"its description of trace unit {len(units)} is damaged")
        at += len(head) + count
        cpu, registers = head[1] & 0x7FFF_FFFF, dict(zip(names, values, strict=False))
        protocol = etmv3_protocol(registers["ETMIDR"]) if protocol == ETMV3 else protocol
        units.append(Unit(f"cpu{cpu}", protocol, registers, values[1] & TRACE_ID_MASK, cpu))
    return with_hw_ids(units, hw_ids)


def info_from_units(units: Sequence[Unit], pmu_type: int) -> list[int]:
    words = [_INFO_VERSION, pmu_type << 32 | len(units), 0]
    for unit in units:
        magic, names = _STORED[ETMV3 if unit.protocol == PTM else unit.protocol]
        registers = {**unit.registers, names[1]: unit.trace_id}
        words += [magic, unit.cpu, len(names), *(registers[name] for name in names)]
    return words
