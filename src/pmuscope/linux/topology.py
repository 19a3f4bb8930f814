"""Which core, cluster, die, socket and NUMA node each CPU belongs to."""

import re

from pmuscope.linux.sysfs import CPU_DIRECTORY, Sysfs


def read_topology(sysfs: Sysfs) -> dict[int, dict[str, int | str]]:
    """Keys for each online CPU.

    Sockets and nodes keep the kernel's numbers. Die, cluster and core ids repeat from one socket to the
    next, so each carries its parents' ids, as in perf: "S1-D0-C3".
    """
    nodes = {
        cpu: int(name[4:])
        for name in sysfs.names("devices/system/node")
        if re.fullmatch(r"node\d+", name)
        for cpu in sysfs.cpus("devices/system/node", name, "cpulist") or ()
    }
    topology: dict[int, dict[str, int | str]] = {}
    for cpu in sysfs.online_cpus():
        socket, die, cluster, core = (
            _read_id(sysfs, cpu, level) for level in ("physical_package", "die", "cluster", "core")
        )
        die_name = f"S{socket or 0}-D{die or 0}"
        topology[cpu] = {
            "core": f"{die_name}-C{cpu if core is None else core}",
            "cluster": f"{die_name}-CLS{cluster or 0}",
            "die": die_name,
            "socket": socket or 0,
            "node": nodes.get(cpu, 0),
        }
    _separate_cores_of_clusters(topology)
    return topology


def _read_id(sysfs: Sysfs, cpu: int, level: str) -> int | None:
    text = sysfs.read(CPU_DIRECTORY, f"cpu{cpu}/topology/{level}_id")
    return int(text) if text and text.isdecimal() and text != "65535" else None  # -1 and 65535 mean unknown


def _separate_cores_of_clusters(topology: dict[int, dict[str, int | str]]) -> None:
    """Device trees number cores from 0 in each cluster, so there the cluster is part of a core's name."""
    if len({keys["core"] for keys in topology.values()}) < len(
        {(keys["cluster"], keys["core"]) for keys in topology.values()}
    ):
        for keys in topology.values():
            keys["core"] = f"{keys['cluster']}-{str(keys['core']).rpartition('-')[2]}"


def quiet_cpus(sysfs: Sysfs) -> frozenset[int]:
    """The CPUs that were set apart so that nothing interrupts them."""
    return frozenset(
        cpu for name in ("isolated", "nohz_full") for cpu in sysfs.cpus(CPU_DIRECTORY, name) or ()
    )
