"""The C interface of OpenCSD, Arm's decoder for CoreSight trace."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_uint8, c_uint32, c_uint64, c_void_p

import numpy as np

from pmuscope.errors import PmuscopeError
from pmuscope.trace.units import ETE, ETMV3, ETMV4, PTM, Unit

LIBRARY = "libopencsd_c_api.so.1"

# The part of ocsd_generic_trace_elem that has stayed the same since version 1.0.
ELEMENT = np.dtype(
    [
        *(("kind", "i4"), ("isa", "i4"), ("start", "i8"), ("end", "i8")),
        *(("security", "i4"), ("level", "i4"), ("context_id", "u4"), ("vmid", "u4"), ("context_flags", "u4")),
        *(("timestamp", "i8"), ("cycles", "u4"), ("last_kind", "i4"), ("last_subkind", "i4")),
        *(("flags", "u4"), ("instructions", "u4")),
    ],
    align=True,
)
# Of the kinds up to EXCEPTION, all but CONTEXT and RANGE break the flow of instructions.
NO_SYNC, CONTEXT, RANGE, RANGE_WITHOUT_PATH, NO_CODE, EXCEPTION = 1, 4, 5, 6, 7, 9
DIRECT_BRANCH, INDIRECT_BRANCH = 1, 2
CONTEXT_ID_VALID, VMID_VALID = 1 << 1, 1 << 2
LAST_EXECUTED, LAST_SIZE_SHIFT, LAST_SIZE_MASK = 1, 1, 0b111

_SINGLE_SOURCE = 1
_FULL_DECODER = 2
_OP_DATA, _OP_END, _OP_RESET = 0, 1, 3
_FIRST_FATAL_RESPONSE = 6
_EVERY_MEMORY_SPACE = 0xFF
_ANY_VALID_TRACE_ID = 1
_ARCH_V7, _ARCH_V8_3, _ARCH_AA64 = 0x700, 0x803, 0x864
_PROFILES = {"M": 1, "R": 2, "A": 3}

# Each decoder's name, and the registers in its configuration. The architecture and the profile follow them.
_ETMV3_CONFIG = "ETMIDR ETMCR ETMCCER ID"
_DECODERS = {
    ETMV3: (b"ETMV3", _ETMV3_CONFIG),
    PTM: (b"PTM", _ETMV3_CONFIG),
    ETMV4: (
        b"ETMV4I",
        "TRCIDR0 TRCIDR1 TRCIDR2 TRCIDR8 TRCIDR9 TRCIDR10 TRCIDR11 TRCIDR12 TRCIDR13 TRCCONFIGR ID",
    ),
    ETE: (b"ETE", "TRCIDR0 TRCIDR1 TRCIDR2 TRCIDR8 TRCDEVARCH TRCCONFIGR ID"),
}
_SIGNATURES = {
    "ocsd_err_str": (None, c_int, c_char_p, c_int),
    "ocsd_create_dcd_tree": (c_void_p, c_int, c_uint32),
    "ocsd_dt_create_decoder": (c_int, c_void_p, c_char_p, c_int, c_void_p, POINTER(c_uint8)),
    "ocsd_dt_set_gen_elem_outfn": (c_int, c_void_p, c_void_p, c_void_p),
    "ocsd_dt_add_callback_mem_acc": (c_int, c_void_p, c_uint64, c_uint64, c_int, c_void_p, c_void_p),
    "ocsd_dt_remove_mem_acc": (c_int, c_void_p, c_uint64, c_int),
    "ocsd_dt_process_data": (c_int, c_void_p, c_int, c_uint32, c_uint32, c_char_p, POINTER(c_uint32)),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise PmuscopeError(
            f"Decoding needs the OpenCSD library ({error}). "
            "Install it with `sudo apt install libopencsd1`, or `sudo dnf install opencsd`."
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class Tree:
    """A decoder for the unframed trace of one unit, which lasts as long as the process.

    The callbacks are C functions, and get `context` first.
    """

    def __init__(self, unit: Unit, on_element: int, read_code: int, context: int) -> None:
        self._library = lib = library()
        self._used = c_uint32()
        self._handle = lib.ocsd_create_dcd_tree(_SINGLE_SOURCE, 0)
        self._memory = (0, (1 << 64) - 1, _EVERY_MEMORY_SPACE, read_code, context)
        name, config = _DECODERS[unit.protocol][0], _configuration(unit)
        error = (
            lib.ocsd_dt_create_decoder(self._handle, name, _FULL_DECODER, config, byref(c_uint8()))
            or lib.ocsd_dt_set_gen_elem_outfn(self._handle, on_element, context)
            or lib.ocsd_dt_add_callback_mem_acc(self._handle, *self._memory)
        )
        if error:
            message = ctypes.create_string_buffer(256)
            lib.ocsd_err_str(error, message, len(message))
            raise PmuscopeError(
                f"OpenCSD cannot decode {unit.protocol} from {unit.name}: {message.value.decode()}"
            )

    def feed(self, data: bytes, index: int) -> int | None:
        """Decode bytes that lie at `index` in the stream. If the library gives up, return how many it took."""
        response = self._library.ocsd_dt_process_data(
            self._handle, _OP_DATA, index, len(data), data, self._used
        )
        return self._used.value if response >= _FIRST_FATAL_RESPONSE else None

    def restart(self) -> None:
        """Give out what is held back, and forget everything."""
        for operation in (_OP_END, _OP_RESET):
            self._library.ocsd_dt_process_data(self._handle, operation, 0, 0, None, None)
        # A reset leaves the library's cache of code, and the next block may be from another process.
        self._library.ocsd_dt_remove_mem_acc(self._handle, 0, _EVERY_MEMORY_SPACE)
        self._library.ocsd_dt_add_callback_mem_acc(self._handle, *self._memory)


def _configuration(unit: Unit) -> ctypes.Array[c_uint32]:
    registers = {**unit.registers, "ID": _ANY_VALID_TRACE_ID}
    if not unit.is_etmv4_family:
        architecture = _ARCH_V7
    elif unit.protocol == ETE or registers["TRCIDR1"] >> 4 & 0xFF >= 0x44:
        architecture = _ARCH_AA64
    else:  # 8.3 adds the branches that authenticate pointers, whose opcodes older cores never run
        architecture = _ARCH_V8_3
    words = [registers.get(name, 0) for name in _DECODERS[unit.protocol][1].split()]
    return (c_uint32 * (len(words) + 2))(*words, architecture, _PROFILES[unit.profile])
