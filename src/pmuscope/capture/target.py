"""What to watch, and the places where each PMU's events are opened for it."""

import shutil
from dataclasses import dataclass
from functools import cached_property

from pmuscope.errors import PmuscopeError
from pmuscope.events.pmus import Pmu, Pmus
from pmuscope.events.units import served_cpus
from pmuscope.linux import tasks
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.linux.topology import quiet_cpus, read_topology
from pmuscope.plan.model import Place
from pmuscope.recording.layout import Key

OWN_THREAD = 0


@dataclass(frozen=True)
class Target:
    """A command alone is what is watched. Beside anything else, it only says for how long."""

    command: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    tids: tuple[int, ...] = ()
    all_cpus: bool = False
    cpus: tuple[int, ...] = ()
    cgroups: tuple[str, ...] = ()
    split_by_cpu: bool = False

    def __post_init__(self) -> None:
        if (self.pids or self.tids) and (self.all_cpus or self.cgroups):
            raise PmuscopeError(
                "-p and -t watch tasks, while -a and -G watch CPUs. Give one kind or the other."
            )

    @property
    def watches_command(self) -> bool:
        return bool(self.command) and not (
            self.pids or self.tids or self.all_cpus or self.cpus or self.cgroups
        )

    @property
    def watches_tasks(self) -> bool:
        return self.watches_command or bool(self.pids or self.tids)

    def describe(self) -> str:
        if self.watches_command:
            return " ".join(self.command)
        kinds = {"process": self.pids, "thread": self.tids, "cgroup": self.cgroups}
        parts = [f"{kind} {','.join(map(str, values))}" for kind, values in kinds.items() if values]
        return ", ".join(parts + [f"CPU {format_cpu_list(self.cpus)}"] * bool(self.cpus)) or "all CPUs"


class Places:
    """Where a target's events go, on the machine as it is at this moment."""

    def __init__(self, target: Target, pmus: Pmus, *, command_pid: int = OWN_THREAD) -> None:
        self.target = target
        self._pmus = pmus
        self._command_pid = command_pid
        self.topology = read_topology(pmus.sysfs)
        self.spared_cpus = quiet_cpus(pmus.sysfs) if not target.cpus else frozenset()
        self.cpus = tuple(cpu for cpu in target.cpus or self.topology if cpu in self.topology)
        self._served: dict[str, dict[tuple[str, int], tuple[int, ...]]] = {}

    def check(self) -> None:
        """Refuse a target that is not there, or that would seem to do nothing."""
        program = self.target.watches_command and shutil.which(self.target.command[0])
        if program and tasks.sheds_events(program):
            raise PmuscopeError(
                f"The kernel does not count {program}, because it is set-user-ID, set-group-ID, has file "
                "capabilities or is unreadable. Run pmuscope itself with those privileges, or use -a."
            )
        if offline := set(self.target.cpus) - set(self.topology):
            online = format_cpu_list(self.topology)
            raise PmuscopeError(f"CPU {format_cpu_list(offline)} is not online. Choose from {online}.")
        for task in (*self.target.pids, *self.target.tids):
            if not tasks.has_running_threads(task):
                raise PmuscopeError(f"There is no process or thread {task}.")

    def of(self, pmu: Pmu) -> tuple[Place, ...]:
        if pmu.is_uncore:
            return self._units(pmu)
        own = pmu.cpu_list("cpus")
        cpus = self.cpus if own is None else tuple(cpu for cpu in self.cpus if cpu in own)
        if not self.target.watches_tasks:
            return tuple(
                Place(cpu=cpu, cgroup_directory=directory, keys=(("cpu", cpu), *keys))
                for directory, keys in self._cgroups
                for cpu in cpus
            )
        if self.target.split_by_cpu or self.target.cpus:
            return tuple(
                Place(tid, cpu, None, inherit, (cpu,), (("cpu", cpu), *keys))
                for tid, inherit, keys in self.threads
                for cpu in cpus
            )
        only_on = cpus if len(cpus) < len(self.cpus) else ()
        return tuple(
            Place(tid, -1, None, inherit, only_on, keys) for tid, inherit, keys in self.threads if cpus
        )

    @cached_property
    def threads(self) -> list[tuple[int, bool, tuple[tuple[str, Key], ...]]]:
        """Each watched thread, whether those it starts are watched too, and its keys."""
        if self.target.watches_command:
            pid, name = self._command_pid, self.target.command[0].rpartition("/")[2]
            return [(pid, True, (("thread", pid), ("pid", pid), ("comm", name)))]
        inherits = dict.fromkeys(self.target.tids, False)
        inherits |= {tid: True for pid in self.target.pids for tid in tasks.threads_of(pid)}
        return [
            (
                tid,
                inherit,
                (("thread", tid), ("pid", tasks.process_of(tid) or tid), ("comm", tasks.name_of(tid) or "")),
            )
            for tid, inherit in inherits.items()
        ]

    @cached_property
    def _cgroups(self) -> list[tuple[str | None, tuple[tuple[str, Key], ...]]]:
        names = {tasks.cgroup_directory(name).rstrip("/"): name for name in self.target.cgroups}
        found: list[tuple[str | None, tuple[tuple[str, Key], ...]]] = []
        for directory, name in names.items():
            outer = [("within", names[other]) for other in sorted(names) if directory.startswith(f"{other}/")]
            found.append((directory, (("cgroup", name), *outer[-1:])))
        return found or [(None, ())]

    def served_by(self, pmu: Pmu, unit: Place) -> set[int]:
        """The online CPUs behind one of the places that `of` gave for an uncore PMU."""
        return set(self._served_in_family(pmu).get((pmu.name, unit.cpu), ())) & set(self.topology)

    def _served_in_family(self, pmu: Pmu) -> dict[tuple[str, int], tuple[int, ...]]:
        if pmu.family not in self._served:
            family = (other for other in self._pmus if other.family == pmu.family)
            self._served[pmu.family] = served_cpus(family, self.topology)
        return self._served[pmu.family]

    def _units(self, pmu: Pmu) -> tuple[Place, ...]:
        places = []
        for (name, cpu), served in self._served_in_family(pmu).items():
            if name != pmu.name or (self.target.cpus and set(served).isdisjoint(self.cpus)):
                continue
            online = [self.topology[one] for one in served if one in self.topology]
            spans = " ".join(
                level for level in self.topology[cpu] if len({keys[level] for keys in online}) > 1
            )
            keys: dict[str, Key | None] = {"cpu": cpu, "spans": spans or None, "device": pmu.device_at(cpu)}
            places.append(
                Place(cpu=cpu, keys=tuple((key, one) for key, one in keys.items() if one is not None))
            )
        return tuple(places)
