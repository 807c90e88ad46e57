"""The packages that tests/packages/format_N keeps, and what the headers say of calling its kernels.

`PYTHONPATH=tests python -m support.kept_package` writes the folder of the current format. A format
that has been released is never written again: its files stand for those that users have.
"""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lazuli
from _lazuli.quantization.operator import quantized_linear
from support import architectures, kept_models
from support.compare import ROOT
from support.fuzzer import data

HEADERS = ("plan/calls.h", "package/format.h")
TARGETS = ("x86-64-v3", "aarch64")
CALLS = 2


def declarations():
    """Lists by name. Each may grow at its end; any other change breaks the files that exist."""
    found = {}
    for header in HEADERS:
        text = re.sub(r"//.*", "", (ROOT / "csrc" / header).read_text())
        text = " ".join(text.split())
        scopes = []
        patterns = (
            r"(?:struct (?P<struct>\w+) )?(?P<open>\{)|(?P<close>\})"
            r"|enum (?P<enum>\w+) : \w+ \{(?P<values>[^}]*)\}"
            r"|auto fields\(\) \{ return std::tie\((?P<fields>[^)]*)\); \}"
        )
        for match in re.finditer(patterns, text):
            if match["open"]:
                scopes.append(match["struct"])
            elif match["close"]:
                scopes.pop()
            else:
                name = "::".join(filter(None, [*scopes, match["enum"]]))
                items = match["values"] or match["fields"]
                found[name] = [item.strip() for item in items.split(",")]
        for name, members in re.findall(
            r"struct (TileArguments|Segment|Header) \{(.*?;) (?:\};|auto|\[\[)", text
        ):
            found[f"{name} in memory"] = [member.strip() for member in members.split(";")[:-1]]
        for name, parameters in re.findall(r"using (\w+Function) = void \(\*\)\(([^)]*)\)", text):
            found[name] = [parameter.strip() for parameter in parameters.split(",")]
        for name, value in re.findall(r"constexpr \w+ (k\w+) = ([^;]*);", text):
            found[name] = [value]
    return found


class Everything(nn.Module):
    """Small, but it has each kind of launch, tile and binding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.convolution = nn.Conv2d(32, 32, 3, padding=1)
        self.linear, self.head = nn.Linear(32, 40), nn.Linear(40, 6)
        self.register_buffer("bytes", data.random_words(20, 32, 8, 16, 0))
        self.register_buffer("nibbles", data.random_words(20, 32, 4, 16, 1))
        self.register_buffer("total", torch.ones(6))
        self.register_buffer("previous", torch.zeros(6))

    def forward(self, ids):
        x = self.embedding(ids)
        image = self.convolution(x.permute(2, 0, 1)[None].contiguous())[0]
        rows = image.flatten(1).T
        attended = (rows[:8] @ rows.T / 6).softmax(1) @ rows
        result = self.head(F.gelu(self.linear(attended)).mean(0, keepdim=True))[0].atan()
        old = self.previous.clone()
        self.previous.copy_(self.total)
        self.total += result + old
        coded = quantized_linear(x[0], self.bytes, 8) + quantized_linear(x[1], self.nibbles, 4)
        return {"total": self.total * 0.5, "coded": coded, "image": image[:4]}


class Flexible(nn.Module):
    """It takes ranges of sizes, has a hole among them, and calls each routine."""

    SHAPES = ({0: Dim("rows", min=1, max=4), 1: 8 * Dim("blocks", min=1, max=3)},)

    def forward(self, x):
        if x.shape == (2, 16):
            raise ValueError("a hole")
        spectrum = torch.fft.rfft(x)
        (halved,) = torch.while_loop(lambda y: y.max() > 1, lambda y: (y / 2,), (spectrum.abs(),))
        signed = torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: -y, (halved,))
        return signed.topk(2).values, torch.fft.ifft(spectrum).real, torch.fft.irfft(spectrum)


def write_applications(folder):
    example, options = (torch.ones(3, 8),), {"targets": TARGETS[0], "threads": 2}
    shapes = {"dynamic_shapes": Flexible.SHAPES}
    lazuli.package(Flexible(), [example], folder / "flexible.lazuli", **shapes, **options)
    model, text = architectures.toy("llama").eval(), torch.arange(3, 11)
    lazuli.package_language_model(model, folder / "language.lazuli", context=8, **options)
    np.savez(folder / "language.npz", text=text, logits=model(text[None]).logits[0].detach())


def main():
    kept = declarations()
    folder = ROOT / f"tests/packages/format_{kept['kFormat'][0]}"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    model, ids = Everything().eval(), torch.randint(50, (24, 24))
    lazuli.package(model, [(ids,)], folder / "model.lazuli", targets=TARGETS, threads=32)
    with torch.no_grad():
        calls = [model(ids) for _ in range(CALLS)]
    results = {name: np.stack([call[name].numpy() for call in calls]) for name in calls[0]}
    np.savez(folder / "eager.npz", ids=ids.numpy(), **results)
    for name, make in kept_models.MODELS.items():
        model = make()
        lazuli.package(
            model, model.calls()[:1], folder / f"{name}.lazuli", targets=TARGETS[0], threads=1
        )
    write_applications(folder)
    lines = (f"{json.dumps(name)}: {json.dumps(items)}" for name, items in kept.items())
    (folder / "declarations.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
