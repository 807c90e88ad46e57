"""The one function of `torch_xla.experimental.custom_kernel` that needs no Pallas."""

import torch

__all__ = ["repeat_with_fixed_output_size"]


def repeat_with_fixed_output_size(
    input: torch.Tensor, repeats: torch.Tensor, total_repeat_length: int
) -> torch.Tensor:
    """`repeat_interleave`, cut to the length or padded with the last input. It reads no value."""
    if input.dim() != 1 or input.shape != repeats.shape or len(input) == 0:
        raise ValueError(
            "input and repeats must be vectors of one length above 0, "
            f"not of shapes {list(input.shape)} and {list(repeats.shape)}"
        )
    positions = torch.arange(total_repeat_length, device=input.device)
    runs_ended = (repeats.cumsum(0)[:-1] <= positions[:, None]).sum(1)
    return input[runs_ended]
