import shutil

import pytest
from support import lacking

from lab import parts
from lab.machine import Machine

COLD_START_TIMEOUT_S = 1500  # the first test also downloads and builds the guest


def pytest_configure(config):
    config.addinivalue_line("markers", "lab: boots an arm64 kernel in QEMU")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab_machine" in item.fixturenames:
            item.add_marker(pytest.mark.lab)
            item.add_marker(pytest.mark.timeout(COLD_START_TIMEOUT_S))


@pytest.fixture(scope="session")
def lab_machine(tmp_path_factory):
    """A function from a kernel version to its guest, which all tests share."""
    for tool in parts.TOOLS:
        if not shutil.which(tool, path=parts.SEARCH_PATH):
            lacking(f"the program {tool} for the arm64 lab (see docs/lab.md)")
    machines = {}

    def machine(kernel):
        if kernel not in machines:
            machines[kernel] = Machine(kernel, tmp_path_factory.mktemp(f"lab-{kernel}-"))
        return machines[kernel]

    yield machine
    for running in machines.values():
        running.close()
