"""Compares sentences with what package_minilm.py wrote: `embed_packaged.py FOLDER [SENTENCE ...]`.

It needs only NumPy and Hugging Face's 'tokenizers<1'.
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import lazuli_runtime

SENTENCES = ["Lapis lazuli is a blue rock.", "The stone is deep blue.", "Trains run on time."]

model = lazuli_runtime.load(f"{sys.argv[1]}/model.lazuli")
batches, lengths = model.ranges[0]["ids"]
tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
tokenizer.enable_padding()
tokenizer.enable_truncation(lengths[-1])


def embed(sentences):
    for start in range(0, len(sentences), batches[-1]):
        batch = tokenizer.encode_batch(sentences[start : start + batches[-1]])
        ids, mask = (
            np.array([getattr(x, key) for x in batch]) for key in ("ids", "attention_mask")
        )
        yield from model(ids, mask)


first, *others = embed(sys.argv[2:] or SENTENCES)
print(", ".join(f"{other @ first:.4f}" for other in others))
