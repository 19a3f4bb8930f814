import numpy as np
import pytest

from pmuscope.linux.ring import record_starts


@pytest.mark.parametrize("seed", range(50))
def test_records_are_found_even_when_payloads_look_like_headers(seed):
    rng = np.random.default_rng(seed)
    words, starts = [], []
    for size in rng.integers(1, 40, rng.integers(1, 60)).tolist():
        starts.append(len(words))
        decoys = [9 | 16 << 48, -1] if seed % 2 else [0]
        words += [9 | size * 8 << 48, *rng.choice([*decoys, 7, 1 << 40], size - 1).tolist()]
    assert record_starts(np.array(words, np.int64)).tolist() == starts
