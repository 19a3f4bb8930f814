"""Reading users' text files and creating output files, safely."""

import itertools
import os
import stat
from collections.abc import Callable
from typing import BinaryIO

from pmuscope.errors import FormatError, PmuscopeError

type Path = str | os.PathLike[str]


def cache_directory() -> str:
    """Where pmuscope keeps what it can make again. It may not exist yet."""
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "pmuscope")


def read_text(path: Path, limit_bytes: int) -> str:
    """Read a UTF-8 file, with or without a BOM, refusing one longer than `limit_bytes`."""
    with open(path, "rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise FormatError(f"{path} is larger than the limit of {limit_bytes:,} bytes for this kind of file.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def create_output(path: Path, *, kept_as: Callable[[str], None] | None = None) -> BinaryIO:
    """Open a new, unbuffered file, never writing through a link that someone may have planted.

    With `kept_as`, an earlier file is renamed to a free name ending in `.old`, and `kept_as` gets that
    name. Without it, the earlier file is replaced. Devices and pipes are written in place.
    """
    path = os.fspath(path)
    if os.path.lexists(path):
        entry = os.lstat(path)
        if stat.S_ISLNK(entry.st_mode) and entry.st_uid not in (0, os.geteuid()):
            raise PmuscopeError(f"{path} is a link made by another user. Remove it, or choose another name.")
        if os.path.exists(path) and (not os.path.isfile(path) or _names_descriptor(path)):
            follow = 0 if stat.S_ISLNK(entry.st_mode) else os.O_NOFOLLOW
            return os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | follow), "wb", buffering=0)
        if kept_as and entry.st_size:
            names = (f"{path}.old" if n == 1 else f"{path}.old{n}" for n in itertools.count(1))
            backup = next(name for name in names if not os.path.lexists(name))
            os.rename(path, backup)
            kept_as(backup)
        else:
            os.unlink(path)
    return open(path, "xb", buffering=0)


def _names_descriptor(path: str) -> bool:
    return os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
