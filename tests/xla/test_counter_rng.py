"""With `draws = "counter"`, random numbers are made inside the step."""

import pytest
import torch

import lazuli
from support.compare import assert_same, compile_with_lazuli, count

SIZE = 20_000
WEIGHTS = torch.tensor([0.5, 0, 2, 1, 0])
DRAWS = {
    "rand": lambda x: torch.rand(SIZE, device=x.device),
    "rand in bf16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(SIZE, device=x.device, dtype=torch.float64),
    "uniform": lambda x: x.clone().uniform_(-3, 5),
    "normal": lambda x: x.clone().normal_(2, 3),
    "normal around": lambda x: torch.normal(x, x + 1),
    "log normal": lambda x: x.clone().log_normal_(0.5, 1),
    "exponential": lambda x: x.clone().exponential_(4),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x * x),
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.3),
    "randint": lambda x: torch.randint(-3, 8, (SIZE,), device=x.device),
    "random": lambda x: x.to(torch.int16).random_(),
    "randperm": lambda x: torch.randperm(SIZE, device=x.device)[: SIZE // 2],
    "one of each row": lambda x: (x[:, None] * 0 + x.new_tensor(WEIGHTS.tolist())).multinomial(1),
    "two of each row": lambda x: (x[:, None] * 0 + x.new_tensor(WEIGHTS.tolist())).multinomial(2),
    "with replacement": lambda x: x.new_tensor(WEIGHTS.tolist()).multinomial(SIZE, True),
}


@pytest.fixture(autouse=True)
def counter_rng(configure):
    configure(draws="counter")


def distance(a, b):
    """Kolmogorov and Smirnov's, between two samples."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    shares = [torch.searchsorted(x, points, right=True) / len(x) for x in (a, b)]
    return (shares[0] - shares[1]).abs().max()


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_eagers_distribution_and_stays_in_the_step(name):
    x = torch.linspace(0, 1, SIZE)
    wanted, on_device = DRAWS[name](x), x.to("lazuli")
    first, second = DRAWS[name](on_device), DRAWS[name](on_device)
    assert count("executions") == 0
    assert lazuli.metrics.library_calls() == {}
    assert (first.shape, first.dtype) == (wanted.shape, wanted.dtype)
    # Two samples of 10,000 from one distribution are this far apart once in a million times.
    assert distance(first.cpu(), wanted) < 0.038
    assert not torch.equal(first, second)


def test_torch_compile_draws_the_devices_numbers_and_uploads_only_keys():
    def draw_all(x):
        return [draw(x) for draw in DRAWS.values()]

    x, results = torch.linspace(0, 1, SIZE).to("lazuli"), []
    for function in (draw_all, compile_with_lazuli(draw_all)):
        function(x)
        lazuli.sync()
        lazuli.metrics.reset()
        torch.manual_seed(1)
        results.append([result.cpu() for result in function(x)])
        assert count("xla_bytes_uploaded") < SIZE
    assert_same(*results)


def test_a_generator_repeats_its_draws_and_leaves_the_default_alone():
    generator, state = torch.Generator("lazuli"), torch.get_rng_state()
    draws = []
    for _ in range(2):
        generator.manual_seed(3)
        draws += [torch.rand(4, device="lazuli", generator=generator).tolist() for _ in range(2)]
    assert draws[:2] == draws[2:] and draws[0] != draws[1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.long().exponential_(),
        lambda x: x.random_(4, 4),
        lambda x: x.multinomial(4),
    ],
)
def test_bad_numbers_raise_eagers_errors(draw):
    messages = []
    for device in ("cpu", "lazuli"):
        with pytest.raises(RuntimeError) as error:
            draw(torch.ones(3, device=device))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, torch.nan]])
def test_weights_that_are_no_distribution_fail_the_step(weights):
    with pytest.raises(IndexError):
        torch.tensor(weights).to("lazuli").multinomial(1).cpu()


@pytest.mark.parametrize("bad", [-0.5, torch.nan])
@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0.0, x)])
def test_a_bad_probability_or_deviation_fails_the_step(draw, bad):
    x = torch.tensor([0.5, bad])
    with pytest.raises(IndexError):
        draw(x.to("lazuli")).cpu()
    with pytest.raises(IndexError):
        compile_with_lazuli(lambda t: draw(t))(x)
