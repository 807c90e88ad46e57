"""A write costs what it touches."""

import pytest
import torch
import torch.nn.functional as F

import lazuli
from support.compare import assert_same, count

# Each writes `new`, which is 3 by 16, into rows of a matrix.
WRITES = {
    "index_copy_": lambda x, rows, new: x.index_copy_(0, rows, new),
    "index_add_": lambda x, rows, new: x.index_add_(0, rows, new, alpha=2),
    "index_fill_": lambda x, rows, new: x.index_fill_(0, rows, 5),
    "assignment": lambda x, rows, new: x.__setitem__(rows, new),
    "two indices": lambda x, rows, new: x.__setitem__((rows, rows), new[:, 0]),
    "accumulation": lambda x, rows, new: x.index_put_((rows,), new, accumulate=True),
    "scatter_": lambda x, rows, new: x.scatter_(0, rows[:, None].expand(3, 16), new),
    "scatter_add_": lambda x, rows, new: x.scatter_add_(0, rows[:, None].expand(3, 16), new),
    "scatter_reduce_": lambda x, rows, new: x.scatter_reduce_(
        0, rows[:, None].expand(3, 16), new, "amax", include_self=False
    ),
    "index_reduce_": lambda x, rows, new: x.index_reduce_(0, rows, new, "prod"),
    "put_": lambda x, rows, new: x.put_(rows, new[:, 0]),
}
# Of a tensor that is 4 by n by 16.
VIEWS = {
    "all": lambda base: base.flatten(0, 1),
    "a layer": lambda base: base[2],
    "every other row": lambda base: base[1, 1::2],
    "columns": lambda base: base.view(-1, 32)[:, 8:24],
    "transposed": lambda base: base[3].view(16, -1).T,
}


def traffic(step):
    with lazuli.explain() as explanation:
        result = step()
        lazuli.sync()
    return sum(cost.bytes for cost in explanation._findings().costs), result


def assert_traffic_does_not_grow(program, dtype=torch.float32):
    moved = []
    for size in (1 << 10, 1 << 14):
        here = torch.randn(4, size, 16).to(dtype), torch.tensor([7, 0, 11]), torch.randn(3, 16)
        here = *here[:2], here[2].to(dtype)
        there = [tensor.to("lazuli") for tensor in here]
        amount, result = traffic(lambda there=there: program(*there))
        assert_same([result, there[0]], [program(*here), here[0]])
        moved.append(amount)
    assert 0 < moved[1] <= moved[0] < 1 << 14
    assert count("bytes_copied") == count("replays") == 0


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("write", WRITES)
def test_an_indexed_write(write, view):
    def program(base, rows, new):
        WRITES[write](VIEWS[view](base), rows, new)

    assert_traffic_does_not_grow(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("write", ["index_copy_", "assignment", "scatter_"])
def test_in_narrow_types(write, dtype):
    def program(base, rows, new):
        for layer in base:
            WRITES[write](layer, rows, new)

    assert_traffic_does_not_grow(program, dtype)


@pytest.mark.parametrize(
    "then",
    [
        lambda x: x[:12].topk(2).indices,
        lambda x: x[:12].sort().values,
        lambda x: F.embedding(x[:12].argmax(1), x),
        lambda x: x[x[0].abs().long()],
    ],
    ids=["topk", "sort", "embedding of argmax", "checked index"],
)
def test_a_write_before_what_may_raise(then):
    def program(base, rows, new):
        base[1, rows] = new
        base[2, 5] = new[0]
        return then(base[1])

    assert_traffic_does_not_grow(program)


def test_a_write_before_a_lookup_whose_indices_are_checked():
    def program(base, rows, new):
        base.view(-1)[7] = 0.5
        return base.view(-1)[rows] + base[0, rows + 1, 0]

    assert_traffic_does_not_grow(program)


def test_a_failure_after_a_write_keeps_that_write_and_no_later_one():
    base = torch.zeros(1 << 12, 16).to("lazuli")
    base[3] += 1 << 20
    base[base[3].long()].sum()
    base[4] += 1
    with pytest.raises(IndexError):
        lazuli.sync()
    assert base[2:5, 0].tolist() == [0, 1 << 20, 0]


@pytest.mark.parametrize("view", VIEWS)
def test_take_reads_only_its_elements(view):
    assert_traffic_does_not_grow(lambda base, rows, _: VIEWS[view](base).take(rows * 9 - 30))
