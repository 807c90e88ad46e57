"""Fine-tunes DistilBERT to tell praise from complaint, on the lazuli device."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lazuli

NAME = "distilbert/distilbert-base-uncased"
WORDS = [["awful", "dull", "poor", "terrible"], ["great", "lovely", "superb", "wonderful"]]
texts = [f"The {thing} was {word}." for ws in WORDS for word in ws for thing in ("film", "food")]
labels = torch.arange(2).repeat_interleave(len(texts) // 2).to(lazuli.device())

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).to("lazuli").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
batch = tokenizer(texts, padding=True, return_tensors="pt").to("lazuli")

for step in range(12):
    optimizer.zero_grad()
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")

unseen = ["The hotel was excellent.", "The hotel was horrible."]
with torch.no_grad():
    logits = model.eval()(**tokenizer(unseen, return_tensors="pt").to("lazuli")).logits
for text, label in zip(unseen, logits.argmax(1).tolist(), strict=True):
    print(text, ["complaint", "praise"][label])
print("fallbacks:", lazuli.metrics.fallbacks())
