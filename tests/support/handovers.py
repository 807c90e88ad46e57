"""Random programs in which threads hand tensors to each other while their work is pending."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import lazuli
from support.compare import assert_same

THREADS, TENSORS, SIDE = 4, 5, 24


def _fail_and_go_on(a):
    """The error is this thread's, whichever thread runs the step."""
    try:
        a[(a[0, :1] * 0 + SIDE).long()].tolist()
    except IndexError:
        return a.sum().item()
    raise AssertionError("a bad index did not raise")


# Each takes two tensors and a weight. A tensor that it returns replaces the first.
ACTIONS = [
    lambda a, b, w: (a + b).remainder(7),
    lambda a, b, w: (a @ w).remainder(7),
    lambda a, b, w: a.add_(b.T.clone()).remainder_(7),
    lambda a, b, w: a[3].copy_(b[:, 5].clone()).sum().item(),
    lambda a, b, w: a.index_fill_(0, b[0, :2].long(), 3),
    lambda a, b, w: a.sort(0).values,
    lambda a, b, w: b.T,
    lambda a, b, w: a.copy_(b.cpu().flip(0)),
    lambda a, b, w: (a * b).sum().item(),
    lambda a, b, w: len(a.nonzero()),
    lambda a, b, w: lazuli.sync(),
    lambda a, b, w: _fail_and_go_on(a),
]


class Group:
    """Tensors that one thread at a time works on. The log gives eager the same order."""

    def __init__(self, start, device):
        self.lock, self.log, self.read = threading.Lock(), [], []
        self.tensors = [tensor.to(device, copy=True) for tensor in start]

    def act(self, action, first, second, weight):
        with self.lock:
            self.log.append((action, first, second))
            result = action(self.tensors[first], self.tensors[second], weight)
            if isinstance(result, torch.Tensor):
                self.tensors[first] = result
            else:
                self.read.append(result)


def check(seed, actions=60):
    generator = torch.Generator().manual_seed(seed)
    weight, *start = torch.randint(7, (1 + TENSORS, SIDE, SIDE), generator=generator).float()
    groups, there = [Group(start, "lazuli") for _ in range(3)], weight.to("lazuli")

    def work(number):
        rng = random.Random(seed * THREADS + number)
        for _ in range(actions):
            operands = rng.randrange(TENSORS), rng.randrange(TENSORS)
            rng.choice(groups).act(rng.choice(ACTIONS), *operands, there)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    for group in groups:
        eager = Group(start, "cpu")
        for entry in group.log:
            eager.act(*entry, weight)
        assert_same([group.read, group.tensors], [eager.read, eager.tensors], 0)
