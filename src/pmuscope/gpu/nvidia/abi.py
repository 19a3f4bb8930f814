"""The CUPTI calls in use. Each takes one structure, which begins with its own size and a null pointer."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

PROFILER_TYPE_RANGE_PROFILER = 0
PROFILER_TYPE_PM_SAMPLING = 1
METRIC_TYPE_COUNTER = 0
METRIC_TYPE_RATIO = 1
METRIC_TYPE_THROUGHPUT = 2
PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL = 0
PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL = 1
PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL = 1
USER_RANGE = 2
USER_REPLAY = 3
ERROR_INVALID_PARAMETER = 1
ERROR_INVALID_OPERATION = 7
ERROR_OUT_OF_MEMORY = 8
ERROR_HARDWARE_BUSY = 26
ERROR_NOT_SUPPORTED = 27
ERROR_VIRTUALIZED_DEVICE_NOT_SUPPORTED = 33
ERROR_INSUFFICIENT_PRIVILEGES = 35
ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 39
ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES = 40
ERROR_CONFIDENTIAL_COMPUTING_NOT_SUPPORTED = 41
ERROR_MIG_DEVICE_NOT_SUPPORTED = 43
ERROR_UNKNOWN = 999

_TYPES: dict[str, Any] = {"": c_size_t, "ptr": c_void_p, "str": c_char_p, "enum": c_int}
_TYPES |= {"u8": c_uint8, "u16": c_uint16, "u32": c_uint32, "u64": c_uint64}
_HOST, _SAMPLER, _RANGES = "pHostObject:ptr", "pPmSamplingObject:ptr", "pRangeProfilerObject:ptr"
_IMAGE = "pCounterDataImage:ptr counterDataImageSize"

# The remaining fields of each structure, as NAME:TYPE, or NAME for a size_t. Names lack the prefix "cupti".
CALLS = {
    "ProfilerInitialize": "",
    "DeviceGetChipName": "deviceIndex pChipName:str",
    "ProfilerGetCounterAvailability": "ctx:ptr counterAvailabilityImageSize pCounterAvailabilityImage:ptr",
    "ProfilerHostGetSupportedChips": "numChips ppChipNames:ptr",
    "ProfilerHostInitialize": f"profilerType:enum pChipName:str pCounterAvailabilityImage:ptr {_HOST}",
    "ProfilerHostDeinitialize": _HOST,
    "ProfilerHostGetBaseMetrics": f"{_HOST} metricType:enum ppMetricNames:ptr numMetrics",
    "ProfilerHostGetSubMetrics": f"{_HOST} metricType:enum pMetricName:str numOfSubmetrics ppSubMetrics:ptr",
    "ProfilerHostGetMetricProperties": (
        f"{_HOST} pMetricName:str pDescription:str pHwUnit:str pDimUnit:str metricType:enum"
    ),
    "ProfilerHostConfigAddMetrics": f"{_HOST} ppMetricNames:ptr numMetrics",
    "ProfilerHostGetConfigImageSize": f"{_HOST} configImageSize",
    "ProfilerHostGetConfigImage": f"{_HOST} configImageSize pConfigImage:ptr",
    "ProfilerHostGetNumOfPasses": "configImageSize pConfigImage:ptr numOfPasses",
    "ProfilerHostEvaluateToGpuValues": f"{_HOST} {_IMAGE} rangeIndex ppMetricNames:ptr numMetrics pMetricValues:ptr",
    "PmSamplingGetCounterAvailability": "deviceIndex counterAvailabilityImageSize pCounterAvailabilityImage:ptr",
    "PmSamplingEnable": f"deviceIndex {_SAMPLER}",
    "PmSamplingDisable": _SAMPLER,
    "PmSamplingSetConfig": (
        f"{_SAMPLER} configSize pConfig:ptr hardwareBufferSize samplingInterval:u64 triggerMode:enum "
        "hwBufferAppendMode:enum"
    ),
    "PmSamplingGetCounterDataSize": f"{_SAMPLER} pMetricNames:ptr numMetrics maxSamples:u32 counterDataSize",
    "PmSamplingCounterDataImageInitialize": f"{_SAMPLER} counterDataSize pCounterData:ptr",
    "PmSamplingStart": _SAMPLER,
    "PmSamplingStop": _SAMPLER,
    "PmSamplingDecodeData": f"{_SAMPLER} {_IMAGE} decodeStopReason:enum overflow:u8",
    "PmSamplingGetCounterDataInfo": f"{_IMAGE} numTotalSamples numPopulatedSamples numCompletedSamples",
    "PmSamplingCounterDataGetSampleInfo": f"{_SAMPLER} {_IMAGE} sampleIndex startTimestamp:u64 endTimestamp:u64",
    "RangeProfilerEnable": f"ctx:ptr {_RANGES}",
    "RangeProfilerDisable": _RANGES,
    "RangeProfilerSetConfig": (
        f"{_RANGES} configSize pConfig:ptr counterDataImageSize pCounterDataImage:ptr range:enum replayMode:enum "
        "maxRangesPerPass numNestingLevels:u16 minNestingLevel:u16 passIndex targetNestingLevel:u16"
    ),
    "RangeProfilerGetCounterDataSize": (
        f"{_RANGES} pMetricNames:ptr numMetrics maxNumOfRanges maxNumRangeTreeNodes:u32 counterDataSize"
    ),
    "RangeProfilerCounterDataImageInitialize": f"{_RANGES} counterDataSize pCounterData:ptr",
    "RangeProfilerStart": _RANGES,
    "RangeProfilerStop": f"{_RANGES} passIndex targetNestingLevel isAllPassSubmitted:u8",
    "RangeProfilerPushRange": f"{_RANGES} pRangeName:str",
    "RangeProfilerPopRange": _RANGES,
    "RangeProfilerDecodeData": f"{_RANGES} numOfRangeDropped",
    "RangeProfilerGetCounterDataInfo": f"{_IMAGE} numTotalRanges",
}


@cache
def structure(call: str) -> tuple[type[ctypes.Structure], int]:
    """A call's structure, and the size that CUPTI insists on: up to the end of its last field, with no padding."""
    words = (word.partition(":") for word in f"structSize pPriv:ptr {CALLS[call]}".split())
    fields = [(name, _TYPES[kind]) for name, _, kind in words]
    made = type(call, (ctypes.Structure,), {"_fields_": fields})
    last = getattr(made, fields[-1][0])
    return made, last.offset + last.size
