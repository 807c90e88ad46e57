"""A sample of the conformance run, and proofs that it catches a fallback and an empty check."""

import os
import sys

import pytest

from support import conformance, moduleinfo, opinfo, optiminfo
from support.compare import run_python

pytestmark = pytest.mark.falls_back  # Each outcome says whether its fallbacks are allowed.


@pytest.mark.parametrize(("position", "name"), list(enumerate(conformance.entries_of(opinfo))))
def test_entry_matches_eager(position, name):
    conformance.check_sample(position, name, most=3)


@pytest.mark.parametrize("database", [moduleinfo, optiminfo], ids=["modules", "optimizers"])
def test_a_sample_of_the_other_databases_matches_eager(database):
    for position, name in enumerate(conformance.entries_of(database)[::3]):
        conformance.check_sample(position, name, most=1)


def test_fused_adagrad_is_generated():
    assert optiminfo.check("optim.Adagrad", "step_fused").status == "generated"


def test_a_check_without_samples_fails(monkeypatch):
    monkeypatch.setattr(opinfo.ENTRIES["neg"], "sample_inputs_func", lambda *_, **__: [])
    with pytest.raises(AssertionError, match="no sample was compared"):
        conformance.check_sample(0, "neg", most=3)


def test_a_core_operator_without_its_lowering_fails():
    source = """
        from support import opinfo
        from _lazuli import _C
        _C.set_lowering_enabled("grid_sampler_2d", False)
        print(opinfo.check("grid_sampler_2d", "float32", most=2).failure)
    """
    assert opinfo.check("grid_sampler_2d", "float32", most=2).status == "generated"
    failure = run_python(source, PYTHONPATH=os.pathsep.join(sys.path))
    assert failure == "AssertionError: core operator fell back: aten::grid_sampler_2d"
