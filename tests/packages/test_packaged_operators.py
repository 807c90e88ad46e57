"""What a package runs by routines of its own, or traces in a way of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map

import lazuli
import lazuli_runtime
from support import architectures, packages
from support.compare import assert_same

pytestmark = pytest.mark.usefixtures("without_gradients")


class Applies(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x)


def orders(x):
    return [
        tuple(x.sort(stable=True)),
        tuple(x.sort(dim=0, descending=True, stable=True)),
        x.argsort(dim=1, stable=True),
        x.topk(3).values,
        x.topk(2, 0, largest=False).values,
        x.flatten().topk(2).values,
        x.kthvalue(2, 1).values,
        x.median(),
        x.median(0).values,
        x.nanmedian(1).values,
    ]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]
)
def test_sorting_and_selection_keep_ties_and_nans_as_eager_does(dtype, packaged):
    torch.manual_seed(0)
    x = (torch.randn(5, 7, 300) * 20).abs().to(dtype)
    loaded = packaged(orders, (x,))
    if dtype.is_floating_point:
        x[0, 0, :4] = torch.tensor([torch.nan, -torch.inf, -0.0, torch.inf])
    assert_same(loaded(x), orders(x), 0)


def test_a_classifier_returns_its_top_five_for_any_batch(packaged):
    torch.manual_seed(0)
    model = Applies(lambda x: x.softmax(-1).topk(5))
    loaded = packaged(model, (torch.randn(2, 1000),), dynamic_shapes=[{0: Dim("batch", max=20)}])
    for batch in (0, 1, 7, 20):
        x = torch.randn(batch, 1000)
        assert_same(tuple(loaded(x)), tuple(model(x)))


def in_pairs(values):
    return tree_map(lambda z: torch.view_as_real(z) if z.is_complex() else z, values)


WINDOW = torch.hann_window(50)
SIGNALS = {
    "spectrogram": lambda x: torch.stft(x, 50, 20, window=WINDOW, return_complex=True).abs() ** 2,
    "round trip": lambda x: torch.istft(
        torch.stft(x, 50, 10, window=WINDOW, return_complex=True) * 0.5j, 50, 10, window=WINDOW
    ),
    "convolution": lambda x: torch.fft.irfft(
        torch.fft.rfft(x, 300) * torch.fft.rfft(x[0], 300).conj()
    ),
    "complex": lambda x: torch.fft.ifft(
        torch.fft.fft(x, dim=0, norm="ortho")[:, 1:].exp() / (2 + 1j)
    ),
    "planes": lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="forward")[:, :9], (4, 15)),
    "filtered": lambda x: torch.linalg.norm(
        torch.fft.fft(x) * torch.fft.fftfreq(131, 0.1) + torch.tensor([[1j], [2], [3 - 1j]]), dim=0
    ),
    "shifted": lambda x: torch.fft.fftshift(torch.fft.fftn(x)).real,
    "hermitian": lambda x: torch.fft.hfft(torch.fft.ihfft(x), 64),
    "phases": lambda x: (torch.polar(x.abs() + 1, x.tanh()).sqrt() - 2j).log().mean(0).angle(),
    "products": lambda x: (lambda z: z @ z.mH + z.sum())(torch.complex(x, x.flip(0))),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_fourier_transforms_and_complex_arithmetic(name, packaged):
    torch.manual_seed(0)
    function, x = SIGNALS[name], torch.randn(3, 131)  # A prime.
    assert_same(*in_pairs([packaged(function, (x,))(x.flip(1)), function(x.flip(1))]))


@pytest.mark.parametrize("exported", [False, True])
def test_a_spectrogram_of_any_length(exported, packaged):
    torch.manual_seed(0)
    model, x, shapes = (
        Applies(SIGNALS["spectrogram"]),
        torch.randn(2, 100),
        [{1: 20 * Dim("n", min=3, max=20)}],
    )
    source = torch.export.export(model, (x,), dynamic_shapes=shapes) if exported else model
    loaded = packaged(source, (x,), dynamic_shapes=None if exported else shapes)
    for x in (torch.randn(2, 60), torch.randn(2, 380)):
        assert_same(loaded(x), model(x))


def test_complex_inputs_weights_and_outputs(packaged, path):
    torch.manual_seed(0)
    turns = torch.randn(4, 6, dtype=torch.complex128)

    def mix(z):
        out = torch.zeros(4, 8, dtype=z.dtype)
        out[:, :6] = torch.fft.fft(z) * turns
        out *= 2
        return out.T, torch.einsum("ab,cb->ac", z, turns.conj()).imag

    z = torch.randn(4, 6, dtype=torch.complex128)
    assert_same(*in_pairs([packaged(mix, (z,))(z.conj()), mix(z.conj())]))
    assert_same(*in_pairs([torch.from_numpy(lazuli_runtime.load(path)(z.numpy())[0]), mix(z)[0]]))


def test_complex_calls_with_no_formula_are_refused(packaged):
    z = torch.randn(3, dtype=torch.complex64)
    with pytest.raises(ValueError, match="only ATen can run: aten::acos"):
        packaged(torch.acos, (z,))
    with pytest.raises(ValueError, match="has been conjugated"):
        packaged(lambda z: (z.conj(), z.mul_(2)), (z,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizes(mode, dtype, packaged):
    def resize(x):
        options = [{"size": (17, 56)}, {"size": (90, 7)}, {"size": (1, 61)}, {"scale_factor": 0.37}]
        options += [{"size": (20, 100), "align_corners": True}]
        return [F.interpolate(x, mode=mode, antialias=True, **each) for each in options]

    torch.manual_seed(0)
    x = (torch.rand(2, 3, 48, 61) * 255).to(dtype)
    loaded = packaged(resize, (x,))
    if dtype.is_floating_point:
        x[0, 0, 20, 20] = torch.nan
    assert_same(loaded(x), resize(x))


def test_images_of_any_size_are_resized_to_one(packaged):
    def resize(x):
        return F.interpolate(x, (12, 12), mode="bilinear", antialias=True)

    shapes = [{2: Dim("height", min=8, max=40), 3: Dim("width", min=30, max=33)}]
    loaded = packaged(resize, (torch.rand(1, 3, 20, 31),), dynamic_shapes=shapes)
    for x in (torch.rand(1, 3, 8, 33), torch.rand(1, 3, 12, 30), torch.rand(1, 3, 39, 32)):
        assert_same(loaded(x), resize(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_a_loop_of_any_length(kind, packaged, path):
    torch.manual_seed(0)
    layer = kind(8, 16, 2, batch_first=True, bidirectional=True)
    loaded = packaged(
        layer, (torch.randn(2, 9, 8),), dynamic_shapes=[{1: Dim("steps", min=3, max=300)}]
    )
    for steps in (3, 4, 300):
        x = torch.randn(2, steps, 8)
        assert_same(loaded(x), layer(x))
    assert path.stat().st_size < 400_000


@pytest.mark.parametrize("exported", [False, True])
def test_a_mixture_of_experts_of_any_length(exported, packaged):
    experts = architectures.toy("mixtral").eval()
    model = Applies(lambda ids: experts(ids, use_cache=False).logits, experts)
    ids, shapes = torch.randint(99, (1, 40)), [{1: Dim("length", min=2, max=40)}]
    source = torch.export.export(model, (ids,), dynamic_shapes=shapes) if exported else model
    loaded = packaged(source, (ids,), dynamic_shapes=None if exported else shapes)
    for length in (2, 5, 40):
        assert_same(loaded(ids[:, :length]), model(ids[:, :length]))


class Decides(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, index):
        self.calls += 1
        turned = x.T[::2]

        def grow(y):
            def turn(count, y):
                return count + 1, self.first(y).tanh() + y.abs() * 1.5

            count, y = torch.while_loop(lambda _, y: y.norm() < 100, turn, (torch.tensor(0), y))
            return y.sort().values, count + self.calls

        def pick(y):
            return self.second(y) * y.index_select(1, index), turned.sum()

        return torch.cond(x.sum() > 0, grow, pick, (x,))


def eagerly(model, *args):
    with torch.compiler.set_stance("force_eager"):
        return model(*args)


@pytest.mark.parametrize("exported", [False, True])
def test_branches_and_loops_run_only_what_eager_does(exported, packaged):
    torch.manual_seed(0)
    model, example = Decides(), (torch.rand(3, 16), torch.tensor([2]))
    shapes = ({0: Dim("rows", min=1, max=6)}, None)
    source = torch.export.export(model, example, dynamic_shapes=shapes) if exported else model
    loaded = packaged(source, example, dynamic_shapes=None if exported else shapes)
    good, bad = torch.tensor([5]), torch.tensor([16])
    for rows, scale, index in [
        (3, 1, good),
        (1, -1, good),
        (6, 1, bad),
        (2, 500, good),
        (5, -1, good),
    ]:
        x = torch.rand(rows, 16) * scale
        assert_same(loaded(x, index), eagerly(model, x, index))
    with pytest.raises(IndexError, match="index_select"):
        loaded(-x.abs(), bad)
    assert_same(
        loaded(x.abs(), good), eagerly(model, x.abs(), good)
    )  # The failure has not counted.


def test_a_loops_counter_is_no_constant(packaged):
    def total(x):
        def turn(i, y):
            return i + 1, y + x.index_select(0, i[None])[0]

        return torch.while_loop(lambda i, _: i < 4, turn, (torch.tensor(0), x[0] * 0))

    x = torch.randn(5, 3)
    assert_same(packaged(total, (x,))(x), (torch.tensor(4), x[:4].sum(0)))


def test_branches_that_cannot_be_packaged_are_refused(packaged):
    x = torch.ones(4)
    with pytest.raises(ValueError, match="differ in shape or type"):
        packaged(lambda x: torch.cond(x.sum() > 0, lambda: x[:2] + 1, lambda: x + 1), (x,))
    with pytest.raises(ValueError, match="writes to a tensor from outside"):
        packaged(lambda x: torch.cond(x.sum() > 0, lambda: x.add_(1) * 2, lambda: x + 1), (x,))


def test_the_routines_run_on_arm(path):
    def everything(x):
        peaks = SIGNALS["spectrogram"](x).flatten(1).topk(4).values
        return torch.while_loop(lambda y: y.max() > 1, lambda y: (y / 2,), (peaks,))[0]

    torch.manual_seed(0)
    x = torch.randn(3, 131)
    lazuli.package(everything, [(x,)], path, targets="aarch64")
    assert_same(packages.emulated(path, x).calls[0]["output"], eagerly(everything, x))
