"""Moving what the rings hold into a perf.data file."""

import os
import struct
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from pmuscope.formats.perfdata.constants import RECORD_HEADER_BYTES
from pmuscope.formats.perfdata.sideband import Comm, Mmap
from pmuscope.formats.perfdata.writer import PerfDataWriter, this_machine
from pmuscope.linux import abi
from pmuscope.linux.ring import record_starts, record_types
from pmuscope.trace.account import Harvest
from pmuscope.trace.channels import Channel, Channels
from pmuscope.trace.info import RECORD_TIME_CONV, Clock, auxtrace_info
from pmuscope.trace.setup import Setup

type Taken = tuple[int, bytes]  # from an AUX ring: the running byte count at the first byte, and the bytes


class Output:
    def __init__(self, file: BinaryIO, setup: Setup, channels: Channels, tid: int) -> None:
        """`tid` is the task to which decoders put down trace that has no context id, or -1."""
        self._file, self._setup, self._channels, self._tid = file, setup, channels.all, tid
        header = this_machine()
        header.events = [channels.trace, channels.side_band]
        header.pmu_names = {pmu.type: pmu.name for pmu in setup.resolver.pmus}
        self._writer = PerfDataWriter(file, header)
        self._hw_ids: dict[int, int] = {}
        self._clock = Clock.read(self._channels[0].ring.page)
        if self._clock.is_known:
            self._writer.write_record(RECORD_TIME_CONV, self._clock.time_conv_body())
        if info := auxtrace_info(setup, self._clock, {}):
            self._writer.write_auxtrace_info(*info)
        self._writer.finish_round()
        self._info_end = file.tell() - RECORD_HEADER_BYTES

    def close(self) -> None:
        self._writer.close()

    def describe(self, records: Iterable[Comm | Mmap]) -> None:
        for record in records:
            if isinstance(record, Comm):
                self._writer.write_comm(record)
            else:
                self._writer.write_mmap(record)

    def harvest(self, taken: Mapping[Channel, Taken]) -> Harvest:
        """Drain every ring. `taken` has what was already copied out of some AUX rings."""
        harvest, known_ids, wrote = Harvest(), len(self._hw_ids), False
        for index, channel in enumerate(self._channels):
            # The bytes go first: the kernel writes a block's record before it shows the bytes.
            offset, data = taken.get(channel) or channel.aux.drain()
            if records := channel.ring.drain():
                self._writer.write_records(records)
                self._read_records(records, channel.cpu, harvest)
            if data:
                self._writer.write_auxtrace(data, offset=offset, idx=index, cpu=channel.cpu, tid=self._tid)
                harvest.bytes += len(data)
            wrote |= bool(records or data)
        if wrote:
            self._writer.finish_round()
        if len(self._hw_ids) > known_ids:
            self._correct_trace_ids()
        return harvest

    def _read_records(self, records: bytes, cpu: int, harvest: Harvest) -> None:
        words = np.frombuffer(records, np.int64)
        starts = record_starts(words)
        types = record_types(words[starts])
        blocks = starts[types == abi.RECORD_AUX]
        sizes, flags = words[blocks + 2], words[blocks + 3]
        truncated = sizes[flags & abi.AUX_FLAG_TRUNCATED != 0]
        wraps = int(np.count_nonzero(truncated))
        harvest.largest = max(harvest.largest, int(sizes.max(initial=0)))
        harvest.wraps += wraps
        harvest.failed_starts += len(truncated) - wraps
        harvest.gaps += int(np.count_nonzero(flags & (abi.AUX_FLAG_PARTIAL | abi.AUX_FLAG_COLLISION)))
        harvest.lost_records += int(words[starts[types == abi.RECORD_LOST] + 2].sum())
        for start in starts[types == abi.RECORD_AUX_OUTPUT_HW_ID][-1:]:
            self._hw_ids[cpu] = int(words[start + 1])

    def _correct_trace_ids(self) -> None:
        """The kernel names a unit's id only once it starts, but perf 6.1 looks for it at the top of the file."""
        if info := auxtrace_info(self._setup, self._clock, self._hw_ids):
            words = struct.pack(f"<{len(info[1])}Q", *info[1])
            os.pwrite(self._file.fileno(), words, self._info_end - len(words))
