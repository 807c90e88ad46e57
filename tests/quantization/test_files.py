"""Saving and loading quantized models, and files that are wrong or damaged."""

import copy
import json
import pathlib
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import lazuli
from support.compare import assert_same, run_python
from support.quantized import TOKENS, TOYS, Net, assert_alike, logits, matrices, toy

HERE = pathlib.Path(__file__).parent
WORDS, FORMAT = (f"body.0.quantized_weight.{key}" for key in ("words", "format"))


def blank(dtype="int4", **options):
    with torch.device("meta"):
        return lazuli.quantize(Net(), dtype, **options)


def test_the_state_round_trips_without_float_weights(tmp_path):
    net = lazuli.quantize(Net(), "int4")
    save_file(net.state_dict(), tmp_path / "net.safetensors")
    state = load_file(tmp_path / "net.safetensors")
    assigned, placed = blank(), blank().to_empty(device="lazuli")
    assigned.load_state_dict(state, assign=True)
    placed.load_state_dict(state)
    assert_alike(placed(TOKENS.to("lazuli")), net(TOKENS))
    for loaded in (assigned, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(loaded(TOKENS), net(TOKENS))
        assert loaded.head.quantized_weight is loaded.table.quantized_weight
    assert "quantized_weight.words" in net.head.state_dict()
    del state["table.quantized_weight.words"], state["table.quantized_weight.format"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"table\.quantized_weight\.words"'):
        net.load_state_dict(state)


def test_a_state_with_another_default_group_size_loads():
    net = lazuli.quantize(Net(), group_size=32)
    assigned, copied = blank("int8"), lazuli.quantize(Net())
    assigned.load_state_dict(net.state_dict(), assign=True)
    copied.load_state_dict(net.state_dict())
    for loaded in (assigned, copied):
        assert torch.equal(loaded(TOKENS), net(TOKENS))
        assert_same(loaded.state_dict(), net.state_dict(), 0)
    with pytest.raises(RuntimeError, match="group_size=32, but the model was quantized to"):
        blank("int8", group_size=16).load_state_dict(net.state_dict(), assign=True)


def flipped(words):
    return words ^ (torch.arange(words.numel()).view_as(words) == 7).int()


def later_version(fields):
    return torch.cat([torch.tensor([3]), fields])


DAMAGE = {
    "checksum does not match": lambda state: state.update({WORDS: flipped(state[WORDS])}),
    "its words are torch.float32": lambda state: state.update({WORDS: state[WORDS].float()}),
    "has version 3 of the format": lambda s: s.update({FORMAT: later_version(s[FORMAT])}),
    "its format is torch.int64": lambda state: state.update({FORMAT: state[FORMAT][:2]}),
    "lacks its format": lambda state: state.pop(FORMAT),
    "lacks its words": lambda state: state.pop(WORDS),
    "is not quantized": lambda state: state.update({"body.0.weight": torch.ones(75, 37)}),
    "is int8 with group_size=32, but the model was quantized to int4": lambda state: state.update(
        lazuli.quantize(Net(), group_size=32).body.state_dict(prefix="body.")
    ),
    r"a matrix of \[75, 38\], but the model's is \[75, 37\]": lambda state: state.update(
        lazuli.quantize(nn.Linear(38, 75), "int4").state_dict(prefix="body.0.")
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_state_names_the_cause_and_leaves_the_matrix(message):
    net = lazuli.quantize(Net(), "int4")
    state, before = copy.deepcopy(net.state_dict()), net.body[0].weight.clone()
    DAMAGE[message](state)
    with pytest.raises(RuntimeError, match=rf"the saved body\.0\.\w+ .*{message}"):
        net.load_state_dict(state, strict=False)
    assert torch.equal(net.body[0].weight, before)


@pytest.mark.parametrize("kind", TOYS)
def test_save_pretrained_round_trips(kind, tmp_path):
    model = toy(kind)
    lazuli.quantize(model, "int4", skip=lambda name, _: name.endswith(("k_proj", "c_fc", ".k")))
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder, max_shard_size=20000)
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and list(matrices(loaded)) == list(matrices(model))
        assert torch.equal(logits(loaded), logits(model))
        assert not hasattr(model.config, "quantization_config")
        model = loaded
    assert logits(model.half()).dtype == torch.float16


def test_a_saved_model_loads_with_another_head_type_or_device(tmp_path):
    model = lazuli.quantize(toy("llama"))
    model.model.save_pretrained(tmp_path / "base")
    copy.deepcopy(model).to("lazuli").save_pretrained(tmp_path / "whole")
    base = hf.AutoModel.from_pretrained(tmp_path / "whole")
    assert torch.equal(logits(base), logits(model.model))
    whole = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="lazuli")
    assert_alike(logits(whole), logits(model))
    narrow = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", dtype=torch.bfloat16)
    assert logits(narrow).dtype == torch.bfloat16


def test_a_bad_folder_names_the_cause(tmp_path):
    lazuli.quantize(toy("llama"), "int4").save_pretrained(tmp_path)
    config, path = (
        json.loads((tmp_path / "config.json").read_text()),
        tmp_path / "model.safetensors",
    )
    good, state = config["quantization_config"], copy.deepcopy(load_file(path))
    name = "model.layers.0.mlp.up_proj"
    words = f"{name}.quantized_weight.words"

    def listing(weight, entry):
        return {"weights": good["weights"] | {weight: entry}}

    for message, entries, tensors in (
        ("has version 3 of the format", {"version": 3}, state),
        ("no table of weights", {"weights": 3}, state),
        ("gives .*up_proj.weight as 'int3/8'", listing(f"{name}.weight", "int3/8"), state),
        ("lists model.norm.weight", listing("model.norm.weight", "int4/8"), state),
        ("up_proj.* checksum does not match", {}, state | {words: flipped(state[words])}),
        ("up_proj.* lacks its words", {}, {key: x for key, x in state.items() if key != words}),
    ):
        changed = config | {"quantization_config": good | entries}
        (tmp_path / "config.json").write_text(json.dumps(changed))
        save_file(tensors, path)
        with pytest.raises(ValueError, match=message):
            hf.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_kept_folders_load_without_the_device():
    source = f"""
        import torch, lazuli_compile, transformers as hf
        for version in (1, 2):
            model = hf.AutoModelForCausalLM.from_pretrained(f"{HERE}/format_{{version}}")
            assert model.lm_head.quantized_weight.format[0] == 2
            print(model(torch.tensor([[3, 1, 4]])).logits[0, -1].tolist())
    """
    wanted = json.loads((HERE / "format_1" / "logits.json").read_text())
    got = [json.loads(line) for line in run_python(source).splitlines()]
    assert_same(torch.tensor(got), torch.tensor([wanted] * 2))


def test_a_pickled_model_and_a_state_of_version_1_load():
    kept = torch.load(HERE / "format_1" / "pickled.pt", weights_only=False)
    fresh = lazuli.quantize(nn.Sequential(nn.Embedding(5, 12), nn.Linear(12, 5)), "int4")
    fresh.load_state_dict(kept["state"])
    for model in (kept["model"], fresh):
        assert_same(model(torch.arange(5)), kept["result"])
        assert model.state_dict()["1.quantized_weight.format"][0] == 2
        model[1].weight.zero_()
        assert_same(model(torch.tensor(0)), model[1].bias)


def test_without_lazuli_a_checkpoint_is_refused(tmp_path):
    lazuli.quantize(toy("llama"), skip="layers").save_pretrained(tmp_path / "tied")
    experts = toy("mixtral")
    lazuli.quantize(experts.model.layers[0].mlp)
    experts.save_pretrained(tmp_path / "experts", max_shard_size=20000)
    torch.save(lazuli.quantize(nn.Linear(8, 19)).state_dict(), tmp_path / "state.pt")
    source = f"""
        import sys, pytest, torch, transformers as hf
        for folder in ("{HERE}/format_2", "{tmp_path}/tied", "{tmp_path}/experts"):
            for auto in (hf.AutoModelForCausalLM, hf.AutoModel):
                with pytest.raises(RuntimeError, match="mismatch"):
                    auto.from_pretrained(folder)
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            torch.nn.Linear(8, 19).load_state_dict(torch.load("{tmp_path}/state.pt"), strict=False)
        print("_lazuli" in sys.modules)
    """
    assert run_python(source).strip() == "False"


def test_a_model_with_no_parameter_left_has_a_device_and_a_type(tmp_path):
    model = lazuli.quantize(toy("olmo"))
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and torch.equal(logits(loaded), logits(model))
    for each in (loaded, copy.deepcopy(model)):
        assert (each.dtype, each.model.device.type) == (torch.float32, "cpu")
        assert_same(
            each.to("lazuli").generate(TOKENS.to("lazuli"), max_new_tokens=2),
            model.generate(TOKENS, max_new_tokens=2),
        )
        assert (each.half().model.dtype, each.device.type) == (torch.float16, "lazuli")
    layer = lazuli.quantize(nn.Linear(8, 3, bias=False))
    assigned = lazuli.quantize(nn.Linear(8, 3, bias=False, device="meta"))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    assert next(assigned.parameters()).is_cpu and len(layer.state_dict()) == 3
    x = torch.randn(2, 8)
    lazuli.package(assigned, [(x,)], tmp_path / "layer.lazuli")
    assert_alike(lazuli.load(tmp_path / "layer.lazuli")(x), layer(x))
