"""The benchmark's workloads, and pretrained models, against eager."""

import functools

import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.bench.workloads import WORKLOADS
from support.compare import assert_same, compile_with_lazuli, count


def run(name, device, wrap, steps):
    torch.manual_seed(0)
    step = WORKLOADS[name](device, wrap)
    results, compiles = [], []
    for _ in range(steps):
        results.append(step().cpu())
        lazuli.sync()
        compiles.append((count("traces_compiled"), count("kernels_compiled")))
    return results, compiles


def steps_of(name):
    return 10 if name.endswith("_train") else 3


@functools.cache
def eager(name):
    return run(name, "cpu", lambda function: function, steps_of(name))[0]


@pytest.mark.parametrize("front_end", ["device", pytest.param("compile", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_eager_in_generated_code(name, front_end):
    device, wrap = (
        ("lazuli", lambda f: f) if front_end == "device" else ("cpu", compile_with_lazuli)
    )
    results, compiles = run(name, device, wrap, steps_of(name))
    assert_same(results, eager(name), 1e-3)
    assert compiles[-1] == compiles[1]
    assert lazuli.metrics.library_calls() == {}
    assert count("executions") > 0
    assert count("flat_accesses") == count("replays") == 0


@pytest.mark.parametrize("name", ["t5_generate", "llama_generate"])
def test_generation_gives_eagers_tokens(name):
    def tokens(device):
        chosen = []

        def watch(forward):
            @functools.wraps(forward)
            def watched(*args, **kwargs):
                output = forward(*args, **kwargs)
                chosen.append(output.logits[0, -1].argmax().item())
                return output

            return watched

        run(name, device, watch, 1)
        return chosen

    wanted = tokens("cpu")
    assert tokens("lazuli") == wanted
    assert len(wanted) == 32


@torch.no_grad()
def test_pretrained_resnet_gives_eagers_class():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic")
    wanted = model(images).logits
    got = model.to("lazuli")(images.to("lazuli")).logits
    assert got.argmax(1).tolist() == wanted.argmax(1).tolist()
    assert_same(got, wanted, 1e-3)


@torch.no_grad()
def test_pretrained_minilm_gives_eagers_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hf.AutoModel.from_pretrained(name).eval()
    texts = ["Lapis lazuli is a deep blue rock.", "Short."]
    batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    wanted = model(**batch).last_hidden_state
    assert_same(model.to("lazuli")(**batch.to("lazuli")).last_hidden_state, wanted)


def test_a_pretrained_model_changes_mode_on_the_device():
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to("lazuli")
    assert model.train().training and not model.eval().training
