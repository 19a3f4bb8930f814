"""Which file held the code at an address, in each task and at each time. Trace alone has only the branches."""

from dataclasses import dataclass, field

import numpy as np

from pmuscope.errors import FormatError
from pmuscope.linux import access
from pmuscope.trace import elf

# The decoder's callbacks read these tables. They hold addresses as signed numbers.
# A process's mappings are a chain from its newest through `older`, which a fork shares with its parent.
MAPPING = np.dtype([(name, "i8") for name in ("first", "last", "file_offset", "time_ns", "image", "older")])
THREAD = np.dtype([(name, "i8") for name in ("tid", "born_ns", "newest")])
IMAGE = np.dtype([(name, "i8") for name in ("address", "size")])
NOT_LOADED = -1  # as an image's size
END_OF_CHAIN = -1
UNMAPPED = 0  # the image at addresses where the recording knows of none
MOST_IMAGES = 1 << 20
_HALF = 1 << 63
_LARGEST_FILE_OFFSET = 1 << 60


@dataclass(eq=False)
class Image:
    """A binary or a memory dump."""

    name: str
    paths: tuple[str, ...] = ()  # where it may be, best first
    build_id: bytes = b""
    why_missing: str = ""  # why none of `paths` would do, or there are none
    fix: str = ""  # for when none of `paths` will do
    path: str | None = None  # where it was found, once the trace reaches it
    is_elf: bool = False
    _memory: np.typing.NDArray[np.uint8] | None = field(default=None, repr=False)

    def find(self) -> None:
        """Set `path` to the first of `paths` that is the traced file, or else `why_missing`."""
        reasons = []
        for path in self.paths:
            try:
                self._check(path)
            except OSError as error:
                reasons.append(f"{path}: {error.strerror}")
            except FormatError as error:
                reasons.append(str(error).rstrip("."))
            else:
                self.path = path
                return
        self.why_missing = self.why_missing or ". ".join(filter(None, [*reasons[:1], self.fix]))

    def _check(self, path: str) -> None:
        with elf.open_regular(path) as file:
            start = file.read(len(elf.MAGIC))
        if not start:
            raise FormatError(f"{path} is empty")
        self.is_elf = start == elf.MAGIC
        if self.is_elf:
            elf.check_arm_code(path)
        found = elf.build_id(path) if self.is_elf else b""
        # Old recordings pad the id with zeros. Another build would decode without error, to wrong counts.
        if any(self.build_id) and found[:20].rstrip(b"\0") != self.build_id.rstrip(b"\0"):
            raise FormatError(f"{path} is another build than the traced one, {self.build_id.hex()}")
        self.build_id = self.build_id or found

    def load(self) -> tuple[int, int]:
        """Map the file as data, and give its row of IMAGE. The size is 0 if there is no file."""
        self.find()
        if self.path is None:
            return 0, 0
        access.reserve_descriptors(1)  # Python keeps one for each mapping
        self._memory = np.memmap(self.path, np.uint8, "r")
        return self._memory.ctypes.data, len(self._memory)


@dataclass(eq=False)
class _Process:
    newest: int = END_OF_CHAIN


class CodeMap:
    """Tell it what happened in order of time, then call `finish`."""

    def __init__(self) -> None:
        self.images = [Image("[unknown]", why_missing="the recording has no mapping at these addresses")]
        self._numbers: dict[Image, int] = {}
        self._mappings: list[tuple[int, ...]] = []
        self._everyone = _Process()
        self._processes: dict[int, _Process] = {}
        self._threads: dict[int, list[tuple[int, _Process]]] = {}

    def map(
        self, pid: int | None, start: int, size: int, file_offset: int, image: Image, time_ns: int = 0
    ) -> None:
        """With no `pid`, every task sees the mapping."""
        last = min(start + size, 2 * _HALF) - 1
        if last < start or file_offset > _LARGEST_FILE_OFFSET:
            return
        if last >= _HALF:
            start, last = max(start, _HALF) - 2 * _HALF, last - 2 * _HALF
        if image not in self._numbers:
            if len(self.images) == MOST_IMAGES:
                raise FormatError(f"The trace names more files than the limit of {MOST_IMAGES:,}.")
            self._numbers[image] = len(self.images)
            self.images.append(image)
        process = self._everyone if pid is None else self._process(pid)
        self._mappings.append((start, last, file_offset, time_ns, self._numbers[image], process.newest))
        process.newest = len(self._mappings) - 1

    def know_thread(self, pid: int, tid: int) -> None:
        self._threads.setdefault(tid, [(0, self._process(pid))])

    def fork(self, pid: int, tid: int, parent_pid: int, time_ns: int) -> None:
        if pid != parent_pid:
            self._processes[pid] = _Process(self._process(parent_pid).newest)
        self._threads.setdefault(tid, []).append((time_ns, self._process(pid)))

    def _process(self, pid: int) -> _Process:
        if pid not in self._processes:
            self._processes[pid] = _Process()
            self._threads.setdefault(pid, [(0, self._processes[pid])])
        return self._processes[pid]

    def finish(self) -> CodeMap:
        lives = sorted(self._threads.items())
        self.threads = np.array(
            [(tid, born, one.newest) for tid, some in lives for born, one in some], THREAD
        )
        self.mappings = np.array(self._mappings, MAPPING)
        self.shared_newest = self._everyone.newest
        self.loaded = np.full(len(self.images), NOT_LOADED, IMAGE)
        return self
