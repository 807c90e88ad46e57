"""A sharded tensor is an ordinary one, on eight CPU devices."""

import copy
import io
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

import lazuli
from _lazuli import _C
from support import fuzzer
from support.compare import assert_same, check_on_device, compile_with_lazuli, count, run_python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


@pytest.fixture
def mesh(on_xla):
    return lazuli.Mesh((2, 4), ("x", "y"))


@pytest.fixture
def shard(mesh):
    """It leaves a CPU tensor as it is."""
    return lambda x, *spec: lazuli.shard(x, mesh, spec) if x.device.type == "lazuli" else x


def spec_of(tensor):
    return lazuli.sharding(tensor).spec


def held(tensor):
    return [tuple(each.data.shape) for each in _C.array_of(tensor).addressable_shards]


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize(
    ("shape", "spec", "each"),
    [
        ((8, 12), ("x", "y"), (4, 3)),
        ((8, 12), (None, "y"), (8, 3)),
        ((16, 3), (("y", "x"), None), (2, 3)),
        ((7, 9), ("x", "y"), (4, 3)),
        ((1, 5, 1), ("y", None, "x"), (1, 5, 1)),
        ((3,), (None,), (3,)),
        ((), (), ()),
    ],
)
def test_a_device_holds_its_shard(mesh, shape, spec, each, is_pending):
    wanted = torch.randn(shape)
    x = wanted.to("lazuli") * 1 if is_pending else wanted.to("lazuli")
    assert lazuli.shard(x, mesh, spec) is x
    found = lazuli.sharding(x)
    assert (found.mesh, found.spec, found.shard_shape, held(x)) == (mesh, spec, each, [each] * 8)
    for part in _C.array_of(x).addressable_shards:
        own = wanted[found.indices()[part.device.id]]
        assert own.tolist() == part.data[tuple(map(slice, own.shape))].tolist()
    x.mul_(2)
    assert_same(x, wanted * 2, 0)
    assert lazuli.sharding(x) == found


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float64", "complex64"])
def test_types(shard, dtype):
    def program(device):
        x = shard((torch.rand(6, 9) * 3).long().to(getattr(torch, dtype)).to(device), "y", "x")
        return x + x, x[1:].clone(), x

    assert spec_of(check_on_device(program, 0)[-1]) == ("y", "x")


def test_views_and_writes(shard):
    def program(device):
        base = torch.randn(8, 12).to(device)
        turned = shard(base.t(), "y", "x")
        base[2:5, ::2] = 3
        turned[1].add_(turned[7])
        base.view(torch.int32)[0] &= 0xFF00000
        base[torch.tensor([6, 1])] = torch.ones(12).to(device)
        return base, turned, base.view(8, 4, 3), base[:, 4:8], base[3]

    base, turned, split, columns, row = check_on_device(program, 0)
    assert [spec_of(x) for x in (base, columns, turned)] == [("x", "y")] * 2 + [("y", "x")]
    assert spec_of(split) == ("x", "y", None) and lazuli.sharding(row) == lazuli.sharding(base)


def test_a_slice_shards_its_base(shard):
    base = torch.randn(8, 12).to("lazuli")
    shard(base[:, :4], "y")
    assert spec_of(base) == ("y", None)


def test_xla_chooses_for_results_and_a_tensor_can_be_sharded_again(shard):
    def program(device):
        a, b = shard(torch.randn(8, 6).to(device), "x"), torch.randn(6, 12).to(device)
        product = a @ shard(b, None, "y")
        if device == "lazuli":
            assert spec_of(product) == ("x", "y") and lazuli.sharding(product.sum()) is None
        return shard(product, None, ("x", "y")), (product * 2).sum()

    assert held(check_on_device(program)[0]) == [(8, 2)] * 8


def test_two_meshes_and_plain_steps_mix(shard):
    def program(device):
        a, b, plain = (torch.randn(8, 8).to(device).tanh() for _ in range(3))
        if device == "lazuli":
            lazuli.sync()
            lazuli.shard(b, lazuli.Mesh(8, "z"), (None, "z"))
        total = (shard(a, "y") * b + plain).sum(0)
        return total.cpu(), plain.exp().cpu(), (plain @ a).cpu(), total.max().cpu()

    check_on_device(program)


def test_devices_in_another_order():
    mesh = lazuli.Mesh((2, 2, 2), tuple("xyz"), devices=(5, 0, 3, 6, 1, 4, 7, 2))

    def program(device):
        weight, x = torch.randn(38, 20).to(device), torch.randn(3, 20).to(device)
        if device == "lazuli":
            lazuli.shard(weight, mesh, ("z", ("x", "y")))
        return F.linear(x, weight.mul_(2))[:, :8].exp(), weight

    weight = check_on_device(program)[1]
    (first,) = (x for x in _C.array_of(weight).addressable_shards if x.device.id == 5)
    assert first.data.tolist() == weight[:19, :5].tolist()


@pytest.mark.falls_back
def test_two_orders_in_one_step_fall_back(shard):
    a, b = (torch.arange(8.0).to("lazuli") for _ in range(2))
    lazuli.shard(b, lazuli.Mesh(8, "z", devices=range(7, -1, -1)), "z")
    assert (shard(a, "y") * b).tolist() == [i * i for i in range(8)]
    assert lazuli.metrics.fallbacks() == {"lazuli::compile": 1}


def test_a_library_call_in_a_sharded_step(shard):
    def program(device):
        x = shard(torch.randn(8, 8).to(device), "x", "y").tanh()
        return torch.linalg.inv(x @ x.T + torch.eye(8, device=device)) + x

    check_on_device(program, 1e-3)


def test_a_bad_index_raises_and_loses_nothing(shard):
    table = shard(torch.arange(32.0).view(8, 4).to("lazuli"), "y")
    with pytest.raises(IndexError):
        table[(table[:, 0] + 8).long()] = 0
        lazuli.sync()
    assert table.flatten().tolist() == list(range(32)) and held(table) == [(2, 4)] * 8


OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.1),
    "foreach": lambda p: torch.optim.RMSprop(p, eps=1e-3, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradients_and_state_follow_uneven_parameters(shard, name):
    def program(device):
        model = nn.Sequential(nn.Linear(7, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Linear(10, 3))
        weight = shard(model.to(device)[0].weight, "y", "x")
        optimizer = OPTIMIZERS[name](model.parameters())
        for step in range(4):
            compiles = count("traces_compiled")
            optimizer.zero_grad()
            loss = model(shard(torch.randn(6, 7).to(device), "x")).square().mean()
            loss.backward()
            loss.item()
            assert device == "cpu" or spec_of(weight.grad) == ("y", "x")
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            assert step < 3 or count("traces_compiled") == compiles
        optimizer.load_state_dict(torch.load(saved(optimizer.state_dict()), "cpu"))
        optimizer.step()
        state = [x for x in optimizer.state[weight].values() if x.dim() == 2]
        assert device == "cpu" or all(held(x) == [(3, 4)] * 8 for x in (weight, *state))
        return weight, state, model[1].running_var

    check_on_device(program, 1e-3)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_copies_and_loaded_values_keep_the_sharding(shard):
    model, reference = nn.Linear(6, 10).to("lazuli"), nn.Linear(6, 10)
    shard(model.weight, "y", "x")
    model.load_state_dict(reference.state_dict())
    lazuli.metrics.reset()
    twin = copy.deepcopy(model).double()
    assert held(model.weight) == held(twin.weight) == [(3, 3)] * 8
    assert count("xla_downloads") == 0
    assert_same(torch.load(saved(twin.state_dict())), reference.double().state_dict(), 0)


def test_a_captured_training_step(shard):
    def program(device):
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(device)
        shard(model[0].weight, "y"), shard(model[2].weight, None, "y")
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            hidden = shard(model[:2](shard(x, "x")), "x", "y")
            model[2](hidden).square().mean().backward()
            optimizer.step()
            return hidden.detach()

        step = lazuli.capture(step) if device == "lazuli" else step
        return [step(torch.randn(4, 8).to(device)) for _ in range(12)], model[0].weight

    hiddens, weight = check_on_device(program)
    assert count("captured_calls") >= 8 and count("audits") > 0
    assert (spec_of(hiddens[-1]), spec_of(weight.grad)) == (("x", "y"), ("y", None))


@pytest.mark.parametrize("uses_the_result", [True, False])
def test_sharding_inside_a_compiled_function(mesh, uses_the_result):
    def function(x):
        y = x.tanh()
        if x.device.type == "lazuli":
            sharded = lazuli.shard(y, mesh, (None, "y"))
            y = sharded if uses_the_result else y
        return y * 2

    def program(device):
        x = torch.randn(4, 8).to(device).requires_grad_()
        y = (compile_with_lazuli(function, fullgraph=True) if device == "lazuli" else function)(x)
        return y, torch.autograd.grad(y.sum(), x)

    assert spec_of(check_on_device(program)[0]) == (None, "y")


def test_a_meta_model_is_drawn_shard_by_shard(configure):
    configure(draws="counter")

    def program(shape, spec):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(64, 40), nn.Dropout())
        if shape:
            lazuli.shard(model[0].weight, lazuli.Mesh(shape, ("x", "y")), spec)
        torch.manual_seed(0)
        model.to_empty(device="lazuli")[0].reset_parameters()
        with lazuli.explain() as report:
            lazuli.sync()
        assert report.collectives == [] and count("xla_bytes_uploaded") < 1 << 12
        assert not shape or spec_of(model[0].weight) == spec
        return model[0].weight.detach().cpu(), model(torch.ones(8, 64, device="lazuli")).cpu()

    wanted = program(None, None)
    for shape, spec in (((2, 4), ("x", "y")), ((8, 1), (None, "x"))):
        lazuli.metrics.reset()
        weight, output = program(shape, spec)
        assert torch.equal(weight, wanted[0]) and torch.equal(output == 0, wanted[1] == 0)


def test_no_device_holds_a_whole_weight_while_it_is_drawn():
    source = """
        import resource, torch, lazuli
        from torch import nn

        def peak_after(size):
            with torch.device("meta"):
                layer = nn.Linear(size, size, bias=False)
            lazuli.shard(layer.weight, lazuli.Mesh((2, 4), ("x", "y")), ("x", "y"))
            layer.reset_parameters()
            torch.accelerator.synchronize()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

        print((-peak_after(64) + peak_after(8192)) / (4 * 8192**2))
    """
    settings = {"LAZULI_BACKEND": "xla", "LAZULI_DRAWS": "counter", "CPU_NUM_DEVICES": "8"}
    assert float(run_python(source, JAX_PLATFORMS="cpu", **settings)) < 1.3


def test_attention_by_matmuls_needs_no_collective(shard):
    def program(device):
        q, k, v = (shard(torch.randn(4, 8, 5, 6).to(device), "x", "y") for _ in range(3))
        weight = torch.randn(3, 6).to(device)
        return F.linear((q @ k.mT).softmax(-1) @ v, weight)[..., 1:] + 1

    with lazuli.explain() as report:
        assert spec_of(check_on_device(program)) == ("x", "y", None, None)
    assert report.collectives == []


def test_explain_lists_collectives(shard, tmp_path):
    a = shard(torch.randn(16, 8).to("lazuli"), None, "y")
    with lazuli.explain() as report:
        product = a @ a.T
        assert "sdy.sharding" in lazuli.ir(product, format="stablehlo")
        lazuli.sync()
    (found,) = report.collectives
    assert (found.kind, found.bytes, found.operator) == ("all-reduce", 16 * 16 * 4, "aten::mm")
    assert os.path.basename(found.line).startswith("test_sharding.py:")
    assert f"1.0 kB  all-reduce for aten::mm at {found.line}" in report.text()
    report.save_html(tmp_path / "report.html")
    assert "all-reduce" in (tmp_path / "report.html").read_text()


def test_explain_names_a_changed_sharding(shard):
    with lazuli.explain() as report:
        for spec in "xy":
            shard(torch.ones(8, 5).to("lazuli"), spec).cos().cpu()
    assert [recompile.cause for recompile in report.recompiles] == ["sharding"]


def test_a_drawing(shard):
    assert lazuli.sharding(shard(torch.ones(3, 2).to("lazuli"), "x")).draw().splitlines() == [
        "+--------------------+",
        "|     [0:2, 0:2]     |",
        "| devices 0, 1, 2, 3 |",
        "+--------------------+",
        "|     [2:3, 0:2]     |",
        "| devices 4, 5, 6, 7 |",
        "+--------------------+",
    ]


@pytest.mark.parametrize(
    ("shape", "names", "message"),
    [
        ((2, 3), ("x", "y"), "has 6 devices, but it needs all of XLA's 8"),
        ((-1, 3), ("x", "y"), "8 devices do not make"),
        ((2, 4), ("x",), "needs 2 names"),
        ((2, 4), ("x", "x"), "two axes with the name 'x'"),
        ((8,), ('x"]',), "letters, digits"),
        ((0, 8), ("x", "y"), "positive sizes"),
        ((2.0, 4), ("x", "y"), "whole numbers"),
    ],
)
def test_a_bad_mesh(shape, names, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lazuli.Mesh(shape, names)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("z",), r"no axis 'z'; its axes are \('x', 'y'\)"),
        (("x", ("y", "x")), "uses the axis 'x' twice"),
        ((None, None, "x"), "3 entries, but the tensor has 2 dimensions"),
        ({"x": 0}, "a spec is a tuple"),
    ],
)
def test_a_bad_spec(mesh, spec, message):
    x = torch.ones(4, 4).to("lazuli")
    with pytest.raises((ValueError, TypeError), match=message):
        lazuli.shard(x, mesh, spec)
    assert lazuli.sharding(x) is None


def test_what_is_needed_first(mesh, configure):
    with pytest.raises(ValueError, match="is on cpu"):
        lazuli.shard(torch.ones(4), mesh, "x")
    x = lazuli.shard(torch.ones(8).to("lazuli"), lazuli.Mesh(-1, "all"), "all")
    configure(backend="cpu")
    with pytest.raises(RuntimeError, match="LAZULI_BACKEND=xla"):
        lazuli.shard(x, lazuli.Mesh((3,), ("x",)), "x")
    assert x.add_(1).tolist() == [2] * 8


def test_a_checkpoint_of_uneven_shards_and_views(shard, tmp_path):
    def state(make, spec, other):
        return {
            "uneven": shard(make(7, 5).to("lazuli"), *spec),
            "turned": shard(make(3, 8).bfloat16().to("lazuli").t(), *other),
            "plain": make(3).to("lazuli"),
        }

    wanted = state(torch.randn, ("y", "x"), ("x",))
    dcp.save(wanted, checkpoint_id=tmp_path)
    for got in (state(torch.zeros, (None, ("x", "y")), ("y", "x")), {"uneven": torch.zeros(7, 5)}):
        dcp.load(got, checkpoint_id=tmp_path)
        assert_same(got, {name: wanted[name].cpu() for name in got}, 0)


def test_planning_a_load_writes_nothing(shard, tmp_path):
    x = shard(torch.arange(8.0).to("lazuli"), "y")
    dcp.save({"x": x}, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner({"x": x}, dcp.FileSystemReader(tmp_path).read_metadata())
    assert len(planner.create_local_plan().items) == 4
    dcp.load({"x": torch.zeros(8)}, checkpoint_id=tmp_path)
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("victim", ["_write_item", "FileSystem.rename"])
def test_an_interrupted_save_leaves_the_last_checkpoint(shard, tmp_path, monkeypatch, victim):
    def fail(*_, **__):
        raise OSError("the disk is full")

    def state(value):
        return {"w": shard(torch.full((8, 4), value).to("lazuli"), "y")}

    dcp.save(state(1.0), checkpoint_id=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(BaseException, match="disk is full"):
        patch.setattr(f"torch.distributed.checkpoint.filesystem.{victim}", fail)
        dcp.save(state(2.0), checkpoint_id=tmp_path)
    for value in (1.0, 3.0):
        dcp.load(got := state(0.0), checkpoint_id=tmp_path)
        assert got["w"].eq(value).all()
        dcp.save(state(3.0), checkpoint_id=tmp_path)
    assert len(list(tmp_path.glob("*.distcp"))) == 1


def test_random_programs_match_eager():
    assert fuzzer.reports("aliasing", range(40), "sharded") == []
    assert fuzzer.reports("network", range(8), "sharded") == []
    assert fuzzer.reports("even", range(30), "sharded") == []
