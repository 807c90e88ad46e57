"""The two ways into the decoding loop: plain `generate`, and `lazuli.generate`."""

import contextlib
import functools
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
from _lazuli.generation.attention import serve_as_sdpa
from _lazuli.generation.cache import cache_name, can_rewind, has_fixed_shapes
from _lazuli.generation.conversation import Conversation, Stamp, can_go_on, prompt_of
from _lazuli.generation.decoding import (
    Decoding,
    Step,
    Stepped,
    leaving_little_spare,
    why_no_fixed_step,
)
from _lazuli.generation.drafts import Assistant, Drafts, Lookup
from _lazuli.generation.inputs import OF_THE_LOOP, forward, have_fixed_shapes
from _lazuli.generation.lookout import Lookout, Tripwire
from _lazuli.settings import Config

# Drafts that are not made by a lookup or by a plain language model.
_OTHER_DRAFTS = ("assistant_early_exit", "use_mtp", "speculation_type", "assistant_ensemble_weight")


def _compiles_slowly() -> bool:
    """The CPU plans a longer cache in less time than masking the unused part of ours takes."""
    return Config().backend == "xla"


def plain(sample: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's Python runs for every token."""

    def step(inputs: dict[str, Any], around_python: Callable[[], Any]) -> Stepped:
        with around_python():
            return model(**inputs), None

    keeps_cache = (
        not _compiles_slowly()
        or why_no_fixed_step(model, kwargs["generation_config"], kwargs)
        or has_fixed_shapes(kwargs[cache_name(kwargs)])
    )
    return Decoding(model, None if keeps_cache else lambda: step).run(sample, *args, **kwargs)


class _Memory:
    """What a model keeps between generations. A copy of the model starts without it."""

    def __init__(self, model: Any) -> None:
        self.replays = Replays(functools.partial(forward, model), self.say, raises=False)
        self.conversation: Conversation | None = None
        self._model_name = type(model).__name__
        self._said: set[str] = set()

    @classmethod
    def of(cls, model: Any) -> "_Memory":
        memory = vars(model)["_lazuli_generation"] = vars(model).get("_lazuli_generation") or cls(
            model
        )
        return memory

    def new_step(self) -> Step:
        """The hundreds of attributes of a cache are looked at only until there is a replay."""
        of_cache: Arguments | None = None

        def split(inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
            name, others = cache_name(inputs), inputs.copy()
            return {name: others.pop(name)}, others

        def repeater(inputs: dict[str, Any]) -> Callable[[], Any]:
            assert of_cache is not None
            return self.replays.repeater(of_cache.followed_by(split(inputs)[1]))

        def step(inputs: dict[str, Any], around_python: Callable[[], Any]) -> Stepped:
            nonlocal of_cache
            cache, others = split(inputs)
            vouched = of_cache and of_cache.followed_by(others)
            outputs = self.replays.call((), cache | others, False, vouched, around_python)
            of_cache = (of_cache or Arguments((), cache)) if self.replays.last else None
            return outputs, repeater if of_cache else None

        return step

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

    def __init__(
        self, model: Any, memory: _Memory, new_drafts: Callable[[], Drafts | None]
    ) -> None:
        self._model, self._memory, self._new_drafts = model, memory, new_drafts
        self._stamp = Stamp.of(model, memory.replays.last)
        self._is_steady, self._has_stepped = True, False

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
        decoding = Decoding(
            self._model, self._new_step, self._memory.say, lookout, self._new_drafts()
        )
        result = decoding.run(sample, tokens, **kwargs)
        # A cache that is returned belongs to the caller.
        if prompt is None or not isinstance(result, torch.Tensor) or decoding.has_met_user_code:
            return result
        stamp = Stamp.of(self._model, self._memory.replays.last)
        # Only callbacks can have changed the model, and only an earlier stamp can tell.
        is_same = not decoding.between_tokens.found or (
            self._stamp and self._stamp == Stamp.of(self._model, self._stamp.replay())
        )
        is_whole = len(decoding.fed) == result.shape[1] - tokens.shape[1] - 1
        cache = kwargs[cache_name(kwargs)]
        if stamp and is_same and is_whole and self._is_steady and can_go_on(self._model, cache):
            self._memory.conversation = Conversation.after(prompt, decoding.fed, cache, stamp)
        return result

    def _new_step(self) -> Step:
        replays, replayed = self._memory.replays, self._memory.new_step()

        def step(inputs: dict[str, Any], around_python: Callable[[], Any]) -> Stepped:
            before, outputs = replays.last, replayed(inputs, around_python)
            # The same replay as at the last token has found the same model.
            is_same = before is not None and replays.last is before and self._has_stepped
            self._has_stepped = True
            if self._stamp and not is_same and replays.last is not self._stamp.replay():
                self._is_steady = self._is_steady and self._stamp.holds()
            return outputs

        return step


def _prompt(tokens: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """None if the call can neither go on from the last turn's cache, nor leave its own."""
    name = cache_name(kwargs)
    cache = kwargs[name]
    is_ours = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    config = kwargs["generation_config"]
    if not is_ours or config.prefill_chunk_size is not None or (config.num_beams or 1) > 1:
        return None
    return prompt_of(tokens, {k: v for k, v in kwargs.items() if k not in (name, *OF_THE_LOOP)})


def _method(model: Any, config: GenerationConfig, inputs: dict[str, Any]) -> Callable[..., Any]:
    mode = config.get_generation_mode(inputs.get("assistant_model"))
    method: Callable[..., Any] | None = getattr(type(model), GENERATION_MODES_MAPPING[mode], None)
    if method is None:
        raise ValueError(
            f"lazuli.generate cannot do {mode.value}, which Transformers loads by name"
        )
    return method


def _why_no_beams(model: Any, kwargs: dict[str, Any]) -> str:
    cache = kwargs[cache_name(kwargs)]
    if hasattr(model, "_reorder_cache") or not can_rewind(cache):
        return "its beams have a static cache, or more state than keys and values"
    if getattr(cache, "_is_user_defined", False) or model.training:
        return "its beams use a cache that you passed, or it is training"
    return ""


def _why_no_drafts(model: Any, tokens: torch.Tensor, kwargs: dict[str, Any]) -> str:
    config, assistant = kwargs["generation_config"], kwargs.get("assistant_model")
    if (
        any(getattr(config, name, None) for name in _OTHER_DRAFTS)
        or "assistant_tokenizer" in kwargs
    ):
        return "its drafts come neither from a lookup nor from a model with the same tokenizer"
    if len(tokens) != 1 or config.output_hidden_states or not have_fixed_shapes(model, kwargs):
        return "drafts need one text, the CPU back end, and a cache of keys and values alone"
    if config.prompt_lookup_num_tokens is not None:
        return ""
    is_plain = (
        assistant is not None
        and assistant.device.type == "lazuli"
        and not (model.config.is_encoder_decoder or assistant.config.is_encoder_decoder)
        and assistant is not model
        and "Assistant" not in type(assistant).__name__  # These read the model's own states.
    )
    if is_plain and assistant is not None:
        own = {cache_name(kwargs): DynamicCache(config=assistant.config)}
        if not why_no_fixed_step(assistant, config, own) and have_fixed_shapes(assistant, own):
            return ""
    return "its assistant is not a decoder on the device whose step can be captured"


def _drafts(config: GenerationConfig, assistant: Any) -> Drafts:
    if (count := config.prompt_lookup_num_tokens) is not None:
        if count <= 0 or (config.max_matching_ngram_size or 1) <= 0:
            raise ValueError(
                "prompt_lookup_num_tokens and max_matching_ngram_size must be positive"
            )
        return Drafts(Lookup(config.max_matching_ngram_size), count, config)
    drafter = Assistant(assistant, _Memory.of(assistant).new_step)
    return Drafts(drafter, assistant.generation_config.num_assistant_tokens, config)


def captured(model: Any, tokens: torch.Tensor, inputs_tensor: Any, **kwargs: Any) -> Any:
    memory, config = _Memory.of(model), kwargs["generation_config"]
    method = _method(model, config, kwargs)
    has_drafts = method is GenerationMixin._assisted_decoding
    if model.device.type != "lazuli":
        reason = f"it is on {model.device}"
    elif method is GenerationMixin._beam_search:
        reason = why_no_fixed_step(model, config, kwargs) or _why_no_beams(model, kwargs)
    elif has_drafts:
        reason = why_no_fixed_step(model, config, kwargs) or _why_no_drafts(model, tokens, kwargs)
    elif method is not GenerationMixin._sample:
        reason = f"it decodes with {method.__qualname__}"
    else:
        reason = why_no_fixed_step(model, config, kwargs)
    if reason:
        memory.say(reason)
        if "inputs_tensor" in inspect.signature(method).parameters:
            kwargs["inputs_tensor"] = inputs_tensor
        return method(model, tokens, **kwargs)

    serve_as_sdpa()
    kwargs.pop("tokenizer", None)  # The stopping criteria have it.
    assistant = kwargs.pop("assistant_model", None)
    turn = _Turn(model, memory, lambda: _drafts(config, assistant) if has_drafts else None)
    loop = inspect.unwrap(GenerationMixin._sample if has_drafts else method)
    with leaving_little_spare():
        return turn.run(loop, tokens, kwargs)
