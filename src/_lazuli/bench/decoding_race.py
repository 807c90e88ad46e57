"""Races beam search against CTranslate2, and batches and drafts against decoding without them."""

import argparse
import importlib.util
import statistics
import tempfile
import time
import weakref
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch

import lazuli
from _lazuli.bench import options

# Each takes the number of the round, so that no input comes twice. The first is the yardstick.
Contenders = dict[str, Callable[[int], object]]
_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = topics["execmodel"].split()[4:]
_NEW = 32
_EXACTLY = {"min_new_tokens": _NEW, "max_new_tokens": _NEW}


def _load(name: str, builder: str, kind: str) -> Any:
    import transformers as hf

    model = getattr(hf, builder).from_pretrained(name, dtype=torch.float32)
    return (lazuli.quantize(model, progress=False) if kind == "int8" else model).to("lazuli")


def _tokenizer(name: str) -> Any:
    import transformers as hf

    return hf.AutoTokenizer.from_pretrained(name)


def _ctranslate2(name: str, kind: str, engine: Callable[[Any], Any]) -> Any:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        return engine(ctranslate2)(folder, compute_type=kind, intra_threads=torch.get_num_threads())


def _t5_beams(kind: str) -> Contenders:
    name = "google-t5/t5-small"
    model, tokenizer = _load(name, "AutoModelForSeq2SeqLM", kind), _tokenizer(name)
    engine = _ctranslate2(name, kind, lambda library: library.Translator)

    def source(turn: int) -> Any:
        return tokenizer.encode("translate English to German: " + " ".join(_WORDS[: 20 + 3 * turn]))

    return {
        "CTranslate2": lambda turn: engine.translate_batch(
            [tokenizer.convert_ids_to_tokens(source(turn))],
            beam_size=4,
            min_decoding_length=_NEW,
            max_decoding_length=_NEW,
        ),
        "lazuli.generate": lambda turn: _generate(model, source(turn), num_beams=4, **_EXACTLY),
    }


def _whisper_beams(kind: str) -> Contenders:
    import ctranslate2

    name = "openai/whisper-tiny"
    model, tokenizer = _load(name, "AutoModelForSpeechSeq2Seq", kind), _tokenizer(name)
    engine = _ctranslate2(name, kind, lambda library: library.models.Whisper)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    banned = [tokenizer.eos_token_id]  # So that both make as many tokens.

    def sound(turn: int) -> torch.Tensor:
        return torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(turn))

    def theirs(turn: int) -> None:
        features = ctranslate2.StorageView.from_array(sound(turn).numpy())
        # It makes half as many tokens as `max_length` says.
        (made,) = engine.generate(
            features, [start], beam_size=5, max_length=2 * _NEW, suppress_tokens=banned
        )
        assert abs(len(made.sequences_ids[0]) - _NEW) <= 1, len(made.sequences_ids[0])

    how = {"num_beams": 5, "language": "en", "max_new_tokens": _NEW, "suppress_tokens": banned}
    return {
        "CTranslate2": theirs,
        "lazuli.generate": lambda turn: model.generate(
            sound(turn).to("lazuli"), custom_generate=lazuli.generate, **how
        ).tolist(),
    }


def _generate(model: Any, tokens: list[int], **how: Any) -> Any:
    prompt = torch.tensor([tokens]).to("lazuli")
    return model.generate(prompt, do_sample=False, custom_generate=lazuli.generate, **how).tolist()


def _requests(turn: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(turn)
    return [torch.randint(3, 9000, (16 + 4 * i,), generator=generator).tolist() for i in range(8)]


def _eight_requests(kind: str) -> Contenders:
    """Each side has a model of its own, whose weights keep the form that suits it."""
    import transformers as hf

    alone, batched = (_load(_CHAT, "AutoModelForCausalLM", kind) for _ in range(2))
    new = {"max_new_tokens": 2 * _NEW, "eos_token_id": -1, "pad_token_id": 0}
    manager = batched.init_continuous_batching(hf.GenerationConfig(**new))
    manager.start()  # As in the server, it waits for requests.

    def at_once(turn: int) -> object:
        return [manager.get_result() for _ in manager.add_requests(_requests(turn))]

    weakref.finalize(at_once, manager.stop)
    return {
        "one by one": lambda turn: [_generate(alone, text, **new) for text in _requests(turn)],
        "at once": at_once,
    }


def _generate_batch(kind: str) -> Contenders:
    import transformers as hf

    ours = _load(_CHAT, "AutoModelForCausalLM", kind)
    eager = hf.AutoModelForCausalLM.from_pretrained(_CHAT, dtype=torch.float32)
    how = hf.GenerationConfig(max_new_tokens=2 * _NEW, eos_token_id=-1, pad_token_id=0)
    pool = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    return {
        "eager": lambda turn: eager.generate_batch(_requests(turn), how, pool),
        "device": lambda turn: ours.generate_batch(_requests(turn), how, pool),
    }


def _lookup(kind: str, request: Callable[[int], str]) -> Contenders:
    models, tokenizer = (
        [_load(_CHAT, "AutoModelForCausalLM", kind) for _ in "ab"],
        _tokenizer(_CHAT),
    )

    def reply(model: Any, turn: int, **how: Any) -> Any:
        tokens = tokenizer.encode(request(turn))
        return _generate(model, tokens, max_new_tokens=3 * _NEW, eos_token_id=-1, **how)

    return {
        "without": lambda turn: reply(models[0], turn),
        "lookup": lambda turn: reply(models[1], turn, prompt_lookup_num_tokens=10),
    }


def _quoting(turn: int) -> str:
    words = _WORDS[40 * turn :]
    return f"Text: {' '.join(words[:80])}\n\nThe same text again: {' '.join(words[:6])}"


def _open_ended(turn: int) -> str:
    subject = ("a lighthouse", "the moon", "a market", "winter", "a violin")[turn % 5]
    request = f"{turn}. Tell a story about {subject}."
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"


_RACES: dict[str, Callable[[str], Contenders]] = {
    "t5_beams": _t5_beams,
    "whisper_beams": _whisper_beams,
    "eight_requests": _eight_requests,
    "generate_batch": _generate_batch,
    "lookup_quoting": lambda kind: _lookup(kind, _quoting),
    "lookup_open_ended": lambda kind: _lookup(kind, _open_ended),
}
_WARM_UP_ROUNDS = 2


def _race(name: str, contenders: Contenders, rounds: int) -> None:
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for turn in range(_WARM_UP_ROUNDS + rounds):
        for who, run in contenders.items():
            time.sleep(0.2)  # The last contender's threads stop spinning.
            start = time.perf_counter()
            run(turn)
            times[who].append(time.perf_counter() - start)
    theirs, ours = (statistics.median(taken[_WARM_UP_ROUNDS:]) for taken in times.values())
    sides = zip(contenders, (theirs, ours), strict=True)
    text = ", ".join(f"{who} {taken * 1e3:.0f} ms" for who, taken in sides)
    print(f"{name:<28}{theirs / ours:5.2f}x  {text}", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filter(parser)
    options.add_timing(parser, repeat=3)


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    torch.set_num_threads(args.threads)
    races = [(name, kind) for name in _RACES for kind in ("float32", "int8")]
    races = [race for race in races if args.filter.search(":".join(race))]
    if not races:
        parser.error(f"nothing that can be timed matches {args.filter.pattern!r}")
    if any("beams" in name for name, _ in races) and not importlib.util.find_spec("ctranslate2"):
        parser.error("the races of beams need ctranslate2: install it, or use --filter")
    for name, kind in races:
        _race(f"{name}:{kind}", _RACES[name](kind), args.repeat)
    return 0
