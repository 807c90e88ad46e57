"""Checks the entries of PyTorch's ModuleInfo database: the layers and losses of `torch.nn`."""

import copy
import functools

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

from support import samples

# The dtype of each check, and whether it trains.
CHECKS = {
    "train": (torch.float32, True),
    "train_float64": (torch.float64, True),
    "eval": (torch.float32, False),
}
ENTRIES = {info.name: info for info in module_db}


def _run(info, sample, dtype, training, device, in_double):
    """The outputs, the buffers afterwards and, in training, every gradient."""
    making = copy.deepcopy(sample.constructor_input)
    module = info.module_cls(*making.args, **making.kwargs)
    module.to(device, torch.float64 if in_double else dtype).train(training)
    calling = sample.forward_input
    args, kwargs = samples.copied((calling.args, calling.kwargs), device, in_double)
    with torch.set_grad_enabled(training):
        outputs = tree_leaves(module(*args, **kwargs))
    results = [*outputs, *module.buffers()]
    if training and any(torch.is_tensor(t) and t.requires_grad for t in outputs):
        results += samples.gradients(outputs, (args, kwargs, list(module.parameters())))
    return results


def checks_of(info):
    return [kind for kind, (dtype, _) in CHECKS.items() if dtype in info.dtypes]


def check(name, kind, most=None):
    """Runs one check of one entry, on at most `most` of its samples."""
    info, (dtype, training) = ENTRIES[name], CHECKS[kind]
    with samples.recording() as outcome:
        inputs = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=training, training=training
        )
        for sample in samples.spread((s for s in inputs if s.forward_input is not None), most):
            samples.check(functools.partial(_run, info, sample, dtype, training), outcome)
    return outcome
