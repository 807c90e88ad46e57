"""Runs Transformers' sampling or beam search so that the model's step is the same at every token.

The loop's tokens and masks grow, so its own operators are kept apart from the model's, and left to
ATen: on the host, if they can be.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from _lazuli import _C
from _lazuli.capture.observer import Abandoned
from _lazuli.generation import host, sampling
from _lazuli.generation.beams import Shortcuts, prefill_once
from _lazuli.generation.cache import (
    GrowingCache,
    cache_name,
    has_fixed_shapes,
    most_positions,
    why_unsupported,
)
from _lazuli.generation.choice import Choice
from _lazuli.generation.drafts import Drafts
from _lazuli.generation.inputs import FixedInputs, Refill, have_fixed_shapes
from _lazuli.generation.lookout import Lookout, Tripwire
from _lazuli.quantization.layers import is_quantized
from _lazuli.settings import Config

# The outputs; and if the step has a replay, what makes `Replays.repeater` for inputs like its own.
Stepped = tuple[Any, Callable[[dict[str, Any]], Callable[[], Any]] | None]
# It takes the model's inputs, and a context in which to run any Python.
Step = Callable[[dict[str, Any], Callable[[], Any]], Stepped]
NewStep = Callable[[], Step]
# A step that needs this much takes far longer than getting it from the system again.
_MOST_SPARE_BYTES = 32 << 20


def why_no_fixed_step(model: Any, config: GenerationConfig, inputs: dict[str, Any]) -> str:
    if not config.use_cache:
        return "use_cache is off"
    if config.output_attentions or config.is_assistant:
        return "attention weights, and an assistant's drafts, need the dynamic cache"
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        return "peft's learned prompts do not work with a static cache"
    # The unused part of the cache has to be hidden by a causal mask.
    text = model.config.get_text_config(decoder=True)
    if text._attn_implementation not in ("eager", "sdpa") or not getattr(text, "is_causal", True):
        return f"its attention is {text._attn_implementation}, or is not causal"
    cache = inputs.get(cache_name(inputs))
    if reason := why_unsupported(cache):
        return reason
    # Some of the others give wrong results with a static cache, and no error.
    is_safe = getattr(model, "_can_compile_fullgraph", False) or has_fixed_shapes(cache)
    return "" if is_safe else "Transformers does not declare that it works with a static cache"


def _has_dropout(config: Any) -> bool:
    """Models have many names for the rate of their attention's."""
    return any(rate for name, rate in vars(config).items() if "drop" in name)


@contextlib.contextmanager
def _switched(switch: Callable[[bool], bool], on: bool) -> Iterator[None]:
    before = switch(on)
    try:
        yield
    finally:
        switch(before)


_short_steps_in_aten = functools.partial(_switched, _C.leave_short_steps_to_aten)
_replays_pending = functools.partial(_switched, _C.leave_replays_pending)


def _spare_bytes() -> int:
    stats = torch._C._accelerator_getDeviceStats(0)  # memory_stats takes long to flatten them.
    return int(
        stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    )


@contextlib.contextmanager
def leaving_little_spare() -> Iterator[None]:
    """What was spare before, as between the steps of a training, stays if it is much."""
    before = _spare_bytes()
    yield
    if _spare_bytes() - (before if before > _MOST_SPARE_BYTES else 0) > _MOST_SPARE_BYTES:
        torch.accelerator.empty_cache()


@contextlib.contextmanager
def _rare_work() -> Iterator[None]:
    """A compiled step, whose working memory no token will need again."""
    with leaving_little_spare(), _short_steps_in_aten(False):
        yield
        _C.sync()


@contextlib.contextmanager
def _undoable(growing: GrowingCache, tripwire: Tripwire) -> Iterator[None]:
    states, generator = growing.recurrent_states(), torch.get_rng_state()
    saved = [state.clone() for state in states]
    _C.sync()
    try:
        with tripwire:
            yield
    except Abandoned:
        for state, before in zip(states, saved, strict=True):
            state.copy_(before)
        _C.sync()
        torch.set_rng_state(generator)
        raise


class Decoding:
    """What the loop takes for the model. A step, made for each capacity, runs in the model's place
    on a growing cache, for as long as no code of the user's can tell.

    With `say`, which is told why that ends, the steps are replays, and may include blind hooks.
    """

    def __init__(
        self,
        model: Any,
        new_step: NewStep | None,
        say: Callable[[str], None] | None = None,
        prompt_lookout: Lookout | None = None,
        drafts: Drafts | None = None,
    ) -> None:
        self.fed: list[torch.Tensor] = []  # The tokens that steps have put into the cache.
        self.has_met_user_code = False  # In the model.
        self.between_tokens = Lookout()  # Processors, criteria and streamers.
        self._model, self._new_step, self._say = model, new_step, say
        self._prompt_lookout = prompt_lookout or Lookout()
        self._step: Step | None = None
        self._growing: GrowingCache | None = None
        self._text = model.config.get_text_config(decoder=True)
        self._premises: tuple[Any, ...] = ()
        self._name = ""
        self._steps = 0
        self._hooks: set[types.CodeType] = set()
        self._is_held = False
        self._inputs_for: Callable[..., Any] = dict
        self._choice: Choice | None = None
        self._fixed: FixedInputs | None = None
        self._drafts = drafts
        self._draft: list[int] = []
        self._rewound = 0  # The tokens of the last draft that were wrong.
        self._beams = 1
        self._is_on_host = False
        self._repeat: tuple[Refill, Callable[[], Any]] | None = None  # Of the last step.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._say:
            self._beams = kwargs["generation_config"].num_beams or 1
            self._fixed = (
                FixedInputs(self._model) if have_fixed_shapes(self._model, kwargs) else None
            )
            self._is_on_host = host.move_loop(kwargs)
            if Config().backend == "xla" and self._beams == 1:
                self._choice = Choice.take_over(args[0], kwargs)
        if self._is_on_host:
            args = args[0].cpu(), *args[1:]
            config = kwargs["generation_config"]
            if self._fixed and sampling.can_replace(loop, self._model, config):
                loop = sampling.sample
            elif self._beams > 1 and not config.do_sample:
                loop = Shortcuts.around(loop, self._model)
        else:
            kwargs["logits_processor"] = _as_a_step(kwargs["logits_processor"])
        with _short_steps_in_aten(True):
            try:
                result = loop(self, *args, **kwargs)
            finally:
                self.between_tokens.stop()
                self._leave("")
                self._inputs_for = dict  # A cycle would keep the cache until the collector runs.
            result = host.to_device(result) if self._is_on_host else result
            _C.sync()
        if isinstance(result, dict):
            self._put_original(result)
        return result

    def _put_original(self, holder: Any) -> None:
        if self._growing and holder.get(self._name) is self._growing.cache:
            holder[self._name] = self._growing.original

    def _leave(self, reason: str) -> None:
        """All further tokens get Transformers' own cache."""
        self.has_met_user_code |= bool(reason or self._hooks)
        if reason and self._say and self._new_step:
            self._say(reason)
        self._new_step = self._step = self._repeat = None
        if self._growing:
            if self._drafts:
                self._drafts.drop(self._growing)
                self._drafts = None
            with _short_steps_in_aten(False):
                self._growing.hand_back()

    def _looked_at(self, lookout: Lookout, call: Callable[[], Any]) -> Any:
        if not self._new_step:
            return call()
        with lookout:
            result = call()
        self._hooks |= lookout.hooks
        if lookout.found:
            self._leave(lookout.found)
        return result

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        generator = torch.get_rng_state()
        args = args[0].to("lazuli"), *args[1:]
        with _rare_work():
            prefill = functools.partial(self._model._prefill, **kwargs)
            outputs = None
            if self._beams > 1 and self._fixed and len(args) == 3:
                # With fewer rows than a step has, floats could be wanted in another form.
                rows = 1 if is_quantized(self._model) else self._beams
                outputs = prefill_once(prefill, self._beams, rows, *args)
            if outputs is None:
                outputs = self._looked_at(self._prompt_lookout, lambda: prefill(*args))
            self._name = cache_name(outputs)
            cache = outputs.get(self._name)
            self._is_held = getattr(cache, "_is_user_defined", False)
            self._premises = self._current_premises()
            if reason := why_unsupported(cache):
                self._leave(reason)
            elif self._hooks and self._is_held:
                self._leave("a hook could look at the cache that you passed")
            elif self._new_step and not self._hooks and (self._say or not self._is_held):
                self._start(cache)  # Here it costs no compile of its own.
        if not generator.equal(torch.get_rng_state()) and _has_dropout(self._text):
            self._leave("its attention's dropout would draw for the unused part of the cache")
        if self._choice:
            self._choice.tokens = args[0]
            with _short_steps_in_aten(False):
                outputs = self._choice.make(outputs)
        return outputs

    def _current_premises(self) -> tuple[Any, ...]:
        """What no step would notice a change of."""
        return (
            self._model.training,
            self._text._attn_implementation,
            self._model.prepare_inputs_for_generation,
            self._model._update_model_kwargs_for_generation,
            DynamicLayer.update,
            DynamicSlidingWindowLayer.update,
        )

    def _start(self, cache: Any) -> None:
        self._growing = GrowingCache(cache, most_positions(self._model), self._beams)
        self._step = self._new_step and self._new_step()

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        if self._repeat and self._fixed:
            self._fixed.advance(args[1])
            return args[1]
        if self._choice:
            args, self._choice.real_outputs = (self._choice.real_outputs, *args[1:]), None
        update = functools.partial(self._model._update_model_kwargs_for_generation, *args, **kwargs)
        updated = update() if self._steps else self._looked_at(Lookout(), update)
        _C.sync()
        if self._fixed and not self._steps:
            self._fixed.move(updated, "cpu")
        if self._new_step and not self._steps:
            self.between_tokens.start()
        return updated

    def _reorder_cache(self, cache: Any, beams: torch.Tensor) -> Any:
        growing = self._growing
        if not growing or (cache is not growing.cache and cache is not growing.original):
            cache.reorder_cache(beams.to("lazuli"))
        elif self._new_step:
            growing.reorder(beams)
        else:
            growing.original.reorder_cache(beams.to("lazuli"))
        return cache

    def _follow_callbacks(self) -> None:
        if self._premises != self._current_premises():
            self._leave("a method or a mode has been changed between two tokens")
        elif self._is_held and not (self._say and self._growing and self._growing.is_mirrored()):
            self._leave(f"{self.between_tokens.found}, which you passed")

    def prepare_inputs_for_generation(self, tokens: torch.Tensor, **kwargs: Any) -> Any:
        self.between_tokens.stop()
        if self._choice:
            self._choice.tokens = tokens
        if self._new_step and self.between_tokens.found:
            self._follow_callbacks()
        # Hooks first show on Transformers' cache what they are given for one token.
        if self._new_step and not self._growing and (self._steps or not self._hooks):
            with _rare_work():
                self._start(kwargs[self._name])
        self._put_original(kwargs)
        prepare = self._inputs_for = functools.partial(self._prepared, tokens, **kwargs)
        growing = self._growing
        # A model may drop its cache, as Phi-3 does where its rotary embedding changes.
        if not self._new_step or not growing or kwargs.get(self._name) is not growing.original:
            self._repeat = None
            return prepare()
        drafts = self._drafts
        if drafts and drafts.is_next(tokens):
            self.fed.append(tokens[:, -1:].clone())
            return {"ready_outputs": drafts.outputs()}
        if drafts:
            self._rewound = drafts.drop(growing)
            # A hook would be given several tokens, and the caller could see them in the cache.
            is_private = not self._hooks and not self._is_held
            with _short_steps_in_aten(False):
                self._draft = (
                    drafts.propose(tokens, most_positions(self._model)) if is_private else []
                )
        repeat, self._repeat = self._repeat, None
        if repeat and not self._draft and not growing.lacks_room():
            refill, replay = repeat
            refill(tokens, kwargs)
            with _short_steps_in_aten(False):
                outputs = replay()
            if outputs is not None:
                self._repeat, self._steps = repeat, self._steps + 1
                growing.count_tokens()
                self.fed.append(tokens[:, -1:].clone())
                return {"ready_outputs": outputs}
        if growing.lacks_room(1 + len(self._draft)):
            _C.sync()
            with _rare_work():
                self._step = self._new_step()
                growing.grow(1 + len(self._draft))
        if not self._fixed:
            return prepare(**{self._name: growing.cache})
        inputs = self._fixed.of(tokens, kwargs, growing, self._draft)
        if drafts:
            inputs["rewound"] = torch.tensor(self._rewound, device="cpu").to("lazuli")
        return inputs

    def _prepared(self, tokens: torch.Tensor, **kwargs: Any) -> Any:
        if self._fixed:
            self._fixed.move(kwargs, "lazuli")
        return self._model.prepare_inputs_for_generation(tokens.to("lazuli"), **kwargs)

    def __call__(self, ready_outputs: Any = None, **inputs: Any) -> Any:
        """The outputs may have come about as the inputs were prepared."""
        if ready_outputs is not None:
            return ready_outputs
        _C.sync()
        with _short_steps_in_aten(False), _replays_pending(self._choice is not None):
            if self._step and self._growing and inputs.get(self._name) is self._growing.cache:
                outputs = self._try_step(self._step, self._growing, inputs)
            else:
                lookout = Lookout(self._say is not None, inputs)
                outputs = self._looked_at(lookout, lambda: self._model(**inputs))
            if self._choice:
                outputs = self._choice.make(outputs)
            _C.sync()
        self._steps += 1
        return outputs

    def _try_step(self, step: Step, growing: GrowingCache, inputs: dict[str, Any]) -> Any:
        # Without callbacks, nothing can put new code into the model after the first step.
        is_known = not self._say and self._steps > 0 and not self.between_tokens.found
        tripwire = Tripwire(self._hooks, inputs)
        undoable = functools.partial(_undoable, growing, tripwire)
        try:
            outputs, repeater = step(inputs, contextlib.nullcontext if is_known else undoable)
        except Abandoned:
            self._leave(tripwire.found)
            return self._model(**self._inputs_for(), return_dict=True)
        growing.count_tokens(1 + len(self._draft))
        self.fed += [inputs["input_ids"][:, :1]] if "input_ids" in inputs else []
        if self._drafts and self._draft:
            self._drafts.hold(self._draft, outputs)
            outputs = self._drafts.outputs()
        if tripwire.hooks and not repeater:
            self._leave("a hook has to run at every token, since it has an effect or reads a value")
        elif self._is_held and self.between_tokens.found:
            growing.hand_back()
        elif repeater and self._fixed and self._is_on_host and not (self._draft or self._rewound):
            inputs, refill = self._fixed.refillable(inputs)
            self._repeat = refill, repeater(inputs)
        return outputs


def _as_a_step(processors: Any) -> Any:
    """Most processors do the same work on the whole vocabulary at each token. So the first two
    tokens may compile it, and the others find it in the cache."""
    calls = itertools.count()

    def process(tokens: Any, scores: Any) -> Any:
        scores = processors(tokens, scores)
        with _short_steps_in_aten(next(calls) >= 2):
            _C.sync()
        return scores

    # XLA takes longer to compile them than they would ever take.
    return process if processors and Config().backend == "cpu" else processors
