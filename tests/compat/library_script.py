"""Libraries that look for PyTorch/XLA. It prints what they find and compute: python THIS FOLDER"""

import sys

import lightning
import torch
import transformers
from lightning.fabric.accelerators import XLAAccelerator

import lazuli

torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(9, (16, 8))]
arguments = transformers.TrainingArguments(
    sys.argv[1],
    max_steps=3,
    learning_rate=0.01,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    report_to=[],
    save_strategy="no",
)
loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
has_tpu = XLAAccelerator.is_available() or transformers.is_torch_xla_available(check_is_tpu=True)
print(has_tpu, lightning.Fabric().device, model.device, lazuli.metrics.fallbacks(), loss)
