"""Transformers' manager of continuous batching, with a pool and a step of ours.

Its scheduler, its tables and its sampling stay as they are, on the host.
"""

import copy
import dataclasses
import logging
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cache import (
    group_layers_by_attn_type,
    hook_cached_tensor_meta,
)
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler

from _lazuli.generation.attention import serve_as_sdpa
from _lazuli.serving.pool import GrowingPagedCache
from _lazuli.serving.step import Step, why_pages_are_not_read

# Products are at full speed with so many rows, and other requests wait while a prompt is read.
_MOST_TOKENS_IN_A_BATCH = 512
# A page costs nothing to reach, so a short one wastes less, and more of a prompt is shared.
PAGE_SIZE = 32
# The device's memory is the host's, which other programs need too.
_MOST_OF_FREE_MEMORY = 0.5
# Transformers keeps a few numbers for each token that the pool could ever hold.
_MOST_TOKENS_IN_THE_POOL = 1 << 20


def why_not_paged(model: Any, config: ContinuousBatchingConfig | None = None) -> str:
    text = model.config.get_text_config()
    if model.config.is_encoder_decoder or getattr(model, "_is_stateful", False):
        return "it has an encoder, or a recurrent state"
    if others := {text._attn_implementation, model.config._attn_implementation} - {"sdpa"}:
        return f"its attention is {others.pop()}"
    if getattr(text, "kv_lora_rank", None) is not None:
        return "its cache is compressed"
    if config and (
        config.cpu_offload_space != 0
        or config.use_async_batching
        or config.default_compile_level
        or config.varlen_compile_config
        or config.decode_compile_config
    ):
        return "it is asked to offload, to compile, or to prepare batches ahead"
    if getattr(text, "compile_config", None) or getattr(model, "_device_mesh", None):
        return "it is compiled or sharded"
    serve_as_sdpa()
    try:
        windows = {
            layer: text.sliding_window if kind == "sliding_attention" else None
            for kind, layers in group_layers_by_attn_type(text).items()
            for layer in layers
        }
        with torch.no_grad():
            cached = hook_cached_tensor_meta(model, num_tokens=1)
            if cached.keys() != windows.keys():
                return "some of its layers have no keys of their own"
            return why_pages_are_not_read(model, cached, windows)
    except (ValueError, AttributeError, TypeError) as error:
        return f"Transformers cannot page it ({error})"


class Manager(ContinuousBatchingManager):
    def _run_probe_and_infer_num_sectors(self, cached: dict[int, list[Any]]) -> int:
        """It is only a bound, so the activations need not be measured."""
        config = dataclasses.replace(self.continuous_batching_config, num_sectors=1)
        one = self._new_cache(cached, config)
        room = torch.accelerator.get_memory_info()[0] * config.max_memory_percent
        most = min(room / one.bytes_per_sector, _MOST_TOKENS_IN_THE_POOL / one.tokens_per_sector)
        return max(int(most), len(one.cache_allocators))

    def _new_cache(self, cached: dict[int, list[Any]], config: Any) -> GrowingPagedCache:
        return GrowingPagedCache(
            config=self.model.config.get_text_config(),
            continuous_batching_config=config,
            cached_tensor_meta=cached,
            dtype=self.model.dtype,
        )

    def _build_cache_and_batch_processor(self, cached: dict[int, list[Any]], config: Any) -> Any:
        cache = self._new_cache(cached, config)
        maskless = copy.copy(cache.config)
        maskless._attn_implementation_internal = "paged"
        scheduler = SCHEDULER_MAPPING.get(config.scheduler_type, FIFOScheduler)
        processor = ContinuousBatchProcessor(
            cache=cache,
            config=maskless,
            generation_config=self.generation_config,
            continuous_batching_config=config,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue,
            cancel_queue=self.cancel_queue,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=torch.device("cpu"),
            model_dtype=self.model.dtype,
            scheduler=scheduler(cache, config.safety_margin, config.max_requests_per_batch),
            distributed_helper=self.distributed_helper,
        )
        processor.step = Step(self.model, cache)
        return processor

    def join(self, *args: Any, **kwargs: Any) -> None:
        """An idle loop would sleep a tenth of a second before it saw that it is to stop."""
        if (wake_up := getattr(self, "_wake_up_loop", None)) is not None:
            wake_up.set()
        super().join(*args, **kwargs)

    def _generation_step(self) -> None:
        self.batch_processor._generation_step(self.batch_processor.step)


def start(
    theirs: Any,
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    workload_hints: Any = None,
) -> Any:
    """In place of `theirs`, which is Transformers' `init_continuous_batching`."""
    config, hints = continuous_batching_config, workload_hints
    if getattr(model, "_cached_continuous_batching_manager", None) is not None:
        return theirs(model, generation_config, config, hints)
    older = getattr(
        generation_config or model.generation_config, "continuous_batching_config", None
    )
    config = copy.copy(config or older or ContinuousBatchingConfig(page_size=PAGE_SIZE))
    config.max_batch_tokens = config.max_batch_tokens or _MOST_TOKENS_IN_A_BATCH
    config.auto_switch_to_flash = False
    if reason := why_not_paged(model.eval(), config):
        logging.getLogger("lazuli").warning(
            "lazuli: continuous batching copies the keys of %s at each step, and takes its whole "
            "pool at once: %s.",
            *(type(model).__name__, reason),
        )
        config.max_memory_percent = config.max_memory_percent or _MOST_OF_FREE_MEMORY / 4
        return theirs(model, generation_config, config, hints)
    config.max_memory_percent = config.max_memory_percent or _MOST_OF_FREE_MEMORY
    checked = theirs(model, generation_config, config, hints)
    return Manager(model, checked.generation_config, config, hints)
