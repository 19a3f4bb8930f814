"""Structures and constants of include/uapi/linux/perf_event.h, under the kernel's names."""

import ctypes
from ctypes import c_int32, c_uint16, c_uint32, c_uint64

TYPE_HARDWARE = 0
TYPE_SOFTWARE = 1
TYPE_TRACEPOINT = 2
TYPE_HW_CACHE = 3
TYPE_RAW = 4
TYPE_BREAKPOINT = 5
PMU_TYPE_SHIFT = 32

COUNT_SW_CPU_CLOCK = 0
COUNT_SW_TASK_CLOCK = 1
COUNT_SW_DUMMY = 9

HW_BREAKPOINT_R = 1
HW_BREAKPOINT_W = 2
HW_BREAKPOINT_X = 4

SAMPLE_IP = 1 << 0
SAMPLE_TID = 1 << 1
SAMPLE_TIME = 1 << 2
SAMPLE_ADDR = 1 << 3
SAMPLE_READ = 1 << 4
SAMPLE_CALLCHAIN = 1 << 5
SAMPLE_ID = 1 << 6
SAMPLE_CPU = 1 << 7
SAMPLE_PERIOD = 1 << 8
SAMPLE_STREAM_ID = 1 << 9
SAMPLE_IDENTIFIER = 1 << 16

FORMAT_TOTAL_TIME_ENABLED = 1 << 0
FORMAT_TOTAL_TIME_RUNNING = 1 << 1
FORMAT_ID = 1 << 2
FORMAT_GROUP = 1 << 3
FORMAT_LOST = 1 << 4

RECORD_MMAP = 1
RECORD_LOST = 2
RECORD_COMM = 3
RECORD_EXIT = 4
RECORD_THROTTLE = 5
RECORD_UNTHROTTLE = 6
RECORD_FORK = 7
RECORD_READ = 8
RECORD_SAMPLE = 9
RECORD_MMAP2 = 10
RECORD_AUX = 11
RECORD_ITRACE_START = 12
RECORD_LOST_SAMPLES = 13
RECORD_AUX_OUTPUT_HW_ID = 21

RECORD_MISC_CPUMODE_MASK = 7
RECORD_MISC_KERNEL = 1
RECORD_MISC_USER = 2
RECORD_MISC_MMAP_DATA = RECORD_MISC_COMM_EXEC = 1 << 13
RECORD_MISC_MMAP_BUILD_ID = 1 << 14

AUX_FLAG_TRUNCATED = 0x1
AUX_FLAG_OVERWRITE = 0x2
AUX_FLAG_PARTIAL = 0x4
AUX_FLAG_COLLISION = 0x8
AUX_FLAG_CORESIGHT_FORMAT_RAW = 0x100

FLAG_PID_CGROUP = 1 << 2
FLAG_FD_CLOEXEC = 1 << 3

EVENT_IOC_ENABLE = 0x2400
EVENT_IOC_DISABLE = 0x2401
EVENT_IOC_REFRESH = 0x2402
EVENT_IOC_SET_OUTPUT = 0x2405
EVENT_IOC_SET_FILTER = 0x40082406
EVENT_IOC_ID = 0x80082407
EVENT_IOC_MODIFY_ATTRIBUTES = 0x4008240B

ATTR_SIZE_VER7 = 128
ATTR_SIZE_VER8 = 136

_FLAGS = """disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle mmap comm freq
    inherit_stat enable_on_exec task watermark precise_ip mmap_data sample_id_all exclude_host exclude_guest
    exclude_callchain_kernel exclude_callchain_user mmap2 comm_exec use_clockid context_switch write_backward
    namespaces ksymbol bpf_event aux_output cgroup text_poke build_id inherit_thread remove_on_exec sigtrap"""


class PerfEventAttr(ctypes.Structure):
    """struct perf_event_attr. Of each union, the first or most used member gives the name."""

    _fields_ = (
        ("type", c_uint32),
        ("size", c_uint32),
        ("config", c_uint64),
        ("sample_period", c_uint64),
        ("sample_type", c_uint64),
        ("read_format", c_uint64),
        *((name, c_uint64, 2 if name == "precise_ip" else 1) for name in _FLAGS.split()),
        ("wakeup_events", c_uint32),
        ("bp_type", c_uint32),
        ("config1", c_uint64),  # bp_addr
        ("config2", c_uint64),  # bp_len
        ("branch_sample_type", c_uint64),
        ("sample_regs_user", c_uint64),
        ("sample_stack_user", c_uint32),
        ("clockid", c_int32),
        ("sample_regs_intr", c_uint64),
        ("aux_watermark", c_uint32),
        ("sample_max_stack", c_uint16),
        ("reserved_2", c_uint16),
        ("aux_sample_size", c_uint32),
        ("aux_action", c_uint32),
        ("sig_data", c_uint64),
        ("config3", c_uint64),
    )


def make_attr(**fields: int) -> PerfEventAttr:
    """An attr with these fields, no larger than they need: perf 6.1 refuses files with larger ones."""
    return PerfEventAttr(size=ATTR_SIZE_VER8 if fields.get("config3") else ATTR_SIZE_VER7, **fields)


class PerfEventMmapPage(ctypes.Structure):
    """The ring pointers of struct perf_event_mmap_page."""

    _fields_ = (
        ("_user_time", ctypes.c_uint8 * 1024),
        ("data_head", c_uint64),
        ("data_tail", c_uint64),
        ("data_offset", c_uint64),
        ("data_size", c_uint64),
        ("aux_head", c_uint64),
        ("aux_tail", c_uint64),
        ("aux_offset", c_uint64),
        ("aux_size", c_uint64),
    )
