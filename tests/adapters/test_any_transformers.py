"""What holds with every release of Transformers. `make test-older` runs this on older ones."""

import copy
import importlib
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from packaging.version import Version

import lazuli
from _lazuli.adapters.patching import faults
from support.compare import assert_same, check_on_device, count

TOKENS = (torch.arange(16) * 37 % 93 + 3).view(2, 8)
KEPT = Path(__file__).parents[1] / "quantization" / "format_1"
LOOPS = {"plain": {}, "captured": {"custom_generate": lazuli.generate}}


def is_at_least(version):
    return Version(hf.__version__) >= Version(version)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = hf.LlamaConfig(
        num_hidden_layers=1, vocab_size=96, initializer_range=0.2, eos_token_id=None, **sizes
    )
    return hf.LlamaForCausalLM(config).eval()


class Streamed(list):
    put = list.append

    def end(self):
        pass


@pytest.mark.parametrize("loop", LOOPS)
def test_generate_gives_eagers_text_and_leaves_the_callers_cache(loop):
    def program(device):
        model, tokens = language_model().to(device), TOKENS.to(device)
        options = {"max_new_tokens": 5, "pad_token_id": 0} | ({} if tokens.is_cpu else LOOPS[loop])
        cache, streamed = hf.DynamicCache(), Streamed()
        first = model.generate(tokens, past_key_values=cache, streamer=streamed, **options)
        other = model.generate(torch.cat([first[:, :10], tokens], 1), **options)
        length = cache.get_seq_length()
        second = model.generate(torch.cat([first, tokens], 1), past_key_values=cache, **options)
        return first, list(streamed), other, torch.as_tensor(length), second

    check_on_device(program)
    assert (count("captured_calls") > 0) == (loop == "captured" and is_at_least("5.4"))


def test_trainer_takes_the_device(tmp_path):
    def program(device):
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=2, use_cpu=device == "cpu", report_to=[], save_strategy="no"
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = hf.Trainer(language_model(), arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        AcceleratorState._reset_state(reset_partial_state=True)
        assert trainer.model.device.type == device
        return torch.tensor(loss)

    check_on_device(program)


def test_a_quantized_model_is_saved_and_loaded_or_refused(tmp_path):
    model = lazuli.quantize(language_model())
    if is_at_least("5.0"):
        model.save_pretrained(tmp_path)
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
        kept = hf.AutoModelForCausalLM.from_pretrained(KEPT)
        wanted = torch.tensor(json.loads((KEPT / "logits.json").read_text()))
        assert_same(kept(torch.tensor([[3, 1, 4]])).logits[0, -1], wanted)
    else:
        before = copy.deepcopy(model)
        with pytest.raises(RuntimeError, match="needs transformers>=5"):
            model.save_pretrained(tmp_path)
        # Up to 4.48, Transformers itself refuses a quantizer that it does not know.
        with pytest.raises((RuntimeError, ValueError), match=r"needs transformers>=5|got lazuli"):
            hf.AutoModelForCausalLM.from_pretrained(KEPT)
        assert not any(tmp_path.iterdir())
        assert torch.equal(before(TOKENS).logits, model(TOKENS).logits)


def test_peft_trains_the_whole_of_a_quantized_head():
    model = lazuli.quantize(language_model())
    model = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["lm_head"]))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.lm_head.modules_to_save["default"].weight.grad.any()


def test_only_a_version_keeps_an_adapter_from_applying():
    for module in ("kernels", "transformers.pipelines", "transformers.trainer"):
        importlib.import_module(module)
    assert [fault for fault in faults.values() if "has version" not in fault] == []
