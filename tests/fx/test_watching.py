"""Keeping packed weights leaves the user's tensors as they were, and never serves stale data."""

import copy
import ctypes
import os

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from _lazuli import _C
from support.compare import assert_same, compile_with_lazuli, count

# Where PyTorch cannot tell of a write, no weight is kept.
KEPT = 1 if _C.HAS_WRITE_HOOKS else 0


@torch.no_grad()
def test_a_watched_weight_is_not_copy_on_write():
    layer, x = nn.Linear(200, 300), torch.randn(20, 200)
    run = compile_with_lazuli(layer)
    for _ in range(3):
        run(x)
    assert count("weights_packed") == KEPT
    # Its data_ptr() could not be taken inside at::parallel_for if it were.
    assert not torch._C._is_cow_tensor(layer.weight)


@torch.no_grad()
def test_a_lazy_clone_of_a_watched_weight_keeps_its_values():
    layer, x = nn.Linear(200, 300), torch.randn(20, 200)
    run = compile_with_lazuli(layer)
    for _ in range(2):
        for _ in range(3):
            assert_same(run(x), layer(x))
        before, clone = layer.weight.clone(), layer.weight._lazy_clone()
        assert_same(run(x), layer(x))
        layer.weight.data.add_(1)
        assert torch.equal(clone, before)
    assert_same(run(x), layer(x))


def through_safetensors(weight, path):
    safetensors.torch.save_file({"weight": weight}, path)
    return safetensors.torch.load_file(path)["weight"]


def through_pickle(weight, path, **options):
    torch.save(weight, path)
    return torch.load(path, **options)


LOADERS = {
    "safetensors": through_safetensors,
    "torch.load": through_pickle,
    "mapped": lambda weight, path: through_pickle(weight, path, mmap=True),
}


@pytest.fixture(params=LOADERS)
def loaded(request, tmp_path):
    layer = nn.Linear(200, 300).requires_grad_(False)
    layer.weight.data = LOADERS[request.param](layer.weight.data, tmp_path / "weight")
    return layer


def test_a_loaded_weight_is_kept_until_it_is_written(loaded):
    run, x = compile_with_lazuli(loaded), torch.randn(20, 200)
    for packings in (1, 2, 3):
        for _ in range(8):
            assert_same(run(x), loaded(x))
        assert count("weights_packed") == packings * KEPT
        loaded.weight.data.add_(1)


@pytest.mark.parametrize("calls_before", [0, 4])
def test_a_loaded_weight_may_be_written_through_numpy(loaded, calls_before):
    run, x = compile_with_lazuli(loaded), torch.randn(20, 200)
    for _ in range(calls_before):
        run(x)
    array = loaded.weight.numpy()
    for _ in range(5):
        for _ in range(3):
            got = run(x)
        assert_same(got, x @ torch.tensor(array).T + loaded.bias)
        array += 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_mapped_weight_may_be_written_through_its_file(shared, tmp_path):
    layer, x, path = nn.Linear(200, 300).requires_grad_(False), torch.randn(20, 200), tmp_path / "w"
    size = layer.weight.nbytes
    layer.weight.numpy().tofile(path)
    file = torch.UntypedStorage.from_file(str(path), shared, size)
    layer.weight.data = torch.empty(0).set_(file[:size]).view(300, 200)
    run = compile_with_lazuli(layer)
    for _ in range(4):
        run(x)
    assert count("weights_packed") == (0 if shared else KEPT)
    other = torch.UntypedStorage.from_file(str(path), True, size) if shared else file[:size]
    other = torch.empty(0).set_(other).view(300, 200)
    for _ in range(3):
        other.add_(1)
        for _ in range(3):
            assert_same(run(x), x @ other.T + layer.bias)


def test_a_pretrained_model_is_packed_once(tmp_path):
    config = transformers.BertConfig(
        hidden_size=192, num_hidden_layers=1, intermediate_size=256, vocab_size=100
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    model, tokens = transformers.BertModel.from_pretrained(tmp_path), torch.randint(100, (1, 40))
    run = compile_with_lazuli(model)
    with torch.no_grad():
        for _ in range(6):
            got = run(tokens)[0]
        assert count("weights_packed") == 6 * KEPT
        assert_same(got, model(tokens)[0])


ALIASES = {"dlpack": torch.from_dlpack, "numpy": lambda t: torch.from_numpy(np.from_dlpack(t))}
PRODUCTS = {
    "matmul": (lambda x, y: x @ y, (20, 200), (200, 300)),
    "conv": (nn.functional.conv2d, (1, 64, 16, 16), (64, 64, 3, 3)),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_an_input_may_be_refilled_through_an_earlier_alias(product, alias):
    function, *shapes = PRODUCTS[product]
    operands = [torch.randn(shape) for shape in shapes]
    aliases = [ALIASES[alias](operand) for operand in operands]
    run = compile_with_lazuli(function, options={"freeze": True})
    for _ in range(5):
        assert_same(run(*operands), function(*operands))
        for other in aliases:
            other.normal_()


@torch.no_grad()
def test_a_weight_is_kept_inside_a_branch():
    layer, x = nn.Linear(200, 300), torch.rand(20, 200)
    run = compile_with_lazuli(
        lambda x: torch.cond(x.sum() > 0, lambda t: layer(t) + 1, lambda t: layer(t) - 1, (x,))
    )
    for _ in range(4):
        assert_same(run(x), layer(x) + 1)
    assert count("weights_packed") == KEPT


def at_address(address, weight):
    floats = (ctypes.c_float * weight.numel()).from_address(address)
    return np.ctypeslib.as_array(floats).reshape(weight.shape)


def on_storage(storage, weight):
    return torch.empty(0).set_(storage).view(weight.shape)


HOLDERS = {
    "numpy": lambda w: w.numpy(),
    "dlpack": np.from_dlpack,
    "dlpack of a view": lambda w: np.from_dlpack(w.detach()[:]),
    "capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "slice": lambda w: on_storage(w.untyped_storage()[: w.nbytes], w),
}
ADDRESSES = {
    "tensor": lambda w: at_address(w.data_ptr(), w),
    "storage": lambda w: at_address(w.untyped_storage().data_ptr(), w),
    "array": lambda w: at_address(w.numpy().ctypes.data, w),
}


class Served:
    def __init__(self, layer=None):
        self.layer = layer or nn.Linear(200, 300).requires_grad_(False)
        self._run, self._x = compile_with_lazuli(self.layer), torch.randn(20, 200)

    def check(self):
        wanted = self._x @ self.layer.weight.clone().T + self.layer.bias
        for _ in range(4):
            assert_same(self._run(self._x), wanted)


@pytest.mark.parametrize(
    ("how", "is_early"),
    [*((how, True) for how in HOLDERS), *((how, False) for how in HOLDERS | ADDRESSES)],
)
def test_one_element_may_be_written_through_an_alias_or_an_address(how, is_early):
    served = Served()
    if not is_early:
        served.check()
    alias = (HOLDERS | ADDRESSES)[how](served.layer.weight)
    for row in range(3):
        served.check()
        alias[row, 7] += 1
    served.check()


def test_a_weight_is_kept_once_its_alias_has_gone():
    served = Served()
    alias = np.from_dlpack(served.layer.weight)
    served.check()
    assert count("weights_packed") == 0
    del alias
    served.check()
    assert count("weights_packed") == KEPT


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_sample_shows_a_write_through_an_early_address(is_pruned):
    served = Served()
    alias = ADDRESSES["tensor"](served.layer.weight)
    if is_pruned:
        alias *= np.eye(300, 200)
    served.check()
    alias *= 2
    served.check()
    alias[3, 7] += 1  # By now it is known that someone has the address.
    served.check()


def test_saving_copying_and_tracing_again_do_not_stop_the_packing(tmp_path):
    served = Served()
    uses = (
        lambda layer: torch.save(layer.state_dict(), tmp_path / "pickle"),
        lambda layer: safetensors.torch.save_file(layer.state_dict(), tmp_path / "safe"),
        copy.deepcopy,
        lambda layer: compile_with_lazuli(lambda x: layer(x) + 1)(torch.ones(3, 200)),
    )
    for use in uses:
        served.check()
        use(served.layer)
    served.layer.weight.add_(1)
    before = count("weights_packed")
    served.check()
    assert count("weights_packed") == before + KEPT


def test_a_part_of_a_mapped_file_may_be_rewritten(tmp_path):
    layer, path = nn.Linear(200, 300).requires_grad_(False), tmp_path / "weight"
    layer.weight.data = through_safetensors(layer.weight.data, path)
    served = Served(layer)
    served.check()
    assert count("weights_packed") == KEPT
    with open(path, "r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(np.float32(9).tobytes())
    served.check()
