import pytest
import torch

import lazuli


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.lazuli"


@pytest.fixture
def packaged(path):
    def make(model, *examples, **options):
        lazuli.package(model, examples, path, **options)
        return lazuli.load(path)

    return make
