"""`explain` says where the time went, and names a cure only if that is worth it.

Most tests watch a real program, and then put set times in place of the measured ones.
"""

import linecache
import time

import pytest
import torch
import transformers as hf
from torch import nn

import lazuli
from _lazuli import _C
from _lazuli.observe.findings import Part
from support.advice import advice_if
from support.compare import compile_with_lazuli


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    _C.clear_trace_cache()


def data(*size):
    return torch.randn(size).to("lazuli")


def assert_is_marked(line):
    file, _, number = line.rpartition(":")
    assert file == __file__ and linecache.getline(file, int(number)).endswith("# here\n"), line


def assert_names(advice, cause, cure):
    """The best advice has this cause, at the line marked `# here`."""
    assert advice[0].cause == cause, advice
    assert_is_marked(advice[0].line)
    assert cure in advice[0].cure
    assert all(item.share >= 0.1 for item in advice)


def train(batches):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to("lazuli")
    optimizer = torch.optim.AdamW(model.parameters())
    with lazuli.explain() as explanation:
        for rows in batches:
            optimizer.zero_grad()
            model(data(rows, 8)).sum().backward()
            optimizer.step()  # here
    return explanation


def test_a_healthy_loop_and_its_short_last_batch_get_no_advice():
    explanation = train([32] * 10 + [17])
    assert [recompile.cause for recompile in explanation.recompiles][-1] == "shape"
    assert advice_if(explanation, kernels=0.01) == []


def test_a_loop_that_is_bound_by_python():
    explanation = train([4] * 30)
    advice = advice_if(explanation, kernels=1e-4, compile=1e-3)
    assert_names(advice, "python", "lazuli.capture")
    assert advice[0].seconds == pytest.approx(28 * explanation.traces[-1].operators * 1e-5)


def test_changing_shapes_matter_only_if_their_compiles_do():
    explanation = train([3, 9, 5, 12, 7, 20])
    assert [item.cause for item in advice_if(explanation, kernels=0.01)] == ["shape"]
    assert advice_if(explanation, kernels=1) == []


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = hf.LlamaConfig(vocab_size=99, num_attention_heads=2, eos_token_id=None, **sizes)
    return hf.LlamaForCausalLM(config).eval().to("lazuli"), torch.ones(1, 5).long().to("lazuli")


def test_generation_is_sent_to_lazuli_generate_and_no_further():
    model, prompt = llama()
    with lazuli.explain() as plain:
        model.generate(prompt, max_new_tokens=20)  # here
    with lazuli.explain() as captured:
        model.generate(prompt, max_new_tokens=20, custom_generate=lazuli.generate)
    assert_names(advice_if(plain, compile=1e-3), "generation", "custom_generate=lazuli.generate")
    assert advice_if(captured, compile=1e-3) == []


@torch.no_grad()
def test_a_growing_cache_is_named_at_the_users_line():
    model, tokens = llama()
    cache = hf.DynamicCache()
    with lazuli.explain() as explanation:
        for _ in range(7):
            logits = model(tokens, past_key_values=cache).logits  # here
            tokens = logits[:, -1:].argmax(-1)
            tokens.item()
    advice = advice_if(explanation, kernels=1e-3)
    assert_names(advice, "growing_cache", "lazuli.generate")
    assert "(in transformers/cache_utils.py:" in advice[0].title
    assert len(advice) == 1


@pytest.mark.parametrize("front_end", [lambda f: f, compile_with_lazuli], ids=["device", "compile"])
def test_a_slice_that_grows(front_end):
    @front_end
    def step(cache, x, length):
        cache[length - 1] = x
        return (cache[:length] @ x).softmax(0).sum()  # here

    cache = data(64, 8)
    with lazuli.explain() as explanation:
        for length in range(2, 10):
            step(cache, data(8), length).item()
    assert_names(advice_if(explanation), "growing_cache", "index_copy_")


def experts_by_index(x, choice, weights):
    y = torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        rows = (choice == expert).nonzero().flatten()  # here
        y = y.index_add(0, rows, (x[rows] @ weight).relu())
    return y


def experts_by_counts(x, choice, weights):
    parts = x[choice.argsort()]
    counts = nn.functional.one_hot(choice, 4).sum(0).tolist()  # here
    return torch.cat([part @ w for part, w in zip(parts.split(counts), weights, strict=True)])


@pytest.mark.parametrize("experts", [experts_by_index, experts_by_counts])
def test_a_layer_of_experts(experts):
    router, weights = data(8, 4), [data(8, 8).requires_grad_() for _ in range(4)]
    optimizer = torch.optim.SGD(weights)
    with lazuli.explain() as explanation:
        for _ in range(6):
            optimizer.zero_grad()
            x = data(64, 8)
            experts(x, (x @ router).topk(1).indices[:, 0], weights).sum().backward()
            optimizer.step()
    advice = advice_if(explanation, kernels=1e-4)
    assert_names(advice, "routing", "capacity")
    assert len(advice) == 1


def test_the_pieces_of_one_step_are_not_taken_for_recompiles():
    weights = [data(width, width + 3) for width in range(3, 33, 3)]
    with lazuli.explain() as explanation:
        for _ in range(4):
            x = data(5, 3)
            for weight in weights:
                x = (x @ weight).tanh()
                assert not x.isnan().any()  # here
            x.sum().item()
    assert advice_if(explanation, kernels=1e-3) == []
    assert "another piece of the step that is cut by a host read" in explanation.text()
    advice = advice_if(explanation, compile=0)
    assert_names(advice, "pieces", "lazuli.capture")
    assert "each step runs as 11 traces" in advice[0].evidence


def test_graph_breaks():
    @compile_with_lazuli
    def step(x):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        return x.exp()

    with lazuli.explain() as explanation:
        for _ in range(8):
            step(torch.ones(9))
    assert [item.cause for item in advice_if(explanation, compile=0)] == ["graph_breaks"]
    assert 0 < explanation._findings().tracing_seconds < explanation.seconds["compiling"]


@torch.library.custom_op("lazuli_tests::slow", mutates_args=(), device_types="cpu")
def slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.1)
    return x + 1


slow.register_fake(torch.empty_like)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("front_end", "device"), [(lambda f: f, "lazuli"), (compile_with_lazuli, "cpu")]
)
def test_a_slow_fallback_by_the_clock(front_end, device):
    @front_end
    def step(x):
        y = slow(x.sin())  # here
        return y.sum()

    x = torch.ones(9).to(device)
    step(x).item()
    start = time.monotonic()
    with lazuli.explain() as explanation:
        for _ in range(5):
            step(x).item()
    wall = time.monotonic() - start
    assert_names(explanation.advice, "slow_fallback", "generated code")
    assert 0.5 <= explanation.seconds["fallbacks"] <= sum(explanation.seconds.values()) <= wall
    assert explanation.advice[0].seconds == pytest.approx(explanation.seconds["fallbacks"])
    assert "5  fallback  lazuli_tests::slow at" in explanation.text()


@pytest.mark.falls_back
def test_calls_inside_a_trace_are_told_from_its_kernels():
    x = data(1000)
    with lazuli.explain() as explanation:
        for _ in range(3):
            torch.special.bessel_j0(x).sort().values.exp().sum().item()  # here
    parts = {cost.name: cost.part for cost in explanation._findings().costs}
    assert parts.pop("aten::special_bessel_j0") is Part.FALLBACKS
    assert parts.pop("aten::sort") is Part.LIBRARY
    assert set(parts.values()) == {Part.KERNELS}
    assert_names(advice_if(explanation, call=1), "slow_fallback", "generated code")
    assert advice_if(explanation, kernels=1) == []


def test_a_slow_loader_by_the_clock():
    data(9).sin().sum().item()
    with lazuli.explain() as explanation:
        for _ in range(5):
            time.sleep(0.1)
            data(9).sin().sum().item()  # here
    assert_names(explanation.advice, "pause", "DataLoader")
    assert explanation.seconds["python"] >= 0.5


def test_the_costliest_kernel_has_its_line_and_its_share_of_the_peak():
    x = data(512, 512)
    with lazuli.explain() as explanation:
        y = x @ x  # here
        y.sum().item()
    (row,) = [row for row in explanation.text().splitlines() if "gemm m=512 k=512 n=512" in row]
    assert_is_marked(row.rpartition(" at ")[2])
    assert row.split()[2].endswith("%")


@pytest.mark.parametrize(
    ("front_end", "device"), [(lambda f: f, "lazuli"), (compile_with_lazuli, "cpu")]
)
def test_peak_memory_counts_what_a_step_needs_only_meanwhile(front_end, device):
    step, x = front_end(lambda x: (x @ x.T).softmax(0) @ x), torch.ones(2048, 8).to(device)
    with lazuli.explain() as explanation:
        step(x).cpu()
    assert 2048 * 2048 * 4 <= explanation.peak_bytes <= 2.5 * 2048 * 2048 * 4
