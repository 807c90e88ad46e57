"""Lets Transformers' loop keep its own small tensors on the host, where nobody could tell.

Recording one of its operators, and ending a step to read the result, takes several times as long
as running it.
"""

import copy
from typing import Any

import torch
from transformers.generation import logits_process, stopping_criteria

from _lazuli.generation.processors import shortcut
from _lazuli.settings import Config


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, tuple | list | set):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _can_move(callback: object) -> bool:
    """One that holds a function, a model or a generator may be tied to the device."""
    kind = type(callback)
    modules = (logits_process, stopping_criteria)
    return any(getattr(module, kind.__name__, None) is kind for module in modules) and all(
        isinstance(value, torch.Tensor) or _is_plain(value) for value in vars(callback).values()
    )


def _on_host(holder: Any) -> Any:
    twin = copy.copy(holder)
    vars(twin).update({k: v.cpu() for k, v in vars(holder).items() if isinstance(v, torch.Tensor)})
    return twin


def move_loop(options: dict[str, Any]) -> bool:
    """Changes the loop's arguments, if it can be moved. It must then get its tokens on the host."""
    names, config = ("logits_processor", "stopping_criteria"), Config()
    if (
        config.backend != "cpu"
        or config.draws == "counter"
        or options.get("synced_gpus")
        or not all(_can_move(callback) for name in names for callback in options[name])
    ):
        return False
    options["generation_config"] = _on_host(options["generation_config"])
    criteria = options["stopping_criteria"]
    options["stopping_criteria"] = type(criteria)(map(_on_host, criteria))
    processors = [shortcut(_on_host(each)) for each in options["logits_processor"]]
    keeps_logits = options["generation_config"].output_logits

    def process(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Transformers' list would inspect each one's signature at each call."""
        if keeps_logits:
            scores = scores.clone()
        for processor in processors:
            scores = processor(tokens, scores)
        return scores

    options["logits_processor"] = process
    return True


def to_device(value: Any) -> Any:
    """Of a tensor, a tuple of them, or the loop's result."""
    if isinstance(value, torch.Tensor):
        return value.to("lazuli")
    if type(value) is tuple:
        return tuple(map(to_device, value))
    if isinstance(value, dict):
        for name in list(value):
            value[name] = to_device(value[name])
    return value
