"""Races a packaged encoder of any size against ONNX Runtime, and a chat against llama.cpp."""

import argparse
import json
import math
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

import torch
from torch.export import Dim

import lazuli
from _lazuli.bench import applications, llama_cpp_peer, options


def _in_a_new_process(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-P", applications.__file__, *map(str, arguments)]
    start = time.time()
    return {"started": start, **json.loads(subprocess.check_output(command))}


class _Encoder(torch.nn.Module):
    def __init__(self) -> None:
        import transformers as hf

        super().__init__()
        self.model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def _encoder(folder: pathlib.Path, args: argparse.Namespace) -> None:
    model, path = _Encoder().eval(), folder / "model.lazuli"
    if not path.exists():
        batch, length = applications.LARGEST_REQUEST
        shapes = [{0: Dim("batch", min=1, max=batch), 1: Dim("length", min=1, max=length)}] * 2
        example = torch.ones(2, 16, dtype=torch.int64), torch.ones(2, 16, dtype=torch.int64)
        torch.onnx.export(
            model, example, folder / "model.onnx", dynamic_shapes=shapes, verbose=False
        )
        start = time.perf_counter()
        lazuli.package(model, [example], path, dynamic_shapes=shapes, threads=args.threads)
        print(f"encoder: packaged in {time.perf_counter() - start:.0f} s")
    weights = sum(p.nbytes for p in model.parameters())
    print(f"encoder: {path.stat().st_size / weights:.3f} times the size of its weights")
    row = _in_a_new_process("requests", folder, args.threads, args.repeat)
    ratios = [
        theirs / ours for ours, theirs in zip(row["package"], row["onnxruntime"], strict=True)
    ]
    print(
        f"encoder: {sum(row['onnxruntime']) / sum(row['package']):.2f}x ONNX Runtime on "
        f"{len(ratios)} requests (each: median {statistics.median(ratios):.2f}x, least "
        f"{min(ratios):.2f}x), and differs from it by {row['error']:.0e}\n"
        f"encoder: a shape's first call takes {1e3 * statistics.median(row['first']):.2f} ms more"
    )


def _chat(folder: pathlib.Path, args: argparse.Namespace) -> None:
    import transformers as hf

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if is_new := not (folder / "model.lazuli").exists():
        llama_cpp_peer.write_gguf(model, str(folder / "model.gguf"))
        llama_cpp_peer.LlamaCpp(str(folder / "model.gguf"), "q4")
    lazuli.quantize(model, "int4", progress=False)
    if is_new:
        start = time.perf_counter()
        lazuli.package_language_model(
            model, folder / "model.lazuli", context=applications.CONTEXT, threads=args.threads
        )
        print(f"chat: packaged in {time.perf_counter() - start:.0f} s")
    model.to("lazuli")

    def on_the_device(turn: int) -> list[float]:
        times: list[float] = []
        streamer = argparse.Namespace(put=lambda _: times.append(time.time()), end=lambda: None)
        prompt = torch.tensor([applications.prompt(turn)]).to("lazuli")
        how = {"max_new_tokens": applications.NEW_TOKENS, "do_sample": False}
        how["min_new_tokens"] = applications.NEW_TOKENS
        model.generate(prompt, streamer=streamer, custom_generate=lazuli.generate, **how)
        return times

    figures: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for turn in range(-2, args.repeat):  # The first two warm the device and the page cache.
        rows: dict[str, dict[str, Any]] = {"lazuli.generate": {"times": on_the_device(turn)}}
        time.sleep(0.2)  # Its threads stop spinning.
        for who in applications.CHATS:
            rows[who] = _in_a_new_process(who, folder, args.threads, turn)
        for who, row in rows.items() if turn >= 0 else ():
            start, first, *rest = row["times"]
            waits = (1e3 * (first - row.get("started", math.nan)), 1e3 * (first - start))
            rate = len(rest) / (rest[-1] - first)
            figures[who].append((*waits, rate, row.get("bytes", math.nan) / 1e6))
    print(
        f"{'chat':18}{'first token, ms':>16}{'after imports':>15}{'tokens/s':>10}{'peak, MB':>10}"
    )
    for who, turns in figures.items():
        medians = map(statistics.median, zip(*turns, strict=True))
        print("{:18}{:16.0f}{:15.0f}{:10.1f}{:10.0f}".format(who, *medians).replace("nan", "  -"))


_RACES = {"encoder": _encoder, "chat": _chat}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filter(parser)
    options.add_timing(parser, repeat=5)
    parser.add_argument("--folder", help="keeps the files, and uses those that it has")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(args.filter.search, _RACES):
            folder = pathlib.Path(args.folder or scratch, name)
            folder.mkdir(parents=True, exist_ok=True)
            _RACES[name](folder, args)
    return 0
