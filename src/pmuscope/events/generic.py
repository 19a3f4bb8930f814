"""The event names that the kernel defines for every machine."""

from pmuscope.linux import abi

# In the order of the kernel's enums; the first spelling is the usual one.
_HARDWARE = """cycles|cpu-cycles instructions cache-references cache-misses branches|branch-instructions
    branch-misses bus-cycles stalled-cycles-frontend|idle-cycles-frontend
    stalled-cycles-backend|idle-cycles-backend ref-cycles"""
_SOFTWARE = """cpu-clock task-clock page-faults|faults context-switches|cs cpu-migrations|migrations minor-faults
    major-faults alignment-faults emulation-faults dummy bpf-output cgroup-switches"""
_CACHES = """L1-dcache|l1-d|l1d|L1-data L1-icache|l1-i|l1i|L1-instruction LLC|L2 dTLB|d-tlb|Data-TLB
    iTLB|i-tlb|Instruction-TLB branch|bpu|btb|bpc node"""
_OPERATIONS = (
    "loads|load|read",
    "stores|store|write",
    "prefetches|prefetch|speculative-read|speculative-load",
)
_RESULTS = ("refs|reference|ops|access", "misses|miss")
_OPERATIONS_OF_CACHE = {"L1-icache": (0, 2), "iTLB": (0,), "branch": (0,)}

CLOCKS = (abi.COUNT_SW_CPU_CLOCK, abi.COUNT_SW_TASK_CLOCK)
ONLY_IN_KERNEL = (3, 4, 11)  # context switches, migrations, cgroup switches
MAY_HAVE_FIXED_COUNTER = (0, 1, 9)  # cycles, instructions, ref-cycles

DEFAULT_SOFTWARE = "task-clock,context-switches,cpu-migrations,page-faults"
DEFAULT_HARDWARE = "cycles,instructions,branches,branch-misses"


def _tables() -> tuple[dict[str, tuple[int, int]], dict[str, tuple[int, int]]]:
    usual: dict[str, tuple[int, int]] = {}
    spellings: dict[str, tuple[int, int]] = {}
    for event_type, names in ((abi.TYPE_HARDWARE, _HARDWARE), (abi.TYPE_SOFTWARE, _SOFTWARE)):
        for config, choices in enumerate(names.split()):
            usual[choices.partition("|")[0]] = (event_type, config)
            spellings |= dict.fromkeys(choices.split("|"), (event_type, config))
    for cache_id, choices in enumerate(_CACHES.split()):
        caches = choices.split("|")
        for operation_id in _OPERATIONS_OF_CACHE.get(caches[0], (0, 1, 2)):
            operations = [f"-{word}" for word in _OPERATIONS[operation_id].split("|")]
            for result_id, words in enumerate(_RESULTS):
                code = (abi.TYPE_HW_CACHE, cache_id | operation_id << 8 | result_id << 16)
                usual[caches[0] + (f"{operations[1]}-misses" if result_id else operations[0])] = code
                results = [f"-{word}" for word in words.split("|")] + [""] * (result_id == 0)
                for cache in caches:
                    for operation in operations + [""] * (operation_id == 0):
                        for result in results:
                            spellings.setdefault(f"{cache}{operation}{result}".lower(), code)
    return usual, spellings


# Each maps a name to (type, config): USUAL has one name per event, SPELLINGS every accepted one in lower case.
USUAL, SPELLINGS = _tables()
