"""Continues a text with GPT-2: `python examples/generate_gpt2.py [PROMPT]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lazuli

NAME = "openai-community/gpt2"
text = sys.argv[1] if len(sys.argv) > 1 else "Lapis lazuli is a"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)

for device in (torch.device("cpu"), lazuli.device()):
    prompt = tokenizer(text, return_tensors="pt").to(device)
    tokens = model.to(device).generate(**prompt, max_new_tokens=20, do_sample=False)
    print(f"{device}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")
