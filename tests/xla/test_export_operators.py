"""Single operators in exported programs."""

import pytest
import torch
from torch.export import Dim

from support import exported_samples
from support.exporting import check_exported

aten = torch.ops.aten
fixed_and_dynamic = pytest.mark.parametrize("shapes", [None, ({0: Dim.DYNAMIC},)])


def view_copies(x):
    y = x.T
    copies = [
        aten.alias_copy(y),
        aten.as_strided_copy(x, [2, 2], [1, 3], 1),
        aten.detach_copy(y),
        aten.diagonal_copy(x[:2], 1),
        aten.expand_copy(y, [2, -1, -1]),
        aten.narrow_copy(y, 0, 1, 2),
        aten.permute_copy(x, [1, 0]),
        aten.select_copy(x, 1, -1),
        aten.slice_copy(y, 0, 1, None, 2),
        *aten.split_copy(y, 3),
        *aten.split_with_sizes_copy(y, [1, 3]),
        aten.squeeze_copy(y[None], 0),
        aten.t_copy(y),
        aten.transpose_copy(x, 0, 1),
        *aten.unbind_copy(y),
        aten.unfold_copy(x, 1, 2, 1),
        aten.unsqueeze_copy(y, 1),
        aten.view_copy(x, [-1]),
        aten.view_copy(x, torch.int32),
    ]
    # A write to a copy must not reach `x`.
    return [copy.add_(1) for copy in copies], x


def metadata_in_place(x):
    y = x * 2
    flat = y.view(-1)
    y.t_().unsqueeze_(0).transpose_(0, 2).detach_().squeeze_(2).add_(1)
    return y, flat, (x + 2).as_strided_([2, 2], [3, 1], 2), (x + 3).set_(x + 4)


def orders(x):
    x = torch.where(x > 1, torch.nan, x.round())
    return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.topk(2).values


def max_pooling(x):
    planes = torch.where(x > 1.5, torch.nan, x.round()).repeat(1, 8).view(-1, 1, 4, 8)
    options = {"dilation": (1, 2), "ceil_mode": True, "return_indices": True}
    return torch.nn.functional.max_pool2d(planes, 3, 2, 1, **options)


def dropouts_that_draw_nothing(x):
    options = (1.0, None), (0.0, True), (0.5, False)
    return [aten.native_dropout(x + 1, *option) for option in options]


def unused_factorization(x):
    (x.T @ x).det().exp()
    return x + 1


def transforms(x):
    spectrum = torch.fft.rfft(x, norm="ortho")
    return torch.view_as_real(spectrum), torch.fft.irfft(spectrum * spectrum.conj(), 4)


@fixed_and_dynamic
@pytest.mark.parametrize(
    "function",
    [
        view_copies,
        metadata_in_place,
        orders,
        max_pooling,
        dropouts_that_draw_nothing,
        transforms,
        unused_factorization,
    ],
)
def test_operators_match_eager(function, shapes):
    rows = [5, 7] if shapes else [5]
    check_exported(function, *([torch.randn(count, 4)] for count in rows), shapes=shapes)


def test_a_resize_may_grow_or_shrink_a_tensor_or_leave_an_input_as_it_is():
    def resize(x):
        grown = (x + 1).resize_(3, 4)
        grown[2] = 7
        turned = (x + 1).t_().resize_(2, 3)
        return grown, turned, x.resize_(2, 4), x.new_empty(0).resize_as_(x).copy_(x)

    check_exported(resize, [torch.randn(2, 4)])


# One or two for each rule that the models and the tests above do not reach.
ENTRIES = [
    "argmax",
    "cummax",
    "cumsum",
    "diagonal_scatter",
    "div.floor_rounding",
    "flip",
    "index_put",
    "masked_scatter",
    "remainder",
    "repeat",
    "scatter_reduce.mean",
    "searchsorted",
    "select_scatter",
    "slice_scatter",
    "var",
    "nn.functional.adaptive_avg_pool2d",
    "nn.functional.adaptive_max_pool2d",
    "nn.functional.avg_pool2d",
    "nn.functional.conv_transpose2d",
    "nn.functional.group_norm",
    "nn.functional.pad.constant",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
]


@pytest.mark.long
@pytest.mark.parametrize("name", ENTRIES)
def test_samples_match_eager_with_dynamic_sizes(name):
    assert exported_samples.check(name, most=3) > 1
