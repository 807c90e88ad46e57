"""An exported program raises where eager does."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from support.compare import assert_same
from support.exporting import loaded

X = torch.linspace(0.1, 0.9, 12).view(3, 4)


def number_in_range(x, i):
    n = i[0].item()
    torch._check(n >= 0)
    torch._check(n <= 2)
    return x * n


def number_equal(x, i):
    n = i[0].item()
    torch._check(n == 1)
    return x * n


def numbers_equal(x, i):
    n, m = i[0].item(), i[1].item()
    torch._check(n == m + 1)
    return x * n + m


def number_constrained(x, i):
    n = i[0].item()
    torch.sym_constrain_range(n, min=0, max=2)
    return x * n


def columns_from(x, i):
    n = i[0].item()
    torch._check(n >= 0)
    torch._check(n + 2 <= x.shape[1])
    return x.narrow(1, n, 2)


def asserted(x, i):
    torch._assert_async((i < 3).all(), "too large")
    torch._assert_async(i[0] + 1)
    return x + 1


def all_checked(x, i):
    torch._check_tensor_all(i < 3)
    return x + 1


def written(x, i):
    y = x.clone()
    y[i] = 5
    return y


def unused(x, i):
    x[i]
    return x + 1


def wide(i):
    return i[:, None].expand(-1, 4)


def unpooled(x, i):
    return F.max_unpool1d(x[None, :, :1], i[None, :, None], 3)


# Each takes the indices [1, 0, 2], and refuses these in place of the first.
CASES = {
    "embedding": (lambda x, i: F.embedding(i, x), [3, -1]),
    "index": (lambda x, i: x[i], [3, -4]),
    "index_put": (written, [3, -4]),
    "unused": (unused, [3]),
    "index_select": (lambda x, i: x[:, 0].index_select(0, i), [3, -1]),
    "gather": (lambda x, i: x.gather(0, wide(i)), [3, -1]),
    "take": (lambda x, i: x.take(i), [12, -13]),
    "scatter": (lambda x, i: x.scatter(0, wide(i), 2.0), [3, -1]),
    "scatter_add": (lambda x, i: x.scatter_add(0, wide(i), x), [3, -1]),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, wide(i), x, "amax"), [3, -1]),
    "index_add": (lambda x, i: x[:, 0].index_add(0, i, x[:, 1]), [3, -1]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x), [3, -1]),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2), [3, -4]),
    "one_hot": (lambda x, i: F.one_hot(i, 4), [4, -1]),
    "cross_entropy": (F.cross_entropy, [4, -1]),
    "multi_margin": (F.multi_margin_loss, [4, -1]),
    "multilabel_margin": (lambda x, i: F.multilabel_margin_loss(x, wide(i)), [4, -2]),
    "probabilities": (lambda x, i: F.binary_cross_entropy(x * wide(i) / 2, x), [9, -1]),
    "max_unpool": (unpooled, [3, -1]),
    "sorter": (lambda x, i: torch.searchsorted(x[:, 0] * 0, x[0], sorter=i), [3, -1]),
    "masked_scatter": (lambda x, i: x.masked_scatter(wide(i) > 1, x[0]), [2]),
    "floor_divide": (lambda x, i: 7 // (i + 1), [-1]),
    "trunc_divide": (lambda x, i: i.div(i + 1, rounding_mode="trunc"), [-1]),
    "remainder": (lambda x, i: i % (i + 1), [-1]),
    "fmod": (lambda x, i: i.fmod(i + 1), [-1]),
    "assert_async": (asserted, [3, -1]),
    "check_tensor_all": (all_checked, [3]),
    "check_range": (number_in_range, [3, -1]),
    "check_equal": (number_equal, [2]),
    "check_relation": (numbers_equal, [2]),
    "constrain_range": (number_constrained, [3, -1]),
    "select": (lambda x, i: x[i[0].item()], [3, -4]),
    "narrow": (columns_from, [3, -1]),
}


def indices(first=1):
    return torch.tensor([first, 0, 2])


def check_raises(run, function, firsts):
    assert_same(run([X, indices()]), [function(X, indices())])
    for first in firsts:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(X, indices(first))
        with pytest.raises(eager.type):
            run([X, indices(first)])


@pytest.mark.parametrize("shapes", [None, [{0: Dim.AUTO}] * 2], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_bad_data_raises_eagers_error(name, shapes):
    function, firsts = CASES[name]
    check_raises(loaded(function, [X, indices()], shapes and tuple(shapes)), function, firsts)


def test_the_error_is_that_of_the_first_failed_check_and_names_its_line():
    def function(x, i):
        torch._assert_async(i[0] != 7, "not seven")
        return x[i]

    run = loaded(function, [X, indices()])
    with pytest.raises(RuntimeError, match="not seven"):
        run([X, indices(7)])
    with pytest.raises(IndexError, match=r"out of range, in index at exporting.py:\d+"):
        run([X, indices(8)])


@pytest.mark.parametrize("name", ["index", "one_hot", "index_add", "remainder"])
def test_only_the_branch_that_is_taken_is_checked(name):
    body, firsts = CASES[name]

    def function(x, i):
        branches = (lambda x, i: body(x, i).float().sum(), lambda x, i: x.sum())
        return torch.cond(x[0, 0] > 0, *branches, (x, i))

    run = loaded(function, [X, indices()])
    check_raises(run, lambda x, i: body(x, i).float().sum(), firsts)
    assert_same(run([-X, indices(firsts[0])]), [-X.sum()])


def test_a_failed_check_ends_a_loop():
    def follow(links):
        """A clamped index would never reach the end."""
        return torch.while_loop(
            lambda at: links[at].sum() != 0, lambda at: (links[at],), (links.new_zeros(1),)
        )

    run = loaded(follow, [torch.tensor([1, 2, 0])])
    assert_same(run([torch.tensor([2, 0, 1])]), [torch.tensor([1])])
    with pytest.raises(IndexError):
        run([torch.tensor([1, 2, 3])])
