"""The topology that goes with a `perf stat -A` file, which itself names only CPUs."""

import os
import re

from pmuscope.errors import FormatError
from pmuscope.files import read_text
from pmuscope.recording.layout import Key

_LARGEST_FILE_BYTES = 4 << 20
_UNTITLED_COLUMNS = ["cpu", "socket", "core"]


def find_topology(counts_path: str) -> str | None:
    """FILE.topology, or else the cpu_topo that hperf saves in the same directory."""
    paths = (f"{counts_path}.topology", os.path.join(os.path.dirname(counts_path), "cpu_topo"))
    return next(filter(os.path.isfile, paths), None)


def read_topology_table(path: str) -> dict[int, dict[str, Key]]:
    """Read the output of `lscpu -p` or `lscpu -e`, or untitled columns of CPU, socket and core."""
    titles, topology = _UNTITLED_COLUMNS, {}
    for number, line in enumerate(read_text(path, _LARGEST_FILE_BYTES).lower().splitlines(), 1):
        cells = re.split(r" *[,;] *|\s+", line.replace('"', "").strip("# \t"))
        if "cpu" in cells and "socket" in cells:
            titles = cells
        elif cells[0].isdecimal() and not line.startswith("#"):
            if len(cells) < 2 or (titles is _UNTITLED_COLUMNS and any(cells[len(titles) :])):
                raise FormatError(
                    f"{path}, line {number}: the columns have no titles. Save all of `lscpu -p`."
                )
            ids = {title: int(cell) for title, cell in zip(titles, cells, strict=False) if _is_id(cell)}
            if "cpu" in ids and "socket" in ids:  # an offline CPU has no socket
                topology[ids["cpu"]] = _keys(ids)
    if not topology:
        raise FormatError(f"{path} gives no CPU's socket. Save the output of `lscpu -p` there.")
    return topology


def _is_id(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 10


def _keys(ids: dict[str, int]) -> dict[str, Key]:
    keys: dict[str, Key] = {name: ids[name] for name in ("socket", "node") if name in ids}
    return keys | ({"core": f"S{ids['socket']}-C{ids['core']}"} if "core" in ids else {})
