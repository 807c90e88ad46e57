"""The core operators, and random programs."""

import pytest

from support import conformance, fuzzer, opinfo

pytestmark = pytest.mark.falls_back  # Each outcome says whether its fallbacks are allowed.


@pytest.mark.parametrize(("position", "name"), list(enumerate(opinfo.core_entries())))
def test_entry_matches_eager(position, name):
    conformance.check_sample(position, name, most=2, also=["gradients"] * name.startswith("nn."))


@pytest.mark.long
def test_random_programs_match_eager():
    assert fuzzer.reports("aliasing", range(100)) == []
