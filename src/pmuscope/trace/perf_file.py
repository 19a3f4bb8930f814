"""The trace in a perf.data file."""

import os
from dataclasses import dataclass

from pmuscope.errors import FormatError
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.constants import AuxtraceType
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sideband import Comm, Fork, Mmap, SideBand
from pmuscope.linux import abi
from pmuscope.trace import elf
from pmuscope.trace.blocks import split
from pmuscope.trace.code import CodeMap, Image
from pmuscope.trace.existing import KERNEL
from pmuscope.trace.model import CORESIGHT, Trace
from pmuscope.trace.units import units_from_info

_KINDS = {
    AuxtraceType.CS_ETM: CORESIGHT,
    AuxtraceType.INTEL_PT: "Intel PT",
    AuxtraceType.INTEL_BTS: "Intel BTS",
    AuxtraceType.ARM_SPE: "Arm SPE",
    AuxtraceType.HISI_PTT: "HiSilicon PTT",
}


@dataclass(frozen=True)
class CodePlaces:
    """Where to look for the files that a recording names."""

    symfs: str | None = None  # a directory that stands for the traced machine's root
    vmlinux: str | None = None

    def paths(self, name: str, build_id: bytes) -> tuple[str, ...]:
        paths = []
        if name.startswith("/") and not name.startswith("//"):  # //anon
            path = os.path.normpath(name)
            paths = (
                [f"{self.symfs}{path}", f"{self.symfs}/{os.path.basename(path)}"] if self.symfs else [path]
            )
        if build_id:  # where `perf record` and `perf archive` keep copies
            cached = os.path.expanduser(f"~/.debug/.build-id/{build_id[:1].hex()}/{build_id[1:].hex()}")
            paths.append(f"{cached}/{'vdso' if name == '[vdso]' else 'elf'}")
        return tuple(paths)


def open_perf_file(path: str, places: CodePlaces) -> Trace:
    file = PerfData(path)
    found = read_aux(file)
    if found.info is None and not len(found.payloads) and not len(found.aux):
        raise FormatError(f"{path} holds no hardware trace. Record one with `pmuscope trace record`.")
    kind = {int(number): name for number, name in _KINDS.items()}.get(
        found.info.type if found.info else 0, "AUX"
    )
    units = []
    if found.info and kind == CORESIGHT:
        try:
            units = units_from_info(found.info.words, dict(found.hw_ids[["cpu", "hw_id"]].tolist()))
        except FormatError as error:
            raise FormatError(f"{path} cannot be decoded: {error}.") from None
    blocks = split(found.payloads, found.aux, framed_unless_raw=kind == CORESIGHT)
    if file.record_counts[abi.RECORD_LOST]:
        file.note_problem(
            "The kernel dropped records, so the edges of some blocks or some mappings are unknown."
        )
    return Trace(path, kind, blocks, file.read, units, lambda: _map_code(file, places), file.problems)


def _map_code(file: PerfData, places: CodePlaces) -> CodeMap:
    side_band = SideBand(file)
    for records in file.batches():
        side_band.add(records)
    code, images = CodeMap(), dict[tuple[str, bytes], Image]()
    history: list[Fork | Comm | Mmap] = [*side_band.forks, *side_band.comms, *side_band.mmaps]
    kernel_is_mapped = False
    for record in sorted(history, key=lambda record: max(record.time_ns, 0)):
        if isinstance(record, Fork):
            code.fork(record.pid, record.tid, record.parent_pid, record.time_ns)
        elif isinstance(record, Comm):
            code.know_thread(record.pid, record.tid)
        elif record.path.startswith(KERNEL):
            if not kernel_is_mapped:
                _map_kernel(code, record, record.build_id or file.header.build_ids.get(KERNEL, b""), places)
            kernel_is_mapped = True
        elif record.executable:
            key = record.path, record.build_id or file.header.build_ids.get(record.path, b"")
            if key not in images:
                images[key] = _image(*key, record.kernel, places)
            pid = None if record.kernel else record.pid
            code.map(pid, record.start, record.length, record.file_offset, images[key], record.time_ns)
            code.know_thread(record.pid, record.tid)
    return code.finish()


def _image(name: str, build_id: bytes, in_kernel: bool, places: CodePlaces) -> Image:
    if in_kernel:
        return Image(name, why_missing="a module's file lacks the relocations that the kernel applied")
    paths = places.paths(name, build_id)
    if not name.startswith("/") or name.startswith("//"):
        return Image(name, paths, build_id, why_missing="this code was not in a file")
    return Image(name, paths, build_id, fix="Name a directory that has the traced build with --symfs")


def _map_kernel(code: CodeMap, record: Mmap, build_id: bytes, places: CodePlaces) -> None:
    if places.vmlinux is None:
        image = Image(KERNEL, why_missing="name the kernel's image with --vmlinux")
        code.map(None, record.start, record.length, 0, image)
        return
    elf.check_arm_code(places.vmlinux)
    segments = elf.code_segments(places.vmlinux)
    # perf appends a symbol to the name and gives its address, which shows where the kernel was moved to.
    slide, symbol = 0, record.path.removeprefix(KERNEL)
    if symbol and record.file_offset:
        slide = record.file_offset - elf.symbol_address(places.vmlinux, symbol)
    image = Image(KERNEL, (places.vmlinux,), build_id)
    for segment in segments:
        code.map(None, (segment.address + slide) % (1 << 64), segment.size, segment.file_offset, image)
