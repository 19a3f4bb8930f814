"""The memory that the compiled callbacks share with Python."""

import numpy as np


def _integers(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in names.split()], align=True)


# How often a range ran after a branch from `origin`. Both are offsets in one file.
TALLY = _integers("start origin shape count instructions")
TALLY_KEY = ("shape", "start", "origin")
NO_ORIGIN = -1
# The hash table holds only row numbers, from 1. Rows are in the order first seen, which suits the CPU's cache.
SLOT = np.dtype([("tally", "u4")], align=True)
SLOT_BITS = 18
# `shape` packs the image, the range's length in bytes, these flags, and its last instruction's size.
IMAGE_SHIFT, LENGTH_SHIFT, LENGTH_MASK = 40, 8, (1 << 32) - 1
TAKEN_BRANCH, WITHOUT_CODE = 1 << 4, 1 << 5

# One for each decoding process. Plural names hold the addresses of tables.
WORKER = _integers(
    "slots tallies last_tally most_tallies mappings shared_newest threads thread_count images ask"
)
# What a callback may ask of Python, through the function at `ask`. All three are rare.
LOAD_IMAGE, EMPTY_TALLIES, LOST_SYNC = range(3)

# One for each trace unit in each process. The addresses from `first` to `last` lie in `image`, from its
# `first_offset` on. `no_code_since` is where in the stream the decoder last lost its way, or -1.
SOURCE = _integers(
    """first last first_offset image origin origin_image no_code_since worker
    time_ns newest tid_flag ranges instructions pathless_instructions no_code_bytes"""
)
