"""A steady step is one program, and the host waits for nothing."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazuli
from _lazuli.bench.contenders import captured
from _lazuli.bench.workloads import WORKLOADS
from _lazuli.xla import pjrt
from support.compare import (
    assert_same,
    check_compiled,
    check_on_device,
    compile_with_lazuli,
    count,
)
from support.generation import generate, left_padded, pair, prompt

WRAPS = {"device": lambda f: f, "captured": captured, "compiled": compile_with_lazuli}


def steadily(step, warm_up=3):
    """Programs and downloads."""
    for _ in range(warm_up + 1):
        lazuli.metrics.reset()
        result = step()
        lazuli.sync()
    del result
    assert count("traces_compiled") == count("replays") == 0
    return count("xla_programs"), count("xla_downloads")


@pytest.mark.long
@pytest.mark.parametrize("way", WRAPS)
@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.endswith("_generate")])
def test_a_workload(name, way):
    programs, downloads = steadily(WORKLOADS[name]("lazuli", WRAPS[way]), 2)
    graphs = lazuli.metrics.timer("graph_inputs")["count"] if way == "compiled" else 1
    # A graph break leaves an output unused, and autograd makes zeros for its gradient.
    zeros = (name, way) == ("gpt_train", "compiled")
    assert (programs, downloads) == (graphs + zeros, 0)
    assert count("xla_bytes_uploaded") < 1 << 15  # Its numbers.


class Tokens(list):
    def put(self, _):
        self.append(torch.tensor([count("xla_programs"), count("xla_downloads")]))

    def end(self):
        self.append(count("xla_bytes_downloaded"))

    def assert_each_is_one_program(self):
        assert (self[-2] - self[-3]).tolist() == (self[-3] - self[-4]).tolist() == [1, 1]


@pytest.mark.long
@pytest.mark.parametrize("name", ["t5_generate", "llama_generate"])
def test_a_workloads_token(name):
    step = WORKLOADS[name]("lazuli", captured)
    cells = {
        key: cell.cell_contents
        for key, cell in zip(step.__code__.co_freevars, step.__closure__, strict=True)
    }
    seen = Tokens()
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "custom_generate": lazuli.generate}
    cells["model"].generate(cells["prompt"], streamer=seen, pad_token_id=0, **options)
    seen.assert_each_is_one_program()
    assert seen[-1] < 1 << 12


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 8, "eos_token_id": 5},
        {
            "do_sample": True,
            "temperature": 0.7,
            "top_k": 20,
            "top_p": 0.9,
            "repetition_penalty": 1.3,
        },
    ],
    ids=["greedy", "sampled"],
)
def test_a_token_is_one_program_and_one_download(options):
    (reference, model), (tokens, mask), seen = pair(), left_padded(), Tokens()
    wanted = generate(reference, tokens, new=8, attention_mask=mask, **options), torch.rand(1)
    got = generate(model, tokens, "captured", 8, attention_mask=mask, streamer=seen, **options)
    assert_same((got, torch.rand(1)), wanted)
    seen.assert_each_is_one_program()


def test_sampling_from_nan_raises():
    model = pair(num_hidden_layers=1)[1]
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        generate(model, prompt(), "captured", do_sample=True, top_k=0)


def language_model(wrap):
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)).to("lazuli")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(tokens, labels):
        shifted = F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous()
        return F.cross_entropy(model(tokens).flatten(0, 1), shifted.flatten())  # here

    def learn(*batch):
        optimizer.zero_grad()
        (loss_of if wrap is captured else part)(*batch).backward()
        optimizer.step()

    part = wrap(loss_of)
    return model, wrap(learn) if wrap is captured else learn


@pytest.mark.parametrize("way", WRAPS)
def test_labels_are_checked_on_the_host(way):
    (model, learn), tokens = language_model(WRAPS[way]), torch.randint(20, (3, 7))
    graphs = 3 if way == "compiled" else 1
    assert steadily(lambda: learn(tokens.to("lazuli"), tokens.to("lazuli"))) == (graphs, 0)
    before = [parameter.detach().cpu() for parameter in model.parameters()]
    with pytest.raises(IndexError, match=r"test_waits\.py"):
        learn(tokens.to("lazuli"), (tokens + 20).to("lazuli"))
    assert_same(list(model.parameters()), before, 0)


def test_indices_that_cannot_be_wrong_need_no_check():
    def program(device):
        x, table = torch.randn(6, 9).to(device), torch.randn(9, 4).to(device)
        x[0, 3] = torch.nan
        found = table[x.argmax(1)], table[x[1:].topk(2).indices], x[1:].gather(1, x[1:].argsort(1))
        lazuli.sync()
        assert count("xla_programs") <= 1 and count("xla_downloads") == 0
        return found

    check_on_device(program, 0)


def test_other_indices_share_one_flag():
    x, table = torch.rand(6).to("lazuli"), torch.randn(9).to("lazuli")
    assert steadily(lambda: table[(x * 9).long()] + table[(x * 3).long()], 1) == (2, 1)
    with pytest.raises(IndexError):
        (table[(x * 9).long()] + table[(x + 9).long()]).cpu()


def test_the_host_follows_a_counter_that_is_an_index():
    ring, position = torch.zeros(8).to("lazuli"), torch.zeros(1).long().to("lazuli")
    advance = lazuli.capture(lambda: (ring.index_fill_(0, position, 1), position.add_(1)))
    assert steadily(advance, 7) == (1, 0)
    with pytest.raises(IndexError):
        advance()
    assert (ring.tolist(), position.item()) == ([1] * 8, 8)


def test_a_read_of_pending_integers_does_not_end_the_step():
    x, mask = torch.randn(5).to("lazuli").exp(), torch.ones(5).long().to("lazuli")
    mask[3:] = 0
    assert mask.cumsum(0).tolist() == [1, 2, 3, 3, 3] and not mask.all()
    assert count("xla_programs") == 0
    assert (x * mask).count_nonzero().item() == 3


def test_integers_that_are_rounded_have_one_value():
    places = torch.linspace(0, 1000, 37, dtype=torch.long, device="lazuli")
    picked, early = torch.arange(1001.0).to("lazuli")[places], places.tolist()
    lazuli.sync()
    assert early == places.tolist() == picked.tolist()


@pytest.mark.parametrize("steps", [7, 37, 50, 99, 301])
def test_evenly_spaced_integers_are_eagers(steps):
    for end in range(-300, 5000, 97):
        made = torch.linspace(0, end, steps, dtype=torch.long, device="lazuli")
        assert made.tolist() == torch.linspace(0, end, steps, dtype=torch.long).tolist()


def test_a_hook_keeps_the_real_logits():
    models, tokens, seen = pair(), prompt(), ([], [])
    for model, loop, outputs in zip(models, ("plain", "captured"), seen, strict=True):
        model.register_forward_hook(lambda _, __, output, kept=outputs: kept.append(output))
        generate(model, tokens, loop, 3)
    assert_same(*([output.logits for output in outputs] for outputs in seen[::-1]))


def test_parts_of_a_storage_stay_on_the_device():
    def program(device):
        whole = torch.randn(8, 1 << 14).to(device) * 2
        wrap = compile_with_lazuli if device == "lazuli" else WRAPS["device"]
        combine = wrap(lambda a, b, c: (a.add_(b).sin() + c).square().sum(-1))
        results = [combine(whole[i], whole[i + 1], whole[4:, 3:4]) for i in range(3)]
        lazuli.sync()
        assert count("xla_downloads") == 0
        return results, whole

    check_on_device(program)


def test_a_compiled_graph_donates_none_of_its_inputs():
    def program(wrap):
        x = torch.randn(64).to("lazuli") + 1
        return wrap(torch.exp)(x).cpu(), x.cpu()

    check_compiled(program)


def test_only_a_few_programs_are_queued():
    x = torch.ones(300, 300).to("lazuli")
    for _ in range(3 * pjrt.MOST_QUEUED):
        x.copy_((x @ x).tanh())
        lazuli.sync()
        assert 0 < len(pjrt.queued) <= pjrt.MOST_QUEUED
    assert x.min().item() == 1


def test_changing_shapes_are_named_at_the_fourth(caplog):
    with caplog.at_level(logging.WARNING, "lazuli"):
        for rows in (31, 33, 37, 41):
            torch.ones(rows, 3).to("lazuli").sin().sum().item()
    assert "keeps compiling" in caplog.text and "Pad to a few fixed sizes" in caplog.text
