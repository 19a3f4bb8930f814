"""The ways in for programs: open a trace of either kind, or decode it at once."""

import os

from pmuscope.errors import PmuscopeError
from pmuscope.files import Path
from pmuscope.trace import snapshot
from pmuscope.trace.decoder import decode
from pmuscope.trace.model import Trace
from pmuscope.trace.perf_file import CodePlaces, open_perf_file
from pmuscope.trace.profile import Profile


def open_trace(
    path: Path, *, symfs: Path | None = None, vmlinux: Path | None = None, buffer: str | None = None
) -> Trace:
    """Open a perf.data file or a snapshot directory, and split its trace into blocks."""
    path = os.fspath(path)
    if os.path.basename(path) == snapshot.INDEX:
        path = os.path.dirname(path) or "."
    if os.path.isdir(path):
        if symfs is not None or vmlinux is not None:
            raise PmuscopeError(f"The snapshot {path} names its own code. Leave out --symfs and --vmlinux.")
        return snapshot.open_snapshot(path, buffer)
    if buffer is not None:
        raise PmuscopeError(
            f"--buffer chooses among the buffers of a snapshot directory, and {path} is none."
        )
    if symfs is not None and not os.path.isdir(symfs):
        raise PmuscopeError(f"--symfs needs a directory, and {symfs} is none.")
    if vmlinux is not None and not os.path.isfile(vmlinux):
        raise PmuscopeError(f"--vmlinux needs the kernel's ELF file, and {vmlinux} is no file.")
    symfs, vmlinux = (None if place is None else os.path.normpath(place) for place in (symfs, vmlinux))
    return open_perf_file(path, CodePlaces(symfs, vmlinux))


def decode_trace(
    path: Path,
    *,
    symfs: Path | None = None,
    vmlinux: Path | None = None,
    buffer: str | None = None,
    jobs: int | None = None,
) -> Profile:
    """Decode the CoreSight trace in a perf.data file or a snapshot directory."""
    return decode(open_trace(path, symfs=symfs, vmlinux=vmlinux, buffer=buffer), jobs=jobs)
