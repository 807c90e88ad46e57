"""The benchmark's ordinary programs, against eager."""

import pytest

import lazuli
from _lazuli.bench.more_programs import MORE_PROGRAMS
from _lazuli.bench.program_race import sides, timed
from _lazuli.bench.programs import PROGRAMS
from support.compare import count, printed


@pytest.mark.falls_back
@pytest.mark.parametrize("name", PROGRAMS | MORE_PROGRAMS)
def test_a_program_matches_eager(name):
    wanted, got = (timed(side, range(3))[1] for side in sides((PROGRAMS | MORE_PROGRAMS)[name]))
    assert got == pytest.approx(wanted, rel=1e-3)
    assert count("executions") > 0 == count("replays")
    fallbacks = ["aten::_ctc_loss_backward"] if name == "speech_ctc" else []
    assert list(lazuli.metrics.fallbacks()) == fallbacks


def test_the_command():
    arguments = "programs", "--filter", "acting", "--seconds", "1", "--least", "0"
    assert "0 of 1 differ" in printed("-m", "lazuli.bench", *arguments)
