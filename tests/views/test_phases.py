import numpy as np
import pytest

from pmuscope.analysis.phases import find_phases


@pytest.mark.parametrize("seed", range(10))
def test_noise_and_lone_spikes_are_one_phase(seed):
    random = np.random.default_rng(seed)
    values = random.poisson(random.choice([0.01, 1, 1000], (240, 1)), (240, 2000)).astype(float)
    values[np.arange(40), random.integers(0, 2000, 40)] = 1e6
    phases = find_phases(values)
    assert (phases.edges, phases.changes) == ([0, 2000], [])


@pytest.mark.parametrize("seed", range(10))
def test_two_changes_are_found_among_hundreds_of_steady_series(seed):
    random = np.random.default_rng(seed)
    rates = np.full((240, 3200), 50.0)
    rates[7, 1000:1400] = 200
    rates[99, 1400:] = 5
    values = random.poisson(rates).astype(float)
    values[:, 2000:2300] = np.nan
    phases = find_phases(values)
    assert phases.edges == [0, 1000, 1400, 3200]
    assert {change.series for change in phases.changes} == {7, 99}
    assert phases.means[7] == pytest.approx([50, 200, 50], rel=0.05)


def test_twins_are_named_once():
    step = np.repeat([1.0, 9.0], 100)
    assert len(find_phases(np.array([step, step * 3, step * 5])).changes) == 1


def test_estimates_between_rare_observations_are_no_evidence():
    observed = np.random.default_rng(0).exponential(1, (240, 16))
    assert find_phases(observed.repeat(100, axis=1), revisit=100).edges == [0, 1600]


@pytest.mark.parametrize(
    "values", [np.zeros((0, 50)), np.zeros((3, 0)), np.ones((3, 1)), np.full((3, 50), np.nan)]
)
def test_runs_with_nothing_to_tell(values):
    assert find_phases(values).edges == [0, values.shape[1]]
