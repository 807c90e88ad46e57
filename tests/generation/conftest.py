import pytest

from _lazuli.generation import cache as growing


@pytest.fixture(autouse=True)
def small_steps_of_capacity(monkeypatch):
    monkeypatch.setattr(growing, "_LEAST_GROWTH", 16)
    monkeypatch.setattr(growing, "_SPARE_POSITIONS", 16)
