"""How a file's events and CPUs are named in results."""

from pmuscope.events import generic
from pmuscope.formats.perfdata.header import FileEvent, Header
from pmuscope.linux import abi
from pmuscope.recording.layout import EventInfo, Key

_GENERIC_NAMES = {code: name for name, code in generic.USUAL.items()}
_FIXED_PMUS = {
    abi.TYPE_SOFTWARE: "software",
    abi.TYPE_TRACEPOINT: "tracepoint",
    abi.TYPE_BREAKPOINT: "breakpoint",
}
_CORE_TYPES = (abi.TYPE_HARDWARE, abi.TYPE_HW_CACHE, abi.TYPE_RAW)


def event_names(header: Header) -> list[str]:
    return [event_name(event, header) for event in header.events]


def event_name(event: FileEvent, header: Header) -> str:
    """The file's name for an event, or else how one would ask for it."""
    attr = event.attr
    if event.name:
        return event.name
    name = _GENERIC_NAMES.get((attr.type, attr.config & 0xFFFF_FFFF))
    if name is None and attr.type == abi.TYPE_RAW:
        name = f"r{attr.config:x}"
    if name is None:
        return f"{pmu_name(event, header)}/config={attr.config:#x}/"
    return name + (":u" if attr.exclude_kernel else ":k" if attr.exclude_user else "")


def pmu_name(event: FileEvent, header: Header) -> str:
    kind = event.attr.type
    if kind in _CORE_TYPES:  # where there are several kinds of core, the upper half of config says which
        chosen = event.attr.config >> abi.PMU_TYPE_SHIFT if kind != abi.TYPE_RAW else 0
        return header.pmu_names.get(chosen or abi.TYPE_RAW, "cpu")
    return header.pmu_names.get(kind) or _FIXED_PMUS.get(kind, f"type{kind}")


def event_info(event: FileEvent, header: Header) -> EventInfo:
    """Clocks stay in nanoseconds, as when pmuscope counts them, whatever perf would have shown."""
    name = event_name(event, header)
    if event.attr.type == abi.TYPE_SOFTWARE and event.attr.config in generic.CLOCKS:
        return EventInfo(name, "ns")
    return EventInfo(name, event.unit, event.scale)


def is_placeholder(event: FileEvent) -> bool:
    """Whether perf added it only to receive side-band records."""
    return (event.attr.type, event.attr.config) == (abi.TYPE_SOFTWARE, abi.COUNT_SW_DUMMY)


def topology_keys(header: Header) -> dict[int, dict[str, Key]]:
    """The file's topology, with dies and cores named as in linux/topology.py."""
    topology: dict[int, dict[str, Key]] = {}
    for cpu, ids in header.topology.items():
        keys = topology[cpu] = dict[str, Key](ids)
        if "socket" in ids:
            keys["die"] = f"S{ids['socket']}-D{ids.get('die', 0)}"
            keys["core"] = f"{keys['die']}-C{ids['core']}"
    return topology
