"""Races text generation on a pretrained Llama-style model: speed, memory and fidelity."""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from _lazuli.bench import options
from _lazuli.bench.llama_cpp_peer import LlamaCpp, write_gguf
from _lazuli.quantization.entry import quantize

_FRONTS = ("llama", "loop", "device", "eager")
_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "q8": torch.float32, "q4": torch.float32}
_QUANTIZED = {"q8": "int8", "q4": "int4"}
_JUDGED_TOKENS = 384


def _resident_megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class _Clock(list[float]):
    """A streamer, which is given the prompt and then each token."""

    def put(self, _tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class _Transformers:
    def __init__(self, name: str, front: str, kind: str) -> None:
        from transformers import LlamaForCausalLM

        self._read = lambda: LlamaForCausalLM.from_pretrained(name, dtype=_TYPES[kind])
        self._quantized = _QUANTIZED.get(kind)
        self._device = "cpu" if front == "eager" else "lazuli"
        lazuli = importlib.import_module("lazuli") if front != "eager" else None
        self._options = {"custom_generate": lazuli.generate} if lazuli and front == "loop" else {}

    def load(self, _positions: int, threads: int) -> None:
        torch.set_num_threads(threads)
        model = self._read().eval()
        if self._quantized:
            quantize(model, self._quantized, progress=False)
        self._model = model.to(self._device)

    @torch.no_grad()
    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self._model(torch.tensor([tokens]).to(self._device)).logits[0].float().cpu().numpy()

    def generate(self, tokens: Sequence[int], new: int) -> list[float]:
        prompt, clock = torch.tensor([tokens]).to(self._device), _Clock()
        self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            pad_token_id=0,
            min_new_tokens=new,
            max_new_tokens=new,
            streamer=clock,
            **self._options,
        )
        return clock


def _prepare(args: argparse.Namespace, folder: str) -> None:
    """Saves the tokens of an English text, eager's logits for them, and llama.cpp's weights."""
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    text = " ".join(topics["execmodel"].split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :_JUDGED_TOKENS]
    with torch.no_grad():
        np.savez(f"{folder}/text.npz", tokens=tokens[0], logits=model(tokens).logits[0])
    if any(front == "llama" for front, _ in args.contenders):
        write_gguf(model, f"{folder}/model.gguf")


def _divergence(wanted: np.ndarray, got: np.ndarray) -> float:
    wanted, got = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (wanted, got))
    return max(0.0, float((np.exp(wanted) * (wanted - got)).sum(1).mean()))


def _serve(front: str, kind: str, args: argparse.Namespace, folder: str, pipe: Connection) -> None:
    runner: Any = (
        LlamaCpp(f"{folder}/model.gguf", kind)
        if front == "llama"
        else _Transformers(args.model, front, kind)
    )
    before = _resident_megabytes()
    runner.load(args.prompt + max(512, (args.repeat + 1) * (args.new + 5)), args.threads)
    random = np.random.default_rng(0)
    for _ in range(2):
        runner.generate(random.integers(3, 9000, random.integers(9, 40)).tolist(), 4)
    pipe.send(None)
    while length := pipe.recv():
        times = runner.generate(random.integers(3, 9000, length).tolist(), args.new + 1)
        pipe.send((length / (times[1] - times[0]), args.new / (times[-1] - times[1])))
    memory, text = _resident_megabytes() - before, np.load(f"{folder}/text.npz")
    pipe.send((memory, _divergence(text["logits"], runner.logits(text["tokens"].tolist()))))


def _race(args: argparse.Namespace, folder: str) -> None:
    spawn = multiprocessing.get_context("spawn")
    (first := spawn.Process(target=_prepare, args=(args, folder))).start()
    first.join()
    if first.exitcode != 0:
        raise EOFError
    pipes: dict[str, Connection] = {}
    for front, kind in args.contenders:
        near, far = spawn.Pipe()
        spawn.Process(target=_serve, args=(front, kind, args, folder, far), daemon=True).start()
        far.close()
        near.recv()
        pipes[f"{front}:{kind}"] = near
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
    for turn in range(args.repeat):
        for name, pipe in pipes.items():
            pipe.send(args.prompt + turn * (args.new + 5))  # No length repeats, as in a chat.
            rates[name].append(pipe.recv())
    print(f"{'contender':<14}{'prompt/s':>10}{'tokens/s':>10}{'MB':>7}{'divergence':>12}")
    for name, pipe in pipes.items():
        pipe.send(0)
        prompt, generation = map(statistics.median, zip(*rates[name], strict=True))
        memory, divergence = pipe.recv()
        print(f"{name:<14}{prompt:>10.1f}{generation:>10.1f}{memory:>7.0f}{divergence:>12.4f}")


def _contenders(text: str) -> list[tuple[str, str]]:
    pairs = [name.strip().partition(":")[::2] for name in text.split(",")]
    for front, kind in pairs:
        if front not in _FRONTS or kind not in _TYPES:
            raise argparse.ArgumentTypeError(
                f"'{front}:{kind}' is not one of {', '.join(_FRONTS)}, "
                f"a colon, and one of {', '.join(_TYPES)}"
            )
    return list(dict.fromkeys((front, kind) for front, kind in pairs))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_timing(parser, repeat=3)
    parser.add_argument(
        "--contenders",
        type=_contenders,
        default="llama:f32,loop:f32,device:f32,llama:bf16,loop:bf16,device:bf16",
        help="llama is llama.cpp, and loop is lazuli.generate; q8 and q4 are Q8_0 and Q4_0 for the "
        "one, and lazuli.quantize for the others (default: %(default)s)",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in (("--prompt", 256), ("--new", 48)):
        parser.add_argument(
            flag, type=options.positive, default=default, help="(default: %(default)s)"
        )


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    wants_llama = any(front == "llama" for front, _ in args.contenders)
    if wants_llama and not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        parser.error("llama.cpp is not installed: run scripts/build_llama.sh with this Python")
    vars(args).pop("run", None)  # It holds the parser, which cannot go to another process.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAZULI_CACHE_DIR"] = f"{folder}/cache"
        try:
            _race(args, folder)
        except EOFError:
            parser.exit(1, "A contender's process failed, with the message above.\n")
    return 0
