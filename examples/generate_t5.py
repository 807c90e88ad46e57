"""Translates with T5: `python examples/generate_t5.py [PROMPT]`."""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import lazuli

NAME = "google-t5/t5-small"
text = sys.argv[1] if len(sys.argv) > 1 else "translate English to German: The stone is blue."
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME)

for device in (torch.device("cpu"), lazuli.device()):
    prompt = tokenizer(text, return_tensors="pt").to(device)
    tokens = model.to(device).generate(**prompt, max_new_tokens=20, do_sample=False)
    print(f"{device}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")
