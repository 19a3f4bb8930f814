import pytest
from support import lacking, shared_data

from pmuscope.errors import PmuscopeError
from pmuscope.gpu.intel import metric_sets
from pmuscope.gpu.nvidia import cupti


@pytest.fixture(scope="session")
def cache_with_metric_sets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        metric_sets.add_files(metric_sets.find_files(str(shared_data("gpu/oa-metrics"))))
    return directory


@pytest.fixture
def catalog(cache_with_metric_sets, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_with_metric_sets))


@pytest.fixture
def no_catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def cupti_installed():
    try:
        cupti.library()
    except PmuscopeError:
        lacking("the nvidia extra")
