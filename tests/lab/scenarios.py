"""The decorator that turns a function for the guest into a fixture for tests on the host."""

import itertools

import pytest

from lab.parts import KERNEL_PACKAGES

BOTH_KERNELS = tuple(KERNEL_PACKAGES)


def scenario(*, kernels=("6.12",), modules=(), programs=(), timeout_s=300, **choices):
    """Run the function in the guest, once for each kernel and each combination of `choices`.

    A test that names it as an argument gets each run's Outcome. `modules` are loaded for the run, each given
    as "name" or "name option=value"; `programs` are put on the PATH.
    """
    cases = list(itertools.product(kernels, *choices.values()))

    def decorate(function):
        function.__globals__.setdefault("SCENARIOS", {})[function.__name__] = function  # for the guest

        @pytest.fixture(scope="module", name=function.__name__, params=cases, ids=_label)
        def outcome(request, lab_machine):
            kernel, *values = request.param
            parameters = dict(zip(choices, values, strict=True))
            needs = {"modules": modules, "programs": programs, "timeout_s": timeout_s}
            return lab_machine(kernel).run(function, parameters, **needs)

        return outcome

    return decorate


def _label(case):
    return "-".join(map(str, case))
