import pytest
from regions.region_work import ANY_CALL, GETPPID
from support import need_root

from pmuscope import Counters


@pytest.fixture(scope="module")
def tracepoints():
    """They take root. Closing the last user of one is slow, so the usual ones stay open."""
    need_root()
    with Counters([GETPPID, ANY_CALL]):
        yield
