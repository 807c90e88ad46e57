import pathlib

import pytest

import lazuli
from support.compare import run_python, start_python


def test_a_bad_value_lists_the_valid_ones_and_changes_nothing():
    with pytest.raises(ValueError, match="one of cpu, aten, interpreter, xla"):
        lazuli.config.backend = "gpu"
    with pytest.raises(ValueError, match="whole number"):
        lazuli.config.cache_size = -1
    with pytest.raises(AttributeError, match="the settings are backend, strict"):
        lazuli.config.cachesize = 1
    with pytest.raises(ValueError, match="the counters are"):
        lazuli.metrics.counter("compiles")
    assert (lazuli.config.backend, lazuli.config.CACHE_SIZE) == ("cpu", 1024)


def test_the_environment_sets_them():
    source = "import lazuli; print(lazuli.config.strict, lazuli.config.cache_size)"
    assert run_python(source, LAZULI_STRICT=" True ", LAZULI_CACHE_SIZE="2") == "True 2"
    errors = start_python(source, LAZULI_BACKEND="gpu").communicate()[1]
    assert "LAZULI_BACKEND: the setting backend cannot be 'gpu'" in errors


def test_the_manual_names_every_setting_and_counter():
    manual = (pathlib.Path(__file__).parents[2] / "docs/api.md").read_text()
    counters = [*lazuli.metrics.as_dict()["counters"], *lazuli.metrics.as_dict()["timers"]]
    assert [name for name in [*dir(lazuli.config), *counters] if f"`{name}`" not in manual] == []
