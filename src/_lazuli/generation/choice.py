"""Chooses each token in the model's own step, so that the logits stay on the accelerator."""

import copy
from typing import Any

import torch
from transformers.generation import logits_process

from _lazuli import _C

# By exact class. These ask the tokens so far for their number at most.
_OF_SCORES_ALONE = (
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor"),
    "InfNanRemoveLogitsProcessor",
)
# This one asks which have occurred, so the last may be repeated up to a multiple of `_PADDING`.
_PENALTY = "RepetitionPenaltyLogitsProcessor"
_PADDING = 256


def _is_among(processor: object, *names: str) -> bool:
    return any(type(processor) is getattr(logits_process, name, None) for name in names)


def _has_fixed_shapes(processor: Any, prompt: torch.Tensor) -> bool:
    if not _is_among(processor, _PENALTY):
        return _is_among(processor, *_OF_SCORES_ALONE)
    # The token that is repeated must be one that counts.
    ignored = getattr(processor, "prompt_ignore_length", None)
    return ignored is None or bool(torch.as_tensor(ignored).cpu().max() < prompt.shape[1])


class Choice:
    def __init__(self, processors: list[Any], samples: bool) -> None:
        self.tokens = torch.empty(0)  # So far.
        self.real_outputs: Any = None  # Of the last call, until the model has been told of them.
        self._processors, self._samples = processors, samples

    @classmethod
    def take_over(cls, prompt: torch.Tensor, options: dict[str, Any]) -> "Choice | None":
        """Leaves the loop to find the largest logit. None if it has to see the real ones."""
        config, processors = options["generation_config"], list(options["logits_processor"])
        if (
            not all(_has_fixed_shapes(each, prompt) for each in processors)
            or config.output_scores
            or config.output_logits
        ):
            return None
        options["generation_config"] = greedy = copy.copy(config)
        greedy.do_sample = False
        options["logits_processor"] = logits_process.LogitsProcessorList()
        return cls(processors, bool(config.do_sample))

    def make(self, outputs: Any) -> Any:
        """Ends the step. Gives the loop outputs whose logits, on the host, only mark the tokens."""
        device, width = outputs.logits.device, outputs.logits.shape[-1]
        chosen = self._choose(outputs.logits[:, -1].to(torch.float32, copy=True))
        _C.sync(_C.Cause.CAPTURE)
        chosen = chosen.cpu()
        if chosen.min() < 0:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        marks = torch.zeros(len(chosen), width, device="cpu").scatter_(1, chosen, 1)
        self.real_outputs, marked = outputs, copy.copy(outputs)
        marked.logits = marks[:, None].to(device)
        return marked

    def _choose(self, scores: torch.Tensor) -> torch.Tensor:
        for processor in self._processors:
            tokens = self._padded() if _is_among(processor, _PENALTY) else self.tokens
            scores = processor(tokens, scores)
        if not self._samples:
            return scores.argmax(-1, keepdim=True)
        # As torch.multinomial does it, which would wait to check the chances.
        chances = scores.softmax(-1)
        drawn = (chances / torch.empty_like(chances).exponential_()).argmax(-1, keepdim=True)
        return drawn.masked_fill(chances.isnan().any(-1, keepdim=True), -1)

    def _padded(self) -> torch.Tensor:
        tokens = self.tokens.cpu()
        last = tokens[:, -1:].expand(-1, -tokens.shape[1] % _PADDING)
        return torch.cat([tokens, last], 1).to(self.tokens.device)
