"""The open events of a recording: on each CPU, its trace events, its side-band events and their two rings."""

import contextlib
import errno
import mmap
import os
from dataclasses import dataclass, field

from pmuscope.capture.target import Places
from pmuscope.errors import AccessError, PmuscopeError
from pmuscope.formats.perfdata.header import FileEvent
from pmuscope.linux import abi, access, syscalls, tasks
from pmuscope.linux.aux import AuxRing
from pmuscope.linux.ring import Ring
from pmuscope.trace.setup import Setup

_SAMPLE_TYPE = abi.SAMPLE_IP | abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_CPU | abi.SAMPLE_IDENTIFIER
_RECORD_RING_BYTES = 512 << 10
_LEAST_RING_BYTES = 4 * mmap.PAGESIZE


@dataclass(eq=False)
class Channel:
    cpu: int
    trace_fds: list[int] = field(default_factory=list)  # one for each thread, or one for the CPU
    side_fds: list[int] = field(default_factory=list)
    ring: Ring = field(init=False)
    aux: AuxRing = field(init=False)


class Channels(contextlib.ExitStack):
    """Open them all from one thread: a shared sink serves only one owner, whom it knows by thread id."""

    def __init__(self, setup: Setup, places: Places) -> None:
        super().__init__()
        self._setup = setup
        target = setup.request.target
        self.on_exec = target.watches_command and not setup.request.delay_ns
        self.trace = FileEvent(self._trace_attr(), name=setup.name)
        self.side_band = FileEvent(self._side_band_attr(), name="dummy:u")
        self.all = [Channel(cpu) for cpu in setup.cpus]
        try:
            if target.watches_tasks:
                access.reserve_descriptors((2 * len(places.threads) + 2) * len(self.all))
                for tid, inherit, _ in places.threads:
                    self._open_on_each_cpu(tid, inherit)
            else:
                access.reserve_descriptors(4 * len(self.all))
                self._open_on_each_cpu(-1, False)
            if not all(channel.trace_fds for channel in self.all):
                raise PmuscopeError(f"Cannot trace {target.describe()}: it ended first.")
            self._map_rings()
            for channel in self.all:
                self._connect(channel)
        except BaseException:
            self.close()
            raise

    def _trace_attr(self) -> abi.PerfEventAttr:
        fields = self._setup.encoding.attr_fields()
        chose_level = any(name in fields for name in ("exclude_user", "exclude_kernel"))
        if not chose_level and not access.may_count_kernel():
            fields |= {"exclude_kernel": 1, "exclude_hv": 1}
        return self._attr(**fields, sample_period=self._setup.sample_period, enable_on_exec=self.on_exec)

    def _side_band_attr(self) -> abi.PerfEventAttr:
        """This event is never stopped, so no mapping or new task goes unseen during a poll."""
        records = dict.fromkeys(("mmap", "mmap2", "comm", "comm_exec", "task"), 1)
        return self._attr(
            **records,
            type=abi.TYPE_SOFTWARE,
            config=abi.COUNT_SW_DUMMY,
            sample_period=1,
            exclude_kernel=1,
            exclude_hv=1,
            enable_on_exec=self._setup.request.target.watches_command,
            build_id=not access.try_open(0, -1, exclude_kernel=1, build_id=1),  # since Linux 5.12
            context_switch=not self._setup.is_coresight,  # CoreSight has the task's id in the trace
        )

    @staticmethod
    def _attr(**fields: int) -> abi.PerfEventAttr:
        return abi.make_attr(**fields, sample_type=_SAMPLE_TYPE, sample_id_all=1, disabled=1)

    def _open_on_each_cpu(self, tid: int, inherit: bool) -> None:
        for channel in self.all:
            for event, fds in ((self.trace, channel.trace_fds), (self.side_band, channel.side_fds)):
                event.attr.inherit = inherit
                try:
                    fds.append(syscalls.perf_event_open(event.attr, tid, channel.cpu))
                except OSError as error:
                    if tid > 0 and not tasks.is_running(tid):
                        return
                    cause = access.cause(error.errno or errno.EINVAL, tid, not event.attr.exclude_kernel)
                    raise AccessError(
                        f"Cannot trace with {event.name} on CPU {channel.cpu}: {cause}"
                    ) from None
                self.callback(syscalls.close, fds[-1])
                event.ids.append(syscalls.event_id(fds[-1]))

    def _map_rings(self) -> None:
        """All rings shrink together, since any of them may receive the whole of a shared sink."""
        aux_bytes = self._setup.request.buffer_bytes
        while True:
            record_bytes = min(max(aux_bytes // 2, _LEAST_RING_BYTES), _RECORD_RING_BYTES)
            try:
                with contextlib.ExitStack() as mapped:
                    for channel in self.all:
                        channel.ring = Ring(channel.trace_fds[0], record_bytes, record_bytes)
                        mapped.callback(channel.ring.close)
                        channel.aux = AuxRing(channel.trace_fds[0], channel.ring, aux_bytes, aux_bytes)
                        mapped.callback(channel.aux.close)
                    self.push(mapped.pop_all())
                    return
            except AccessError:
                aux_bytes //= 2
                if aux_bytes < _LEAST_RING_BYTES:
                    raise
            except OSError as error:
                raise AccessError(
                    f"{self._setup.pmu.name} gives no trace buffer ({error.strerror}). "
                    "Check that it is a trace PMU, and that its sink can be reached from these CPUs."
                ) from None

    def _connect(self, channel: Channel) -> None:
        for fd in (*channel.trace_fds[1:], *channel.side_fds):
            syscalls.ioctl(fd, abi.EVENT_IOC_SET_OUTPUT, channel.trace_fds[0])
        for fd in channel.trace_fds if self._setup.filter else ():
            try:
                syscalls.ioctl(
                    fd, abi.EVENT_IOC_SET_FILTER, bytearray(os.fsencode(self._setup.filter) + b"\0")
                )
            except OSError as error:
                raise AccessError(
                    f"The kernel refuses the filter {self._setup.filter!r} ({error.strerror}). "
                    "Check that this PMU has that kind of filter, and that the event's modifier takes in its code."
                ) from None


def switch(fds: list[int], request: int) -> None:
    """Enable or disable events, with those that their children inherited."""
    ioctl = syscalls.ioctl
    for fd in fds:
        ioctl(fd, request, 0)
