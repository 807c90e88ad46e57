"""An adapter applies whole or not at all, says when it does not, and never breaks its library."""

import importlib
import sys
import textwrap
import zipfile

import pytest

from _lazuli.adapters import importing, patching
from _lazuli.adapters.patching import Adapter, amend, replace, wrap

SOURCE = """
    __version__ = "2.1.0.dev0"

    def scale(x, factor=2):
        return x * factor

    class Base:
        def inherited(self):
            return 1

    class Thing(Base):
        size = property(lambda self: 1)
        static = staticmethod(lambda: 1)
        of_class = classmethod(lambda cls: 1)
"""


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    """The library `toy`, not yet imported, and a module that takes a function from it."""
    with zipfile.ZipFile(tmp_path / "toys.zip", "w") as archive:
        archive.writestr("toy.py", textwrap.dedent(SOURCE))
        archive.writestr("toy_user.py", "from toy import scale as resize")
    monkeypatch.syspath_prepend(tmp_path / "toys.zip")
    monkeypatch.setattr(importing._watcher, "hooks", {})
    monkeypatch.setattr(patching, "faults", {})
    yield
    for name in ("toy", "toy_user"):
        sys.modules.pop(name, None)


def adapted(adapt, versions=">=2.1,<3", imported_first=True):
    if imported_first:
        importlib.import_module("toy_user")
    Adapter("the feature", "toy", versions, adapt).install()
    importlib.import_module("toy_user")
    return sys.modules["toy"]


def add_one_everywhere(toy):
    amend(toy, "scale", lambda result: result + 1)
    for name in ("inherited", "size", "static", "of_class"):
        wrap(toy.Thing, name, lambda original, *args: original(*args) + 1)


def results(toy):
    thing, resize = toy.Thing(), sys.modules["toy_user"].resize
    return {
        toy.scale(1, 1),
        resize(1, 1),
        thing.inherited(),
        thing.size,
        thing.static(),
        toy.Thing.of_class(),
    }


@pytest.mark.parametrize("imported_first", [False, True])
def test_it_applies_before_or_after_the_import(imported_first, caplog):
    assert results(adapted(add_one_everywhere, imported_first=imported_first)) == {2}
    patching.require("the feature")
    assert not caplog.messages


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize(
    "last_step",
    [
        lambda toy: replace(toy, "missing", 1),
        lambda toy: amend(toy, "scale", lambda result, renamed: result),
        lambda toy: importlib.import_module("toy.moved"),
        lambda toy: 1 / 0,
    ],
)
def test_any_failure_undoes_all(last_step, imported_first, caplog):
    toy = adapted(lambda toy: (add_one_everywhere(toy), last_step(toy)), ">=2", imported_first)
    assert results(toy) == {1} and "inherited" not in vars(toy.Thing)
    (message,) = caplog.messages
    assert "the feature is off: it needs toy>=2, and the installed one is not as" in message


@pytest.mark.parametrize("versions", [">=2.2", "<2.1"])
def test_another_version_is_left_alone(versions, caplog):
    assert results(adapted(add_one_everywhere, versions)) == {1}
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    with pytest.raises(RuntimeError, match=f"needs toy{versions}, .* has version 2.1.0.dev0"):
        patching.require("the feature")


@pytest.mark.parametrize(
    ("wrapper", "fits"),
    [
        (lambda scale, x, factor=2: 0, True),
        (lambda scale, x, *args, **kwargs: 0, True),
        (lambda scale, x: 0, False),
        (lambda scale, x, factor: 0, False),
        (lambda scale, x, *, factor=2: 0, False),
        (lambda scale, factor, x=2: 0, False),
        (lambda scale, x, factor=2, gone=None: 0, False),
    ],
)
def test_a_wrapper_must_fit_the_signature(wrapper, fits, caplog):
    toy = adapted(lambda toy: wrap(toy, "scale", wrapper))
    assert (toy.scale(3), len(caplog.messages)) == ((0, 0) if fits else (6, 1))


def test_a_correction_gets_arguments_by_name():
    toy = adapted(lambda toy: amend(toy, "scale", lambda result, factor, x: (result, x, factor)))
    assert (toy.scale(3), toy.scale(factor=5, x=1)) == ((6, 3, 2), (5, 1, 5))
    with pytest.raises(TypeError, match="unsupported operand"):
        toy.scale(None)
    patching.require("the feature")


def test_a_correction_that_fails_withdraws_its_adapter(caplog):
    toy = adapted(lambda toy: (add_one_everywhere(toy), amend(toy, "scale", lambda pair: pair[0])))
    held = toy.scale
    assert held(1, 1) == held(1, 1) and results(toy) == {1}
    assert len(caplog.messages) == 1


def test_another_finder_that_asks_all_the_others(monkeypatch):
    class Asking:
        def find_spec(self, *args):
            specs = (other.find_spec(*args) for other in sys.meta_path if other is not self)
            return next(filter(None, specs), None)

    monkeypatch.setattr(sys, "meta_path", [Asking(), *sys.meta_path])
    assert results(adapted(add_one_everywhere, imported_first=False)) == {2}
