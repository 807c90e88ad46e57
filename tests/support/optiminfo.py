"""Checks the entries of PyTorch's OptimizerInfo database: the optimizers of `torch.optim`."""

import copy
import functools

import torch
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves

from support import samples

# The options that select each implementation.
CHECKS = {"step": {}, "step_foreach": {"foreach": True}, "step_fused": {"fused": True}}
ENTRIES = {f"optim.{info.name}": info for info in optim_db}
# RAdam changes its rule at the sixth.
STEPS = 7


def _run(info, options, device, in_double):
    """The parameters and the optimizer's state, after some steps towards random targets."""
    dtype = torch.float64 if in_double else torch.float32
    # Muon takes only matrices.
    shapes = [(5, 7), (33, 2)] + [(19,)] * (info.name != "Muon")
    parameters = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    targets = [torch.randn(shape).to(device, dtype) for shape in shapes]
    optimizer = info.optim_cls(parameters, **copy.deepcopy(options))

    def closure():
        optimizer.zero_grad()
        loss = sum((p - t).square().sum() for p, t in zip(parameters, targets, strict=True))
        loss.backward()
        for parameter in parameters if info.only_supports_sparse_grads else ():
            parameter.grad = parameter.grad.to_sparse()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    if info.name == "LBFGS":  # Its state is differences of gradients, which end up as rounding.
        return parameters
    return [*parameters, *filter(torch.is_tensor, tree_leaves(optimizer.state_dict()["state"]))]


def checks_of(info):
    supported = {*info.supported_impls} - (
        {"fused"} if "cpu" not in info.supports_fused_on else set()
    )
    return [kind for kind, options in CHECKS.items() if options.keys() <= supported]


def check(name, kind, most=None):
    """Runs one check of one entry, on at most `most` of its sets of options."""
    info = ENTRIES[name]
    with samples.recording() as outcome:
        for sample in samples.spread(info.optim_inputs_func(device="cpu"), most):
            samples.check(functools.partial(_run, info, sample.kwargs | CHECKS[kind]), outcome)
    return outcome
