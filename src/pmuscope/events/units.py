"""Which CPUs each unit of a PMU family serves."""

from collections.abc import Iterable, Mapping

from pmuscope.events.pmus import Pmu
from pmuscope.linux.sysfs import CPU_DIRECTORY

Topology = Mapping[int, Mapping[str, int | str]]


def served_cpus(family: Iterable[Pmu], topology: Topology) -> dict[tuple[str, int], tuple[int, ...]]:
    """For each (PMU name, reading CPU) of an uncore family, the CPUs whose traffic that unit sees.

    Few drivers say. The rest put one reading CPU in each socket, die, node, cache or cluster, so the answer
    is the widest of those levels that keeps the family's reading CPUs apart.
    """
    units = [(pmu, cpu) for pmu in family for cpu in pmu.cpu_list("cpumask") or () if cpu in topology]
    readers = {cpu for _, cpu in units}
    domains = dict.fromkeys(readers, tuple(topology))
    for level in ("socket", "die", "node", "cache", "cluster", "core"):
        if len(set(domains.values())) == len(readers):
            break
        for cpu in readers:
            if level == "cache":
                shared = units[0][0].sysfs.cpus(CPU_DIRECTORY, f"cpu{cpu}/cache/index3/shared_cpu_list")
                domains[cpu] = shared or domains[cpu]
            else:
                domains[cpu] = tuple(
                    one for one, keys in topology.items() if keys[level] == topology[cpu][level]
                )
    return {(pmu.name, cpu): pmu.cpu_list("associated_cpus") or domains[cpu] for pmu, cpu in units}
