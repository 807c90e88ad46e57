import pytest

from support import fuzzer
from support.compare import WIDTHS


@pytest.mark.parametrize("bits", WIDTHS)
def test_random_programs_match_eager(bits, configure):
    configure(vector_bits=bits)
    assert [report for seed in range(bits, bits + 120) if (report := fuzzer.check(seed))] == []


@pytest.mark.parametrize("backend", ["aten", "interpreter"])
def test_the_references_match_eager(backend, configure):
    configure(backend=backend)
    assert [report for seed in range(60) if (report := fuzzer.check(seed))] == []


def test_shrinking_keeps_only_the_lines_that_matter():
    assert fuzzer.shrink(list("abcdef"), lambda lines: {"b", "e"} <= set(lines)) == ["b", "e"]
