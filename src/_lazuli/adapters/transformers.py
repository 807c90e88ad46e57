"""Transformers.

`Trainer` and `pipeline` choose from a fixed list of devices, and so do the tests for bf16 and for
a capture. `generate` records traces whose shapes change at every token.
"""

import contextlib
import functools
import importlib
import inspect
import operator
from typing import Any

import torch

from _lazuli import _C
from _lazuli.adapters.patching import Adapter, amend, faults, wrap
from _lazuli.generation.entry import FEATURE, generate
from _lazuli.observe.loops import generating

SERVING_RELEASES = ">=5.27,<6"
_BATCHING = "generation.continuous_batching.continuous_api"


def _training_device(device: Any, self: Any) -> Any:
    """Accelerate moves the batches, so the model must be where it says."""
    state = getattr(self, "distributed_state", None)
    if state is None or state.device.type != "lazuli":
        return device
    self._n_gpu = 1
    return torch.device("lazuli", 0)


def _start_pipeline(start: Any, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(start).bind(*args, **kwargs)
    model = call.arguments.get("model")
    placed = getattr(model, "hf_device_map", None) is not None
    if (
        isinstance(model, torch.nn.Module)
        and not placed
        and call.arguments.get("device") in (None, 0)
    ):
        call.arguments["device"] = torch.device("lazuli", 0)
    start(*call.args, **call.kwargs)
    if placed and _is_on_device(model):
        args[0].device = torch.device("lazuli", 0)


def _is_on_device(model: Any) -> bool:
    return getattr(getattr(model, "device", None), "type", None) == "lazuli"


def _generate(run: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The reports have other advice for what runs in here."""
    asks_for_ours = kwargs.get("custom_generate") is generate
    if FEATURE not in faults and (asks_for_ours or _is_on_device(model)):
        with _DECODING.or_withdraw():
            importlib.import_module("_lazuli.generation.loops")
    if FEATURE in faults and asks_for_ours:
        del kwargs["custom_generate"]  # The plain loop gives the same text.
    with generating() if _is_on_device(model) else contextlib.nullcontext():
        return run(model, *args, **kwargs)


def _sample(sample: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    config = kwargs.get("generation_config")
    is_usual = (
        config is not None
        and "logits_processor" in kwargs
        and not getattr(config, "compile_config", None)
    )
    if not _is_on_device(model) or not is_usual or _C.is_capturing():
        return sample(model, *args, **kwargs)
    from _lazuli.generation.loops import plain

    return plain(sample, model, *args, **kwargs)


def _loop_arguments(
    extract: Any, model: Any, /, custom_generate: Any, kwargs: Any, *rest: Any, **named: Any
) -> Any:
    """Transformers gives a custom loop no streamer and no tokenizer."""
    for name in ("past_key_values", "cache_params"):
        if hasattr(cache := kwargs.get(name), "__dict__"):
            cache._is_user_defined = True  # Releases before 5.17 do not mark the caller's cache.
    loop = None if custom_generate is generate else custom_generate
    return extract(model, loop, kwargs, *rest, **named)


def _start_batching(start: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_on_device(model):
        _install_paging()
        if _PAGING.feature not in faults:
            from _lazuli.serving import manager

            return manager.start(start, model, *args, **kwargs)
    return start(model, *args, **kwargs)


@functools.cache
def _install_paging() -> None:
    """Every model imports this module, so only one that batches is told if it does not fit."""
    _PAGING.install()


def _adapt_paging(module: Any) -> None:
    # This raises if a name is gone that ours overrides.
    operator.attrgetter(
        "_run_probe_and_infer_num_sectors", "_build_cache_and_batch_processor", "_generation_step"
    )(module.ContinuousBatchingManager)
    importlib.import_module("_lazuli.serving.manager")


def _adapt_batching(module: Any) -> None:
    wrap(module.ContinuousMixin, "init_continuous_batching", _start_batching)


def _adapt_threads(module: Any) -> None:
    """It takes any device for one that computes by itself, and leaves the host one thread."""

    def set_threads(theirs: Any, /, device: Any) -> None:
        if device.type != "lazuli":
            theirs(device)

    wrap(module, "set_torch_threads_for_serving", set_threads)


def _adapt_decoding(module: Any) -> None:
    # This raises if a name is gone that the loop would miss only halfway.
    operator.attrgetter(
        "GenerationMixin._prefill", "GenerationMixin._update_model_kwargs_for_generation"
    )(module)
    wrap(module.GenerationMixin, "_extract_generation_mode_kwargs", _loop_arguments)
    wrap(module.GenerationMixin, "_sample", _sample)


def _adapt_generate(module: Any) -> None:
    wrap(module.GenerationMixin, "generate", _generate)


def _adapt_trainer(module: Any) -> None:
    amend(module.TrainingArguments, "device", _training_device)


def _adapt_bf16(module: Any) -> None:
    amend(module, "is_torch_bf16_gpu_available", lambda _: True)


def _adapt_pipelines(module: Any) -> None:
    # This raises if either parameter is gone.
    operator.itemgetter("model", "device")(inspect.signature(module.Pipeline).parameters)
    wrap(module.Pipeline, "__init__", _start_pipeline)


def _adapt_masks(module: Any) -> None:
    """Models then leave out the host reads by which they skip a mask."""
    amend(module, "is_cuda_stream_capturing", lambda is_so: is_so or _C.is_capturing())


_DECODING = Adapter(FEATURE, "transformers.generation.utils", ">=5.4,<6", _adapt_decoding)
_PAGING = Adapter("paged attention", f"transformers.{_BATCHING}", SERVING_RELEASES, _adapt_paging)
ADAPTERS = [_DECODING] + [
    Adapter(feature, f"transformers.{module}", versions, adapt)
    for feature, module, versions, adapt in (
        # These three use only public names, and keep any release working beside the others.
        ("Trainer on the device", "training_args", "", _adapt_trainer),
        ("generate on the device", "generation.utils", "", _adapt_generate),
        ("continuous batching on the device", _BATCHING, "", _adapt_batching),
        ("all threads in the server", "cli.serving.utils", SERVING_RELEASES, _adapt_threads),
        ("bf16 in Trainer", "training_args", ">=4.48,<6", _adapt_bf16),
        ("the device as a pipeline's default", "pipelines.base", ">=4.48,<6", _adapt_pipelines),
        ("capturing a model's masks", "utils.import_utils", ">=5.0,<6", _adapt_masks),
    )
]
