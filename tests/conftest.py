import gc
import os
import tempfile

import pytest

_cache = tempfile.TemporaryDirectory()
os.environ["LAZULI_CACHE_DIR"] = _cache.name
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch  # noqa: E402

import lazuli  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "falls_back: the test expects a fallback")
    config.addinivalue_line("markers", "long: make test-long runs it, and make test does not")


def pytest_collection_finish():
    # Otherwise each full collection walks all that the libraries have imported.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Extensions would report what is frozen as leaked.


@pytest.fixture(autouse=True)
def nothing_falls_back(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    lazuli.metrics.reset()
    yield
    lazuli.sync()
    if request.node.get_closest_marker("falls_back") is None:
        assert lazuli.metrics.fallbacks() == {}


@pytest.fixture
def configure():
    """Changes settings for one test."""
    before = {}

    def change(**settings):
        for name, value in settings.items():
            before.setdefault(name, getattr(lazuli.config, name))
            setattr(lazuli.config, name, value)

    yield change
    for name, value in before.items():
        setattr(lazuli.config, name, value)
