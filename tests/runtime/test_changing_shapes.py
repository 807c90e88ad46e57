"""New sizes are planned again, but seldom need a new kernel."""

import pytest

from support.compare import run_python

# A new process with no disk cache, so that no earlier test's kernels can help.
PREAMBLE = """
import functools, sys, torch, transformers as hf, lazuli
torch.set_grad_enabled(False)
device, wrap = "lazuli", lambda f: f
if "{front_end}" != "device":
    device, wrap = "cpu", functools.partial(torch.compile, backend="lazuli", dynamic={dynamic})
compiled = []

def watch(forward):
    @functools.wraps(forward)
    def watched(*args, **kwargs):
        compiled.append(lazuli.metrics.counter("kernels_compiled"))
        return forward(*args, **kwargs)
    return watched
"""
CONCLUSION = """
compiled.append(lazuli.metrics.counter("kernels_compiled"))
assert not lazuli.metrics.fallbacks()
print(len(compiled) - 1, len(set(compiled)) - 1)
"""
PROGRAMS = {
    "bert": """
model = hf.BertModel(hf.BertConfig(num_hidden_layers=2, vocab_size=1000)).eval()
batches = [torch.randint(1000, (1, length)) for length in range(8, 129)]
wanted = [model(batch)[0] for batch in batches]
run = watch(wrap(model.to(device).forward))
for batch, output in zip(batches, wanted):
    torch.testing.assert_close(run(batch.to(device))[0].cpu(), output, rtol=0, atol=1e-4)
""",
    "generation": """
config = hf.LlamaConfig(hidden_size=96, intermediate_size=256, num_hidden_layers=2,
                        num_attention_heads=6, num_key_value_heads=2, vocab_size=1000)
torch.manual_seed(0)
model, prompt = hf.LlamaForCausalLM(config).eval(), torch.randint(3, 1000, (1, 16))
options = dict(do_sample=False, min_new_tokens=128, max_new_tokens=128, pad_token_id=0)
wanted = model.generate(prompt, **options)
model.to(device).forward = watch(wrap(model.forward))
assert torch.equal(model.generate(prompt.to(device), **options).cpu(), wanted)
""",
}


@pytest.mark.parametrize(
    ("front_end", "dynamic"), [("device", None), ("compile", None), ("compile", True)]
)
@pytest.mark.parametrize(("name", "steps"), [("bert", 121), ("generation", 128)])
@pytest.mark.long
def test_kernels_are_compiled_on_few_steps(name, steps, front_end, dynamic):
    source = PREAMBLE.format(front_end=front_end, dynamic=dynamic) + PROGRAMS[name] + CONCLUSION
    seen, compiling = map(int, run_python(source, LAZULI_CACHE_DIR="").split())
    assert seen == steps
    assert compiling <= 8
