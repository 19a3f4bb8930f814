"""What pmuscope itself adds to a region's counts, measured with empty regions on the real path."""

import itertools
import threading
from dataclasses import dataclass

import numpy as np

from pmuscope.recording.slices import Ints
from pmuscope.regions.bank import Bank
from pmuscope.regions.log import ThreadLog, edges_of
from pmuscope.regions.passes import Passes
from pmuscope.regions.region import Region

_TRIALS = 15
_WARM_UP = 12  # Python specialises the code in its first few runs


@dataclass
class Overhead:
    """Each array is [word, turn]. The words are the wall time, and then those of a reading."""

    own: Ints  # what an empty region counts
    nested: Ints  # what it adds to each region around it
    switch: Ints  # what a change of sets adds to the events that stay on
    jitter: Ints  # half the range of the middle 80% of empty regions


def calibrate(bank: Bank) -> Overhead:
    local = threading.local()
    local.log = log = ThreadLog(bank, Passes(()), lambda log: None)
    regions = {
        name: Region(name, number, local, lambda: log) for number, name in enumerate(("outer", "inner"))
    }

    def region(name: str) -> Region:
        return regions[name]

    def trial(turn: int) -> Ints:
        with region("outer"):
            pass
        with region("outer"):  # noqa: SIM117
            with region("inner"):
                pass
        with region("outer"):
            if bank.turns > 1:
                bank.switch_to((turn + 1) % bank.turns)
        return np.diff(edges_of(log.take_rows(by_owner=True)[0]), axis=0).squeeze(0)

    trials = []
    for turn in range(bank.turns):
        log.orders[regions["outer"].number] = itertools.repeat(turn)
        trials.append([trial(turn) for _ in range(_TRIALS + _WARM_UP * (turn == 0))][-_TRIALS:])
    log.close()
    ranked = np.sort(np.transpose(trials, (1, 3, 2, 0)), axis=0)  # [trial, row of the log, word, turn]
    empty, _, around_one, around_switch = ranked[_TRIALS // 2]
    overhead = Overhead(empty, around_one - empty, around_switch - empty, (ranked[-2, 0] - ranked[1, 0]) // 2)
    is_own = np.zeros((1 + bank.words, 1), bool)
    is_own[0] = True
    for part in bank.parts:  # a unit outside the core counts the whole machine, whatever this thread does
        first = 1 + part.first_count
        is_own[first : first + max(map(len, part.rotation.sets))] = part.place.tid != -1
    return Overhead(*(np.maximum(array, 0) * is_own for array in vars(overhead).values()))
