"""Threads that compile, run and evict at once, in both front ends: python -m support.contention"""

from concurrent.futures import ThreadPoolExecutor

import torch

import lazuli
from support import handovers


def main():
    lazuli.config.cache_size = 2
    weight = torch.randn(480, 48)  # Enough work for several threads.
    on_device = weight.to("lazuli")

    def layer(x, w):
        return (x @ w.T).relu().sum(1)

    compiled = torch.compile(layer, backend="lazuli", dynamic=True)
    compiled(torch.ones(5, 48), weight)

    def work(number):
        x = torch.full((5 + number % 7, 48), float(number))
        got = layer(x.to("lazuli"), on_device).cpu() if number % 2 else compiled(x, weight)
        torch.testing.assert_close(got, layer(x, weight), rtol=1e-4, atol=1e-3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(400)))
    print(lazuli.metrics.counter("cache_evictions"), "evictions")
    for seed in range(20):
        handovers.check(seed)


if __name__ == "__main__":
    main()
