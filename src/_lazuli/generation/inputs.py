"""Gives a step the loop's inputs in fixed shapes, so that it can make its masks itself."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import GenerationMixin

from _lazuli.generation.cache import GrowingCache, cache_name, can_rewind
from _lazuli.settings import Config

# Arguments of the loop, and not of the model.
OF_THE_LOOP = (
    *("logits_processor", "stopping_criteria", "generation_config"),
    *("synced_gpus", "streamer", "tokenizer", "assistant_model"),
)
# Nothing else grows with the text, or depends on a token's place in it.
_KNOWN = {"attention_mask", "position_ids", "decoder_attention_mask", "decoder_position_ids"}
_KNOWN |= {"encoder_outputs", "use_cache", "logits_to_keep", "output_hidden_states"}
_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")

Refill = Callable[[torch.Tensor, dict[str, Any]], None]  # It takes the tokens and the options.


def forward(
    model: Any, is_unprepared: bool = False, rewound: torch.Tensor | None = None, **inputs: Any
) -> Any:
    """What a step runs. `rewound` is the number of tokens that the cache is to forget first."""
    if rewound is not None:
        cache = inputs[cache_name(inputs)]
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            if layer.is_initialized:
                layer.cumulative_length.sub_(rewound)
    if is_unprepared:
        returns_dict = inputs.pop("return_dict", True)
        inputs = model.prepare_inputs_for_generation(**inputs) | {"return_dict": returns_dict}
    return model(**inputs)


def have_fixed_shapes(model: Any, options: dict[str, Any]) -> bool:
    """Whether `FixedInputs` serves a loop with these arguments."""
    name = cache_name(options)
    given = {key for key, value in options.items() if value is not None} - {name, *OF_THE_LOOP}
    return (
        Config().backend == "cpu"
        and given <= _KNOWN
        and all(
            options[key].dim() == 2 and options[key].dtype != torch.bfloat16  # NumPy lacks it.
            for key in given
            if key.endswith(("_mask", "_ids"))
        )
        and can_rewind(options[name])
        and all(
            getattr(getattr(model, method), "__func__", None) is getattr(GenerationMixin, method)
            for method in _METHODS
        )
    )


class FixedInputs:
    """Between steps, the mask and the positions grow on the host."""

    def __init__(self, model: Any) -> None:
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._mask, self._positions = f"{prefix}attention_mask", f"{prefix}position_ids"
        self._reads_text = bool(prefix) and model.main_input_name == "input_ids"
        self._source: dict[str, Any] | None = None

    def move(self, options: dict[str, Any], device: str) -> None:
        for name in (self._mask, self._positions):
            if options.get(name) is not None:
                options[name] = options[name].to(device)

    def advance(self, options: dict[str, Any]) -> None:
        """By one token, as `_update_model_kwargs_for_generation` would in ten times the time."""
        for name in (self._mask, self._positions):
            if options.get(name) is not None:
                old = options[name].numpy()
                new = np.ones_like(old[:, :1]) if name == self._mask else old[:, -1:] + 1
                options[name] = torch.from_numpy(np.concatenate([old, new], 1))

    def refillable(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], "Refill"]:
        """Inputs like those of a step with no draft, and what writes a later token's into them."""
        names = [n for n in ("input_ids", self._mask, self._positions) if inputs.get(n) is not None]
        staged = {name: inputs[name].cpu() for name in names}
        arrays = {name: tensor.numpy() for name, tensor in staged.items()}
        own = {name: tensor.to("lazuli") for name, tensor in staged.items()}

        def refill(tokens: torch.Tensor, options: dict[str, Any]) -> None:
            for name, array in arrays.items():
                now = (tokens if name == "input_ids" else options[name]).numpy()
                if name == self._mask:
                    array[:, : now.shape[1]] = now
                else:
                    array[:] = now[:, -1:]
                own[name].copy_(staged[name])

        return inputs | own, refill

    def of(
        self,
        tokens: torch.Tensor,
        options: dict[str, Any],
        growing: GrowingCache,
        draft: Sequence[int] = (),
    ) -> dict[str, Any]:
        """For the last of the tokens, and a draft of those that follow it."""
        if self._source is None:
            self._source = self._padded_source(options, growing) if self._reads_text else {}
        inputs = options | self._source | {cache_name(options): growing.cache}
        last = tokens[:, -1:]
        mask, positions = inputs.get(self._mask), inputs.get(self._positions)
        if positions is not None:
            positions = positions[:, -1:]
        if draft:
            count = 1 + len(draft)
            last = torch.cat([last.cpu(), torch.tensor([draft], device="cpu")], 1)
            if positions is not None:
                positions = positions + torch.arange(count, device="cpu")
            if mask is not None:
                mask = F.pad(mask, (0, len(draft)), value=1)
            for name in inputs.keys() & {"next_sequence_length", "logits_to_keep"}:
                inputs[name] = count
        if mask is not None:
            mask = F.pad(mask, (0, max(growing.capacity - mask.shape[1], 0)))
        for name, value in (("input_ids", last), (self._mask, mask), (self._positions, positions)):
            if value is not None:
                inputs[name] = value.to("lazuli", copy=True, memory_format=torch.contiguous_format)
        return inputs | {"is_unprepared": True}

    @staticmethod
    def _padded_source(options: dict[str, Any], growing: GrowingCache) -> dict[str, Any]:
        """As in a batch with a longer one, so that a step serves sources of many lengths."""
        encoded, mask = options.get("encoder_outputs"), options.get("attention_mask")
        if not isinstance(encoded, dict) or list(encoded) != ["last_hidden_state"]:
            return {}
        states = encoded["last_hidden_state"]
        mask = torch.ones(states.shape[:2], device="cpu") if mask is None else mask.cpu()
        if mask.shape != states.shape[:2] or not mask.bool().any(1).all():
            return {}
        added = growing.pad_source(states.shape[1])
        encoded = copy.copy(encoded)
        encoded["last_hidden_state"] = F.pad(states, (0, 0, 0, added))
        mask = F.pad(mask.long(), (0, added)).to("lazuli")
        return {"encoder_outputs": encoded, "attention_mask": mask}
