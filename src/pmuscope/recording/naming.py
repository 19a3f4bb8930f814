"""File names for the recordings of a job that runs on many hosts."""

import glob
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from pmuscope.errors import PmuscopeError

_PLACEHOLDER = re.compile(r"\{(host|rank|pid)\}")
# Each launcher's variables for the rank in the job and on its host. One that runs inside another comes first.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK"),  # torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_LOCALID"),
)


class Rank(NamedTuple):
    in_job: int
    on_host: int


def rank_of(environment: Mapping[str, str]) -> Rank | None:
    for names in _LAUNCHERS:
        values = [environment.get(name, "") for name in names]
        if all(re.fullmatch(r"[0-9]{1,9}", value) for value in values):
            return Rank(*map(int, values))
    return None


def fill_name(template: str, rank: Rank | None) -> str:
    """Fill in {host}, {rank} and {pid}. Ranks that would share a name with {host} get their number added."""
    wanted = set(_PLACEHOLDER.findall(template))
    if "rank" in wanted and rank is None:
        raise PmuscopeError(
            f"{template} has {{rank}}, but no launcher has set one of {', '.join(one for one, _ in _LAUNCHERS)} "
            "and its local rank. Run under mpirun, srun or torchrun, or write {pid} instead."
        )
    if wanted == {"host"} and rank and rank.on_host:
        stem, suffix = os.path.splitext(template)
        template = f"{template}-rank{{rank}}" if "{host}" in suffix else f"{stem}-rank{{rank}}{suffix}"
    values = {"host": os.uname().nodename.replace("/", "_"), "rank": rank and rank.in_job, "pid": os.getpid()}
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def files_named(name: str) -> list[str]:
    """The file of that name, or else those that it matches as a glob or as a template of `fill_name`."""
    pattern = _PLACEHOLDER.sub("*", name)
    if os.path.lexists(name) or pattern == glob.escape(pattern):
        return [name]
    if found := sorted(glob.glob(pattern)):
        return found
    raise PmuscopeError(f"No file matches {name}.")


def main_file(path: str) -> str:
    """`perf record --threads` and `--kcore` make a directory, whose header is in the file `data`."""
    inside = os.path.join(path, "data")
    return inside if os.path.isfile(inside) else path
