"""Packages a language model in int4, with its tokenizer: `package_chat.py FOLDER [MODEL]`.

chat_packaged.py and generate_tokens.c run the result without PyTorch.
"""

import pathlib
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lazuli

folder = pathlib.Path(sys.argv[1])
name = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
AutoTokenizer.from_pretrained(name).save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
lazuli.quantize(model, "int4")
lazuli.package_language_model(model, folder / "model.lazuli", context=2048)
