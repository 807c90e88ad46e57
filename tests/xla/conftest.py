import pytest


@pytest.fixture(autouse=True)
def on_xla(configure):
    configure(backend="xla")
