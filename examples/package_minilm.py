"""Packages a pretrained MiniLM in int8, for sentences of any length: `package_minilm.py FOLDER`.

embed_packaged.py runs the result without PyTorch.
"""

import pathlib
import sys

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import lazuli

NAME = "sentence-transformers/all-MiniLM-L6-v2"

folder = pathlib.Path(sys.argv[1])
AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
model = AutoModel.from_pretrained(NAME)
lazuli.quantize(model, "int8")


def embed(ids, mask):
    states = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


tokens = torch.ones(2, 16, dtype=torch.int64)
sizes = {0: Dim("sentences", min=1, max=8), 1: Dim("tokens", min=2, max=256)}
lazuli.package(embed, [(tokens, tokens)], folder / "model.lazuli", dynamic_shapes=(sizes, sizes))
