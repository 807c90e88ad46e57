"""The two ways into the decoding loop: plain `generate`, and `lazuli.generate`."""

import contextlib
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
from _lazuli.capture.observer import Abandoned
from _lazuli.generation.cache import has_fixed_shapes
from _lazuli.generation.conversation import Conversation, Stamp, can_go_on, prompt_of
from _lazuli.generation.decoding import Decoding, Step, cache_name, why_no_fixed_step
from _lazuli.generation.lookout import Lookout, Tripwire
from _lazuli.settings import Config

# Arguments of the loop, and not of the model.
_OF_THE_LOOP = (
    "logits_processor",
    "stopping_criteria",
    "generation_config",
    "synced_gpus",
    "streamer",
)


def _compiles_slowly() -> bool:
    """The CPU plans a longer cache in less time than masking the unused part of ours takes."""
    return Config().backend == "xla"


def plain(sample: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's Python runs for every token."""

    def step(inputs: dict[str, Any], around_python: Callable[[], Any]) -> tuple[Any, bool]:
        with around_python():
            return model(**inputs), False

    keeps_cache = (
        not _compiles_slowly()
        or why_no_fixed_step(model, kwargs["generation_config"], kwargs)
        or has_fixed_shapes(kwargs[cache_name(kwargs)])
    )
    return Decoding(model, None if keeps_cache else lambda: step).run(sample, *args, **kwargs)


class _Memory:
    """What a model keeps between generations. A copy of the model starts without it."""

    def __init__(self, model: Any) -> None:
        self.replays = Replays(model, self.say, raises=False)
        self.conversation: Conversation | None = None
        self._model_name = type(model).__name__
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logging.getLogger("lazuli").warning(
                "lazuli: generate falls back to Transformers' plain loop for %s: %s.",
                *(self._model_name, reason),
            )


class _Turn:
    """One call of `lazuli.generate`. It follows whether one and the same model filled the cache."""

    def __init__(self, model: Any, memory: _Memory) -> None:
        self._model, self._memory = model, memory
        self._stamp = Stamp.of(model, memory.replays.last)
        self._fed: list[torch.Tensor] = []
        self._is_steady = True

    def run(self, sample: Callable[..., Any], tokens: torch.Tensor, kwargs: dict[str, Any]) -> Any:
        last, self._memory.conversation = self._memory.conversation, None
        name, prompt = cache_name(kwargs), _prompt(tokens, kwargs)
        is_valid = last is not None and self._stamp is not None and last.stamp == self._stamp
        cache = last.cache_for(prompt) if last and is_valid and prompt is not None else None
        del last
        if cache is not None:
            # Code of the user's has to be given the whole prompt.
            with contextlib.suppress(Abandoned):
                return self._decode(sample, tokens, kwargs | {name: cache}, prompt, Tripwire())
        return self._decode(sample, tokens, kwargs, prompt, Lookout(allows_hooks=True))

    def _decode(
        self,
        sample: Callable[..., Any],
        tokens: torch.Tensor,
        kwargs: dict[str, Any],
        prompt: torch.Tensor | None,
        lookout: Lookout,
    ) -> Any:
        decoding = Decoding(self._model, self._new_step, self._memory.say, lookout)
        result = decoding.run(sample, tokens, **kwargs)
        # A cache that is returned belongs to the caller.
        if prompt is None or not isinstance(result, torch.Tensor) or decoding.has_met_user_code:
            return result
        stamp = Stamp.of(self._model, self._memory.replays.last)
        # Only callbacks can have changed the model, and only an earlier stamp can tell.
        is_same = not decoding.between_tokens.found or (
            self._stamp and self._stamp == Stamp.of(self._model, self._stamp.replay())
        )
        is_whole = len(self._fed) == result.shape[1] - tokens.shape[1] - 1
        cache = kwargs[cache_name(kwargs)]
        if stamp and is_same and is_whole and self._is_steady and can_go_on(self._model, cache):
            self._memory.conversation = Conversation.after(prompt, self._fed, cache, stamp)
        return result

    def _new_step(self) -> Step:
        """The hundreds of attributes of the cache are looked at only until there is a replay."""
        of_cache: Arguments | None = None
        replays = self._memory.replays

        def step(inputs: dict[str, Any], around_python: Callable[[], Any]) -> tuple[Any, bool]:
            nonlocal of_cache
            name, others = cache_name(inputs), inputs.copy()
            cache = {name: others.pop(name)}
            vouched = of_cache and of_cache.followed_by(others)
            outputs = replays.call((), cache | others, False, vouched, around_python)
            of_cache = (of_cache or Arguments((), cache)) if replays.last else None
            self._fed += [inputs["input_ids"]] if "input_ids" in inputs else []
            if self._stamp and replays.last is not self._stamp.replay():
                self._is_steady = self._is_steady and self._stamp.holds()
            return outputs, replays.last is not None

        return step


def _prompt(tokens: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """None if the call can neither go on from the last turn's cache, nor leave its own."""
    name = cache_name(kwargs)
    cache = kwargs[name]
    is_ours = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    if not is_ours or kwargs["generation_config"].prefill_chunk_size is not None:
        return None
    return prompt_of(tokens, {k: v for k, v in kwargs.items() if k not in (name, *_OF_THE_LOOP)})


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
    return _Turn(model, memory).run(inspect.unwrap(method), tokens, kwargs)
