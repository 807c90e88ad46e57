"""Sparse tensors on the device."""

import copy
import io

import pytest
import torch
from torch import nn

import lazuli
from support.compare import assert_same, check_on_device, count

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def matrix(device, layout):
    return (torch.randn(5, 4).to(device) - 0.3).relu().to_sparse(layout=layout)


def dense(*tensors):
    return [(str(tensor.layout), tensor.detach().to_dense()) for tensor in tensors]


@pytest.mark.parametrize("bag", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
def test_a_table_learns_from_sparse_gradients(kind, bag):
    def program(device):
        table = (nn.EmbeddingBag if bag else nn.Embedding)(20, 4, sparse=True, padding_idx=3)
        optimizer = kind(table.to(device).parameters(), 0.1)
        for rows in torch.randint(20, (3, 2, 2, 5)).to(device):
            optimizer.zero_grad()
            for part in rows:
                table(part).square().sum().backward()
            assert table.weight.grad.is_sparse and table.weight.grad.device.type == device
            optimizer.step()
        return dense(table.weight, table.weight.grad, table.cpu().weight.grad)

    check_on_device(program)


def test_a_step_touches_only_its_rows():
    table = nn.Embedding(100_000, 8, sparse=True).to("lazuli")
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(2):
        lazuli.metrics.reset()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        optimizer.zero_grad()
        table(torch.tensor([1, 5, 1], device="lazuli")).sum().backward()
        optimizer.step()
    moved = count("bytes_copied") + count("bytes_to_host") + count("bytes_to_device")
    assert moved + torch.accelerator.max_memory_allocated() - before < table.weight.nbytes / 100


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_product_and_both_its_gradients(layout):
    def program(device):
        a = matrix(device, layout).requires_grad_()
        b = torch.randn(4, 3).to(device).requires_grad_()
        product = torch.sparse.mm(a, b * 2)
        product.square().sum().backward()
        return dense(product, a.grad, b.grad, a.detach() @ b[:, 0])

    check_on_device(program)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transfers_copies_and_updates_in_place(layout):
    def program(device):
        x, file = matrix("cpu", layout).to(device), io.BytesIO()
        torch.save(x, file)
        file.seek(0)
        copies = torch.load(file), x.clone(), x.cpu().clone(), x.double(), x.t().clone()
        assert copies[0].device.type == device
        values = x.values()
        x.neg_()
        values += 1
        return dense(*copies, x, x.sin(), x * 2), values, x._nnz()

    check_on_device(program)


def test_coordinates_are_built_joined_and_grown():
    def program(device):
        indices, values = torch.tensor([[0, 2, 0], [1, 0, 1]]), torch.tensor([1.0, 2, 3])
        x = torch.sparse_coo_tensor(indices, values, device=device, check_invariants=True)
        grown = copy.deepcopy(x).add_(torch.eye(3, 2, device=device).to_sparse())
        masked = torch.arange(6.0, device=device).view(3, 2).sparse_mask(x.coalesce())
        rows = [torch.tensor(part, device=device) for part in ([0, 1, 2], [1, 0], [4.0, 5])]
        csr = torch.sparse_csr_tensor(*rows, check_invariants=True)
        more = torch.cat([x, x]), torch.sparse.softmax(x, 0), torch.sparse.sum(x, 0), csr
        return dense(grown, masked, *more), x.coalesce().indices(), x.is_coalesced()

    check_on_device(program)


def test_devices_do_not_mix():
    x = torch.eye(2).to_sparse()
    for a, b in ((x.to("lazuli"), torch.eye(2)), (x, torch.eye(2).to("lazuli"))):
        with pytest.raises(RuntimeError, match="same device"):
            torch.sparse.mm(a, b)
    assert_same(x.to("lazuli").to_dense(), torch.eye(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_rows_are_added_and_picked_inside_the_step(dtype):
    def program(device):
        table = torch.randint(9, (20, 3, 2)).to(dtype).to(device)
        rows, values = torch.tensor([[4, 0, 4, 19]]), torch.randint(9, (4, 3, 2)).to(dtype)
        update = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True).to(
            device
        )
        masks = update, update.coalesce()
        return dense(table.add_(update, alpha=-2), *map(table.sparse_mask, masks))

    check_on_device(program, 0)
    assert ("aten::add_" in lazuli.metrics.library_calls()) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("row", [(), (5,), (3, 2), (0,)])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_rows_are_coalesced(count, row):
    def program(device):
        rows, values = torch.randint(50, (1, count)), torch.randn(count, *row)
        x = torch.sparse_coo_tensor(rows, values, (50, *row), check_invariants=True).to(device)
        x = x.coalesce()
        return x.indices(), x.values(), x.is_coalesced()

    check_on_device(program, 1e-6)


def test_a_capture_refuses_a_sparse_update():
    total, update = torch.zeros(3, 1).to("lazuli"), torch.ones(3, 1).to_sparse(1).to("lazuli")
    with pytest.raises(RuntimeError, match="aten::add_"):
        lazuli.capture(lambda: total.add_(update))()


def test_values_that_lie_in_the_destination():
    def program(device):
        x, rows = torch.randn(5, 3).to(device), torch.tensor([[3, 4]]).to(device)
        return x.add_(torch.sparse_coo_tensor(rows, x[:2], (5, 3), check_invariants=True))

    check_on_device(program)
