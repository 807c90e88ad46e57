"""Hugging Face's libraries, as their own manuals use them, against the same run on the CPU."""

import accelerate
import diffusers
import peft
import pytest
import safetensors.torch
import sentence_transformers
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn

import lazuli
from support.compare import assert_same, check_on_device

TOKENS = (torch.arange(8 * 12) * 37 % 96 + 3).view(8, 12)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def accelerate_starts_anew():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, vocab_size=99, attention_dropout=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def train(folder, device, resume=None, **settings):
    """Returns the losses of each step and of an evaluation."""
    settings |= {"per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, use_cpu=device == "cpu", report_to=[], **settings
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(language_model(), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.model.device.type == device
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([*losses, trainer.evaluate(rows)["eval_loss"]])


def test_trainer_takes_the_device_and_resumes(tmp_path):
    losses = check_on_device(lambda device: train(tmp_path, device, gradient_checkpointing=True))
    assert_same(train(tmp_path, "lazuli", resume=str(tmp_path / "checkpoint-2")), losses)


def test_trainer_in_bf16(tmp_path):
    rounding = torch.finfo(torch.bfloat16).eps
    check_on_device(lambda device: train(tmp_path, device, bf16=True), rounding)


def test_accelerator_scales_fp16_and_restores_its_state(tmp_path):
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model, loader = nn.Linear(12, 1), torch.utils.data.DataLoader(TOKENS / 99, 8)
    wanted = model.weight.detach() - 0.1 * (TOKENS / 99).mean(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(batch).mean() / 4)  # Its scaled gradient fits in fp16.
        optimizer.param_groups[0]["lr"] *= 4
        optimizer.step()
    accelerator.save_state(tmp_path)
    drawn = torch.rand(3, device="lazuli").cpu()
    nn.init.zeros_(model.weight)
    accelerator.load_state(tmp_path)
    assert model.weight.device == lazuli.device()
    assert_same((model.weight, torch.rand(3, device="lazuli")), (wanted, drawn), 1e-3)


@pytest.mark.parametrize("device", ["cpu", "lazuli"])
def test_an_adapter_loads_onto_either_device(device, tmp_path):
    adapted = peft.get_peft_model(language_model(), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(language_model().to(device), tmp_path)
    wanted = adapted.eval()(TOKENS).logits
    assert_same(loaded(TOKENS.to(device)).logits, wanted)
    assert_same(loaded.merge_and_unload()(TOKENS.to(device)).logits, wanted)


@pytest.mark.parametrize("device_map", ["auto", "lazuli"])
def test_a_device_map_places_the_model(device_map, tmp_path):
    model = language_model().eval()
    model.save_pretrained(tmp_path)
    placed = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    assert_same(placed(TOKENS.to("lazuli")).logits, model(TOKENS).logits)


@pytest.mark.parametrize("device", ["lazuli", "lazuli:0", 0, torch.device("lazuli")])
def test_safetensors_reads_onto_the_device(device, tmp_path):
    safetensors.torch.save_file({"w": TOKENS.to("lazuli") + 0}, tmp_path / "w")
    with safetensors.safe_open(tmp_path / "w", framework="pt", device=device) as file:
        assert isinstance(file, safetensors.safe_open)
        assert (file.keys(), file.get_slice("w").get_shape()) == (["w"], [8, 12])
        read = [file.get_tensor("w"), file.get_slice("w")[2:4]]
    read.append(safetensors.torch.load_file(tmp_path / "w", device=device)["w"])
    assert {tensor.device for tensor in read} == {lazuli.device()}
    assert_same(read, [TOKENS, TOKENS[2:4], TOKENS])


def test_sentence_embeddings_and_pipelines_take_the_device():
    texts = ["A lazy tensor waits.", "Its work runs later."]
    model = sentence_transformers.SentenceTransformer(MINILM)
    assert model.device == lazuli.device()
    embeddings = model.encode(texts, convert_to_tensor=True)
    assert_same(embeddings, model.cpu().encode(texts, convert_to_tensor=True))

    def features(device):
        chosen = {"device": "cpu"} if device == "cpu" else {}
        extract = transformers.pipeline("feature-extraction", MINILM, **chosen)
        assert extract.model.device.type == device
        return torch.tensor(extract(texts[0]))

    check_on_device(features)


def test_a_diffusion_pipeline():
    def sample(device):
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        unet = diffusers.UNet2DModel(
            8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks
        )
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).to(device)
        generator = torch.Generator(device).manual_seed(1)
        images = pipeline(generator=generator, num_inference_steps=3, output_type="np").images
        return torch.from_numpy(images)

    check_on_device(sample)


def test_automatic_placement_counts_memory_once():
    assert list(accelerate.utils.get_max_memory()) == [0]
    assert accelerate.utils.get_max_memory({0: 1, "cpu": 2}) == {0: 1, "cpu": 2}
