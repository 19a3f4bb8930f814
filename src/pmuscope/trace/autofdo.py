"""AutoFDO's text profile, which `create_llvm_prof` and `create_gcov` read with `--profiler=text`."""

import fnmatch
import os

from pmuscope.errors import PmuscopeError, suggestion
from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.trace.profile import Profile


def choose_binaries(profile: Profile, pattern: str | None) -> list[int]:
    """The images that ran and whose path or base name matches, those with the most ranges first."""
    counts = {
        number: profile.ranges["count"][rows].sum() for number, rows in split_by(profile.ranges["image"])
    }
    names = {number: (name := profile.images[number].name, os.path.basename(name)) for number in counts}
    if not counts:
        raise PmuscopeError("No instruction was decoded, so there is no profile to write.")
    chosen = [
        number for number, both in names.items() if pattern in both or fnmatch.filter(both, pattern or "*")
    ]
    if not chosen:
        hint = suggestion(pattern or "", (name for both in names.values() for name in both))
        raise PmuscopeError(f"No binary that ran matches {pattern!r}.{hint}")
    return sorted(chosen, key=lambda number: -counts[number])


def section(profile: Profile, number: int) -> str:
    """One image's ranges, no single addresses, and its branches; then comments as simpleperf writes them."""
    image = profile.images[number]
    lines = [*_counted(profile.ranges, number, "-"), "0", *_counted(profile.branches, number, "->")]
    if image.build_id:
        lines.append(f"// build_id: 0x{image.build_id.hex():0<40}")
    return "\n".join([*lines, f"// {ascii(image.name)[1:-1]}", "", ""])


def _counted(rows: Table, image: int, joint: str) -> list[str]:
    rows = rows[rows["image"] == image]
    return [
        str(len(rows)),
        *(f"{first:x}{joint}{second:x}:{count}" for _, first, second, count in rows.tolist()),
    ]
