"""lazuli.package and lazuli.load, against eager."""

import collections
import concurrent.futures
import copy
import os
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lazuli
import lazuli_runtime
from support import fuzzer
from support.compare import assert_same, printed, run_python

pytestmark = pytest.mark.usefixtures("without_gradients")


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)).eval()


class Cache(nn.Module):
    """Attends to all rows so far."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)
        self.register_buffer("rows", torch.zeros(12, 16))
        self.register_buffer("length", torch.tensor(1))

    def forward(self, x):
        positions = self.length + torch.arange(x.shape[0])
        self.rows.index_copy_(0, positions, self.project(x))
        self.length += x.shape[0]
        scores = (x @ self.rows.T).masked_fill(torch.arange(12) > positions[:, None], -torch.inf)
        return scores.softmax(1) @ self.rows


def test_examples_share_one_copy_of_the_weights(packaged, path):
    model = mlp(512)
    examples = [(torch.randn(rows, 512),) for rows in (1, 7, 40, 300)]
    loaded = packaged(model, *examples, examples[0])
    assert [s.inputs[0].shape for s in loaded.signatures] == [x.shape for (x,) in examples]
    for threads in (1, 2, 5, 40):
        loaded.threads = threads
        for (x,) in examples:
            assert_same(loaded(x + 1), model(x + 1))
    assert path.stat().st_size < 1.05 * sum(p.nbytes for p in model.parameters())


def test_a_transformer_is_called_as_its_model_is(packaged):
    config = hf.BertConfig(
        vocab_size=90,
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=3,
        intermediate_size=64,
    )
    model, ids = hf.BertModel(config).eval(), torch.randint(90, (2, 9))
    batch = {"attention_mask": torch.ones_like(ids), "input_ids": ids}
    loaded = packaged(model, batch)
    batch["attention_mask"][0, 5:] = 0
    got, wanted = loaded(ids, attention_mask=batch["attention_mask"]), model(**batch)
    assert_same(dict(got), dict(wanted))
    assert got[0] is got.last_hidden_state is got["last_hidden_state"]
    assert [t.name for t in loaded.signatures[0].inputs] == ["input_ids", "attention_mask"]


def test_nested_arguments_and_results_keep_their_form(packaged):
    Pair = collections.namedtuple("Pair", "low high")
    weight = torch.randn(5, 3).T

    def function(pair, options, scale):
        y = pair.low @ weight * scale
        return {
            "pair": Pair(y, y),
            2: [options["b"], None, weight, 7],
            "none": y[:0],
            "any": y.any(),
        }

    x = torch.randn(4, 3)
    loaded = packaged(function, (Pair(x, x), {"a": "text", "b": x}, 0.5))
    arguments = (Pair(torch.randn(3, 4).T, x), {"b": torch.randn(3).expand(4, 3), "a": "text"})
    got = loaded(*arguments, scale=0.5)
    assert_same(got, function(*arguments, 0.5))
    assert got["pair"].low.data_ptr() != got["pair"].high.data_ptr()
    with pytest.raises(ValueError, match=r"(?s)not compiled for .*0\.25\).*takes.*scale=0\.5"):
        loaded(*arguments, 0.25)


def test_every_type_passes_through(packaged, path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    inputs = [(torch.rand(3, 37) * 3).floor().to(getattr(torch, name)) for name in names]

    def function(*xs):
        return [x + x.flip(1) for x in xs]

    assert_same(packaged(function, inputs)(*inputs), function(*inputs), 0)
    model = lazuli_runtime.load(path)
    arrays = [model._arrays.empty(like) for like in model.signatures[0].inputs]
    for array, x in zip(arrays, inputs, strict=True):
        array[...] = x.double().numpy()
    for got, wanted, name in zip(model(*arrays), function(*inputs), names, strict=True):
        assert got.dtype == name and np.array_equal(got.astype(float), wanted.double())


def test_an_exported_program_is_packaged_within_its_constraints(packaged, path):
    model, x = mlp(), torch.randn(5, 64)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n", max=9)}])
    assert_same(packaged(program, (x[:3],))(x[:3]), model(x[:3]))
    with pytest.raises(ValueError, match="from 0 to 9"):
        packaged(program, (torch.randn(10, 64),))
    lazuli.package(program, None, path)
    assert_same(lazuli.load(path)(x), model(x))


def test_a_model_on_the_device_is_packaged(packaged):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 9, 32)
    wanted = model(x)
    loaded = packaged(model.to("lazuli"), (x.to("lazuli"),))
    assert_same([loaded(x), loaded(x.to("lazuli"))], [wanted, wanted])


@pytest.mark.parametrize("form", ["module", "functional program", "closure"])
def test_written_buffers_are_state_of_an_instance(form, packaged):
    model, steps = Cache(), [torch.randn(rows, 16) for rows in (4, 1, 1, 4)]
    if form == "functional program":
        shapes = [{0: torch.export.Dim("n", max=8)}]
        source = torch.export.export(model, (steps[0],), dynamic_shapes=shapes).run_decompositions(
            {}
        )
    else:
        source = model if form == "module" else lambda x: model(x)
    loaded = packaged(source, (steps[0],), (steps[1],))
    assert (type(model.length), model.length, model.rows.any()) == (torch.Tensor, 1, False)
    expected = [model(x) for x in steps]
    assert_same([loaded(x) for x in steps[:2]], expected[:2])
    other = loaded.new_instance()
    assert_same([loaded(x) for x in steps[2:]], expected[2:])
    with pytest.raises(IndexError, match=r"index_copy_? at test_packaging.py:\d+"):
        loaded(steps[0])
    assert_same(loaded(steps[1]), model(steps[1]))
    loaded.reset()
    assert_same([loaded(steps[0]), other(steps[0])], [expected[0]] * 2)


def test_a_written_input_changes_as_in_eager(packaged, path):
    loaded = packaged(lambda x, y: x.add_(y).sum(), (torch.ones(3, 2), torch.ones(3, 2)))
    for x in (torch.ones(3, 2), torch.ones(2, 3).T):
        assert (loaded(x, torch.ones(3, 2)), x.tolist()) == (12, [[2, 2]] * 3)
    with pytest.raises(ValueError, match="x and y overlap"):
        loaded(*[torch.ones(3, 2)] * 2)
    ones = np.broadcast_to(np.float32(1), (3, 2))
    with pytest.raises(ValueError, match="writes to x, which is read-only"):
        lazuli_runtime.load(path)(ones, ones)


def test_state_that_shares_memory_is_refused(packaged):
    whole = torch.zeros(8)
    part = whole[2:5]
    with pytest.raises(ValueError, match="shares its memory"):
        packaged(lambda x: part.add_(x).sum() + whole, (torch.ones(3),))


def test_bad_calls_are_errors(packaged):
    model, ids = nn.Embedding(10, 4), torch.tensor([1, 2])
    loaded = packaged(model, (ids,), (ids[None],))
    for bad in (10, -1, 2**62):
        with pytest.raises(IndexError, match="out of range in aten::embedding"):
            loaded(torch.tensor([0, bad]))
    for given, text in [
        ((ids.int(),), "int32[2]"),
        ((ids[:1],), "int64[1]"),
        ((ids, ids), "int64[2], int64[2]"),
        ((ids.numpy(),), "a numpy.ndarray"),
        ((), ""),
    ]:
        with pytest.raises(ValueError) as caught:
            loaded(*given)
        assert str(caught.value) == (
            f"the package was not compiled for ({text}). It takes:\n"
            "  (input=int64[2])\n  (input=int64[1, 2])"
        )
    for threads in (0, 2**32 + 1):
        with pytest.raises(ValueError, match="threads"):
            loaded.threads = threads
    with pytest.raises(TypeError, match="new_instance"):
        copy.deepcopy(loaded)
    with loaded:
        assert_same(loaded(ids), model(ids))
    with pytest.raises(ValueError, match="closed"):
        loaded(ids)


class Recurrent(nn.Module):
    """Its state starts as a tensor that it goes on using, and it counts its calls."""

    def __init__(self):
        super().__init__()
        self.calls, self.states = 0, [torch.randn(4)] * 2

    def forward(self, x):
        self.calls += 1
        self.last_input = x
        self.states[1] = (self.states[1] * x + self.states[0]).tanh()
        return self.states[1]


def test_an_assigned_tensor_is_state_and_the_model_is_left_as_it_was(packaged):
    model, xs = Recurrent(), torch.randn(3, 4)
    loaded = packaged(model, (xs[0],))
    assert (model.calls, hasattr(model, "last_input")) == (0, False)
    assert model.states[0] is model.states[1]
    assert_same([loaded(x) for x in xs], [model(x) for x in xs])


def test_state_that_a_package_cannot_hold_is_refused(packaged):
    step, rows, table = 0, torch.ones(1, 2), None

    def counts(x):
        nonlocal step
        step += 1
        return x + step

    def grows(x):
        nonlocal rows
        rows = torch.cat([rows, x])
        return rows.sum(0)

    def caches(x):
        nonlocal table
        table = torch.arange(2.0) if table is None else table
        return x + table

    x = torch.ones(1, 2)
    for function, name in ((counts, "step"), (grows, "rows"), (caches, "table")):
        with pytest.raises(ValueError, match=f"depends on its change of {name}\\."):
            packaged(function, (x,))
    assert (step, rows.tolist(), table) == (0, [[1, 1]], None)
    wanted = caches(x)
    assert_same(packaged(caches, (x,))(x), wanted)


def test_an_assertion_is_checked_in_each_run(packaged):
    def function(x):
        torch._check_tensor_all(x > 0)
        torch._assert_async(x.sum() < 9)
        return x.log()

    loaded = packaged(function, (torch.ones(2),))
    assert loaded(torch.ones(2)).tolist() == [0, 0]
    for line, bad in enumerate(([1.0, -1], [5.0, 5]), function.__code__.co_firstlineno + 1):
        with pytest.raises(RuntimeError, match=f"test_packaging.py:{line}"):
            loaded(torch.tensor(bad))


def test_a_class_beyond_one_hot_is_an_error(packaged):
    loaded = packaged(lambda i: nn.functional.one_hot(i, 3), (torch.tensor([0]),))
    assert loaded(torch.tensor([2])).tolist() == [[0, 0, 1]]
    with pytest.raises(RuntimeError, match=r"test_packaging\.py"):
        loaded(torch.tensor([3]))


def test_layers_that_reshape_in_place_or_derive_their_weights(packaged):
    lstm, x = nn.LSTM(8, 12, batch_first=True, bidirectional=True), torch.randn(2, 3, 8)
    with pytest.warns(FutureWarning):
        head = nn.utils.weight_norm(nn.Linear(24, 5))
    norm = nn.BatchNorm1d(3).train()

    def function(x):
        return norm(head(lstm(x)[0])) @ torch.tensor([1.0, 2, 3, 4, 5]) + norm.running_mean

    loaded = packaged(function, (x,))
    assert_same([loaded(x), loaded(x)], [function(x), function(x)])


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.linalg.inv(x) + 1, "linalg"),
        (lambda x: x.mode().values, "mode"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: F.dropout(x), "draws random numbers"),
    ],
)
def test_what_only_aten_runs_is_refused_by_name_and_line(function, name, exported, path):
    path.write_text("the old one")
    x = torch.randn(3, 3)
    model = torch.export.export(Applies(function), (x,)) if exported else function
    with pytest.raises(ValueError, match=f"only ATen can run.*{name}") as caught:
        lazuli.package(model, [(x,)], path)
    # An exported program knows only the lines of `forward` methods.
    line = (
        Applies.forward.__code__.co_firstlineno + 1
        if exported
        else function.__code__.co_firstlineno
    )
    assert f"{__file__}:{line}" in str(caught.value)
    assert (path.read_text(), os.listdir(path.parent)) == ("the old one", [path.name])


def test_bad_arguments_to_package_are_named(path):
    x = torch.ones(2)
    for arguments, options, error, message in [
        ((torch.sin, (x,), path), {}, TypeError, r"as in \[\(x,\)\]"),
        ((torch.sin, x, path), {}, TypeError, "must be a list"),
        ((torch.sin, [], path), {}, ValueError, "at least one example"),
        ((3, [(x,)], path), {}, TypeError, "expected a module"),
        ((torch.sin, [(x.to(torch.float8_e5m2),)], path), {}, TypeError, "float8_e5m2"),
        ((torch.add, [(x, 1), (x, 2)], path), {}, ValueError, "differ otherwise"),
        ((lambda x: {"a": object()}, [(x,)], path), {}, TypeError, "package a, a object"),
        ((torch.sin, [(x,)], path / "no"), {}, FileNotFoundError, "model.lazuli/no"),
        ((torch.sin, [(x,)], path.parent), {}, ValueError, "not a regular file"),
        ((torch.sin, [(x,)], path), {"targets": ["arm"]}, ValueError, "'arm'.*v4, aarch64"),
        ((torch.sin, [(x,)], path), {"threads": 0}, ValueError, "threads must be"),
    ]:
        with pytest.raises(error, match=message):
            lazuli.package(*arguments, **options)
    assert os.listdir(path.parent) == []


def test_instances_run_at_once_and_end_their_threads(packaged):
    model, xs = mlp(256), torch.randn(4, 200, 256)
    loaded = packaged(model, (xs[0],), threads=3)
    loaded.threads = 3
    before = set(os.listdir("/proc/self/task"))
    instances = [loaded.new_instance(), loaded.new_instance(), loaded, loaded]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda m, x: [m(x) for _ in range(10)], instances, xs))
        running = set(os.listdir("/proc/self/task")) - before
        for instance in instances:
            instance.close()
        assert len(running - set(os.listdir("/proc/self/task"))) >= 4
    assert_same(results, [[model(x)] * 10 for x in xs])


def test_numpy_needs_no_pytorch_and_survives_a_fork(packaged, path):
    model, x = mlp(256), torch.ones(200, 256)
    packaged(model, (x,), threads=2)
    total = run_python(f"""
        import os, sys
        import numpy as np
        import lazuli_runtime

        model, x = lazuli_runtime.load({str(path)!r}, threads=2), np.ones((200, 256), np.float32)
        y = model(x)
        if os.fork() == 0:
            same = np.array_equal(model(x), y)
            model.close()
            os._exit(not same)
        assert os.wait()[1] == 0 and "torch" not in sys.modules
        assert not any(name in open("/proc/self/maps").read() for name in ("libtorch", "LLVM"))
        print(abs(y).sum())
    """)
    assert float(total) == pytest.approx(model(x).abs().sum().item(), rel=1e-4)


def test_inspect_describes_a_package(path):
    lazuli.package(
        Cache(), [(torch.ones(4, 16),)], path, targets=["aarch64", "x86-64-v3"], threads=8
    )
    text = printed("-m", "lazuli", "inspect", path)
    assert re.sub(r"\d+ kernels|[\d.]+ (kB|bytes)", "N", text) == (
        f"{path}: a Lazuli package of format 2, N\n"
        "signatures\n"
        "  inputs (x: float32[4, 16])\n"
        "    outputs (output: float32[4, 16])\n"
        "state\n"
        "  length: N\n"
        "  rows: N\n"
        "targets, the fastest first\n"
        "  x86-64-v3: runs here\n"
        "    features: sse2 sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2\n"
        "    N, and their plans: N\n"
        "    weights: N packed, N plain\n"
        "    working memory: N\n"
        "  aarch64: needs an aarch64 processor\n"
        "    features: neon\n"
        "    N, and their plans: N\n"
        "    weights: N packed, N plain\n"
        "    working memory: N\n"
    )


def test_the_fuzzers_networks():
    assert fuzzer.reports("network", range(4), "packaged") == []
