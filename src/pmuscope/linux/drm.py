"""Intel GPUs as the DRM subsystem shows them, and what the OA streams of its two drivers have in common."""

import abc
import contextlib
import ctypes
import errno
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pmuscope.errors import AccessError
from pmuscope.linux import syscalls
from pmuscope.linux.sysfs import Sysfs, read_setting

NODE_DIRECTORY = "/dev/dri"
STREAM_ENABLE = 0x6900
BUFFER_BYTES = 16 << 20  # the kernel's, for a stream's reports
POLL_NS = 5_000_000  # the kernel looks for new reports this often
READ_BYTES = 1 << 20
_PARANOID_SETTINGS = {"i915": "dev.i915.perf_stream_paranoid", "xe": "dev.xe.observation_paranoid"}

Registers = Mapping[str, Sequence[tuple[int, int]]]  # (address, value) for each of REGISTER_KINDS
REGISTER_KINDS = ("NOA", "OA", "FLEX")


@dataclass(frozen=True)
class Card:
    node: str  # renderD128
    driver: str
    directory: str  # the PCI device's, in sysfs

    @property
    def address(self) -> str:
        return os.path.basename(self.directory)

    def number(self, pattern: str, base: int = 10) -> int | None:
        """The number in the sysfs file that matches `pattern`."""
        for path in glob.glob(pattern, root_dir=self.directory):
            with contextlib.suppress(ValueError):
                return int(read_setting(os.path.join(self.directory, path)) or "", base)
        return None


def intel_cards(sysfs: Sysfs) -> list[Card]:
    cards = []
    for node in sysfs.names("class/drm"):
        directory = os.path.realpath(sysfs.path("class/drm", node, "device"))
        driver = os.path.basename(os.path.realpath(os.path.join(directory, "driver")))
        if node.startswith("renderD") and driver in _PARANOID_SETTINGS:
            cards.append(Card(node, driver, directory))
    return cards


class Rates(NamedTuple):
    report_hz: int  # of the timestamp in reports
    engine_hz: int  # of the timestamp that `correlate` reads
    max_mhz: int | None
    min_mhz: int | None


class Driver(contextlib.ExitStack, abc.ABC):
    """One card's OA unit. Closing it closes the stream, and removes the metric set if this process added it."""

    def __init__(self, card: Card, media: bool) -> None:
        super().__init__()
        self.card = card
        self.media = media  # the video engines' unit, not the render engine's
        self.stream = -1
        path = os.path.join(NODE_DIRECTORY, card.node)
        try:
            self.fd = os.open(path, os.O_RDWR)
        except OSError as error:
            fix = "Join the group that owns it, usually render. In a container, pass the device in."
            raise AccessError(f"Cannot open {path}: {error.strerror}. {fix}") from None
        self.callback(os.close, self.fd)

    @abc.abstractmethod
    def rates(self) -> Rates: ...

    @abc.abstractmethod
    def correlate(self) -> tuple[int, int, int]:
        """How long the reading took, CLOCK_MONOTONIC halfway through it, and the engine's timestamp."""

    @abc.abstractmethod
    def _add_config(self, uuid: bytes, registers: Registers) -> int: ...

    @abc.abstractmethod
    def _remove_config(self, config: int) -> None: ...

    @abc.abstractmethod
    def _open_stream(self, config: int, report_format: int, exponent: int) -> int: ...

    def open_stream(self, uuid: str, registers: Registers, report_format: int, exponent: int) -> None:
        """Open it disabled. Reports will come every 2 ** (exponent + 1) ticks."""
        with self.explained("load the metric set"):
            try:
                config = self._add_config(uuid.encode(), registers)
                self.callback(self._remove_unless_gone, config)
            except OSError as error:
                config = self.card.number(f"drm/card*/metrics/{glob.escape(uuid)}/id") or 0
                if error.errno != errno.EADDRINUSE or not config:
                    raise
        with self.explained("open an OA stream"):
            self.stream = self._open_stream(config, report_format, exponent)
        self.callback(syscalls.close, self.stream)
        os.set_blocking(self.stream, False)
        os.set_inheritable(self.stream, False)

    def _remove_unless_gone(self, config: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._remove_config(config)

    def enable(self) -> None:
        with self.explained("start the OA stream"):
            syscalls.ioctl(self.stream, STREAM_ENABLE, 0)

    def read(self) -> bytes:
        """Some of what has arrived; empty if nothing has."""
        try:
            return syscalls.read(self.stream, READ_BYTES)
        except BlockingIOError:
            return b""

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn the kernel's refusal into its cause and fix."""
        try:
            yield
        except OSError as error:
            setting = _PARANOID_SETTINGS[self.card.driver]
            denied = f"OA counters see every user's work. Give CAP_PERFMON, or run `sudo sysctl {setting}=0`."
            causes = {
                errno.EACCES: denied,
                errno.EPERM: denied,
                errno.EBUSY: "Another program has the OA unit, which serves one at a time. End that profiler.",
                errno.EINVAL: "The driver rejects it. Use a newer kernel, or metric sets of about its age.",
                errno.ENODEV: f"The {self.card.driver} driver has no OA unit for it, as in a virtual machine.",
            }
            code = error.errno or errno.EINVAL
            cause = causes.get(code, f"{error.strerror}.")
            name = errno.errorcode.get(code, code)
            raise AccessError(f"Cannot {action} on {self.card.address} ({name}): {cause}") from None


def register_array(pairs: Sequence[tuple[int, int]]) -> ctypes.Array[ctypes.c_uint32]:
    return (ctypes.c_uint32 * (2 * len(pairs)))(*(word for pair in pairs for word in pair))
