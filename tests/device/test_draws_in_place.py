"""A random operator in place reads what eager reads, and ends the step only if it has to."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import check_compiled, check_on_device, count

READERS = {
    "rrelu": lambda x: F.rrelu(x, inplace=True),
    "rrelu in training": lambda x: F.rrelu(x, training=True, inplace=True),
    "rrelu of a view": lambda x: F.rrelu(x[:, 1::2], training=True, inplace=True),
    "rrelu in bf16": lambda x: F.rrelu(x.bfloat16(), inplace=True),
    "dropout": lambda x: F.dropout(x, 0.5, inplace=True),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.5, training=True, inplace=True),
    "its own probabilities": lambda x: x.sigmoid_().round_().bernoulli_(x),
}


@pytest.mark.parametrize("name", READERS)
def test_a_pending_tensor_is_read(name):
    def program(device):
        x = torch.arange(24.0).view(4, 6).to(device) - 11.5
        return READERS[name](x), x, torch.rand(3)

    check_on_device(program)


@pytest.mark.parametrize("training", [False, True])
def test_rrelu_in_place_has_eagers_gradient_on_both_front_ends(training):
    def program(device, compile=lambda function: function):
        x = torch.randn(12).to(device).requires_grad_()
        y = compile(lambda x: F.rrelu(x * 2, training=training, inplace=True))(x)
        return y, torch.autograd.grad(y.sum(), x)

    check_on_device(program)
    check_compiled(lambda compile: program("cpu", compile))


def test_a_draw_that_only_fills_lets_the_step_go_on():
    def program(device):
        x = torch.ones(8, 5, device=device) + 1
        x[0].bernoulli_(0.5), x[1].cauchy_(), x[2].exponential_(), x[3].geometric_(0.5)
        x[4].log_normal_(), x[5].normal_(), x[6].random_(9), x[7, ::2].uniform_()
        assert count("executions") == 0
        return x

    check_on_device(program)


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 17), (64, 64), (2, 5000)])
@pytest.mark.parametrize("replacement", [False, True])
def test_one_sample_of_a_multinomial(shape, replacement):
    def program(device):
        weights = torch.rand(shape).to(device)
        weights[..., 1::3] = 0
        samples = [torch.multinomial(weights, 1, replacement) for _ in range(20)]
        return samples, torch.rand(3)

    check_on_device(program, 0)


@pytest.mark.parametrize("spread", [0, 1, 30])
def test_samples_of_a_vocabulary_from_a_generator(spread):
    def program(device):
        generator = torch.Generator(device).manual_seed(spread)
        weights = (torch.randn(40, 9000) * spread).softmax(-1).to(device)
        return [torch.multinomial(weights, 1, generator=generator) for _ in range(3)]

    check_on_device(program, 0)


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, torch.nan], [1, torch.inf]])
def test_weights_that_a_multinomial_refuses(weights):
    with pytest.raises(RuntimeError, match="probabilit"):
        torch.multinomial(torch.tensor(weights, dtype=torch.float32).to("lazuli"), 1).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("p", [0.0, 1e-3, 0.5, 0.9, 1.0])
def test_large_masks_leave_the_generator_as_eager_does(p, dtype):
    def program(device):
        masks = []
        for before, size in [(0, 512), (1, 624), (3, 3001), (623, 936), (0, 100_000)]:
            torch.rand(before)
            mask = torch.zeros(size + 5, 2, dtype=dtype, device=device)
            mask[5:].T.bernoulli_(p)
            masks += [mask, torch.get_rng_state()]
        return masks

    check_on_device(program, 0)
