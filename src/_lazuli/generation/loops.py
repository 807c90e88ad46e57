"""The two ways into the decoding loop: plain `generate`, and `lazuli.generate`."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicCache
from transformers.generation.utils import GENERATION_MODES_MAPPING

from _lazuli.capture.arguments import Arguments
from _lazuli.capture.function import Replays
from _lazuli.generation.cache import has_fixed_shapes
from _lazuli.generation.conversation import Conversation, prompt_of
from _lazuli.generation.decoding import Step, cache_name, decode, why_no_fixed_step
from _lazuli.quantization.matrix import QuantizedMatrix

_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.", "_lazuli.")
# Arguments of the loop, and not of the model.
_OF_THE_LOOP = (
    "logits_processor",
    "stopping_criteria",
    "generation_config",
    "synced_gpus",
    "streamer",
)


def _is_foreign(function: object) -> bool:
    return not (getattr(function, "__module__", None) or "").startswith(_LIBRARIES)


def _has_foreign_code(model: Any) -> bool:
    """Whether code that may count on the dynamic cache could see ours, or the attention weights."""
    for module in model.modules():
        # A module without parts is given no cache.
        has_parts = any(type(part) is not QuantizedMatrix for part in module._modules.values())
        if has_parts and _is_foreign(type(module).forward):
            return True
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if module is not model and ("forward" in vars(module) or any(map(_is_foreign, hooks))):
            return True
    return _is_foreign(model.prepare_inputs_for_generation)


def plain(sample: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's Python runs for every token. Whoever may look at the cache gets the usual one."""
    config = kwargs["generation_config"]
    keeps_cache = (
        why_no_fixed_step(model, config, kwargs)
        or has_fixed_shapes(kwargs[cache_name(kwargs)])
        or _has_foreign_code(model)
    )
    return decode(sample, model, None if keeps_cache else lambda: model, *args, **kwargs)


class _Memory:
    """What a model keeps between generations. A copy of the model starts without it."""

    def __init__(self, model: Any) -> None:
        self.replays = Replays(model, self.say, raises=False)
        self.conversation: Conversation | None = None
        self._model_name = type(model).__name__
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def new_step(self) -> Step:
        """The thousands of attributes of the model and of its cache are looked at only until a
        replay has been found."""
        of_cache: Arguments | None = None

        def step(**inputs: Any) -> Any:
            nonlocal of_cache
            name = cache_name(inputs)
            cache = {name: inputs.pop(name)}
            vouched = of_cache and of_cache.followed_by(inputs)
            outputs = self.replays.call((), cache | inputs, arguments=vouched)
            of_cache = (of_cache or Arguments((), cache)) if self.replays.last else None
            return outputs

        return step

    def stamp(self) -> Any:
        """It stays the same for as long as the last step would give the same again."""
        replay = self.replays.last
        if replay is None or not replay.guards.hold() or replay.capture.is_stale():
            return None
        contents = replay.capture.stamp()
        return None if contents is None else (replay, contents)

    def say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logging.getLogger("lazuli").warning(
                "lazuli: generate falls back to Transformers' plain loop for %s: %s.",
                *(self._model_name, reason),
            )


def _method(model: Any, config: GenerationConfig, inputs: dict[str, Any]) -> Callable[..., Any]:
    mode = config.get_generation_mode(inputs.get("assistant_model"))
    method: Callable[..., Any] | None = getattr(type(model), GENERATION_MODES_MAPPING[mode], None)
    if method is None:
        raise ValueError(
            f"lazuli.generate cannot do {mode.value}, which Transformers loads by name"
        )
    return method


def captured(model: Any, tokens: torch.Tensor, inputs_tensor: Any, **kwargs: Any) -> Any:
    memory = vars(model).get("_lazuli_generation") or _Memory(model)
    vars(model)["_lazuli_generation"] = memory
    config = kwargs["generation_config"]
    method = _method(model, config, kwargs)
    if model.device.type != "lazuli":
        reason = f"it is on {model.device}"
    elif method is not GenerationMixin._sample:
        reason = f"it decodes with {method.__qualname__}"
    else:
        reason = why_no_fixed_step(model, config, kwargs)
    if reason:
        memory.say(reason)
        if "inputs_tensor" in inspect.signature(method).parameters:
            kwargs["inputs_tensor"] = inputs_tensor
        return method(model, tokens, **kwargs)

    kwargs.pop("tokenizer", None)  # The stopping criteria have it.
    name = cache_name(kwargs)
    # Dropout would draw other numbers for a shorter prompt.
    is_training = any(module.training for module in model.modules())
    prompt = None if is_training else _resume(memory, tokens, name, kwargs)
    result = decode(inspect.unwrap(method), model, memory.new_step, tokens, **kwargs)
    # A cache that is returned belongs to the caller.
    if prompt is not None and isinstance(result, torch.Tensor):
        stamp = memory.stamp()
        if stamp is not None:
            memory.conversation = Conversation.after(prompt, result, kwargs[name], stamp)
    return result


def _resume(
    memory: _Memory, tokens: torch.Tensor, name: str, kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """Puts the last turn's cache in `kwargs` if it serves. Returns None if no cache could."""
    last, memory.conversation = memory.conversation, None
    cache = kwargs[name]
    is_ours = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    if not is_ours or kwargs["generation_config"].prefill_chunk_size is not None:
        return None
    inputs = {key: value for key, value in kwargs.items() if key not in (name, *_OF_THE_LOOP)}
    prompt = prompt_of(tokens, inputs)
    if prompt is not None and last is not None and last.stamp == memory.stamp():
        reused = last.cache_for(prompt)
        kwargs[name] = cache if reused is None else reused
    return prompt
