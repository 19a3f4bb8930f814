"""Loading and calling CUPTI and the CUDA driver. Tests that fake a GPU replace `library` and `driver`."""

import ctypes
import importlib.metadata
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from pmuscope.errors import AccessError, PmuscopeError
from pmuscope.gpu.nvidia import abi

Buffer = ctypes.Array[Any]

_INSTALL = 'pip install ".[nvidia]"'
_WORK_WITHOUT_DRIVER = ("13.0.", "13.1.")  # later releases fail or crash where there is none
_DENIED = (
    "NVIDIA's driver keeps its counters for administrators. Run as root or with CAP_SYS_ADMIN (from driver 565, "
    "CAP_PERFMON), or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0."
)
_BUSY = "Another program holds the GPU's counters. End Nsight or the other profiler, or run `dcgmi profile --pause`."
_VIRTUAL = "This is a virtual GPU. Ask the host's administrator to enable profiling for it."
_CAUSES = {
    abi.ERROR_INSUFFICIENT_PRIVILEGES: _DENIED,
    abi.ERROR_HARDWARE_BUSY: _BUSY,
    abi.ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: _BUSY,
    abi.ERROR_VIRTUALIZED_DEVICE_NOT_SUPPORTED: _VIRTUAL,
    abi.ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES: _VIRTUAL,
    abi.ERROR_MIG_DEVICE_NOT_SUPPORTED: "These counters do not work on a MIG instance. Use a whole GPU.",
    abi.ERROR_CONFIDENTIAL_COMPUTING_NOT_SUPPORTED: "Confidential computing hides the counters. Use its devtools mode.",
    abi.ERROR_NOT_SUPPORTED: "This GPU cannot do that. Sampling needs Turing or newer.",
    abi.ERROR_UNKNOWN: "CUPTI 13 needs driver 580 or newer, and no other profiler at work. Check both.",
}


class CuptiError(AccessError):
    def __init__(self, name: str, status: int) -> None:
        self.status = status
        text = ctypes.c_char_p()
        library().cuptiGetResultString(status, ctypes.byref(text))
        is_taken = status == abi.ERROR_INVALID_OPERATION and name.endswith("Enable")
        cause = _BUSY if is_taken else _CAUSES.get(status, "")
        label = (text.value or b"an error").decode()
        super().__init__(
            f"Cannot use the GPU's counters: cupti{name} gave {label} ({status}). {cause}".strip()
        )


@cache
def library() -> Any:
    try:
        package = importlib.metadata.distribution("nvidia-cuda-cupti")
    except importlib.metadata.PackageNotFoundError:
        raise PmuscopeError(f"NVIDIA's counters need its CUPTI library. Run: {_INSTALL}") from None
    if not package.version.startswith(_WORK_WITHOUT_DRIVER) and not driver():
        raise PmuscopeError(
            f"CUPTI {package.version} does not work without a GPU. For one that does, run: {_INSTALL}"
        )
    return ctypes.CDLL(str(package.locate_file("nvidia/cu13/lib/libcupti.so.13")))


@cache
def driver() -> Any:
    """The CUDA driver, ready for use; None if there is no driver or no GPU."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if cuda.cuInit(0) else cuda


def cuda(name: str, *arguments: object) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise AccessError(
            f"The CUDA driver's {name} failed with error {status}. See whether nvidia-smi finds the GPU."
        )


def device_count() -> int:
    count = ctypes.c_int()
    if driver():
        cuda("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def call(name: str, **fields: object) -> Any:
    """Make a call, and return its structure. CUPTI may keep a buffer's address, so the caller keeps the buffer."""
    kind, size = abi.structure(name)
    values = {
        key: ctypes.addressof(one) if isinstance(one, ctypes.Array) else one for key, one in fields.items()
    }
    parameters = kind(structSize=size, **values)
    if status := getattr(library(), f"cupti{name}")(ctypes.byref(parameters)):
        raise CuptiError(name, status)
    return parameters


def buffer(size: int) -> Buffer:
    """Zeroed memory, aligned as CUPTI's images must be."""
    return (ctypes.c_uint8 * size).from_buffer((ctypes.c_uint64 * (size // 8 + 1))())


def string_array(strings: Sequence[str]) -> Buffer:
    return (ctypes.c_char_p * len(strings))(*(text.encode(errors="replace") for text in strings))


def strings_at(address: int, count: int) -> list[str]:
    return (
        [(text or b"").decode() for text in (ctypes.c_char_p * count).from_address(address)] if count else []
    )


def clock_offset_ns() -> int:
    """What to add to CUPTI's timestamps to get CLOCK_MONOTONIC, from the least disturbed of a few tries."""
    stamp, tries = ctypes.c_uint64(), []
    for _ in range(3):
        before = time.monotonic_ns()
        if status := library().cuptiGetTimestamp(ctypes.byref(stamp)):
            raise CuptiError("GetTimestamp", status)
        after = time.monotonic_ns()
        tries.append((after - before, (before + after) // 2 - stamp.value))
    return min(tries)[1]
