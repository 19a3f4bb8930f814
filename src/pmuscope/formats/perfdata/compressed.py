"""The records inside compressed records."""

from collections.abc import Iterator
lazy from compression import zstd

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.formats.perfdata.constants import RECORD_COMPRESSED2
from pmuscope.formats.perfdata.records import Records, walk

_STEP_BYTES = 1024  # zstd expands its input at most 32,768 times, so this bounds what one step can claim
_LARGEST_RATIO = 2000
_ALWAYS_ALLOWED_BYTES = 16 << 20
_DAMAGED = "The compressed data is damaged, so the rest of it cannot be read."


class Inflater:
    """Compressed records are pieces of one zstd stream, and a record inside it may span two of them."""

    def __init__(self, order: str, stored_bytes: int, window_bytes: int) -> None:
        self._order, self._window_bytes = order, window_bytes
        try:
            self._frame = zstd.ZstdDecompressor()
        except ImportError:
            raise PmuscopeError(
                "This perf.data is compressed, and this Python was built without zstd. Use a Python that has it."
            ) from None
        self._allowed_bytes = _ALWAYS_ALLOWED_BYTES + _LARGEST_RATIO * stored_bytes
        self._held = bytearray()
        self._skip = 0  # of a record that began in an earlier batch and is too long to hold
        self._given_up = ""

    @property
    def problem(self) -> str:
        """What is wrong, if the stream ends here."""
        unfinished = self._held or self._skip
        return self._given_up or ("The compressed data ends in the middle of a record." if unfinished else "")

    def inflate(self, compressed: Records) -> Iterator[Records]:
        try:
            for step in _steps(compressed):
                if self._given_up:
                    return
                data = self._decompress(step)
                self._allowed_bytes -= len(data)
                if self._allowed_bytes < 0:
                    self._given_up = (
                        f"The data unpacks to more than {_LARGEST_RATIO:,} times its size, the limit."
                    )
                self._held += data
                yield from self._release(self._window_bytes)
        except FormatError, zstd.ZstdError:
            yield from self._release(1)
            self._given_up = _DAMAGED
        yield from self._release(1)

    def _decompress(self, step: bytes) -> bytes:
        """A decompressor ends with its frame, and the stream may have several."""
        parts = [self._frame.decompress(step)]
        while self._frame.eof:
            rest, self._frame = self._frame.unused_data, zstd.ZstdDecompressor()
            parts.append(self._frame.decompress(rest))
        return b"".join(parts)

    def _release(self, least_bytes: int) -> Iterator[Records]:
        while not self._given_up and len(self._held) >= least_bytes:
            if not self._skip:
                data = bytes(self._held[: self._window_bytes])
                found = walk(data, self._order, pipe=False)
                if len(found.starts):
                    yield Records.at(data, self._order, None, found.starts)
                if found.damaged:
                    self._given_up = _DAMAGED
                if not found.end:
                    return
                self._skip = found.end
            skipped = min(self._skip, len(self._held))
            del self._held[:skipped]
            self._skip -= skipped


def _steps(compressed: Records) -> Iterator[bytes]:
    for kind, _, body in compressed.bodies():
        data = body.take(body.u64() if kind == RECORD_COMPRESSED2 else body.left)
        yield from (data[at : at + _STEP_BYTES] for at in range(0, len(data), _STEP_BYTES))
