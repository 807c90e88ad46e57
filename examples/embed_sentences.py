"""Compares sentences by the embeddings of a pretrained MiniLM."""

import torch
from transformers import AutoModel, AutoTokenizer

import lazuli

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Lapis lazuli is a blue rock.", "The stone is deep blue.", "Trains run on time."]

model = AutoModel.from_pretrained(NAME)
tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
with torch.no_grad():
    for device in (torch.device("cpu"), lazuli.device()):
        states = model.to(device)(**tokens.to(device)).last_hidden_state
        pooled = (states * tokens["attention_mask"][..., None]).sum(1)
        embeddings = torch.nn.functional.normalize(pooled)
        similarities = (embeddings[1:] @ embeddings[0]).tolist()
        print(f"{device}: {', '.join(f'{value:.4f}' for value in similarities)}")
