"""A loop that compiles more than it has to: `python -m lazuli explain examples/short_batch.py`."""

import torch

import lazuli

model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
model.to(lazuli.device())
optimizer = torch.optim.AdamW(model.parameters())
images, labels = torch.randn(337, 128), torch.randint(10, (337,))

for x, y in zip(images.split(32), labels.split(32), strict=True):
    optimizer.zero_grad()
    logits = model(x.to("lazuli"))
    torch.nn.functional.cross_entropy(logits, y.to("lazuli")).backward()
    optimizer.step()
