"""An Intel GPU behind the system calls. It unpacks each request by the offsets in the kernel's headers."""

import ctypes
import errno
import os
import struct
from time import monotonic_ns

import numpy as np
from gpu import oa_files

from pmuscope.linux import drm, syscalls
from pmuscope.linux.sysfs import Sysfs

ADDRESS = "0000:00:02.0"
HZ = 19_200_000
CONFIG_ID = 7


def peek(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def poke(address, data):
    ctypes.memmove(address, data, len(data))


def pairs_at(address, count, code="I"):
    words = peek(address, f"<{2 * count}{code}") if count else ()
    return list(zip(words[::2], words[1::2], strict=True))


class FakeGpu:
    """It has 96 EUs that are busy half of the time. Its timestamp wraps within a short run."""

    def __init__(self, directory, monkeypatch, driver, pci_id=0x9A49, ratio=1):
        self.driver, self.ratio = driver, ratio
        self.refusals = {}  # by step: an errno
        self.losses = []  # for the coming reads
        self.steps, self.registers, self.properties = [], None, None
        self.stream = self._next = None
        self._origin_ns = monotonic_ns()
        self.device = directory / "sys/devices" / ADDRESS
        for name, text in (
            ("device", hex(pci_id)),
            ("revision", "0x01"),
            ("drm/card0/gt_max_freq_mhz", "1300"),
        ):
            self.write(name, text)
        (self.device / "driver").symlink_to(directory / "sys/bus/pci/drivers" / driver)
        (directory / "sys/class/drm/renderD128").mkdir(parents=True)
        (directory / "sys/class/drm/renderD128/device").symlink_to(self.device)
        for name in ("bus", "devices/system"):
            (directory / "sys" / name).symlink_to(f"/sys/{name}")
        (directory / "renderD128").touch()
        self.sysfs = Sysfs(str(directory / "sys"))
        self._real = syscalls.ioctl, syscalls.read, syscalls.close
        monkeypatch.setattr(drm, "NODE_DIRECTORY", str(directory))
        for name in ("ioctl", "read", "close"):
            monkeypatch.setattr(syscalls, name, getattr(self, name))

    def write(self, name, text):
        (self.device / name).parent.mkdir(parents=True, exist_ok=True)
        (self.device / name).write_text(f"{text}\n")

    def now(self):
        return (1 << 32) - HZ // 8 + (monotonic_ns() - self._origin_ns) * HZ // 10**9

    def step(self, name, result=0):
        if code := self.refusals.get(name):
            raise OSError(code, os.strerror(code))
        self.steps.append(name)
        return result

    def ioctl(self, fd, request, argument=0):
        if request >> 8 & 0xFF not in b"di":
            return self._real[0](fd, request, argument)
        if request == 0x6900:
            assert fd == self.stream
            self._period = 2 << self.properties[5]
            self._next = self.now() * self.ratio + self._period
            return self.step("enable")
        if request == 0x6903:
            poke(ctypes.addressof(argument) + 8, struct.pack("<Q", self._status))
            return 0
        assert ctypes.sizeof(argument) == request >> 16 & 0x3FFF
        return getattr(self, f"_{self.driver}")(request, ctypes.addressof(argument)) or 0

    def _open(self, properties):
        self.step("open")
        assert properties[3] == CONFIG_ID
        self.properties, self.stream = properties, os.open(os.devnull, os.O_RDONLY)
        return self.stream

    def _remove(self, address):
        assert peek(address, "<Q") == (CONFIG_ID,)
        return self.step("remove")

    def _i915(self, request, at):
        match request:
            case 0xC0106446:
                parameter, pointer = peek(at, "<i4xQ")
                if parameter == 57 and self.ratio == 1:
                    raise OSError(errno.EINVAL, "an older kernel")
                poke(pointer, struct.pack("<i", {51: HZ, 57: HZ * self.ratio}[parameter]))
            case 0xC0106479:
                item, data = peek(at, "<8xQ")[0], oa_files.topology(1, 6, 16)
                query, length, pointer = peek(item, "<Qi4xQ")
                assert query == 1
                poke(pointer, data) if length else poke(item + 8, struct.pack("<i", len(data)))
            case 0xC0106471:
                assert peek(at, "<Q") == (0x2359,)
                poke(at + 8, struct.pack("<Q", self.now()))
            case 0x40486477:
                self.uuid, *lists = peek(at, "<36s3I3Q")
                self.registers = [
                    pair for kind in range(3) for pair in pairs_at(lists[3 + kind], lists[kind])
                ]
                return self.step("add", CONFIG_ID)
            case 0x40106476:
                flags, count, pointer = peek(at, "<IIQ")
                assert flags & 4
                return self._open(dict(pairs_at(pointer, count, "Q")))
            case _:
                assert request == 0x40086478
                return self._remove(at)
        return 0

    def _xe(self, request, at):
        if request == 0xC0286440:
            query, size, pointer = peek(at, "<8xIIQ")
            data = self._xe_answer(query, pointer)
            assert size in (0, len(data))
            return poke(pointer, data) if size else poke(at + 12, struct.pack("<I", len(data)))
        _, kind, operation, pointer = peek(at, "<4Q")
        assert (request, kind) == (0x4020644B, 0)
        if operation == 1:
            self.uuid, count, registers = peek(pointer, "<8x36sIQ")
            self.registers = pairs_at(registers, count)
            return self.step("add", CONFIG_ID)
        if operation == 2:
            return self._remove(pointer)
        properties = {}
        while pointer:
            pointer, number, properties[number] = peek(pointer, "<Q8xI4xQ")
        assert properties[6]
        return self._open(properties)

    def _xe_answer(self, query, pointer):
        def engine(kind, gt=0):
            return struct.pack("<4H", kind, 0, gt, 0)

        def unit(number, kind, *engines):
            return struct.pack("<8xII8xQ32xQ", number, kind, HZ * self.ratio, len(engines)) + b"".join(
                engines
            )

        if query == 6:
            assert peek(pointer + 8, "<i") == (1,)
            return struct.pack("<16xQQQ", self.now(), monotonic_ns(), 100)
        masks = ((0, 1, 0x0F), (0, 2, 0x3C), (0, 3, 0xFF), (0, 4, 0xFFFF), (1, 1, 0))
        return {
            0: struct.pack("<Q", 3) + b"".join(engine(kind) + bytes(24) for kind in (0, 1, 4)),
            3: struct.pack("<Q", 2) + b"".join(struct.pack("<4xH6xI80x", gt, HZ) for gt in (0, 1)),
            5: b"".join(struct.pack("<HHIQ", gt, kind, 8, mask) for gt, kind, mask in masks),
            8: struct.pack("<8xQ", 2) + unit(0, 0, engine(0), engine(4)) + unit(1, 1, engine(2, gt=1)),
        }[query]

    def read(self, fd, size):
        if fd != self.stream:
            return self._real[1](fd, size)
        self.step("read")
        assert not os.get_blocking(fd)
        if self.losses and "report" in self.steps:
            kind = self.losses.pop(0)
            self._next += 3 * self._period
            if self.driver == "i915":
                return oa_files.record(kind)
            self._status = {2: 1, 3: 2, 0: 4}[kind]
            raise OSError(errno.EIO, "see the status")
        ticks = np.arange(self._next, self.now() * self.ratio, self._period)[:20]
        if not len(ticks):
            raise BlockingIOError(errno.EAGAIN, "nothing yet")
        self._next = int(ticks[-1]) + self._period
        reports = self._reports(ticks)
        return self.step("report", oa_files.samples(reports) if self.driver == "i915" else reports.tobytes())

    def _reports(self, ticks):
        if (words := {14: 16, 0x204: 16, 0x010105: 72}.get(self.properties[4])) is None:
            return oa_files.half_busy(ticks, HZ * self.ratio, 96)
        reports = np.zeros((len(ticks), words), np.int64)
        reports[:, 1], reports[:, 3] = ticks, ticks * 625 // 12 // self.ratio
        return reports.view(np.uint32)

    def close(self, fd):
        if fd == self.stream:
            self.stream = self.step("close", None)
        self._real[2](fd)
