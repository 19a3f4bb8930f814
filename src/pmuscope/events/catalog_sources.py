"""Finding the catalog's files in a source tree or a tarball. Nothing is ever unpacked to disk."""

import bz2
import contextlib
import gzip
import http.client
import io
import lzma
import os
import pathlib
import re
import tarfile
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from pmuscope.errors import FormatError, PmuscopeError

type Progress = Callable[[int, int | None], None]  # bytes read, and their total if it is known

_LARGEST_FILE_BYTES = 16 << 20  # 6.12's largest has 2 MB
_LARGEST_CATALOG_BYTES = 256 << 20  # 6.12's has 24 MB
_LARGEST_ARCHIVE_BYTES = 4 << 30  # a kernel unpacks to 1.5 GB
_MOST_MEMBERS = 500_000
_CHUNK_BYTES = 1 << 18
_TIMEOUT_SECONDS = 30
_WANTED = r"(?:x86|arm64)/(?:mapfile\.csv|(?:\w[\w.-]*/){0,4}\w[\w.-]*\.json)"
_MEMBER = re.compile(rf"(?:(?:.*/)?pmu-events/|\./)?arch/({_WANTED})", re.ASCII)
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\xfd7": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZ": bz2.open,
}
_WHAT_WORKS = "Give a kernel tree, or a kernel or perf source tarball (.tar, .tar.xz, .tar.gz or .tar.bz2)."


def read_files(source: str, progress: Progress) -> dict[str, bytes]:
    """The x86 and arm64 files of pmu-events, by their path below its arch directory."""
    files: dict[str, bytes] = {}
    total = 0
    for name, file in _in_tree(source) if os.path.isdir(source) else _in_tarball(source, progress):
        files[name] = file
        total += len(file)
        if total > _LARGEST_CATALOG_BYTES:
            raise _too_large(f"The catalog in {source}", _LARGEST_CATALOG_BYTES)
    if not any(name.endswith(".csv") for name in files):
        raise FormatError(f"{source} has no tools/perf/pmu-events/arch for x86 or arm64. {_WHAT_WORKS}")
    return files


def _too_large(what: str, limit_bytes: int) -> FormatError:
    return FormatError(f"{what} is larger than the limit of {limit_bytes >> 20:,} MiB. {_WHAT_WORKS}")


def _in_tree(source: str) -> Iterator[tuple[str, bytes]]:
    below = ("tools/perf/pmu-events/arch", "perf/pmu-events/arch", "pmu-events/arch", "arch", ".")
    roots = (pathlib.Path(source, part) for part in below)
    root = next((root for root in roots if any(root.glob("*/mapfile.csv"))), None)
    for path in root.rglob("*") if root else ():
        name = path.relative_to(root or "").as_posix()
        if re.fullmatch(_WANTED, name, re.ASCII) and path.is_file() and not path.is_symlink():
            if path.stat().st_size > _LARGEST_FILE_BYTES:
                raise _too_large(str(path), _LARGEST_FILE_BYTES)
            yield name, path.read_bytes()


def _in_tarball(source: str, progress: Progress) -> Iterator[tuple[str, bytes]]:
    with _open(source) as (file, size):
        packed = io.BufferedReader(_Metered(file, lambda done: progress(done, size)), _CHUNK_BYTES)
        try:
            magic = packed.peek(8)
            if magic.startswith(b"!<arch>"):
                raise FormatError(
                    f"{source} is a package. Unpack it with `dpkg -x`, and give the tarball inside."
                )
            decompress = _DECOMPRESSORS.get(magic[:2])
            unpacked: Any = _ForwardOnly(decompress(packed) if decompress else packed, source)
            with tarfile.open(fileobj=unpacked, mode="r:") as archive:
                for count, member in enumerate(archive):
                    if count > _MOST_MEMBERS:
                        raise FormatError(f"{source} has more than the limit of {_MOST_MEMBERS:,} files.")
                    if member.isfile() and (match := _MEMBER.fullmatch(member.name)):
                        yield match[1], unpacked.read(member.size)
            unpacked.finish()
        except (
            tarfile.TarError,
            lzma.LZMAError,
            zlib.error,
            EOFError,
            OSError,
            http.client.HTTPException,
        ) as error:
            raise FormatError(f"{source} is not a whole tarball: {error}. {_WHAT_WORKS}") from None


@contextlib.contextmanager
def _open(source: str) -> Iterator[tuple[IO[bytes], int | None]]:
    if not re.match(r"(https?|file)://", source, re.IGNORECASE):
        with open(source, "rb") as file:
            yield file, os.fstat(file.fileno()).st_size or None
        return
    try:
        response = urllib.request.urlopen(source, timeout=_TIMEOUT_SECONDS)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise PmuscopeError(
            f"Cannot fetch {source}: {getattr(error, 'reason', error)}. "
            "Download a kernel or perf source tarball some other way, and give its path."
        ) from None
    with response:
        length = response.headers.get("Content-Length", "")
        yield response, int(length) if length.isdecimal() else None


class _Metered(io.RawIOBase):
    def __init__(self, file: IO[bytes], report: Callable[[int], None]) -> None:
        self._file, self._report, self._done = file, report, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._done += len(data)
        self._report(self._done)
        return len(data)


class _ForwardOnly:
    """A stream as `tarfile` wants it, which refuses the huge reads that a forged header would ask for."""

    def __init__(self, file: IO[bytes], source: str) -> None:
        self._file, self._source, self._at = file, source, 0

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_FILE_BYTES:
            raise _too_large(f"A file in {self._source}", _LARGEST_FILE_BYTES)
        self._refuse_past(self._at + size)
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError("it ends early")
        self._at += size
        return data

    def seek(self, offset: int) -> None:
        self._refuse_past(offset)
        while self._at < offset:
            self.read(min(offset - self._at, _CHUNK_BYTES))

    def finish(self) -> None:
        """Read past the padding, so that the decompressor checks its checksum."""
        self._file.read(_LARGEST_FILE_BYTES)

    def _refuse_past(self, offset: int) -> None:
        if offset > _LARGEST_ARCHIVE_BYTES:
            raise _too_large(f"Unpacked, {self._source}", _LARGEST_ARCHIVE_BYTES)
