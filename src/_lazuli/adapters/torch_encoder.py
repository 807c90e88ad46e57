"""`nn.TransformerEncoder`'s path through nested tensors, which the device does not have.

That path skips the padded positions, and gives zeros for them. Here they are computed and zeroed.
"""

import functools
import types
from typing import Any

import torch

from _lazuli.adapters.patching import Adapter, replace
from _lazuli.versions import TORCH_RELEASES


class _LayersAlone:
    norm = None
    use_nested_tensor = False

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)


def _would_nest(encoder: Any, src: torch.Tensor) -> bool:
    """Given a padding mask alone, and apart from what that holds."""
    if torch.compiler.is_compiling() or src.device.type != "lazuli" or src.dim() != 3:
        return False
    layer = encoder.layers[0]
    if layer.training or not getattr(encoder, "use_nested_tensor", False):
        return False
    parts = layer.self_attn, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    tensors = src, *(weight for part in parts for weight in part.parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not torch.overrides.has_torch_function(tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )


def _encode(
    forward: Any,
    encoder: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Any:
    if src_key_padding_mask is None or mask is not None or not _would_nest(encoder, src):
        return forward(encoder, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    has_gaps = (padding[:, :-1] & ~padding[:, 1:]).any()
    if not getattr(encoder, "mask_check", True) and has_gaps:
        raise ValueError("with mask_check=False, lazuli needs all padding to come last")
    output = forward(_LayersAlone(encoder), src, None, src_key_padding_mask, is_causal)
    output = output.masked_fill((padding & ~has_gaps).unsqueeze(-1), 0)
    return output if encoder.norm is None else encoder.norm(output)


def _adapt(module: Any) -> None:
    original = module.TransformerEncoder.forward
    encode = functools.partial(_encode, original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return encode(self, *args, **kwargs)

    # TorchScript compiles the original's source, and looks up its names in this one's globals.
    scriptable = types.FunctionType(forward.__code__, vars(module), closure=forward.__closure__)
    replace(module.TransformerEncoder, "forward", functools.wraps(original)(scriptable))


ADAPTERS = [
    Adapter("TransformerEncoder's padding", "torch.nn.modules.transformer", TORCH_RELEASES, _adapt)
]
