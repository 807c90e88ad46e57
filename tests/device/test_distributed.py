"""Two ranks on loopback."""

import pytest

from support.compare import ROOT, free_port, run_command, start_python, torchrun

SCRIPT = ROOT / "tests/support/two_ranks.py"


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_collectives_and_training_match_the_cpus(backend):
    result = run_command(*torchrun(), SCRIPT, "collectives", "training", LAZULI_BACKEND=backend)
    assert result.returncode == 0, result.stderr


def test_ways_of_training_together_match_one_process(tmp_path):
    script = ROOT / "tests/support/sharded_ranks.py"
    result = run_command(*torchrun(), script, tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_death_of_a_rank_is_an_error_in_the_other():
    source = f"""
        import runpy, sys
        sys.argv[1:] = ["death"]
        runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start_python(source, RANK=rank, WORLD_SIZE="2", **shared) for rank in "01"]
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, -9]
    assert "by peer" in errors[0]
