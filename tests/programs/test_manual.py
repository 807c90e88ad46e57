"""The listings in docs/architecture.md are what the compiler prints.

After a change that alters them on purpose, EXPECTTEST_ACCEPT=1 writes them into the page.
"""

import os
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazuli
from _lazuli.observe import listener
from support.compare import ROOT

PAGE = ROOT / "docs/architecture.md"


def small_program():
    x, w, b = (torch.ones(shape).to("lazuli") for shape in ((64, 32), (96, 32), (96,)))
    return lambda: F.linear(x, w, b).relu().sum(1)


def convolution_block():
    block = nn.Sequential(
        *(nn.Conv2d(256, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()),
        nn.Conv2d(64, 256, 1),
    )
    block = block.eval().to("lazuli")
    x = torch.ones(1, 256, 28, 28).to("lazuli", memory_format=torch.channels_last)
    return lambda: (block(x) + x).relu()


def transformer_layer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
    layer, x = layer.eval().to("lazuli"), torch.ones(1, 128, 256).to("lazuli")
    return lambda: layer(x)


def recurrent_layer():
    layer, x = nn.GRU(64, 128).to("lazuli"), torch.ones(50, 16, 64).to("lazuli")
    return lambda: layer(x)[0]


@torch.no_grad()
def snapshot_of(program):
    run = program()
    lazuli.sync()
    with listener.explain():  # Watchers hear of a trace even if it was compiled before.
        events = []
        listener._watching[-1]._add = lambda event, _: events.append(event)
        result = run()
        lazuli.sync()
    del result
    return events[0].snapshot


@pytest.mark.parametrize(
    ("program", "form"),
    [
        (small_program, "graph"),
        (small_program, "loops"),
        (small_program, "plan"),
        (convolution_block, "plan"),
        (transformer_layer, "plan"),
        (recurrent_layer, "plan"),
    ],
)
def test_a_listing_is_current(program, form):
    snapshot = snapshot_of(program)
    if form == "graph":
        listing = re.sub(r" at .*", "", snapshot.graph_listing("text", "", False))
    else:
        listing = snapshot.cpu_listing(form, example=True)
    block = re.compile(rf"(<!-- {program.__name__} {form} -->\n```\n)(.*?)(```)", re.DOTALL)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(block.sub(lambda found: found[1] + listing + found[3], PAGE.read_text()))
    assert block.search(PAGE.read_text())[2] == listing
