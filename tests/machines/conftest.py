import functools

import pytest

from machines.kernel_source import kernel_tree
from pmuscope.events.catalog_add import add_catalog


@pytest.fixture(autouse=True)
def _no_catalog_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PERF_CPUID", raising=False)


@pytest.fixture(scope="session")
def _cache_with_catalog(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        assert not add_catalog(str(kernel_tree())).skipped
    return cache


@pytest.fixture
def catalog(_no_catalog_by_default, _cache_with_catalog, monkeypatch):
    """Linux 6.12's catalog is in use."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(_cache_with_catalog))


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Takes a builder from trees.py and gives its tree, which is built once."""
    return functools.cache(lambda builder: builder(tmp_path_factory.mktemp(builder.__name__)))
