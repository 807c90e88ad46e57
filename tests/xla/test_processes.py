"""One mesh of two processes, on loopback."""

import re

import pytest

from support.compare import ROOT, free_port, run_command, start_python, torchrun

SCRIPT = ROOT / "tests/support/mesh_ranks.py"
SETTINGS = {
    "LAZULI_BACKEND": "xla",
    "JAX_PLATFORMS": "cpu",
    "CPU_NUM_DEVICES": "4",
    "PYTHONPATH": str(ROOT / "tests"),
}


def run_ranks(*arguments):
    """Without torchrun, which would stop one when the other fails."""
    source = f"""
        import runpy, sys
        sys.argv[1:] = {arguments!r}
        runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
    """
    shared = SETTINGS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [start_python(source, RANK=rank, **shared) for rank in "01"]
    try:
        return [(*rank.communicate(timeout=300), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_llama_trains_and_its_checkpoint_loads_on_another_mesh(tmp_path):
    result = run_command(*torchrun(), SCRIPT, "training", tmp_path, **SETTINGS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("what", ["steps", "values"])
def test_processes_that_disagree_raise(what):
    results = run_ranks("disagreement", what)
    assert [code for *_, code in results] == [0, 0], results
    assert any(f"different {what}" in printed for printed, *_ in results)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_death_of_one_is_an_error_in_the_other(victim):
    results = run_ranks("death", str(victim))
    _, errors, code = results[1 - victim]
    assert (results[victim][2], code) == (-9, 1) and "Traceback" in errors, errors


@pytest.mark.long
def test_the_example_learns_and_resumes_in_one_process(tmp_path):
    def losses(result):
        assert result.returncode == 0 and "fallbacks: {}" in result.stdout, result.stderr
        return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]

    example = "examples/train_sharded.py", tmp_path
    first, last = losses(run_command(*torchrun(), *example, **SETTINGS))
    resumed, _ = losses(run_command(*example, **SETTINGS | {"CPU_NUM_DEVICES": "8"}))
    assert first > 4 and resumed < 2 * last < 1
