"""The xe driver's observation streams. Names follow xe_drm.h."""

import ctypes
import errno
import itertools
import time
from ctypes import addressof, c_char, c_int32, c_uint16, c_uint32, c_uint64, sizeof
from functools import cached_property

from pmuscope.linux import syscalls
from pmuscope.linux.drm import REGISTER_KINDS, Driver, Rates, Registers, register_array

IOCTL_DEVICE_QUERY = 0xC0286440
IOCTL_OBSERVATION = 0x4020644B
OBSERVATION_IOCTL_STATUS = 0x6903
OBSERVATION_TYPE_OA = 0
OBSERVATION_OP_STREAM_OPEN = 0
OBSERVATION_OP_ADD_CONFIG = 1
OBSERVATION_OP_REMOVE_CONFIG = 2
DEVICE_QUERY_ENGINES = 0
DEVICE_QUERY_GT_LIST = 3
DEVICE_QUERY_GT_TOPOLOGY = 5
DEVICE_QUERY_ENGINE_CYCLES = 6
DEVICE_QUERY_OA_UNITS = 8
OA_UNIT_TYPE_OAG = 0
OA_UNIT_TYPE_OAM = 1
OA_PROPERTY_OA_UNIT_ID = 1
OA_PROPERTY_SAMPLE_OA = 2
OA_PROPERTY_OA_METRIC_SET = 3
OA_PROPERTY_OA_FORMAT = 4
OA_PROPERTY_OA_PERIOD_EXPONENT = 5
OA_PROPERTY_OA_DISABLED = 6
OASTATUS_REPORT_LOST = 1
OASTATUS_BUFFER_OVERFLOW = 2
TOPO_DSS_GEOMETRY = 1
TOPO_DSS_COMPUTE = 2
TOPO_L3_BANK = 3
TOPO_EU_PER_DSS = 4
TOPO_SIMD16_EU_PER_DSS = 5
ENGINE_CLASS_COPY = 1
ENGINE_CLASS_COMPUTE = 4
LIST_HEADER_BYTES = 8  # a count and padding, before the lists of engines and of GTs


class DeviceQuery(ctypes.Structure):
    _fields_ = (
        ("extensions", c_uint64),
        ("query", c_uint32),
        ("size", c_uint32),
        ("data", c_uint64),
        ("reserved", c_uint64 * 2),
    )


class EngineClassInstance(ctypes.Structure):
    _fields_ = tuple((name, c_uint16) for name in ("engine_class", "engine_instance", "gt_id", "pad"))


class Engine(ctypes.Structure):
    _fields_ = (("instance", EngineClassInstance), ("reserved", c_uint64 * 3))


class Gt(ctypes.Structure):
    _fields_ = (
        ("type", c_uint16),
        ("tile_id", c_uint16),
        ("gt_id", c_uint16),
        ("pad", c_uint16 * 3),
        ("reference_clock", c_uint32),
        ("near_mem_regions", c_uint64 * 10),  # and all that follows it, which is not needed
    )


class QueryTopologyMask(ctypes.Structure):
    _fields_ = (("gt_id", c_uint16), ("type", c_uint16), ("num_bytes", c_uint32))


class QueryEngineCycles(ctypes.Structure):
    _fields_ = (
        ("eci", EngineClassInstance),
        ("clockid", c_int32),
        ("width", c_uint32),
        ("engine_cycles", c_uint64),
        ("cpu_timestamp", c_uint64),
        ("cpu_delta", c_uint64),
    )


class QueryOaUnits(ctypes.Structure):
    _fields_ = (("extensions", c_uint64), ("num_oa_units", c_uint32), ("pad", c_uint32))


class OaUnit(ctypes.Structure):
    _fields_ = (
        ("extensions", c_uint64),
        ("oa_unit_id", c_uint32),
        ("oa_unit_type", c_uint32),
        ("capabilities", c_uint64),
        ("oa_timestamp_freq", c_uint64),
        ("reserved", c_uint64 * 4),
        ("num_engines", c_uint64),
    )


class ObservationParam(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64) for name in ("extensions", "observation_type", "observation_op", "param")
    )


class UserExtension(ctypes.Structure):
    _fields_ = (("next_extension", c_uint64), ("name", c_uint32), ("pad", c_uint32))


class ExtSetProperty(ctypes.Structure):
    _fields_ = (
        ("base", UserExtension),
        ("property", c_uint32),
        ("pad", c_uint32),
        ("value", c_uint64),
        ("reserved", c_uint64 * 2),
    )


class OaConfig(ctypes.Structure):
    _fields_ = (("extensions", c_uint64), ("uuid", c_char * 36), ("n_regs", c_uint32), ("regs_ptr", c_uint64))


class OaStreamStatus(ctypes.Structure):
    _fields_ = (("extensions", c_uint64), ("oa_status", c_uint64), ("reserved", c_uint64 * 3))


class Xe(Driver):
    """`read` gives bare reports, and fails with EIO when `status` has news."""

    def _query(self, number: int) -> bytes:
        query = DeviceQuery(query=number)
        syscalls.ioctl(self.fd, IOCTL_DEVICE_QUERY, query)
        data = ctypes.create_string_buffer(query.size)
        query.data = addressof(data)
        syscalls.ioctl(self.fd, IOCTL_DEVICE_QUERY, query)
        return data.raw

    @cached_property
    def _unit(self) -> tuple[OaUnit, EngineClassInstance]:
        """The OA unit to use, and one of its engines."""
        data, at = self._query(DEVICE_QUERY_OA_UNITS), sizeof(QueryOaUnits)
        for _ in range(QueryOaUnits.from_buffer_copy(data).num_oa_units):
            unit = OaUnit.from_buffer_copy(data, at)
            at += sizeof(OaUnit)
            if unit.num_engines and unit.oa_unit_type == (
                OA_UNIT_TYPE_OAM if self.media else OA_UNIT_TYPE_OAG
            ):
                return unit, EngineClassInstance.from_buffer_copy(data, at)
            at += unit.num_engines * sizeof(EngineClassInstance)
        raise OSError(errno.ENODEV, "no such OA unit")

    def rates(self) -> Rates:
        unit, engine = self._unit
        data = self._query(DEVICE_QUERY_GT_LIST)
        gts = (Gt.from_buffer_copy(data, at) for at in range(LIST_HEADER_BYTES, len(data), sizeof(Gt)))
        engine_hz = next(gt.reference_clock for gt in gts if gt.gt_id == engine.gt_id)
        limits = (self.card.number(f"tile*/gt{engine.gt_id}/freq0/{end}_freq") for end in ("max", "min"))
        return Rates(unit.oa_timestamp_freq, engine_hz, *limits)

    def topology_masks(self) -> dict[int, int]:
        """The first GT's masks, by their TOPO_ type."""
        data, at, masks = self._query(DEVICE_QUERY_GT_TOPOLOGY), 0, {}
        while at < len(data):
            header = QueryTopologyMask.from_buffer_copy(data, at)
            at += sizeof(header) + header.num_bytes
            if header.gt_id == 0:
                masks[header.type] = int.from_bytes(data[at - header.num_bytes : at], "little")
        return masks

    def engine_classes(self) -> list[int]:
        """The class of each engine of the first GT."""
        data = self._query(DEVICE_QUERY_ENGINES)
        engines = (
            Engine.from_buffer_copy(data, at) for at in range(LIST_HEADER_BYTES, len(data), sizeof(Engine))
        )
        return [engine.instance.engine_class for engine in engines if engine.instance.gt_id == 0]

    def correlate(self) -> tuple[int, int, int]:
        cycles = QueryEngineCycles(self._unit[1], time.CLOCK_MONOTONIC)
        query = DeviceQuery(0, DEVICE_QUERY_ENGINE_CYCLES, sizeof(cycles), addressof(cycles))
        syscalls.ioctl(self.fd, IOCTL_DEVICE_QUERY, query)
        return cycles.cpu_delta, cycles.cpu_timestamp + cycles.cpu_delta // 2, cycles.engine_cycles

    def status(self) -> int:
        status = OaStreamStatus()
        syscalls.ioctl(self.stream, OBSERVATION_IOCTL_STATUS, status)
        return int(status.oa_status)

    def _observe(self, operation: int, address: int) -> int:
        return int(
            syscalls.ioctl(
                self.fd, IOCTL_OBSERVATION, ObservationParam(0, OBSERVATION_TYPE_OA, operation, address)
            )
        )

    def _add_config(self, uuid: bytes, registers: Registers) -> int:
        pairs = [pair for kind in REGISTER_KINDS for pair in registers[kind]]
        array = register_array(pairs)
        config = OaConfig(0, uuid, len(pairs), addressof(array))
        return self._observe(OBSERVATION_OP_ADD_CONFIG, addressof(config))

    def _remove_config(self, config: int) -> None:
        number = c_uint64(config)
        self._observe(OBSERVATION_OP_REMOVE_CONFIG, addressof(number))

    def _open_stream(self, config: int, report_format: int, exponent: int) -> int:
        properties = {
            OA_PROPERTY_OA_UNIT_ID: self._unit[0].oa_unit_id,
            OA_PROPERTY_SAMPLE_OA: 1,
            OA_PROPERTY_OA_METRIC_SET: config,
            OA_PROPERTY_OA_FORMAT: report_format,
            OA_PROPERTY_OA_PERIOD_EXPONENT: exponent,
            OA_PROPERTY_OA_DISABLED: 1,
        }
        chain = [ExtSetProperty(property=number, value=value) for number, value in properties.items()]
        for node, following in itertools.pairwise(chain):
            node.base.next_extension = addressof(following)
        return self._observe(OBSERVATION_OP_STREAM_OPEN, addressof(chain[0]))
