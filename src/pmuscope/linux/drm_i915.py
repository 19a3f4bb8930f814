"""The i915 driver's perf streams. Names follow i915_drm.h."""

import ctypes
from ctypes import addressof, c_char, c_int32, c_uint32, c_uint64
from time import monotonic_ns

from pmuscope.linux import syscalls
from pmuscope.linux.drm import REGISTER_KINDS, Driver, Rates, Registers, register_array

IOCTL_GETPARAM = 0xC0106446
IOCTL_REG_READ = 0xC0106471
IOCTL_PERF_OPEN = 0x40106476
IOCTL_PERF_ADD_CONFIG = 0x40486477
IOCTL_PERF_REMOVE_CONFIG = 0x40086478
IOCTL_QUERY = 0xC0106479
PARAM_CS_TIMESTAMP_FREQUENCY = 51
PARAM_OA_TIMESTAMP_FREQUENCY = 57
QUERY_TOPOLOGY_INFO = 1
PERF_FLAG_FD_CLOEXEC = 1
PERF_FLAG_DISABLED = 4
PERF_PROP_SAMPLE_OA = 2
PERF_PROP_OA_METRICS_SET = 3
PERF_PROP_OA_FORMAT = 4
PERF_PROP_OA_EXPONENT = 5
PERF_PROP_OA_ENGINE_CLASS = 9
PERF_PROP_OA_ENGINE_INSTANCE = 10
ENGINE_CLASS_VIDEO = 2
REG_READ_8B_WA = 1
_RENDER_TIMESTAMP_REGISTER = 0x2358


class Getparam(ctypes.Structure):
    _fields_ = (("param", c_int32), ("value", c_uint64))


class RegRead(ctypes.Structure):
    _fields_ = (("offset", c_uint64), ("val", c_uint64))


class Query(ctypes.Structure):
    _fields_ = (("num_items", c_uint32), ("flags", c_uint32), ("items_ptr", c_uint64))


class QueryItem(ctypes.Structure):
    _fields_ = (("query_id", c_uint64), ("length", c_int32), ("flags", c_uint32), ("data_ptr", c_uint64))


class PerfOpenParam(ctypes.Structure):
    _fields_ = (("flags", c_uint32), ("num_properties", c_uint32), ("properties_ptr", c_uint64))


class PerfOaConfig(ctypes.Structure):
    _fields_ = (
        ("uuid", c_char * 36),
        ("n_mux_regs", c_uint32),
        ("n_boolean_regs", c_uint32),
        ("n_flex_regs", c_uint32),
        ("mux_regs_ptr", c_uint64),
        ("boolean_regs_ptr", c_uint64),
        ("flex_regs_ptr", c_uint64),
    )


class I915(Driver):
    """`read` gives records, each with a header."""

    def rates(self) -> Rates:
        engine_hz = self._parameter(PARAM_CS_TIMESTAMP_FREQUENCY)
        try:
            report_hz = self._parameter(PARAM_OA_TIMESTAMP_FREQUENCY)
        except OSError:  # the parameter came with OA support for the first GPU on which the two differ
            report_hz = engine_hz
        limits = (self.card.number(f"drm/card*/gt_{end}_freq_mhz") for end in ("max", "min"))
        return Rates(report_hz, engine_hz, *limits)

    def _parameter(self, number: int) -> int:
        value = c_int32()
        syscalls.ioctl(self.fd, IOCTL_GETPARAM, Getparam(number, addressof(value)))
        return value.value

    def topology(self) -> bytes:
        """A drm_i915_query_topology_info."""
        item = QueryItem(QUERY_TOPOLOGY_INFO)
        query = Query(1, 0, addressof(item))
        syscalls.ioctl(self.fd, IOCTL_QUERY, query)
        if item.length < 0:
            raise OSError(-item.length, "no topology")
        data = ctypes.create_string_buffer(item.length)
        item.data_ptr = addressof(data)
        syscalls.ioctl(self.fd, IOCTL_QUERY, query)
        return data.raw

    def correlate(self) -> tuple[int, int, int]:
        register = RegRead(_RENDER_TIMESTAMP_REGISTER | REG_READ_8B_WA)
        before = monotonic_ns()
        syscalls.ioctl(self.fd, IOCTL_REG_READ, register)
        after = monotonic_ns()
        return after - before, (before + after) // 2, register.val

    def _add_config(self, uuid: bytes, registers: Registers) -> int:
        arrays = [register_array(registers[kind]) for kind in REGISTER_KINDS]
        counts = [len(registers[kind]) for kind in REGISTER_KINDS]
        pointers = [addressof(array) if array else 0 for array in arrays]
        return int(syscalls.ioctl(self.fd, IOCTL_PERF_ADD_CONFIG, PerfOaConfig(uuid, *counts, *pointers)))

    def _remove_config(self, config: int) -> None:
        syscalls.ioctl(self.fd, IOCTL_PERF_REMOVE_CONFIG, c_uint64(config))

    def _open_stream(self, config: int, report_format: int, exponent: int) -> int:
        properties = {
            PERF_PROP_SAMPLE_OA: 1,
            PERF_PROP_OA_METRICS_SET: config,
            PERF_PROP_OA_FORMAT: report_format,
            PERF_PROP_OA_EXPONENT: exponent,
        }
        if self.media:
            properties |= {PERF_PROP_OA_ENGINE_CLASS: ENGINE_CLASS_VIDEO, PERF_PROP_OA_ENGINE_INSTANCE: 0}
        words = (c_uint64 * (2 * len(properties)))(*(word for pair in properties.items() for word in pair))
        flags = PERF_FLAG_FD_CLOEXEC | PERF_FLAG_DISABLED
        return int(
            syscalls.ioctl(self.fd, IOCTL_PERF_OPEN, PerfOpenParam(flags, len(properties), addressof(words)))
        )
