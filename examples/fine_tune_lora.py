"""Teaches SmolLM2 a name with LoRA and Trainer on the device, and loads the saved adapter."""

import tempfile

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import lazuli

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is your name?"}]
ANSWER = "My name is Lapis."

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
question_ids = prompt.input_ids[0].tolist()
answer_ids = [*tokenizer(ANSWER).input_ids, tokenizer.eos_token_id]
ignored = [-100] * len(question_ids)
rows = [{"input_ids": question_ids + answer_ids, "labels": ignored + answer_ids}]


def pretrained():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


set_seed(0)
with tempfile.TemporaryDirectory() as folder:
    model = get_peft_model(pretrained(), LoraConfig(lora_alpha=32, task_type="CAUSAL_LM"))
    settings = TrainingArguments(
        folder, max_steps=10, learning_rate=2e-3, save_strategy="no", report_to=[]
    )
    Trainer(model, settings, train_dataset=rows).train()
    print("trained on", model.device)
    model.save_pretrained(folder)
    model = PeftModel.from_pretrained(pretrained().to("lazuli"), folder)

tokens = model.generate(**prompt.to("lazuli"), do_sample=False, max_new_tokens=len(answer_ids))
print(tokenizer.decode(tokens[0, len(question_ids) :], skip_special_tokens=True))
print("fallbacks:", lazuli.metrics.fallbacks())
