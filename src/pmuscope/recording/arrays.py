"""Arrow arrays made from buffers. `pa.array` would first import pandas, where installed, which takes 0.2 s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def number_array(values: NDArray[Any], present: NDArray[np.bool_] | None = None) -> pa.Array:
    """Null where not `present`, or by default where NaN."""
    if present is None and values.dtype.kind == "f":
        present = values == values
    buffers = [_validity(present), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def text_array(texts: Sequence[str | None], repeats: int = 1) -> pa.Array:
    """The texts, and then the same again until they stand `repeats` times."""
    encoded = [(text or "").encode(errors="replace") for text in texts]
    data, ends = b"".join(encoded), np.cumsum([len(one) for one in encoded], dtype=np.int32)
    offsets = np.zeros(len(texts) * repeats + 1, np.int32)
    np.add(
        np.arange(repeats, dtype=np.int32)[:, None] * len(data),
        ends,
        out=offsets[1:].reshape(repeats, len(texts)),
    )
    present = np.tile([text is not None for text in texts], repeats) if None in texts else None
    buffers = [_validity(present), pa.py_buffer(offsets), pa.py_buffer(data * repeats)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def list_array(parts: list[NDArray[Any]], dtype: type) -> pa.Array:
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int32)
    whole = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])
    joined: NDArray[Any] = np.ascontiguousarray(whole, dtype)
    values = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(joined), [None, pa.py_buffer(joined)])
    return pa.Array.from_buffers(
        pa.list_(values.type), len(parts), [None, pa.py_buffer(offsets)], children=[values]
    )


def _validity(present: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return None if present is None or present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
