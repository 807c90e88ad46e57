"""A sample of the conformance run, and a proof that it catches a fallback."""

import os
import sys

import pytest

from support import conformance, opinfo
from support.compare import run_python

pytestmark = pytest.mark.falls_back  # Each outcome says whether its fallbacks are allowed.


@pytest.mark.parametrize(("position", "name"), list(enumerate(opinfo.ENTRIES)))
def test_entry_matches_eager(position, name):
    conformance.check_sample(position, name, most=3)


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
