import pathlib

import pytest

import lazuli
from _lazuli.settings import read_environment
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


SPELLINGS = {
    "cache_bytes": {"1G": 2**30, " 1.5 GiB ": 3 << 29, "'512mb'": 512 * 10**6, 1e9: 10**9},
    "disk_cache_bytes": {"64k": 2**16, "1_000": 1000, "OFF": 0, "unlimited": 2**62},
    "max_pending_ops": {"20k": 20_000, "1,000": 1000, "1e4": 10_000, 64.0: 64},
    "debug": {"true": 1, " On": 1, True: 1, "no": 0, "2": 2},
    "winograd": {'"Off"': False, "Y": True, "disabled": False, 1: True},
    "backend": {' "ATen" ': "aten"},
    "cache_dir": {"~/x": "/home/me/x", " '$HOME/a b' ": "/home/me/a b", "./off": "./off"}
    | dict.fromkeys(["off", "None", "0", False, None], "")
    | {pathlib.Path("~/x"): "/home/me/x", pathlib.Path("off"): "off"},
    "dump_file": {"~/dump": "/home/me/dump", "false": ""},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_setting_is_read_as_people_type_it(name, configure, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for typed, meant in SPELLINGS[name].items():
        configure(**{name: typed})
        assert getattr(lazuli.config, name) == meant, typed


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        ("cache_bytes", "1,5G", "such as 512M"),
        ("cache_bytes", "1.5", "whole number of bytes"),
        ("cache_size", "1GB", "whole number"),
        ("max_pending_ops", "off", "could mean 0 or no limit"),
        ("strict", "maybe", "one of 0, 1"),
        ("dump_file", "true", "takes a path"),
        ("cache_dir", "~no-such-user/x", "~no-such-user stands for no folder"),
        ("cache_dir", "$NO_SUCH_VARIABLE/x", "NO_SUCH_VARIABLE stands for no folder"),
    ],
)
def test_an_unclear_value_is_refused_with_advice(name, typed, advice):
    with pytest.raises(ValueError, match=f"the setting {name} cannot be .*{advice}"):
        setattr(lazuli.config, name, typed)


def test_the_environment_is_read_as_people_type_it(configure, monkeypatch):
    configure(cache_dir="before", debug=0, cache_bytes=1)
    for name, text in {"CACHE_DIR": "off", "DEBUG": "true", "CACHE_BYTES": "1G"}.items():
        monkeypatch.setenv(f"LAZULI_{name}", text)
    read_environment()
    config = lazuli.config
    assert (config.cache_dir, config.debug, config.cache_bytes) == ("", 1, 2**30)
