"""What `import lazuli` and `import lazuli_compile` do to a process, and what they leave alone."""

import sys
import types

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from _lazuli.adapters import lightning, patching, transformers
from support.compare import run_python


def test_a_process_from_compile_alone_to_the_device():
    source = """
        import sys, warnings, torch, lazuli_compile
        from safetensors import safe_open

        lazuli_compile.config.cache_size = 7
        with lazuli_compile.explain() as explanation, lazuli_compile.strict():
            torch.compile(lambda x: x.sin() + 1, backend="lazuli")(torch.ones(3))
        assert len(explanation.traces) == lazuli_compile.metrics.counter("executions") == 1
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"

        unadapted, before = safe_open, set(sys.modules)
        torch.cuda.is_available = lambda: True
        with warnings.catch_warnings(record=True) as caught:
            import lazuli
        assert "import `lazuli_compile`" in str(caught[0].message)
        assert lazuli.config.cache_size == 7 and safe_open is not unadapted
        print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before}))
    """
    assert set(run_python(source).split()) <= {"_lazuli", "lazuli", "torch"}


def test_a_cuda_backward_pass_names_the_cure():
    with FakeTensorMode(), pytest.raises(RuntimeError, match="import `lazuli_compile`"):
        leaf = torch.empty(3, device="cuda", requires_grad=True)
        torch.autograd.grad(leaf * 2, leaf, torch.empty(3, device="cuda"))


@pytest.mark.parametrize("adapter", [lightning, transformers])
def test_a_library_that_has_changed_is_left_alone(adapter, monkeypatch):
    monkeypatch.setattr(patching._watcher, "adapters", {})
    changed = types.ModuleType("changed")
    monkeypatch.setitem(sys.modules, "changed", changed)
    before = dict(vars(changed))
    for adapt in adapter.ADAPTS.values():
        patching.after_import("changed", adapt)
    assert vars(changed) == before
