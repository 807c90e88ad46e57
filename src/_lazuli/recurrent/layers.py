"""Stands in for ATen's recurrent layers, which would record a dozen operators for each position.

Only the state's own product has to wait for the position before it. The input's, and both weights'
gradients, are single products over the whole sequence.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn import functional as F

from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.recurrent import cells
from _lazuli.settings import Config

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# Below this, a few more operators cost less than packing the weight again at each call.
_FEWEST_STEPS = 4

_config = Config()
_library = torch.library.Library("aten", "IMPL")


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        states, hidden = torch.ops.lazuli._recurrence.default(*arguments)
        ctx.save_for_backward(*arguments[:5], states, hidden)
        ctx.options = arguments[5:]
        return states

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, first, weight, bias, mask, states, hidden = ctx.saved_tensors
        reverse = ctx.options[1]
        before = torch.cat([states[1:], first[None]] if reverse else [first[None], states[:-1]])
        run: Any = torch.ops.lazuli._recurrence_backward.default
        if torch.is_grad_enabled():  # For a second derivative.
            run, hidden = cells.backward, cells.times_weight(before, weight, bias)
        of_input, of_hidden, of_first = run(grad, input, hidden, before, weight, mask, *ctx.options)
        of_weight = of_bias = None
        if ctx.needs_input_grad[2]:
            product = of_hidden.flatten(0, 1).flatten(1).T @ before[:, :, 0].flatten(0, 1)
            of_weight = _by_gate(product)
        if ctx.needs_input_grad[3]:
            of_bias = of_hidden.sum((0, 1))
        return of_input, of_first, of_weight, of_bias, None, None, None


def _by_gate(weight: Tensor) -> Tensor:
    units = weight.size(1)
    return weight.view(-1, units, units).permute(2, 0, 1)


class _Stretch:
    """Some positions of a packed sequence. They run padded to the first one's batch, masked."""

    def __init__(self, batch_sizes: list[int], device: torch.device) -> None:
        self.batch, self.rows = batch_sizes[0], sum(batch_sizes)
        sizes = torch.tensor(batch_sizes, device="cpu")
        mask = torch.arange(self.batch, device="cpu") < sizes[:, None]
        self.mask = mask[..., None, None].to(device)
        self._rows = mask.flatten().nonzero().flatten().to(device)

    def padded(self, rows: Tensor) -> Tensor:
        blank = rows.new_zeros(self.mask.numel(), *rows.shape[1:])
        return blank.index_copy(0, self._rows, rows).unflatten(0, self.mask.shape[:2])

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._rows)


def _stretches(sizes: list[int], device: torch.device) -> list[_Stretch]:
    """A new one starts where the batch has halved, if that spares much. So the padded rows are at
    most three times the real ones, and the stretches are few."""
    starts, rows = [0], sum(sizes)
    for position, size in enumerate(sizes):
        idle = sizes[starts[-1]] - size
        if idle >= size and 2 * idle * (len(sizes) - position) > rows:
            starts.append(position)
    return [_Stretch(sizes[a:b], device) for a, b in itertools.pairwise([*starts, len(sizes)])]


def _direction(
    cell: str,
    x: Tensor,
    state: Tensor,
    weights: Sequence[Tensor],
    stretches: list[_Stretch],
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last state."""
    input_bias, bias = (
        (weights[2], weights[3].view(_GATES[cell], -1)) if weights[2:] else (None,) * 2
    )
    input = F.linear(x, weights[0], input_bias).unflatten(-1, (_GATES[cell], -1))
    weight = _by_gate(weights[1].contiguous())

    def run(input: Tensor, first: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        states = _Recurrence.apply(input, first, weight, bias, mask, cell, reverse)
        return states[:, :, 0], states[0 if reverse else -1]

    if not stretches:
        return run(input, state, None)
    outputs, order = [], -1 if reverse else 1
    parts = input.split([stretch.rows for stretch in stretches]) if stretches[1:] else [input]
    for stretch, part in zip(stretches[::order], parts[::order], strict=True):
        is_whole = stretch.batch == len(state)
        first = state if is_whole else state[: stretch.batch]
        output, last = run(stretch.padded(part), first, stretch.mask)
        outputs.append(stretch.packed(output))
        state = last if is_whole else torch.cat([last, state[stretch.batch :]])
    return torch.cat(outputs[::order]) if outputs[1:] else outputs[0], state


def _is_traced(tensors: Sequence[Tensor]) -> bool:
    return any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].dtype in _TYPES and all(
        (t.dtype, t.device) == (tensors[0].dtype, tensors[0].device) and t.numel() > 0
        for t in tensors
    )


def _is_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing looks at the call that needs more of the two operators than they have."""
    return (
        _config.backend != "xla"
        and not torch.is_autocast_enabled("lazuli")
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch.jit.is_tracing()
        and forward_ad._current_level < 0
        and _are_alike(tensors)
    )


def _fits(
    cell: str,
    x: Tensor,
    batch: int,
    first: Sequence[Tensor],
    weights: list[Sequence[Tensor]],
    ways: int,
) -> bool:
    """Whether the sizes are those of a layer without projections. ATen has errors for the rest."""
    units = first[0].size(-1)
    rows = _GATES[cell] * units
    widths = [x.size(-1)] * ways + [units * ways] * (len(weights) - ways)
    return (
        len(first) == (2 if cell == "lstm" else 1)
        and all(part.shape == (len(weights), batch, units) for part in first)
        and all(
            [w.shape for w in own] == [(rows, width), (rows, units), (rows,), (rows,)][: len(own)]
            for own, width in zip(weights, widths, strict=True)
        )
    )


def _layers(
    cell: str, is_packed: bool, x: Tensor, *arguments: Any, accepts: Any = _is_ordinary
) -> tuple[Tensor, ...] | None:
    """None if the call is left to ATen."""
    batch_sizes, arguments = (arguments[0], arguments[1:]) if is_packed else (None, arguments)
    first, parameters, has_biases, layers, dropout, train, bidirectional, *batch_first = arguments
    first = first if cell == "lstm" else [first]
    ways, each = 1 + bidirectional, 4 if has_biases else 2
    if x.dim() != 3 - is_packed or not accepts([x, *first, *parameters]):
        return None
    if batch_sizes is None:
        x = x.transpose(0, 1) if batch_first[0] else x
        steps, batch = x.shape[:2]
    else:
        sizes = batch_sizes.tolist() if batch_sizes.dim() == 1 and batch_sizes.is_cpu else []
        is_valid = sum(sizes) == len(x) and sizes == sorted(sizes, reverse=True) and sizes[-1] > 0
        steps, batch = (len(sizes), sizes[0]) if is_valid else (0, 0)
    weights = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    if steps < _FEWEST_STEPS or layers < 1 or len(parameters) != layers * ways * each:
        return None
    if not _fits(cell, x, batch, first, weights, ways):
        return None

    stretches = [] if batch_sizes is None else _stretches(sizes, x.device)
    states, last = torch.stack(first, 2), []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer > 0 and dropout else x
        outputs = []
        for i in range(layer * ways, (layer + 1) * ways):
            output, state = _direction(cell, x, states[i], weights[i], stretches, i > layer * ways)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1)
    x = x.transpose(0, 1) if any(batch_first) else x
    return x, *(torch.stack([state[:, part] for state in last]) for part in range(len(first)))


def traced_layers(cell: str, *arguments: Any) -> tuple[Tensor, ...] | None:
    """For the tracer of packages, which knows the operator. None if the call is left to ATen."""
    if torch.is_autocast_enabled(arguments[0].device.type):
        return None
    return _layers(cell, False, *arguments, accepts=_are_alike)


def _kernel(cell: str, operator: OpOverload) -> Callable[..., Any]:
    run = functools.partial(_layers, cell, operator._overloadname == "data")

    @hidden_from_dynamo
    def kernel(*arguments: Any) -> Any:
        if _is_traced(
            torch.utils._pytree.tree_leaves([a for a in arguments if isinstance(a, Tensor | list)])
        ):
            return operator.decompose(*arguments)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return run(*arguments) or operator._op_dk(composite, *arguments)

    return kernel


def serve_the_device() -> None:
    for cell in _GATES:
        packet = getattr(torch.ops.aten, cell)
        for operator in (packet.input, packet.data):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _library.impl(operator, _kernel(cell, operator), key)
