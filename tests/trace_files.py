"""Real trace bytes, and the files that tests build around them."""

import struct
import subprocess

from support import need_tool, shared_data

from pmuscope.formats.perfdata.constants import AuxtraceType
from pmuscope.formats.perfdata.header import FileEvent, Header
from pmuscope.formats.perfdata.sideband import Comm, Mmap
from pmuscope.formats.perfdata.writer import PerfDataWriter
from pmuscope.linux import abi
from pmuscope.trace.units import ETMV4, Unit, info_from_units

# A Cortex-A53 ran a compiler for 1 MiB of framed trace, with this id. The code was at this address.
COMPILER_ID, COMPILER_TEXT, COMPILER_DUMP = 0x12, 0x400200, "cc1.text_dump.bin"
A53 = {"TRCIDR0": 0x28000EA1, "TRCIDR1": 0x4100F400, "TRCIDR2": 0x488, "TRCIDR8": 0, "TRCAUTHSTATUS": 0xCC}
PID = 1000
PMU_TYPE = 8


def compiler_directory():
    return shared_data("traces/opencsd/bugfix-exact-match")


def compiler_trace():
    return (compiler_directory() / "cstrace.bin").read_bytes()


def unit(cpu=1, trace_id=COMPILER_ID, trcconfigr=1):
    return Unit(f"cpu{cpu}", ETMV4, A53 | {"TRCCONFIGR": trcconfigr}, trace_id, cpu)


def assemble(source, path, *flags):
    """Link AArch64 assembly into a static program with no library."""
    command = [need_tool("aarch64-linux-gnu-gcc"), "-nostdlib", "-static", "-x", "assembler", "-", "-o", path]
    subprocess.run([*command, *flags], input=source, text=True, check=True)
    return path


class Recording(PerfDataWriter):
    """A cs_etm perf.data file, written record by record. With `cpu` -1 it is per-thread."""

    def __init__(self, path, units=None):
        sample_type = (
            abi.SAMPLE_IP | abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_CPU | abi.SAMPLE_IDENTIFIER
        )
        attr = abi.make_attr(type=PMU_TYPE, sample_period=1, sample_type=sample_type, sample_id_all=1)
        header = Header([FileEvent(attr, [1], "cs_etm//u")], arch="aarch64")
        super().__init__(open(path, "wb", buffering=0), header)  # noqa: SIM115
        self.write_auxtrace_info(
            AuxtraceType.CS_ETM, info_from_units(units or [unit(0, 0x10), unit()], PMU_TYPE)
        )
        self.now_ns = 0
        self._heads = {}

    def tick(self):
        self.now_ns += 1000
        return self.now_ns

    def map(self, path, start, size, file_offset=0, pid=PID, **more):
        self.write_comm(Comm(pid, pid, "traced", time_ns=self.tick()))
        self.write_mmap(Mmap(pid, pid, start, size, file_offset, str(path), time_ns=self.tick(), **more))

    def map_compiler(self):
        self.map(f"/{COMPILER_DUMP}", COMPILER_TEXT, (compiler_directory() / COMPILER_DUMP).stat().st_size)
        self.write_record(
            abi.RECORD_ITRACE_START, struct.pack("ii", PID, PID), pid=PID, tid=PID, time_ns=self.tick()
        )

    def fork(self, pid, tid, parent_pid):
        body = struct.pack("iiiiq", pid, parent_pid, tid, parent_pid, self.tick())
        self.write_record(abi.RECORD_FORK, body, pid=pid, tid=tid, time_ns=self.now_ns)

    def aux(self, offset, size, flags=0, cpu=-1, tid=PID):
        body = struct.pack("QQQ", offset, size, flags)
        self.write_record(abi.RECORD_AUX, body, pid=tid, tid=tid, cpu=cpu, time_ns=self.tick())

    def blocks(self, *blocks, flags=0, cpu=-1, tid=PID):
        """An AUX record for each, then one payload with all of them."""
        ring = tid if cpu < 0 else cpu
        start = self._heads.setdefault(ring, 0)
        for block in blocks:
            self.aux(self._heads[ring], len(block), flags, cpu, tid)
            self._heads[ring] += len(block)
        self.write_auxtrace(b"".join(blocks), offset=start, idx=max(cpu, 0), cpu=cpu, tid=tid)

    def exit(self):
        """perf decodes a thread's trace when it sees this."""
        body = struct.pack("iiiiq", PID, 1, PID, 1, self.tick())
        self.write_record(abi.RECORD_EXIT, body, pid=PID, tid=PID, time_ns=self.now_ns)


def perf_instructions(path, symfs):
    """How many instructions perf decodes, to within the period of its samples."""
    command = [need_tool("perf"), "script", "-f", "-i", path, "--symfs", symfs, "--itrace=i100i", "-F", "ip"]
    return 100 * subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n")
