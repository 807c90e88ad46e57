"""Errors are eager's, and leave what eager leaves."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazuli
from support.compare import assert_same, check_on_device, count

MISTAKES = {
    "shapes": lambda x: x + x[:2],
    "large shapes": lambda x: x.expand(5000, 4) @ x.expand(5000, 4),
    "dtypes": lambda x: x @ x.long(),
    "casting": lambda x: x.long().add_(0.5),
    "dimension": lambda x: x.sum(3),
    "overflow": lambda x: (x.to(torch.uint8).fill_(7), x.to(torch.uint8).fill_(300)),
    "zero divisor": lambda x: (x.long() // 2, x.long() // 0),
    "overlap": lambda x: x[1:].add_(x[:-1]),
    "expanded": lambda x: x.expand(2, 4).add_(1),
    "computed index": lambda x: x[torch.tensor([4]).to(x.device)],
    "computed row": lambda x: F.embedding(torch.tensor([-1]).to(x.device), x.view(2, 2)),
}


def raised(thunk):
    with pytest.raises(Exception) as caught:
        thunk()
    return caught.type


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_eagers_error_at_the_call(name):
    check_on_device(lambda device: raised(lambda: MISTAKES[name](torch.ones(4).to(device))))


@pytest.mark.parametrize("mistake", [lambda x, i: x[i * 9], lambda x, i: x.long() % (i - 1)])
def test_a_late_error_names_its_line_and_spares_earlier_tensors(mistake):
    before, index = torch.ones(4).to("lazuli"), torch.ones(1, dtype=torch.long).to("lazuli")
    before.add_(1)
    made_in_time = before * 3
    mistake(before, index)  # Its result is dropped, but its error is not.
    before.add_(10)
    after = before + 1
    with pytest.raises(
        (IndexError, RuntimeError), match=r"aten::(index|remainder).*test_errors.py:\d+"
    ):
        lazuli.sync()
    assert before.tolist() == [2] * 4
    assert made_in_time.tolist() == [6] * 4
    with pytest.raises((IndexError, RuntimeError)):
        after.cpu()
    assert after.zero_().tolist() == [0] * 4


@pytest.mark.parametrize("labels_are", ["given", "pending", "from the model"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_bad_label_leaves_training_as_eager_does(labels_are, set_to_none):
    start = nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)
    )

    def program(device):
        model = copy.deepcopy(start).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        def step(last_label):
            optimizer.zero_grad(set_to_none)
            logits = model(torch.randn(4, 6).to(device))
            labels = torch.tensor([0, 1, 2, last_label]).to(device)
            if labels_are != "given":
                labels = labels + (0 if labels_are == "pending" else logits.argmax(1) * 0)
            F.cross_entropy(logits, labels).backward()
            optimizer.step()

        def state():
            return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

        step(1)
        error = raised(lambda: step(3))
        after_error = state()
        step(2)
        return error, after_error, state()

    check_on_device(program)


def test_mixing_devices_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"same device.*'other' of aten::add"):
        torch.ones(2).to("lazuli") + torch.ones(2)
    with pytest.raises(RuntimeError, match="only one lazuli device"):
        torch.ones(2, device="lazuli:1")


def test_quantized_and_nested_tensors_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="quantized"):
        torch.quantize_per_tensor(torch.ones(2).to("lazuli"), 1.0, 0, torch.qint8)
    with pytest.raises(NotImplementedError, match="nested"):
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).to("lazuli").relu()


def test_running_out_of_memory_loses_nothing():
    kept = torch.ones(4).to("lazuli").add_(1)
    huge = torch.ones(1 << 50, device="lazuli")
    with pytest.raises(RuntimeError, match="cannot allocate"):
        lazuli.sync()
    assert kept.tolist() == [2] * 4
    del huge


def test_strict_names_the_operator_its_types_and_the_line():
    x = torch.rand(3).to("lazuli")
    with (
        lazuli.strict(),
        pytest.raises(lazuli.FallbackError, match=r"aten::digamma\(f32\[3\]\).*test_errors.py:\d+"),
    ):
        x.digamma()
    with lazuli.strict():
        assert_same(x.sort()[0], x.cpu().sort()[0])
    assert lazuli.metrics.library_calls() == {"aten::sort": 1}


@pytest.mark.falls_back
def test_a_fallback_runs_in_the_step_is_counted_and_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING, logger="lazuli"):
        check_on_device(lambda device: (torch.rand(5).to(device) + 1).i0().mul(2).i0_() - 1)
        torch.rand(2).to("lazuli").i0()
    assert lazuli.metrics.fallbacks() == {"aten::i0": 2, "aten::i0_": 1}
    assert count("executions") == 1
    assert len([record for record in caplog.records if "aten::i0(" in record.getMessage()]) == 1


def test_indices_that_were_good_when_recorded_are_checked_again_once_written():
    table, rows = torch.arange(4.0).to("lazuli"), torch.tensor([1, 3]).to("lazuli")
    first = table[rows]
    assert "= check " not in lazuli.ir(first)
    rows += 1
    second = table[rows]
    assert "= check " in lazuli.ir(second)
    with pytest.raises(IndexError):
        second.tolist()
    assert first.tolist() == [1, 3]
