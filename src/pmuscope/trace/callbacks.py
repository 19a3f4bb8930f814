"""The functions that OpenCSD calls millions of times a second, for numba to compile.

They count each range in a hash table as it arrives, so memory follows the size of the code, not of the trace.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pmuscope.trace import code, opencsd, state

Record = Any  # a row of one of the structured types, by reference
# With nothing that raises or allocates, and all of it inlined, the machine code needs none of numba's runtime.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}
_helper: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)


def _row_accessor(dtype: np.dtype[np.void]) -> Any:
    """Makes `accessor(address, index)`: a row of the table at that address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], arguments[1].type(dtype.itemsize))
        return builder.inttoptr(
            builder.add(arguments[0], offset), context.get_value_type(signature.return_type)
        )

    return intrinsic(lambda _, address, index: (numba.from_dtype(dtype)(types.int64, types.int64), generate))


_element, _source, _worker, _slot, _tally, _mapping, _thread, _image = map(
    _row_accessor,
    (
        opencsd.ELEMENT,
        state.SOURCE,
        state.WORKER,
        state.SLOT,
        state.TALLY,
        code.MAPPING,
        code.THREAD,
        code.IMAGE,
    ),
)


def _generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments[1:]])
    builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])


def _generate_copy(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    target, origin = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2])
    numba.core.cgutils.raw_memcpy(builder, target, origin, arguments[2], 1)


_THREE_INTEGERS = types.void(types.int64, types.int64, types.int64)
_call: Any = intrinsic(lambda _, function, first, second: (_THREE_INTEGERS, _generate_call))
_copy: Any = intrinsic(lambda _, target, origin, size: (_THREE_INTEGERS, _generate_copy))


@_helper
def _locate(source: Record, address: int) -> None:
    """Find the newest mapping that holds the address, and how far around it no newer one interferes."""
    worker = _worker(source.worker, 0)
    first, last = _LOWEST, _HIGHEST
    image, first_offset = code.UNMAPPED, 0
    number, after = source.newest, worker.shared_newest
    while number != code.END_OF_CHAIN or after != code.END_OF_CHAIN:
        if number == code.END_OF_CHAIN:
            number, after = after, number
        mapping = _mapping(worker.mappings, number)
        number = mapping.older
        if mapping.time_ns > source.time_ns:
            continue
        if address < mapping.first:
            last = min(last, mapping.first - 1)
        elif address > mapping.last:
            first = max(first, mapping.last + 1)
        else:
            first, last = max(first, mapping.first), min(last, mapping.last)
            image, first_offset = mapping.image, mapping.file_offset + (first - mapping.first)
            break
    source.first, source.last, source.image, source.first_offset = first, last, image, first_offset


@_helper
def _offset_of(source: Record, address: int) -> int:
    """Where the address lies in `source.image`, which this sets."""
    if address < source.first or address > source.last:
        _locate(source, address)
    return source.first_offset + (address - source.first)  # type: ignore[no-any-return]


@_helper
def _enter_thread(source: Record, tid: int) -> None:
    """Of the tasks that have had this id, follow the last one born by the end of the block."""
    worker = _worker(source.worker, 0)
    low, high = 0, worker.thread_count
    while low < high:
        middle = (low + high) >> 1
        thread = _thread(worker.threads, middle)
        if thread.tid < tid or (thread.tid == tid and thread.born_ns <= source.time_ns):
            low = middle + 1
        else:
            high = middle
    known = low > 0 and _thread(worker.threads, low - 1).tid == tid
    source.newest = _thread(worker.threads, low - 1).newest if known else code.END_OF_CHAIN
    source.first, source.last = _HIGHEST, _LOWEST


@_helper
def _count(source: Record, start: int, origin: int, shape: int, instructions: int) -> None:
    worker = _worker(source.worker, 0)
    key = np.uint64(start) ^ np.uint64(origin) << np.uint64(21) ^ np.uint64(shape) << np.uint64(3)
    at = np.int64(key * _GOLDEN >> np.uint64(64 - state.SLOT_BITS))
    while _slot(worker.slots, at).tally:
        tally = _tally(worker.tallies, _slot(worker.slots, at).tally)
        if tally.start == start and tally.origin == origin and tally.shape == shape:
            tally.count += 1
            tally.instructions += instructions
            return
        at = (at + 1) & ((1 << state.SLOT_BITS) - 1)
    worker.last_tally += 1
    _slot(worker.slots, at).tally = worker.last_tally
    tally = _tally(worker.tallies, worker.last_tally)
    tally.start, tally.origin, tally.shape, tally.count, tally.instructions = (
        start,
        origin,
        shape,
        1,
        instructions,
    )
    if worker.last_tally == worker.most_tallies:
        _call(worker.ask, state.EMPTY_TALLIES, 0)


@_helper
def _close_gap(source: Record, index: int) -> None:
    if source.no_code_since >= 0:
        source.no_code_bytes += max(index - source.no_code_since, 0)
        source.no_code_since = -1


@_helper
def _on_range(source: Record, element: Record) -> None:
    start = _offset_of(source, element.start)
    length = (element.end - element.start) & state.LENGTH_MASK
    origin = source.origin if source.origin_image == source.image else state.NO_ORIGIN
    last_size = element.flags >> opencsd.LAST_SIZE_SHIFT & opencsd.LAST_SIZE_MASK
    # Arithmetic and no `if`: whether the traced program branched is hard to predict.
    is_branch = (element.last_kind == opencsd.DIRECT_BRANCH) | (element.last_kind == opencsd.INDIRECT_BRANCH)
    taken = is_branch & element.flags & opencsd.LAST_EXECUTED
    source.origin, source.origin_image = (start + length - last_size) | (taken - 1), source.image
    source.ranges += 1
    source.instructions += element.instructions
    shape = source.image << state.IMAGE_SHIFT | length << state.LENGTH_SHIFT | last_size
    _count(source, start, origin, shape | taken * state.TAKEN_BRANCH, element.instructions)


def on_element(context: int, index: int, trace_id: int, address: int) -> int:
    source, element = _source(context, 0), _element(address, 0)
    kind = element.kind
    if kind == opencsd.RANGE:
        _close_gap(source, index)
        _on_range(source, element)
    elif kind == opencsd.CONTEXT:
        if element.context_flags & source.tid_flag:
            _enter_thread(
                source, element.vmid if source.tid_flag == opencsd.VMID_VALID else element.context_id
            )
    elif kind <= opencsd.EXCEPTION:
        source.origin = state.NO_ORIGIN
        if kind == opencsd.NO_CODE:
            _offset_of(source, element.start)
            _count(source, 0, state.NO_ORIGIN, source.image << state.IMAGE_SHIFT | state.WITHOUT_CODE, 0)
            if source.no_code_since < 0:
                source.no_code_since = index
        elif kind == opencsd.RANGE_WITHOUT_PATH:
            source.pathless_instructions += element.instructions
        elif kind == opencsd.NO_SYNC:
            _close_gap(source, index)
            _call(_worker(source.worker, 0).ask, state.LOST_SYNC, index)
    return 0


def read_code(context: int, address: int, space: int, wanted: int, target: int) -> int:
    source = _source(context, 0)
    worker = _worker(source.worker, 0)
    offset = _offset_of(source, address)
    image = _image(worker.images, source.image)
    if image.size == code.NOT_LOADED:
        _call(worker.ask, state.LOAD_IMAGE, source.image)
    if offset < 0 or offset >= image.size:
        return 0
    size: int = min(min(wanted, image.size - offset) - 1, source.last - address) + 1
    _copy(target, image.address + offset, size)
    return size


def begin_block(context: int, tid: int, time_ns: int) -> None:
    source = _source(context, 0)
    source.time_ns, source.origin = time_ns, state.NO_ORIGIN
    _enter_thread(source, tid)


def compile_functions() -> dict[str, Any]:
    """numba's cfunc for each entry point. Pointers are passed as 64-bit integers."""
    i64, u32 = types.int64, types.uint32
    signatures: dict[Callable[..., Any], Any] = {
        on_element: types.int32(i64, u32, types.uint8, i64),
        read_code: u32(i64, i64, types.int32, u32, i64),
        begin_block: types.void(i64, i64, i64),
    }
    return {one.__name__: numba.cfunc(signature, **_OPTIONS)(one) for one, signature in signatures.items()}
