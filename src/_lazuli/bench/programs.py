"""Ordinary programs, whose sizes, offsets or branches keep changing.

Each takes a device and returns `step(i)`, which returns a number. They draw from Python's and
PyTorch's global RNGs, which the race seeds before each step.
"""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Step = Callable[[int], float]
Program = Callable[[str], Step]

PROGRAMS: dict[str, Program] = {}


def program(build: Program) -> Program:
    PROGRAMS[build.__name__] = build
    return build


def mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def training(
    model: nn.Module, loss_of: Callable[[int], Tensor], kind: Any = torch.optim.Adam
) -> Step:
    optimizer = kind(model.parameters(), lr=1e-3)

    def step(i: int) -> float:
        optimizer.zero_grad()
        loss = loss_of(i)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _llama(device: str) -> Any:
    sizes: Any = {"hidden_size": 288, "intermediate_size": 768, "vocab_size": 8000}
    heads: Any = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        num_hidden_layers=6, pad_token_id=0, eos_token_id=None, **sizes, **heads
    )
    model: Any = hf.LlamaForCausalLM(config)
    return model.eval().to(device)


def _gpt(device: str) -> Any:
    sizes: Any = {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 256, "vocab_size": 65}
    config = hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    model: Any = hf.GPT2LMHeadModel(config)
    return model.to(device)


@program
def graph_batches(device: str) -> Step:
    """A graph network, trained on batches of changing numbers of nodes and edges."""
    blocks = (nn.Sequential(mlp(64, 64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(4))
    layers = nn.ModuleList(blocks).to(device)

    def loss(_: int) -> Tensor:
        nodes = random.randint(700, 1000)
        x = torch.randn(nodes, 64).to(device)
        edges = torch.randint(nodes, (2, random.randint(1500, 2100))).to(device)
        for layer in layers:
            x = layer(x.index_add(0, edges[1], x[edges[0]]))
        return (x.mean(1) - 1).square().mean()

    return training(layers, loss)


@program
def cutmix(device: str) -> Step:
    """A random box of each image is replaced. All after that is the same at every step."""
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 1 + (3 < a < b), 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in itertools.pairwise([3, 32, 64, 64, 128, 128])
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))

    def loss(_: int) -> Tensor:
        x, y = torch.randn(8, 3, 32, 32).to(device), torch.randint(10, (8,)).to(device)
        top, left, height, width = (random.randint(1, 16) for _ in range(4))
        box = ..., slice(top, top + height), slice(left, left + width)
        x[box] = x.flip(0)[box]
        scores = model(x)
        own, other = F.cross_entropy(scores, y), F.cross_entropy(scores, y.flip(0))
        return torch.lerp(own, other, height * width / 1024)

    return training(model.to(device), loss)


@program
def text_training(device: str) -> Step:
    """Dropout, accumulation, clipping and a schedule, on batches padded to their longest text."""
    model = _gpt(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(i: int) -> float:
        optimizer.param_groups[0]["lr"] = 5e-4 * (1 + math.cos(i / 30))
        for _ in range(2):
            tokens = torch.randint(65, (8, random.randint(30, 90))).to(device)
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


@program
def embedding_service(device: str) -> Step:
    sizes: Any = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    model: Any = hf.BertModel(hf.BertConfig(num_hidden_layers=6, **sizes))
    model.eval().to(device)

    @torch.no_grad()
    def step(_: int) -> float:
        lengths = torch.tensor([random.randint(4, 60) for _ in range(random.randint(1, 4))])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(device)
        states = model(torch.randint(999, mask.shape).to(device), mask)[0]
        return F.normalize((states * mask[..., None]).sum(1)).abs().sum().item()

    return step


@program
def sampling_without_a_cache(device: str) -> Step:
    model = _gpt(device).eval()

    @torch.no_grad()
    def step(i: int) -> float:
        tokens = torch.zeros(1 + i // 25, 1 + i % 25 * 8, dtype=torch.long, device=device)
        for _ in range(8):
            scores = model(tokens).logits[:, -1] / 0.8
            scores[scores < scores.topk(20).values[:, -1:]] = -math.inf
            tokens = torch.cat([tokens, torch.multinomial(scores.softmax(-1), 1)], 1)
        return tokens.sum().item()

    return step


@program
def decoding_by_hand(device: str) -> Step:
    model, cache = _llama(device), hf.DynamicCache()

    @torch.no_grad()
    def step(i: int) -> float:
        for _ in range(4):
            token = torch.tensor([[i]], device=device)
            best = model(token, past_key_values=cache).logits.max().item()
        return float(best)

    return step


@program
def beam_search(device: str) -> Step:
    sizes: Any = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "decoder_start_token_id": 0}
    model: Any = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=4, vocab_size=8000, **sizes))
    model.eval().to(device)
    options = {"num_beams": 4, "min_new_tokens": 16, "max_new_tokens": 16, "output_scores": True}

    def step(_: int) -> float:
        source = torch.randint(3, 8000, (1, random.randint(10, 80))).to(device)
        result = model.generate(source, return_dict_in_generate=True, **options)
        return float(result.sequences_scores.item())

    return step


@program
def continuous_batching(device: str) -> Step:
    model = _llama(device)
    how = hf.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def step(_: int) -> float:
        prompts = [torch.randint(3, 8000, (random.randint(5, 40),)).tolist() for _ in range(6)]
        pool = hf.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=256)
        replies = model.generate_batch(
            prompts, generation_config=how, continuous_batching_config=pool, progress_bar=False
        )
        return float(sum(sum(reply.generated_tokens) for reply in replies.values()))

    return step


@program
def stacked_cache(device: str) -> Step:
    """Each layer writes a few rows into its part of one large tensor."""
    cache = torch.zeros(8, 8192, 384, device=device)
    layers = nn.ModuleList(nn.Linear(384, 384) for _ in range(8)).to(device)

    @torch.no_grad()
    def step(i: int) -> float:
        x, rows = torch.randn(4, 384).to(device), (torch.arange(4) + i).to(device)
        for keys, layer in zip(cache, layers, strict=True):
            keys.index_copy_(0, rows, layer(x))
            x = x + (x @ keys[:256].T).softmax(1) @ keys[:256]
        return x.abs().mean().item()

    return step


@program
def search_with_upserts(device: str) -> Step:
    table = torch.randn(50000, 384).to(device)

    def step(i: int) -> float:
        table[i] = torch.randn(384).to(device)
        queries = torch.randn(random.randint(1, 6), 384).to(device)
        return (queries @ table.T).topk(10).values.mean().item()

    return step


@program
def ragged_bags(device: str) -> Step:
    tables = nn.ModuleList(nn.EmbeddingBag(50000, 32, mode="sum", sparse=True) for _ in range(8))
    top = mlp(256, 256, 64, 1)

    def loss(_: int) -> Tensor:
        bags = [
            table(torch.randint(50000, (int(n.sum()),)).to(device), (n.cumsum(0) - n).to(device))
            for table, n in zip(tables, torch.randint(1, 10, (8, 256)), strict=True)
        ]
        clicks = torch.rand(256, 1).round().to(device)
        return F.binary_cross_entropy_with_logits(top(torch.cat(bags, 1)), clicks)

    return training(nn.ModuleList([tables, top]).to(device), loss, torch.optim.Adagrad)


@program
def packed_lstm(device: str) -> Step:
    parts = [nn.Embedding(2000, 64), nn.LSTM(64, 96, bidirectional=True), nn.Linear(96, 2)]
    table, lstm, head = model = nn.ModuleList(parts).to(device)

    def loss(_: int) -> Tensor:
        lengths = torch.randint(5, 40, (16,))
        words = table(torch.randint(2000, (int(lengths.max()), 16)).to(device))
        last = lstm(nn.utils.rnn.pack_padded_sequence(words, lengths, enforce_sorted=False))[1][0]
        return F.cross_entropy(head(last.sum(0)), (lengths % 2).to(device))

    return training(model, loss)


@program
def acting(device: str) -> Step:
    """A tiny policy, read on the host at every action."""
    policy, value = (mlp(8, 64, 64, n, activation=nn.Tanh).to(device) for n in (4, 1))

    @torch.no_grad()
    def step(_: int) -> float:
        seen = torch.randn(1, 8).to(device)
        choice = torch.distributions.Categorical(logits=policy(seen))
        action = choice.sample()
        return float(action.item() + choice.log_prob(action).item() + value(seen).item())

    return step


@program
def adaptive_solver(device: str) -> Step:
    """A neural ODE, whose step size follows an error that the host reads."""
    field = mlp(2, 50, 2, activation=nn.Tanh).to(device)

    def loss(_: int) -> Tensor:
        y, now, size = torch.randn(20, 2).to(device), 0.0, 0.1
        while now < 3:
            first = field(y)
            second = field(y + size * first)
            error = (size * (second - first)).abs().max().item()
            if error < 0.02:
                y, now = y + size / 2 * (first + second), now + size
            size = min(size * min(2, 0.9 * math.sqrt(0.02 / error)), 3.001 - now)
        return (y - 1).abs().mean()

    return training(field, loss)
