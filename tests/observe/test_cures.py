"""Each piece of advice is applied, and its cause goes away.

A function here is named after a cause. It makes `step(i)`, as it was or with the advice applied.
"""

import multiprocessing
import time

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lazuli
from _lazuli import _C
from _lazuli.observe.causes import CAUSES, HABITS
from support.advice import advice_if
from support.compare import assert_same, compile_with_lazuli, count

STEPS = 12
RECOMPILES, SLOW_LOOPS = {}, {}


def cure(table, cause=None, words="", **times):
    """`words` are in the advice, if the parts of a step take `times`."""

    def add(make):
        table[make.__name__] = make, cause or make.__name__, words, times
        return make

    return add


def data(*size):
    return torch.randn(size).to("lazuli")


@cure(RECOMPILES)
def shape(cured):
    def step(i):
        x = torch.randn(3 + i, 4)
        return F.pad(x, (0, 0, 0, -len(x) % 16 * cured)).to("lazuli").square().sum().item()

    return step


@cure(RECOMPILES, "slice")
def cutmix(cured):
    def step(i):
        x, height, width = data(2, 3, 16, 16), 2 + i, 14 - i
        if cured:
            box = (torch.arange(16)[:, None] < height) & (torch.arange(16) < width)
            x = torch.where(box.to("lazuli"), x.flip(0), x)
        else:
            x[..., :height, :width] = x.flip(0)[..., :height, :width]
        return x[0].square().sum().item()

    return step


@cure(RECOMPILES)
def dtype(cured):
    def step(i):
        x = torch.ones(4, dtype=torch.float64 if i % 2 else torch.float32)
        return (x.float() if cured else x).to("lazuli").sum().item()

    return step


@cure(RECOMPILES)
def strides(cured):
    def step(i):
        x = torch.randn(4, 4).T if i % 2 else torch.randn(4, 4)
        return (x.contiguous() if cured else x).to("lazuli").sum(0)[0].item()

    return step


@cure(RECOMPILES)
def sharding(cured):
    lazuli.config.backend = "xla"
    weight, mesh = torch.ones(8, 3).to("lazuli"), lazuli.Mesh(-1, "x")

    def step(i):
        if cured or i > 0:
            lazuli.shard(weight, mesh, "x")
        return weight.square().sum().item()

    return step


@cure(RECOMPILES)
def option(cured):
    def step(i):
        x = torch.randn(16)
        if cured:
            return x.to("lazuli")[((torch.arange(16) - i) % 16).to("lazuli")].exp()[0].item()
        return x.to("lazuli").roll(i).exp()[0].item()

    return step


@cure(RECOMPILES)
def branch(cured):
    def step(i):
        x = data(4).sin()
        for bit in (1, 2, 4):
            if cured:
                x = torch.where(torch.tensor(bool(i & bit)).to("lazuli"), x.cos(), x.tanh())
            else:
                x = x.cos() if i & bit else x.tanh()
        return x.sum().item()

    return step


def learning(before=lambda i, optimizer: optimizer.zero_grad(), between=lambda i, loss: None):
    model = nn.Linear(8, 1).to("lazuli")
    optimizer = torch.optim.SGD(model.parameters())

    def step(i):
        before(i, optimizer)
        loss = model(data(4, 8)).sum()
        between(i, loss)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@cure(RECOMPILES)
def gradient(cured):
    return learning(before=lambda i, optimizer: optimizer.zero_grad(set_to_none=cured))


@cure(RECOMPILES)
def host_read(cured):
    return learning(between=lambda i, loss: not cured and i == 5 and loss.item())


@cure(RECOMPILES)
def cut(cured):
    return learning(between=lambda i, loss: not cured and i == 5 and lazuli.sync())


@cure(RECOMPILES)
def fallback(cured):
    def step(i):
        x = data(4).sin() / 100
        if i % 2:
            x = 1 - x * x / 4 if cured else torch.special.bessel_j0(x)
        return x.sum().item()

    return step


@cure(RECOMPILES)
def eviction(cured):
    lazuli.config.cache_size = 2 if cured else 1
    return lambda i: data(2 + i % 2).sum().item()


@cure(RECOMPILES)
def settings(cured):
    def step(i):
        lazuli.config.winograd = i < 5 and not cured
        return data(4).sum().item()

    return step


@cure(RECOMPILES)
def live_tensor(cured):
    def step(i):
        hidden = data(4).exp()
        total = hidden.sum()
        if cured or i % 2:
            del hidden
        return total.item()

    return step


@cure(RECOMPILES)
def number(cured):
    return lambda i: (data(4).abs() ** (torch.tensor(i / 4).to("lazuli") if cured else i / 4))[
        0
    ].item()


@cure(RECOMPILES)
def set_up(cured):
    x = torch.ones(4, device="lazuli")
    if cured:
        lazuli.sync()
    return lambda i: x.sin().sum().item()


@cure(RECOMPILES)
def storage(cured):
    def step(i):
        x = torch.arange(8.0).repeat(2 + i, 1)
        x = x[:2].clone().to("lazuli")[:, :4] if cured else x.to("lazuli")[:2, :4]
        return x.sum().item()

    return step


@cure(RECOMPILES)
def wiring(cured):
    def step(i):
        x = data(4)
        return (x * ((x.cpu().to("lazuli") if cured else x) if i % 2 else data(4))).sum().item()

    return step


@cure(SLOW_LOOPS, "python", "capturable=True", compile=0)
def training(cured):
    model = nn.Linear(8, 1).to("lazuli")
    optimizer = torch.optim.Adam(model.parameters(), capturable=cured)

    def learn(x):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    run = lazuli.capture(learn) if cured else learn
    return lambda i: run(data(4, 8)).item()


@cure(SLOW_LOOPS, "python", "validate_args=False", compile=0)
def categorical(cured):
    policy = nn.Linear(8, 4).to("lazuli").requires_grad_(False)

    def act(seen):
        choice = torch.distributions.Categorical(logits=policy(seen), validate_args=not cured)
        return choice.log_prob(choice.sample())

    run = lazuli.capture(act) if cured else act
    return lambda i: run(data(3, 8)).sum().item()


@cure(SLOW_LOOPS, compile=0)
def pieces(cured):
    def clipped(x):
        for size in range(3, 7):
            x = x[:, None].expand(-1, size).flatten()
            large = x.norm() > 1
            x = torch.where(large, x / 2, x) if cured else x / 2 if large else x
        return x

    run = lazuli.capture(clipped) if cured else clipped
    return lambda i: run(data(4).abs() + 9).sum().item()


def with_sparse_gradients(kind, cured):
    table, head = nn.Embedding(99, 8, sparse=True).to("lazuli"), nn.Linear(8, 1).to("lazuli")
    of_table, of_head = kind(table.parameters()), torch.optim.SGD(head.parameters())

    def dense_part(rows):
        of_head.zero_grad()
        rows = rows.detach().requires_grad_()
        loss = head(rows).square().sum()
        loss.backward()
        of_head.step()
        return loss, rows.grad

    run = lazuli.capture(dense_part) if cured else dense_part

    def step(i):
        of_table.zero_grad()
        rows = table(torch.randperm(99)[:6].to("lazuli"))
        loss, gradient = run(rows.detach())
        rows.backward(gradient)
        of_table.step()
        return loss.item()

    return step


@cure(SLOW_LOOPS, "sparse_step", compile=0)
def sparse_sgd(cured):
    return with_sparse_gradients(torch.optim.SGD, cured)


@cure(SLOW_LOOPS, "sparse_step", compile=0)
def sparse_adagrad(cured):
    return with_sparse_gradients(torch.optim.Adagrad, cured)


@cure(SLOW_LOOPS)
def growing_cache(cured):
    keys = torch.zeros(STEPS if cured else 0, 8).to("lazuli")

    @lazuli.capture
    def attend(x, position):
        keys.index_copy_(0, position, x[None])
        unused = torch.arange(STEPS, device="lazuli") > position
        return (keys @ x).masked_fill(unused, -torch.inf).softmax(0) @ keys

    def step(i):
        nonlocal keys
        x = data(8)
        if cured:
            return attend(x, torch.tensor([i]).to("lazuli")).sum().item()
        keys = torch.cat([keys, x[None]])
        return ((keys @ x).softmax(0) @ keys).sum().item()

    return step


@cure(SLOW_LOOPS)
def routing(cured):
    router, weights = data(8, 3), data(3, 8, 8)

    def experts(x):
        choice, y = (x @ router).argmax(1), torch.zeros_like(x)
        for expert, weight in enumerate(weights):
            if cured:
                y = y + (x @ weight) * (choice == expert)[:, None]
            else:
                rows = (choice == expert).nonzero().flatten()
                y = y.index_add(0, rows, x[rows] @ weight)
        return y

    run = lazuli.capture(experts) if cured else experts
    return lambda i: run(data(64, 8)).square().sum().item()


@cure(SLOW_LOOPS, compile=0)
def generation(cured):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=99, num_attention_heads=2, eos_token_id=None, **sizes)
    model, prompt = hf.LlamaForCausalLM(config).eval().to("lazuli"), torch.ones(1, 5).long()
    options = {"max_new_tokens": 6} | ({"custom_generate": lazuli.generate} if cured else {})
    return lambda i: model.generate(prompt.to("lazuli"), **options).sum().item()


@cure(SLOW_LOOPS, compile=0)
def graph_breaks(cured):
    def chain(x):
        for function in (torch.sin, torch.cos, torch.exp):
            x = function(x)
        return x

    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        return x.exp()

    run = compile_with_lazuli(chain, fullgraph=True) if cured else compile_with_lazuli(broken)
    return lambda i: run(torch.randn(9)).sum().item()


@cure(SLOW_LOOPS, compile=0)
def around_graphs(cured):
    run = (lazuli.capture if cured else compile_with_lazuli)(lambda x: x.sin().exp())
    return lambda i: run(torch.randn(9).to("lazuli" if cured else "cpu")).cpu().sum().item()


@cure(SLOW_LOOPS, operator=0)
def retracing(cured):
    class Log:
        label = "0"

    run = compile_with_lazuli(lambda x: x.sin() if Log.label else x)

    def step(i):
        Log.label = "0" if cured else str(i % 5)
        return run(torch.randn(9)).sum().item()

    return step


@cure(SLOW_LOOPS, call=1)
def slow_fallback(cured):
    function = (lambda x: 1 - x * x / 4) if cured else torch.special.bessel_j0
    return lambda i: function(data(4) / 100).sum().item()


@cure(SLOW_LOOPS, call=1)
def draws(cured):
    lazuli.config.dropout = "counter" if cured else "eager"
    return lambda i: F.dropout(torch.zeros(64).to("lazuli"), 0.5).sum().item()


@cure(SLOW_LOOPS, compile=0, operator=0, kernels=1)
def traffic(cured):
    means, rows = data(1 << 12, 16), torch.tensor([3, 9]).to("lazuli")

    def step(i):
        if cured:
            few = means[rows].index_reduce_(0, torch.arange(2).to("lazuli"), data(2, 16), "mean")
            means.index_copy_(0, rows, few)
        else:
            means.index_reduce_(0, rows, data(2, 16), "mean")
        return means[9].sum().item()

    return step


all_are_loaded = multiprocessing.Event()


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, i):
        time.sleep(0.1)
        if i == STEPS - 1:
            all_are_loaded.set()
        return torch.full((4,), float(i))


def watch(make, cured):
    _C.clear_trace_cache()
    torch.compiler.reset()
    torch.manual_seed(0)
    step = make(cured)
    lazuli.metrics.reset()
    with lazuli.explain() as explanation:
        results = torch.tensor([step(i) for i in range(STEPS)])
    return explanation, results


@pytest.fixture
def restoring(configure):
    names = "cache_size", "winograd", "dropout", "backend"
    configure(**{name: getattr(lazuli.config, name) for name in names})


@pytest.mark.falls_back
@pytest.mark.usefixtures("restoring")
@pytest.mark.parametrize("name", RECOMPILES)
def test_a_recompile_is_avoided(name):
    make, cause, _, _ = RECOMPILES[name]
    (before, wanted), (after, got) = watch(make, False), watch(make, True)
    assert cause in [recompile.cause for recompile in before.recompiles], before
    assert cause not in [recompile.cause for recompile in after.recompiles], after
    assert_same(got, wanted)
    assert not after.fallbacks


@pytest.mark.falls_back
@pytest.mark.usefixtures("restoring")
@pytest.mark.parametrize("name", SLOW_LOOPS)
def test_a_slow_loop_is_cured(name):
    make, cause, words, times = SLOW_LOOPS[name]
    (before, wanted), (after, got) = watch(make, False), watch(make, True)
    was, now = ({item.cause: item for item in advice_if(x, **times)} for x in (before, after))
    assert cause in was, was
    assert words in was[cause].cure
    if "lazuli.capture" in was[cause].cure:
        assert count("captured_calls") >= STEPS - 3
    assert cause not in now or now[cause].seconds < 0.7 * was[cause].seconds
    assert_same(got, wanted)
    assert not after.fallbacks


def test_a_pause_goes_when_workers_load_the_data():
    def paused(**options):
        batches = iter(torch.utils.data.DataLoader(SlowData(), None, **options))
        if options:
            assert all_are_loaded.wait(60)
        with lazuli.explain() as explanation:
            for _ in range(STEPS):
                next(batches).to("lazuli").sum().item()
        return sum(item.seconds for item in explanation.advice if item.cause == "pause")

    all_are_loaded.clear()
    with_workers = paused(num_workers=1, prefetch_factor=STEPS)
    assert with_workers < paused() / 2


def test_every_cure_is_tried():
    tried = {cause for _, cause, _, _ in (RECOMPILES | SLOW_LOOPS).values()} | {"pause"}
    assert tried == {name for name, cause in (CAUSES | HABITS).items() if cause.has_cure} | {
        "number"
    }
