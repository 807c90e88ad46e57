"""What `import lazuli` and `import lazuli_compile` do to a process, and what they leave alone."""

from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support.compare import run_python


def test_a_process_from_compile_alone_to_the_device():
    source = """
        import sys, warnings, torch, lazuli_compile
        from safetensors import safe_open as open_file

        lazuli_compile.config.cache_size = 7
        with lazuli_compile.explain() as explanation, lazuli_compile.strict():
            torch.compile(lambda x: x.sin() + 1, backend="lazuli")(torch.ones(3))
        assert len(explanation.traces) == lazuli_compile.metrics.counter("executions") == 1
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"

        unadapted, before = [open_file], set(sys.modules)
        torch.cuda.is_available = lambda: True
        with warnings.catch_warnings(record=True) as caught:
            import lazuli
        assert "import `lazuli_compile`" in str(caught[0].message)
        assert lazuli.config.cache_size == 7 and open_file not in unadapted
        print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before}))
    """
    assert set(run_python(source).split()) <= {"_lazuli", "lazuli", "torch"}


def test_a_cuda_backward_pass_names_the_cure():
    with FakeTensorMode(), pytest.raises(RuntimeError, match="import `lazuli_compile`"):
        leaf = torch.empty(3, device="cuda", requires_grad=True)
        torch.autograd.grad(leaf * 2, leaf, torch.empty(3, device="cuda"))


def test_a_transformers_that_has_changed_keeps_working(tmp_path):
    source = """
        import logging, os, pytest, sys, torch, transformers as hf
        import transformers.cache_utils, transformers.quantizers.auto as quantizers
        from transformers.pipelines.base import Pipeline

        config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)
        model = hf.GPT2LMHeadModel(config).eval()
        tokens, options = torch.tensor([[3, 1, 4]]), {"max_new_tokens": 3, "pad_token_id": 0}
        wanted, sample = model.generate(tokens, **options), hf.GenerationMixin._sample
        del quantizers.register_quantizer, transformers.cache_utils.StaticCache
        start = Pipeline.__init__ = lambda self, model, accelerator=None: None
        logging.getLogger("lazuli").addHandler(logging.StreamHandler(sys.stdout))
        import lazuli

        for loop in ({"custom_generate": lazuli.generate}, {}):
            got = model.to("lazuli").generate(tokens.to("lazuli"), **options, **loop)
            assert torch.equal(got.cpu(), wanted)
        assert (hf.GenerationMixin._sample, Pipeline.__init__) == (sample, start)
        with pytest.raises(RuntimeError, match="register_quantizer"):
            hf.AutoModelForCausalLM.from_pretrained(os.environ["KEPT"])
        with pytest.raises(RuntimeError, match="register_quantizer"):
            lazuli.quantize(model).save_pretrained(os.environ["NEW"])
    """
    kept = Path(__file__).parents[1] / "quantization" / "format_1"
    output = run_python(source, KEPT=str(kept), NEW=str(tmp_path))
    said = [line for line in output.splitlines() if " is off: it needs " in line]
    assert len(said) == 3
    for message, cause in zip(said, ("register_quantizer", "'device'", "StaticCache"), strict=True):
        assert cause in message
