import pytest
from live import PROGRAMS
from support import compile_c, need_root


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """The program with known counts. Most are seen through tracepoints, which take root."""
    need_root()
    return compile_c(PROGRAMS / "known.c", tmp_path_factory.mktemp("known"), "-no-pie")
