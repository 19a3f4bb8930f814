"""What a file says about its events and its machine: in the header, or in records of their own."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.constants import Feature
from pmuscope.formats.perfdata.cursor import Cursor
from pmuscope.linux.abi import PerfEventAttr
from pmuscope.linux.sysfs import parse_cpu_list

MOST_EVENTS = 1 << 14
MOST_CPUS = 1 << 13  # the largest NR_CPUS
HEADER_RECORDS = (
    perf.RECORD_ATTR,
    perf.RECORD_EVENT_TYPE,
    perf.RECORD_BUILD_ID,
    perf.RECORD_ID_INDEX,
    perf.RECORD_EVENT_UPDATE,
    perf.RECORD_FEATURE,
    perf.RECORD_SIMPLEPERF_EVENT_ID,
)
TEXT_FEATURES = {
    Feature.HOSTNAME: "hostname",
    Feature.OSRELEASE: "os_release",
    Feature.VERSION: "version",
    Feature.ARCH: "arch",
    Feature.CPUDESC: "cpu_description",
    Feature.CPUID: "cpuid",
}
_FEATURE_BITS = 256
_MOST_NAMED_BY_CONFIG = 64
_UPDATE_UNIT, _UPDATE_SCALE, _UPDATE_NAME, _UPDATE_CPUS = range(4)
_CPU_MAP_LIST, _CPU_MAP_MASK, _CPU_MAP_RANGE = range(3)


@dataclass(eq=False)
class FileEvent:
    """One event of a file. Records refer to it by any of `ids`: it has one for each CPU or thread."""

    attr: PerfEventAttr
    ids: list[int] = field(default_factory=list)
    name: str = ""  # empty if the file gives none
    unit: str = ""
    scale: float = 1.0
    cpus: NDArray[np.int16] | None = None  # those of its PMU, where they differ from the run's


@dataclass
class Header:
    events: list[FileEvent] = field(default_factory=list)
    feature_bits: set[int] = field(default_factory=set)
    hostname: str | None = None
    os_release: str | None = None
    version: str | None = None
    arch: str | None = None
    cpu_description: str | None = None
    cpuid: str | None = None
    cpu_count: int | None = None
    command_line: list[str] = field(default_factory=list)
    pmu_names: dict[int, str] = field(default_factory=dict)  # by attr type
    build_ids: dict[str, bytes] = field(default_factory=dict)  # by file name
    topology: dict[int, dict[str, int]] = field(default_factory=dict)  # by CPU: core, socket, die, node
    wall_minus_clock_ns: int | None = None  # add to a record's time to get Unix time
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by id: its CPU and thread, or -1
    _event_by_id: dict[int, int] = field(default_factory=dict, repr=False)
    _id_table: tuple[NDArray[np.uint64], NDArray[np.int64]] | None = field(default=None, repr=False)

    def add_event(self, attr: PerfEventAttr, ids: list[int]) -> None:
        if len(self.events) == MOST_EVENTS:
            raise FormatError(f"it has more events than the limit of {MOST_EVENTS:,}")
        self.events.append(FileEvent(attr))
        self._add_ids(len(self.events) - 1, ids)

    def _add_ids(self, index: int, ids: list[int]) -> None:
        self.events[index].ids += ids
        self._event_by_id |= dict.fromkeys(ids, index)
        self._id_table = None

    def events_of(self, ids: NDArray[np.uint64]) -> NDArray[np.int64]:
        """The index of the event that each id belongs to, or -1. As in perf, id 0 means the first."""
        if self._id_table is None:
            known = sorted(({0: 0} | self._event_by_id).items())
            self._id_table = np.array([id for id, _ in known], np.uint64), np.array([at for _, at in known])
        known_ids, events = self._id_table
        nearest = known_ids.searchsorted(ids, side="right") - 1
        return np.where(known_ids[nearest] == ids, events[nearest], -1)

    def read_record(self, kind: int, misc: int, body: Cursor) -> None:
        """Take in one of HEADER_RECORDS."""
        if kind == perf.RECORD_ATTR:
            self.add_event(body.attr(), body.words(body.left // 8).tolist())
        elif kind == perf.RECORD_EVENT_TYPE:
            self.read_event_type(body)
        elif kind == perf.RECORD_BUILD_ID:
            self._read_build_id(misc, body)
        elif kind == perf.RECORD_ID_INDEX:
            for id, _, cpu, tid in body.words(4 * body.u64()).reshape(-1, 4).tolist():
                self.places[id] = (cpu if cpu < MOST_CPUS else -1, tid if tid < 1 << 31 else -1)
        elif kind == perf.RECORD_EVENT_UPDATE:
            self._read_update(body)
        elif kind == perf.RECORD_SIMPLEPERF_EVENT_ID:  # for CPUs that came online during the run
            for index, id in body.words(2 * body.u64()).reshape(-1, 2).tolist():
                if index < len(self.events):
                    self._add_ids(index, [id])
        elif (bit := body.u64()) not in self.feature_bits and bit < _FEATURE_BITS:
            self.read_feature(bit, body)

    def read_event_type(self, body: Cursor) -> None:
        """The names of files from before EVENT_DESC, which go by config alone."""
        config, name = body.u64(), body.text(body.left)
        for event in self.events[:_MOST_NAMED_BY_CONFIG]:
            if not event.name and event.attr.config == config:
                event.name = name
                return

    def read_feature(self, bit: int, body: Cursor) -> None:
        self.feature_bits.add(bit)
        if not body.left:  # perf leaves empty what it could not find out
            return
        if bit in TEXT_FEATURES:
            setattr(self, TEXT_FEATURES[Feature(bit)], body.string())
        elif bit == Feature.BUILD_ID:
            while body.left:
                _, misc, size = body.unpack("IHH")
                self._read_build_id(misc, Cursor(body.take(size - perf.RECORD_HEADER_BYTES), body.order))
        elif bit == Feature.NRCPUS:
            self.cpu_count = min(body.u32(), MOST_CPUS)
        elif bit == Feature.CMDLINE:
            self.command_line = body.strings()
        elif bit == Feature.EVENT_DESC:
            self._read_event_names(body)
        elif bit == Feature.CPU_TOPOLOGY:
            self._read_cpu_topology(body)
        elif bit == Feature.NUMA_TOPOLOGY:
            self._read_nodes(body)
        elif bit == Feature.PMU_MAPPINGS:
            self.pmu_names = {body.u32(): body.string() for _ in range(body.u32())}
        elif bit == Feature.CLOCK_DATA:
            _, _, wall_ns, clock_ns = body.unpack("IIqq")
            self.wall_minus_clock_ns = wall_ns - clock_ns
        elif bit == Feature.SIMPLEPERF_META_INFO:
            self._read_simpleperf_names(body)

    def _read_build_id(self, misc: int, body: Cursor) -> None:
        _, padded = body.unpack("i24s")
        size = padded[perf.BUILD_ID_BYTES] if misc & perf.MISC_BUILD_ID_SIZE else perf.BUILD_ID_BYTES
        self.build_ids[body.text(body.left)] = padded[: min(size, perf.BUILD_ID_BYTES)]

    def _read_event_names(self, body: Cursor) -> None:
        count, attr_size = body.unpack("II")
        for position in range(count):
            body.take(attr_size)
            id_count, name = body.u32(), body.string()
            ids = body.words(id_count)
            index = self._event_by_id.get(int(ids[0]), position) if id_count else position
            if index < len(self.events):
                self.events[index].name = name

    def _read_simpleperf_names(self, body: Cursor) -> None:
        """Its meta info is keys and values, each ended by a NUL. One lists the events: name,type,config."""
        parts = body.take(body.left).decode(errors="replace").split("\0")
        lines = dict(zip(parts[::2], parts[1::2], strict=False)).get("event_type_info", "").splitlines()
        names = {codes: name for name, _, codes in (line.partition(",") for line in lines)}
        for event in self.events:
            event.name = event.name or names.get(f"{event.attr.type},{event.attr.config}", "")

    def _read_update(self, body: Cursor) -> None:
        kind, id = body.unpack("QQ")
        if id not in self._event_by_id:
            return
        event = self.events[self._event_by_id[id]]
        if kind == _UPDATE_UNIT:
            event.unit = body.text(body.left)
        elif kind == _UPDATE_SCALE:
            (scale,) = body.unpack("d")
            if not 0 < scale < 1e30:
                raise FormatError(f"an event's scale is {scale}")
            event.scale = scale
        elif kind == _UPDATE_NAME:
            event.name = body.text(body.left)
        elif kind == _UPDATE_CPUS:
            event.cpus = read_cpu_map(body)

    def _read_cpu_topology(self, body: Cursor) -> None:
        """Lists of siblings, which the ids that later versions append make redundant."""
        body.strings(), body.strings()
        for cpu in range(self.cpu_count or 0) if body.left >= 8 else ():
            core, socket = body.unpack("ii")
            if socket >= 0:
                self.topology.setdefault(cpu, {}).update(core=core, socket=socket)
        if body.left >= 8 and body.strings():
            for cpu in range(self.cpu_count or 0):
                die = body.unpack("i")[0]
                if cpu in self.topology and die >= 0:
                    self.topology[cpu]["die"] = die

    def _read_nodes(self, body: Cursor) -> None:
        placed = 0
        for _ in range(body.u32()):
            node, _, _ = body.unpack("IQQ")
            try:
                cpus = parse_cpu_list(body.string()[:4096])
            except PmuscopeError as error:
                raise FormatError(str(error)) from None
            if (placed := placed + len(cpus)) > MOST_CPUS:
                raise FormatError(f"its nodes have more CPUs than the limit of {MOST_CPUS:,}")
            for cpu in cpus:
                self.topology.setdefault(cpu, {})["node"] = node


def read_cpu_map(body: Cursor) -> NDArray[np.int16]:
    """The CPUs of a CPU_MAP record, in any of its three encodings. -1 stands for any CPU."""
    (encoding,) = body.unpack("H")
    if encoding == _CPU_MAP_LIST:
        return np.array(body.unpack(f"{body.unpack('H')[0]}h"), np.int16)
    if encoding == _CPU_MAP_RANGE:
        any_cpu, first, last = body.unpack("BxHH")
        return np.append([-1] * bool(any_cpu), np.arange(first, min(last + 1, MOST_CPUS))).astype(np.int16)
    count, word_bytes = body.unpack("HH")
    if encoding != _CPU_MAP_MASK or word_bytes not in (4, 8):
        raise FormatError("a list of CPUs has an unknown encoding")
    body.take(word_bytes - 4)
    words = np.frombuffer(body.take(count * word_bytes), f"{body.order}u{word_bytes}")
    bits = np.unpackbits(words.astype(f"<u{word_bytes}").view(np.uint8), bitorder="little")
    return np.flatnonzero(bits[:MOST_CPUS]).astype(np.int16)
