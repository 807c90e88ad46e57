"""A sample of the conformance run, and a proof that it catches a fallback."""

import pytest

from support import conformance, opinfo
from support.compare import run_python

pytestmark = pytest.mark.falls_back  # Each outcome says whether its fallbacks are allowed.


@pytest.mark.parametrize(("position", "name"), list(enumerate(opinfo.ENTRIES)))
def test_entry_matches_eager(position, name):
    kinds = opinfo.checks_of(opinfo.ENTRIES[name])
    chosen = {kinds[0], kinds[position % len(kinds)]} if kinds else set()
    outcomes = {kind: opinfo.check(name, kind, most=3) for kind in chosen}
    failures = {
        kind: o.failure for kind, o in outcomes.items() if not conformance.known_cause(name, kind)
    }
    assert failures == dict.fromkeys(failures)


def test_a_core_operator_without_its_lowering_fails():
    source = """
        from support import opinfo
        from _lazuli import _C
        _C.set_lowering_enabled("grid_sampler_2d", False)
        print(opinfo.check("grid_sampler_2d", "float32", most=2).failure)
    """
    assert opinfo.check("grid_sampler_2d", "float32", most=2).status == "generated"
    failure = run_python(source, PYTHONPATH=str(conformance.FOLDER.parent))
    assert failure == "AssertionError: core operator fell back: aten::grid_sampler_2d"
