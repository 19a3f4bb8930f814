"""Copies of /sys for machines that are not at hand.

Topologies and the PMUs' names come from real captures where the test data has them. The format and
events files follow the kernel's drivers. Each builder takes a directory and returns the tree's path.
"""

import re
import subprocess
import tarfile
from pathlib import Path

from support import need_tool, shared_data

from pmuscope.linux.sysfs import format_cpu_list, parse_cpu_list

INTEL_CORE = (
    "event=0-7 umask=8-15 edge=18 pc=19 inv=23 cmask=24-31 "
    "offcore_rsp=config1:0-63 ldlat=config1:0-15 frontend=config1:0-23"
)
AMD_CORE = "event=0-7,32-35 umask=8-15 edge=18 inv=23 cmask=24-31"
ARM_CORE = "event=0-15 long=config1:0 rdpmc=config1:1"
_ARM_CODES = """inst_retired=08 br_mis_pred=10 cpu_cycles=11 inst_spec=1b l2i_cache=27 l2i_cache_refill=28
    l2i_tlb_refill=2e l2i_tlb=30"""
ARM_COMMON = {pair.split("=")[0]: f"event=0x{pair[-2:]}" for pair in _ARM_CODES.split()}
_BOX = "event=0-7 umask=8-15 edge=18 inv=23 thresh=24-31"
SKYLAKE_BOXES = {
    "cha": f"{_BOX} tid_en=19 filter_tid=config1:0-8 filter_state=config1:17-26 filter_opc0=config1:41-50",
    "upi": f"{_BOX} umask=8-15,32-43,45-55",
    "iio": f"{_BOX} thresh=24-35 ch_mask=36-43 fc_mask=44-46",
    "iio_free_running": "event=0-7 umask=8-15",
    **dict.fromkeys(("imc", "irp", "m2m", "m3upi", "pcu", "ubox"), _BOX),
}
AMD_UNCORE = {
    "amd_l3": "event=0-7 umask=8-15 coreid=42-44 enallslices=46 enallcores=47 sliceid=48-50 threadmask=56-57",
    "amd_df": "event=0-7,32-37 umask=8-15,24-27",
    "amd_umc": "event=0-7 rdwrmask=8-9",
}
_TOPDOWN_KINDS = "retiring bad-spec fe-bound be-bound heavy-ops br-mispredict fetch-lat mem-bound"
TOPDOWN = {"slots": "event=0x00,umask=0x4"} | {
    f"topdown-{kind}": f"event=0x00,umask={0x80 + index:#x}"
    for index, kind in enumerate(_TOPDOWN_KINDS.split())
}


class Tree:
    def __init__(self, directory):
        self.path = Path(directory) / "sys"
        self._next_type = 1000

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def pmu(self, name, formats="", events=(), type=None, **files):
        """`formats` is as "event=0-7 ldlat=config1:0-15". A list among `files` is a list of CPUs."""
        self._next_type += 1
        files["type"] = type or self._next_type
        for term, bits in (pair.split("=") for pair in formats.split()):
            files[f"format/{term}"] = bits if ":" in bits else f"config:{bits}"
        files |= {f"events/{event}": terms for event, terms in dict(events).items()}
        for file, value in files.items():
            text = format_cpu_list(value) if isinstance(value, list) else value
            self.write(f"bus/event_source/devices/{name}/{file}", text)

    def cpus(self, places):
        """`places` has each CPU's socket and core. A socket is also a node."""
        self.write("devices/system/cpu/online", format_cpu_list(places))
        self.write("devices/system/cpu/smt/active", int(len(set(places.values())) < len(places)))
        for cpu, (socket, core) in places.items():
            self.write(f"devices/system/cpu/cpu{cpu}/topology/physical_package_id", socket)
            self.write(f"devices/system/cpu/cpu{cpu}/topology/core_id", core)
        for node in {socket for socket, _ in places.values()}:
            cpus = [cpu for cpu in places if places[cpu][0] == node]
            self.write(f"devices/system/node/node{node}/cpulist", format_cpu_list(cpus))

    def cpuinfo(self, vendor, family, model, stepping):
        facts = {
            "processor": 0,
            "vendor_id": vendor,
            "cpu family": family,
            "model": model,
            "stepping": stepping,
        }
        self.write("../proc/cpuinfo", "\n".join(f"{name}\t: {value}" for name, value in facts.items()))

    def x86_basics(self, first_cpus):
        self.pmu("msr", "event=0-63", {"tsc": "event=0x00", "aperf": "event=0x01", "smi": "event=0x04"})
        energy = {"": "event=0x02", ".unit": "Joules", ".scale": "2.3283064365386962890625e-10"}
        self.pmu(
            "power",
            "event=0-7",
            {f"energy-pkg{side}": text for side, text in energy.items()},
            cpumask=first_cpus,
        )


def _captured(directory, name):
    with tarfile.open(shared_data(f"machines/topology/{name}.tar.bz2")) as archive:
        for member in archive:
            relative = member.name.partition("/")[2]
            if member.isfile() and re.match(
                r"proc/cpuinfo|sys/devices/system/(?!.*(cache/|cpufreq|acpi))", relative
            ):
                Path(directory, relative).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, relative).write_bytes(archive.extractfile(member).read())
    return Tree(directory)


def _from_perf_data(directory, name):
    """A tree with the CPUs that a perf.data file describes, its header as text, and its PMUs' types."""
    command = [
        need_tool("perf"),
        "report",
        "--header-only",
        "-I",
        "-f",
        "-i",
        shared_data(f"machines/perf-data/{name}"),
    ]
    header = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    tree = Tree(directory)
    found = re.findall(r"CPU (\d+): Core ID (\d+),.* Socket ID (\d+)", header)
    places = {int(cpu): (int(socket), int(core)) for cpu, core, socket in found}
    if not places:  # an older header has only the lists of siblings
        sockets, cores = (re.findall(rf"sibling {level} *: (.*)", header) for level in ("sockets", "threads"))
        socket_of = {cpu: number for number, cpus in enumerate(sockets) for cpu in parse_cpu_list(cpus)}
        places = {
            cpu: (socket_of[cpu], core) for core, cpus in enumerate(cores) for cpu in parse_cpu_list(cpus)
        }
    tree.cpus(places)
    tree.cpuinfo(*re.search(r"cpuid : (.*)", header)[1].split(","))
    types = re.findall(r"(\w+) = (\d+)", re.search(r"pmu mappings: (.*)", header)[1])
    return tree, header, {name: int(number) for name, number in types}


def _cas_counts(event, read, write):
    events = {}
    for name, umask in (("cas_count_read", read), ("cas_count_write", write)):
        events |= {
            name: f"event={event:#x},umask={umask:#x}",
            f"{name}.scale": "6.103515625e-5",
            f"{name}.unit": "MiB",
        }
    return events


def kunpeng(directory):
    """Kunpeng 920: 128 CPUs in 2 packages and 4 dies, each with 8 L3 slices, 2 home agents and 4 channels."""
    tree = _captured(directory, "128arm-2pa2n8cluster4co")
    tree.pmu("armv8_pmuv3_0", ARM_CORE, ARM_COMMON, cpus=list(range(128)))
    units = {
        "l3c": (8, "event=0-7", {"rd_cpipe": "config=0x0", "rd_hit_cpipe": "config=0x2"}),
        "hha": (2, "event=0-7", {"rx_ops_num": "config=0x0", "sdir-lookup": "config=0x40"}),
        "ddrc": (4, "event=0-4", {"flux_wr": "config=0x0", "flux_rd": "config=0x1"}),
    }
    for die, sccl in enumerate((3, 1, 7, 5)):
        for kind, (count, formats, events) in units.items():
            for unit in range(count):
                tree.pmu(
                    f"hisi_sccl{sccl}_{kind}{unit}",
                    formats,
                    events,
                    cpumask=[32 * die],
                    identifier="0x00000000",
                )
    return tree.path


def skylake_xeon(directory):
    """Two Xeon Platinum 8173M: 112 CPUs."""
    tree, _, types = _from_perf_data(directory, "perf.data.weight_struct")
    tree.pmu("cpu", f"{INTEL_CORE} any=21", type=4)
    tree.x86_basics([0, 28])
    for name, number in types.items():
        if box := re.fullmatch(r"uncore_(.*?)(?:_(\d+))?", name):
            events = _cas_counts(0x04, 0x03, 0x0C) if box[1] == "imc" else {}
            buses = {
                f"die{die}": f"0000:{0x80 * die + 0x10 * int(box[2]):02x}"
                for die in (0, 1)
                if box[1] == "iio"
            }
            tree.pmu(name, SKYLAKE_BOXES[box[1]], events, number, cpumask=[0, 28], **buses)
    return tree.path


def sapphire_rapids(directory):
    """Two 56-core Sapphire Rapids: 224 CPUs. No capture was at hand, so the topology is made up too."""
    tree = Tree(directory)
    tree.cpus({cpu: (cpu % 112 // 56, cpu % 56) for cpu in range(224)})
    tree.cpuinfo("GenuineIntel", 6, 0x8F, 8)
    tree.pmu("cpu", INTEL_CORE, TOPDOWN, type=4)
    tree.x86_basics([0, 56])
    wide = f"{_BOX} umask=8-15,32-55"
    boxes = {
        "cha": (56, f"{_BOX} umask=8-15,32-63 tid_en=16 filter_tid=config1:0-9"),
        "iio": (12, f"{_BOX} thresh=24-35 ch_mask=36-47 fc_mask=48-50"),
        "imc": (8, wide),
        "upi": (4, wide),
        "m2m": (4, wide),
        "irp": (12, _BOX),
        "m3upi": (4, _BOX),
        "pcu": (1, _BOX),
    }
    for kind, (count, formats) in boxes.items():
        for unit in range(count):
            events = _cas_counts(0x05, 0xCF, 0xF0) if kind == "imc" else {}
            tree.pmu(f"uncore_{kind}_{unit}", formats, events, cpumask=[0, 56])
    return tree.path


def genoa(directory):
    """Two AMD family 19h: 384 CPUs and 24 L3 caches. The memory controllers are as later kernels show them."""
    tree, header, types = _from_perf_data(directory, "perf.data.branch_stack_spec")
    caches = [parse_cpu_list(cpus) for cpus in re.findall(r"L3 Unified .*\[(.*)\]", header)]
    for cpus in caches:
        for cpu in cpus:
            tree.write(f"devices/system/cpu/cpu{cpu}/cache/index3/shared_cpu_list", format_cpu_list(cpus))
    tree.pmu("cpu", AMD_CORE, type=4)
    tree.x86_basics([0, 96])
    tree.pmu("amd_l3", AMD_UNCORE["amd_l3"], type=types["amd_l3"], cpumask=[cpus[0] for cpus in caches])
    tree.pmu("amd_df", AMD_UNCORE["amd_df"], type=types["amd_df"], cpumask=[0, 96])
    for unit in range(24):
        tree.pmu(f"amd_umc_{unit}", AMD_UNCORE["amd_umc"], cpumask=[unit // 12 * 96])
    return tree.path


def hybrid_laptop(directory):
    """Core i7-1370P: 6 large cores with two threads each, and 8 small ones."""
    tree = _captured(directory, "20em64t-hybrid-1p6c2t+2ca4co1t")
    small = {"retiring": 0xC2, "bad-spec": 0x73, "fe-bound": 0x71, "be-bound": 0x74}
    tree.pmu("cpu_core", INTEL_CORE, TOPDOWN, type=4, cpus=list(range(12)))
    small_events = {f"topdown-{kind}": f"event={code:#x},umask=0x0" for kind, code in small.items()}
    tree.pmu("cpu_atom", INTEL_CORE, small_events, type=7, cpus=list(range(12, 20)))
    tree.x86_basics([0])
    for unit in range(2):
        events = {"data_read": "event=0xff,umask=0x20", "data_write": "event=0xff,umask=0x30"}
        tree.pmu(f"uncore_imc_free_running_{unit}", "event=0-7 umask=8-15", events, cpumask=[0])
    return tree.path


def big_little(directory):
    """Cortex-A55 on CPUs 0-3 and Cortex-A76 on 4-7, beside a DSU and a CMN-700 mesh."""
    tree = Tree(directory)
    tree.cpus({cpu: (0, cpu) for cpu in range(8)})
    for name, midr, cpus in (("a55", 0x412FD050, [0, 1, 2, 3]), ("a76", 0x414FD0B0, [4, 5, 6, 7])):
        tree.pmu(f"armv8_cortex_{name}", ARM_CORE, cpus=cpus)
        for cpu in cpus:
            tree.write(f"devices/system/cpu/cpu{cpu}/regs/identification/midr_el1", f"{midr:#018x}")
    tree.pmu("arm_dsu_0", "event=0-31", {"l3d_cache": "event=0x2b"}, cpumask=[0])
    tree.pmu("arm_cmn_0", "type=0-15 eventid=16-26 bynodeid=31 nodeid=32-47", cpumask=[0], identifier="43c02")
    return tree.path
